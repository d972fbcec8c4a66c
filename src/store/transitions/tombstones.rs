//! The ledger's upkeep.

use super::Change;
use crate::{
    model::{TableName, Version},
    store::ledger::{LedgerFile, LedgerId},
};

impl Change<'_> {
    /// Where the table's new entries go.
    pub fn ledger_of(mut self, name: impl ToString) -> LedgerId {
        self.0.ledger_of(name)
    }

    /// Does nothing if one of the `old` files has been replaced meanwhile.
    pub fn replace_tombstones(mut self, old: &[LedgerFile], new: Option<LedgerFile>) {
        if old.iter().all(|file| self.0.ledger.contains(file)) {
            self.0.ledger.retain(|file| !old.contains(file));
            self.0.ledger.extend(new);
        }
    }

    /// One write both drops a file's entries and raises each table's horizon to the newest among them.
    /// `rest` has those that must stay.
    pub fn expire_tombstones(
        mut self,
        file: LedgerFile,
        newest: Vec<(TableName, Version)>,
        rest: Option<LedgerFile>,
    ) {
        for (name, version) in newest {
            let state = self.table(name);
            state.horizon = state.horizon.max(Some(version));
        }
        self.replace_tombstones(&[file], rest);
    }
}
