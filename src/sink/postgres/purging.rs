//! Changes rows in place when a change of the settings hides something that they hold. The hash key never goes to the
//! server, so the rows are read here. Each is found again by its `ctid`, while the table is locked.

use std::sync::Arc;

use anyhow::Result;
use arrow_array::{ArrayRef, RecordBatch, cast::AsArray};
use tokio_postgres::{Portal, Transaction};

use super::read::{only_these, own_column};
use crate::{
    database::{
        explain,
        images::{Images, select_list},
        quoted, quoted_table,
    },
    model::{Column, Kind, OP_COLUMN, RESCUED_COLUMN, TableSchema, VERSION_COLUMN},
    normalize::{columns_of, hashing::hash_stored},
    platform::cpu,
    sink::{Fate, Fates},
};

const ROWS_AT_ONCE: i32 = 2000;

/// Fills columns with the hashes of others, each given by its name and the place of its column in the schema.
/// `beat` is called as the work goes on, here and below.
pub async fn hash(
    transaction: &Transaction<'_>,
    table: &TableSchema,
    in_the_clear: &[(String, usize)],
    beat: &mut (dyn FnMut() -> Result<()> + Send),
) -> Result<()> {
    let read = in_the_clear.iter().map(|(name, at)| own_column(name, table.columns[*at].in_source().kind));
    let cursor =
        Cursor::open(transaction, table, read.chain([own_column(RESCUED_COLUMN, Kind::Text)]).collect())
            .await?;
    let mut assignments = vec![format!("{RESCUED_COLUMN} = u.c1")];
    for ((name, at), number) in in_the_clear.iter().zip(2..) {
        assignments.push(format!(
            "{} = NULL, {} = u.c{number}",
            quoted(name),
            quoted(&table.columns[*at].sink_name)
        ));
    }
    let list =
        |each: fn(usize) -> String| (0..in_the_clear.len() + 2).map(each).collect::<Vec<_>>().join(", ");
    let sql = format!(
        "UPDATE {} t SET {} FROM unnest({}) u ({}) WHERE t.ctid = u.c0::tid",
        quoted_table(&table.target),
        assignments.join(", "),
        list(|at| format!("${}::text[]", at + 1)),
        list(|at| format!("c{at}")),
    );
    while let Some((places, mut columns)) = cursor.next().await? {
        let rescued = columns.pop().expect("it was read last");
        let clear: Vec<_> = in_the_clear.iter().map(|(_, at)| *at).zip(columns).collect();
        let (hashes, rescued) = hash_stored(table, &clear, &rescued);
        let arrays = [places, rescued].into_iter().chain(hashes).collect::<Vec<_>>();
        let parameters: Vec<Vec<_>> =
            arrays.iter().map(|array| array.as_string::<i32>().iter().collect()).collect();
        transaction.execute_raw(&sql, &parameters).await.map_err(explain)?;
        beat()?;
    }
    cursor.close().await
}

/// `extra` are the history's columns that the source no longer has.
pub async fn apply_fates(
    transaction: &Transaction<'_>,
    history: &TableSchema,
    extra: &[String],
    fates: &Fates,
    beat: &mut (dyn FnMut() -> Result<()> + Send),
) -> Result<()> {
    let own = [own_column(VERSION_COLUMN, Kind::Long), own_column(RESCUED_COLUMN, Kind::Text)];
    let all: Vec<_> =
        history.columns.iter().map(|it| own_column(&it.sink_name, it.kind)).chain(own).collect();
    let kept: Vec<_> = history.kept_by_a_delete().collect();
    let emptied = all.iter().enumerate().filter(|(at, _)| !kept.contains(at)).map(|(_, column)| &column.name);
    let emptied: String = emptied.chain(extra).map(|name| format!("{} = NULL, ", quoted(name))).collect();
    let name = quoted_table(&history.target);
    let statements = [
        (Fate::Goes, format!("DELETE FROM {name}")),
        (Fate::BecomesDelete, format!("UPDATE {name} SET {emptied} {OP_COLUMN} = 'delete'")),
    ];
    let cursor = Cursor::open(transaction, history, all).await?;
    while let Some((places, columns)) = cursor.next().await? {
        let fates = cpu::in_place(|| fates(&RecordBatch::try_new(history.arrow(), columns)?))?;
        for (fate, statement) in &statements {
            let rows = places.as_string::<i32>().iter().zip(&fates).filter(|(_, its)| *its == fate);
            let rows: Vec<_> = rows.map(|(place, _)| place).collect();
            let sql = format!("{statement} WHERE ctid = ANY ($1::text[]::tid[])");
            transaction.execute(&sql, &[&rows]).await.map_err(explain)?;
        }
        beat()?;
    }
    cursor.close().await
}

/// It goes through the table as it was when it was opened.
struct Cursor<'t> {
    transaction: &'t Transaction<'t>,
    portal: Portal,
    /// The `ctid`, and then the columns.
    selected: Arc<TableSchema>,
}

impl<'t> Cursor<'t> {
    async fn open(
        transaction: &'t Transaction<'t>,
        table: &TableSchema,
        mut columns: Vec<Column>,
    ) -> Result<Self> {
        let name = quoted_table(&table.target);
        transaction.batch_execute(&format!("LOCK {name} IN EXCLUSIVE MODE")).await.map_err(explain)?;
        columns.insert(0, own_column("ctid", Kind::Text));
        let sql = format!("SELECT {} FROM {name} t", select_list(&columns));
        let portal = transaction.bind(&sql, &[]).await.map_err(explain)?;
        Ok(Self { transaction, portal, selected: only_these(table, columns) })
    }

    /// Some rows' `ctid`s and columns.
    async fn next(&self) -> Result<Option<(ArrayRef, Vec<ArrayRef>)>> {
        let mut images = Images::new(&self.selected.columns);
        for row in self.transaction.query_portal(&self.portal, ROWS_AT_ONCE).await.map_err(explain)? {
            images.push(&row)?;
        }
        let mut columns = columns_of(&self.selected, &images.take()?).map_err(anyhow::Error::msg)?;
        let places = columns.remove(0);
        Ok((!places.is_empty()).then_some((places, columns)))
    }

    /// A table cannot be altered while it is being read.
    async fn close(self) -> Result<()> {
        drop(self.portal);
        self.transaction.batch_execute("").await.map_err(explain)
    }
}
