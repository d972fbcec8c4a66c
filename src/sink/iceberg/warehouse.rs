//! The local folder outside which nothing is written or deleted.
//!
//! Iceberg records absolute paths. So the tables in a copied warehouse still name the original's
//! files, and their upkeep would delete those.

use std::path::{Path, PathBuf};

use crate::model::Stop;

#[derive(Clone, Debug)]
pub struct Warehouse(pub PathBuf);

impl Warehouse {
    /// `path` is absolute, and need not exist yet.
    pub fn admit(&self, path: &Path) -> Result<(), Stop> {
        if path.starts_with(&self.0) || self.holds_under_another_name(path) {
            return Ok(());
        }
        Err(Stop::Usage(format!(
            "sink.warehouse is {}, but a table in it names {}. Iceberg records absolute paths, so a warehouse \
             cannot be copied or moved. If it was moved, move it back or leave a symbolic link in its old place. \
             If it is a copy, delete the copy's warehouse and state folders, and the mirror builds its own",
            self.0.display(),
            path.display()
        )))
    }

    /// Either path may lead through a symbolic link.
    fn holds_under_another_name(&self, path: &Path) -> bool {
        let real = path.ancestors().find_map(|existing| existing.canonicalize().ok());
        real.zip(self.0.canonicalize().ok()).is_some_and(|(real, root)| real.starts_with(root))
    }
}
