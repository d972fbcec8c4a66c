//! Reads a schema that is not deployed yet as the catalog that it would make of the present one.

use super::{Catalog, SourceColumn, SourceTable, ddl, mapping::names_by_setting};
use crate::{config::Config, model::TableName};

/// The script's tables, with the oids and numbers of those in `present` that they would be.
///
/// If the `mirrored` tables are all as they are now at some point of the script, what follows that is the
/// migration. Otherwise, as for a dump, tables and columns are matched by name.
pub fn propose(
    text: &str,
    present: &Catalog,
    mirrored: &[&TableName],
    config: &Config,
) -> Result<Catalog, String> {
    let mirrored: Vec<_> = present.tables.iter().filter(|table| mirrored.contains(&&table.name)).collect();
    // An old migration may have ended in the shape that it began with. Only the numbers tell those two apart.
    let mut same_shapes = None;
    let mut same_numbers = None;
    let end = ddl::play(text, |script| {
        if same_numbers.is_none() && mirrored.iter().all(|table| script.has(table)) {
            same_shapes.get_or_insert_with(|| script.tables());
            let is_numbered_alike =
                |table: &&SourceTable| script.last_number(&table.name) == Some(table.last_number);
            same_numbers = mirrored.iter().all(is_numbered_alike).then(|| script.tables());
        }
    })?;
    let start = same_numbers.or(same_shapes);
    let mut last_oid = present.tables.iter().map(|table| table.oid).max().unwrap_or(0);
    let mut tables = Vec::new();
    for table in end.tables {
        let then = match &start {
            Some(start) => start.iter().find(|then| then.oid == table.oid).cloned(),
            None => Some(table.clone()),
        };
        tables.push(match then.as_ref().and_then(|then| Some((then, present.table(&then.name)?))) {
            Some((then, now)) => continued(table, then, now, config),
            None => {
                last_oid += 1;
                SourceTable { oid: last_oid, ..table }
            }
        });
    }
    Ok(Catalog { tables, origin: present.origin.clone() })
}

/// `then` is the script's table at the point that stands for `now`.
fn continued(table: SourceTable, then: &SourceTable, now: &SourceTable, config: &Config) -> SourceTable {
    let settings = config.tables.get(&table.name).cloned().unwrap_or_default();
    let mut last_number = now.last_number;
    let mut columns = Vec::new();
    for column in table.columns {
        let names = then.column(column.number).map(|then| names_by_setting(&then.name, &settings));
        let same = names.into_iter().flatten().find_map(|name| now.column_named(&name));
        let number = same.map(|same| same.number).unwrap_or_else(|| {
            last_number.0 += 1;
            last_number
        });
        columns.push(SourceColumn { number, ..column });
    }
    SourceTable { oid: now.oid, columns, last_number, namings: now.namings.clone(), ..table }
}
