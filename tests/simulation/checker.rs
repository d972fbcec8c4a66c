//! Holds each state that a reader could see to the guarantees. It knows the source's history,
//! and nothing of how the mirror works.

use std::collections::{BTreeMap, BTreeSet};

use crate::history::Past;

pub const TABLES: usize = 3;
/// In some seeds this table has only the rows whose value is below the next. To the checker the rest are deleted.
pub const FILTERED: usize = 1;
pub const MATCHING: i64 = 600_000;

/// What a row holds besides its key.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Image {
    pub value: i64,
    /// In a column that a migration adds.
    pub extra: Option<i64>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Row {
    pub id: i64,
    pub version: i64,
    pub image: Image,
}

/// A key's image after each commit; None once deleted.
pub type Changes = BTreeMap<i64, Option<Image>>;

#[derive(Default)]
pub struct Checker {
    pub history: [BTreeMap<i64, Changes>; TABLES],
    /// The highest version that each key has been shown at, or shown to be past.
    shown: [BTreeMap<i64, i64>; TABLES],
    pub whole_transactions: bool,
    /// A scan's rows carry its version, and hold what the source had then or at any later time.
    pub has_scans: bool,
    /// The values of rows that a scan has read before the mirror knew of their third column.
    pub read_without_extra: BTreeSet<i64>,
    pub is_filtered: bool,
    pub pasts: [Past; TABLES],
    /// What the source committed before this is not in the stream.
    pub first_streamed: i64,
    pub has_lost_records: bool,
    pub violation: Option<String>,
}

impl Checker {
    pub fn source_commits(&mut self, table: usize, id: i64, version: i64, image: Option<Image>) {
        let image = image.filter(|image| !(self.filters(table) && image.value >= MATCHING));
        self.history[table].entry(id).or_default().insert(version, image);
    }

    pub fn filters(&self, table: usize) -> bool {
        self.is_filtered && table == FILTERED
    }

    pub fn source_at(&self, table: usize, time: i64) -> Vec<Row> {
        let row = |(&id, changes): (&i64, &Changes)| {
            let (&version, image) = changes.range(..=time).next_back()?;
            Some(Row { id, version, image: (*image)? })
        };
        self.history[table].iter().filter_map(row).collect()
    }

    pub fn fail(&mut self, violation: String) {
        self.violation.get_or_insert(violation);
    }

    /// `rows` are in the order of their keys, here and below.
    pub fn sink_shows(&mut self, table: usize, rows: &[Row]) {
        if let Err(violation) = self.judge(table, rows) {
            self.fail(format!("table {table}: {violation}"));
        }
    }

    /// The table is said to hold exactly the transactions up to `cut`.
    pub fn sink_claims(&mut self, table: usize, rows: &[Row], cut: i64) {
        if !self.has_scans && rows != self.source_at(table, cut) {
            self.fail(format!("table {table} is {rows:?}, which is not the source at its cut {cut}"));
        }
    }

    /// The table is said to hold at least the transactions up to `cut`.
    pub fn sink_has_reached(&mut self, table: usize, rows: &[Row], cut: i64) {
        if !self.has_scans && !self.was_the_source_since(table, rows, cut) {
            self.fail(format!("table {table} is {rows:?}, which has not reached the published cut {cut}"));
        }
    }

    fn was_the_source_since(&self, table: usize, rows: &[Row], since: i64) -> bool {
        let later = self.history[table].values().flat_map(|changes| changes.range(since..));
        let mut times = later.map(|(&time, _)| time).chain([since]);
        times.any(|time| self.source_at(table, time) == rows)
    }

    fn judge(&mut self, table: usize, rows: &[Row]) -> Result<(), String> {
        if let Some(pair) = rows.windows(2).find(|pair| pair[0].id == pair[1].id) {
            return Err(format!("a key has two rows: {pair:?}"));
        }
        for row in rows {
            let shown = self.shown[table].entry(row.id).or_default();
            if row.version < *shown {
                return Err(format!("{row:?} went back, or came back, from {shown}"));
            }
            *shown = row.version;
            let changes = &self.history[table][&row.id];
            let lacks_extra = row.image.extra.is_none() && self.read_without_extra.contains(&row.image.value);
            let is_it = |image: Image| image == row.image || (lacks_extra && image.value == row.image.value);
            let is_real = match self.has_scans {
                true => images_since(changes, row.version).flatten().any(is_it),
                false => changes.get(&row.version) == Some(&Some(row.image)),
            };
            if !is_real {
                return Err(format!("the source never had {row:?}"));
            }
        }
        for (id, shown) in self.shown[table].iter_mut() {
            if rows.iter().any(|row| row.id == *id) {
                continue;
            }
            let changes = &self.history[table][id];
            if images_since(changes, *shown).all(|image| image.is_some()) {
                return Err(format!("key {id} vanished without a delete"));
            }
            // A scan deletes at its own version, which may be below that of the delete that it saw.
            if !self.has_scans {
                *shown = *changes.range(*shown..).find(|(_, image)| image.is_none()).unwrap().0;
            }
        }
        if self.whole_transactions && !self.has_scans && !self.was_the_source_since(table, rows, 0) {
            return Err(format!("the source was never in the state {rows:?}"));
        }
        Ok(())
    }

    pub fn is_exact(&self, table: usize, rows: &[Row]) -> bool {
        let comparable = |row: &Row| (row.id, row.image, if self.has_scans { 0 } else { row.version });
        rows.iter().map(comparable).eq(self.source_at(table, i64::MAX).iter().map(comparable))
    }
}

/// The key's image at `time`, and after each later commit.
pub fn images_since(changes: &Changes, time: i64) -> impl Iterator<Item = Option<Image>> {
    let then = changes.range(..=time).next_back().and_then(|(_, image)| *image);
    [then].into_iter().chain(changes.range(time..).map(|(_, image)| *image))
}
