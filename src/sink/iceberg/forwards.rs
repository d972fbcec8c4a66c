//! Where a compaction has put the rows of files that it copied almost whole, as it does after a first load.
//! The index keeps their old slots. Giving it the new ones would write each of its entries a second time.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use roaring::RoaringBitmap;

use super::{
    inventory::{FileId, Inventory},
    removal::Positions,
    rewriting::Inputs,
};

/// With more deleted rows than one in so many, counting those before a row costs more than following it.
const ROWS_TO_A_DELETED_ONE: u64 = 32;

#[derive(Default)]
pub struct Forwards {
    /// By the file that the index names.
    all: BTreeMap<FileId, Forward>,
    /// By the file that has the rows.
    aliases: BTreeMap<FileId, Vec<FileId>>,
}

struct Forward {
    to: FileId,
    first_row: u32,
    left_out: RoaringBitmap,
}

impl Forwards {
    /// If not, the index must follow the rows.
    pub fn can_stand_for(&self, copied: &Inputs) -> bool {
        copied.files.iter().all(|(id, data)| {
            let is_almost_whole =
                data.deleted.len() * ROWS_TO_A_DELETED_ONE <= data.entry.file.record_count();
            // A chain of forwards would grow for as long as the table is open.
            is_almost_whole && self.aliases_of(*id).is_empty()
        })
    }

    /// The file `to` has the live rows of these, in their order.
    pub fn add(&mut self, copied: &Inputs, to: FileId) {
        let mut first_row = 0;
        for (id, data) in &copied.files {
            self.all.insert(*id, Forward { to, first_row, left_out: data.deleted.clone() });
            self.aliases.entry(to).or_default().push(*id);
            first_row += data.live_rows() as u32;
        }
    }

    /// The index follows the rows of any file that goes, so nothing needs the forwards to it.
    pub fn keep_those_into(&mut self, inventory: &Inventory) {
        let gone = self.aliases.extract_if(.., |to, _| !inventory.data.contains_key(to));
        for alias in gone.flat_map(|(_, aliases)| aliases) {
            self.all.remove(&alias);
        }
    }

    /// The other ids by which the index may know this file's rows.
    pub fn aliases_of(&self, file: FileId) -> &[FileId] {
        self.aliases.get(&file).map_or(&[], Vec::as_slice)
    }

    /// Where these live rows of the index are now.
    pub fn resolve(&self, indexed: Positions) -> Result<Positions> {
        let mut positions = Positions::new();
        for (file, rows) in indexed {
            let Some(Forward { to, first_row, left_out }) = self.all.get(&file) else {
                *positions.entry(file).or_default() |= rows;
                continue;
            };
            ensure!(rows.is_disjoint(left_out), "the index names a row that the table lacks");
            let moved = rows.iter().map(|row| first_row + (row - left_out.rank(row) as u32));
            positions.entry(*to).or_default().extend(moved);
        }
        Ok(positions)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use iceberg::spec::{DataContentType, Struct};

    use super::*;
    use crate::sink::iceberg::{
        inventory::{Data, Entry},
        write::{self, Partition},
    };

    fn partition() -> Partition {
        Partition { spec_id: 0, values: Struct::empty() }
    }

    fn add_file(inventory: &mut Inventory, rows: u64, deleted: &[u32]) -> FileId {
        let mut file = write::describe(DataContentType::Data, "file".into(), 1, &partition());
        let file = file.record_count(rows).build().unwrap();
        let entry = Entry { file, spec_id: 0, snapshot_id: 0, sequence: 0, file_sequence: 0 };
        inventory.add(Data { deleted: deleted.iter().collect(), ..Data::new(Arc::new(entry)) })
    }

    fn inputs(inventory: &Inventory, ids: &[FileId]) -> Inputs {
        Inputs {
            partition: partition(),
            files: ids.iter().map(|id| (*id, inventory.data[id].clone())).collect(),
        }
    }

    #[test]
    fn a_row_is_found_in_the_copy_for_as_long_as_that_is_in_the_table() {
        let mut inventory = Inventory::default();
        let first = add_file(&mut inventory, 100, &[0, 50]);
        let second = add_file(&mut inventory, 100, &[7]);
        let worn = add_file(&mut inventory, 100, &[1, 2, 3, 4]);
        let copy = add_file(&mut inventory, 197, &[]);
        let mut forwards = Forwards::default();
        assert!(forwards.can_stand_for(&inputs(&inventory, &[first, second])));
        assert!(!forwards.can_stand_for(&inputs(&inventory, &[first, worn])));
        forwards.add(&inputs(&inventory, &[first, second]), copy);
        assert!(!forwards.can_stand_for(&inputs(&inventory, &[copy])));

        let indexed = Positions::from([(first, [1, 51].into()), (second, [0, 8].into()), (worn, [9].into())]);
        let now = Positions::from([(copy, [0, 49, 98, 105].into()), (worn, [9].into())]);
        assert_eq!(forwards.resolve(indexed.clone()).unwrap(), now);
        assert!(forwards.resolve([(first, [50].into())].into()).is_err());

        inventory.data.remove(&copy);
        forwards.keep_those_into(&inventory);
        assert_eq!(forwards.resolve(indexed.clone()).unwrap(), indexed);
    }
}
