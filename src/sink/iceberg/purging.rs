//! Writes files anew when a change of the settings hides something that they hold.

use std::sync::Arc;

use anyhow::Result;
use arrow_array::{BooleanArray, RecordBatch, StringArray};
use arrow_schema::{Field, Schema};
use arrow_select::{filter::filter_record_batch, nullif::nullif, zip::zip};

use super::{
    read::{Live, Wanted},
    snapshot::Draft,
    table::Table,
};
use crate::{
    normalize::hashing::hash_stored,
    sink::{Fate, Fates},
};

impl Table {
    /// Fills columns with the hashes of `fields`, which are being dropped. Each comes with its column's place in the
    /// schema. `beat` is called after each file, here and below.
    pub async fn hash_files(
        &self,
        draft: &mut Draft,
        fields: &[(i32, usize)],
        mut beat: impl FnMut() -> Result<()>,
    ) -> Result<()> {
        let (schema, layout) = (self.schema.clone(), self.layout.clone());
        let own = layout.all.ids.len();
        let in_the_clear = |&(_, at): &(i32, usize)| {
            Arc::new(Field::new("", schema.columns[at].in_source().kind.data_type(), true))
        };
        let wanted = Wanted::new(
            layout.all.ids.iter().copied().chain(fields.iter().map(|(id, _)| *id)).collect(),
            Arc::new(Schema::new(
                layout
                    .arrow()
                    .fields()
                    .iter()
                    .cloned()
                    .chain(fields.iter().map(in_the_clear))
                    .collect::<Vec<_>>(),
            )),
        );
        let places: Vec<_> = fields.iter().map(|(_, at)| *at).collect();
        let hash = move |live: Live| {
            let mut columns = live.rows.columns().to_vec();
            let clear: Vec<_> = places.iter().copied().zip(columns.split_off(own)).collect();
            let rescued_at = layout.field_of(schema.rescued_at());
            let (hashes, rescued) = hash_stored(&schema, &clear, &columns[rescued_at]);
            columns[rescued_at] = rescued;
            places.iter().zip(hashes).for_each(|(&at, hashes)| columns[layout.field_of(at)] = hashes);
            layout.as_updated(columns)
        };
        let to = self.destination(draft.names.clone());
        for (id, data) in draft.inventory.data.clone() {
            draft.rewrite(&to, id, data, wanted.clone(), hash.clone()).await?;
            beat()?;
        }
        Ok(())
    }

    /// Leaves no deleted row in a file, and gives each row of a history its fate.
    pub async fn purge_files(
        &self,
        draft: &mut Draft,
        fates: Option<Fates>,
        mut beat: impl FnMut() -> Result<()>,
    ) -> Result<()> {
        let (schema, layout) = (self.schema.clone(), self.layout.clone());
        let mut files = draft.inventory.data.clone();
        files.retain(|_, data| fates.is_some() || !data.deleted.is_empty());
        let purge = move |Live { rows, .. }: Live| {
            let Some(fates) = &fates else { return Ok(rows) };
            let fates = fates(&layout.narrow(&rows, schema.arrow())?)?;
            let mask = |is: &dyn Fn(Fate) -> bool| {
                BooleanArray::from(fates.iter().map(|it| is(*it)).collect::<Vec<_>>())
            };
            let deletes = mask(&|fate| fate == Fate::BecomesDelete);
            let kept: Vec<_> = schema.kept_by_a_delete().map(|at| layout.field_of(at)).collect();
            let mut columns = rows.columns().to_vec();
            for (_, column) in columns.iter_mut().enumerate().filter(|(at, _)| !kept.contains(at)) {
                *column = nullif(column, &deletes)?;
            }
            let op = &mut columns[layout.field_of(schema.op_at())];
            *op = zip(&deletes, &StringArray::new_scalar("delete"), op)?;
            Ok(filter_record_batch(
                &RecordBatch::try_new(rows.schema(), columns)?,
                &mask(&|fate| fate != Fate::Goes),
            )?)
        };
        let to = self.destination(draft.names.clone());
        for (id, data) in files {
            draft.rewrite(&to, id, data, to.layout.all.clone(), purge.clone()).await?;
            beat()?;
        }
        Ok(())
    }
}
