//! Holds each state that a reader could see to the guarantees. It knows the source's history,
//! and nothing of how the mirror works.

use std::collections::BTreeMap;

pub const TABLES: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Row {
    pub id: i64,
    pub version: i64,
    pub value: i64,
}

#[derive(Default)]
pub struct Checker {
    /// For each table and key, its value after each commit; None once deleted.
    history: [BTreeMap<i64, BTreeMap<i64, Option<i64>>>; TABLES],
    /// The highest version that each key has been shown at, or shown to be past.
    shown: [BTreeMap<i64, i64>; TABLES],
    pub whole_transactions: bool,
    /// Scans give rows versions of their own, and may show an older state for a while.
    pub has_scans: bool,
    pub violation: Option<String>,
}

impl Checker {
    pub fn source_commits(&mut self, table: usize, id: i64, version: i64, value: Option<i64>) {
        self.history[table].entry(id).or_default().insert(version, value);
    }

    pub fn source_at(&self, table: usize, time: i64) -> Vec<Row> {
        let row = |(&id, changes): (&i64, &BTreeMap<i64, Option<i64>>)| {
            let (&version, value) = changes.range(..=time).next_back()?;
            Some(Row { id, version, value: (*value)? })
        };
        self.history[table].iter().filter_map(row).collect()
    }

    pub fn fail(&mut self, violation: String) {
        self.violation.get_or_insert(violation);
    }

    pub fn sink_shows(&mut self, table: usize, mut rows: Vec<Row>) {
        rows.sort_by_key(|row| row.id);
        if let Err(violation) = self.judge(table, &rows) {
            self.fail(format!("table {table}: {violation}"));
        }
    }

    /// The table is said to hold whole transactions up to `cut`.
    pub fn sink_claims(&mut self, table: usize, mut rows: Vec<Row>, cut: i64) {
        rows.sort_by_key(|row| row.id);
        if !self.has_scans && rows != self.source_at(table, cut) {
            self.fail(format!("table {table} is {rows:?}, which is not the source at its cut {cut}"));
        }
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
            if !self.has_scans && self.history[table][&row.id].get(&row.version) != Some(&Some(row.value)) {
                return Err(format!("the source never had {row:?}"));
            }
        }
        let absent = self.shown[table]
            .iter_mut()
            .filter(|(id, _)| !self.has_scans && rows.iter().all(|row| row.id != **id));
        for (id, shown) in absent {
            let delete = self.history[table][id].range(*shown..).find(|(_, value)| value.is_none());
            *shown = *delete.ok_or(format!("key {id} vanished without a delete"))?.0;
        }
        let mut commits = self.history[table].values().flat_map(|changes| changes.keys()).chain([&0]);
        if self.whole_transactions
            && !self.has_scans
            && !commits.any(|&time| self.source_at(table, time) == rows)
        {
            return Err(format!("the source was never in the state {rows:?}"));
        }
        Ok(())
    }

    pub fn is_exact(&self, table: usize, mut rows: Vec<Row>) -> bool {
        rows.sort_by_key(|row| row.id);
        let comparable = |row: &Row| (row.id, row.value, if self.has_scans { 0 } else { row.version });
        rows.iter().map(comparable).eq(self.source_at(table, i64::MAX).iter().map(comparable))
    }
}
