//! Makes one column of two, where a rename was at first taken for a drop and an addition. Iceberg has no
//! way to say so in metadata, so every file is written anew.

use std::sync::Arc;

use anyhow::{Context, Result};
use arrow_array::BooleanArray;
use arrow_schema::Schema;
use arrow_select::zip::zip;

use super::{
    read::{Live, Wanted},
    snapshot::Draft,
    write::Destination,
};

/// `merged` are field ids: the second takes the value of the first wherever it has none.
/// `beat` is called after each file.
pub async fn rewrite(
    draft: &mut Draft,
    to: &Destination,
    merged: &[(i32, i32)],
    mut beat: impl FnMut() -> Result<()>,
) -> Result<()> {
    let layout = to.layout.clone();
    let all = layout.all.clone();
    let mut ids = all.ids.clone();
    let mut fields = all.arrow.fields().to_vec();
    let mut places = Vec::new();
    for (from, into) in merged {
        let into = all.ids.iter().position(|id| id == into).context("the table lacks a column")?;
        places.push((ids.len(), into));
        ids.push(*from);
        fields.push(Arc::new(all.arrow.field(into).clone().with_nullable(true)));
    }
    let wanted = Wanted::new(ids, Arc::new(Schema::new(fields)));
    let join = move |live: Live| {
        let mut columns = live.rows.columns().to_vec();
        for &(from, into) in &places {
            let has_value: BooleanArray =
                (0..live.rows.num_rows()).map(|row| Some(columns[into].is_valid(row))).collect();
            columns[into] = zip(&has_value, &columns[into], &columns[from])?;
        }
        columns.truncate(all.ids.len());
        layout.as_updated(columns)
    };
    for (id, data) in draft.inventory.data.clone() {
        draft.rewrite(to, id, data, wanted.clone(), join.clone()).await?;
        beat()?;
    }
    Ok(())
}
