//! Whether an existing sink table can take a schema, and what must be added or renamed first.

use crate::model::{Column, RESCUED_COLUMN, Stop, TableSchema, VERSION_COLUMN};

/// A sink table as it is now.
pub struct Existing {
    /// Names and types.
    pub columns: Vec<(String, String)>,
    /// None for a table that does not record one.
    pub key: Option<Vec<String>>,
    pub owner: Option<String>,
    pub has_rows: bool,
}

impl Existing {
    /// For each column of `table`, which existing column it is. `type_of` spells a type as the sink does.
    pub fn fit(
        &self,
        table: &TableSchema,
        mirror: &str,
        type_of: impl Fn(&Column) -> String,
        fold: impl Fn(&str) -> String,
    ) -> Result<Vec<Option<usize>>, Stop> {
        let refuse = |why: String| {
            Err(Stop::Usage(format!("sink table {} {why}. {}", table.target, table.new_target_advice())))
        };
        match &self.owner {
            Some(owner) if owner != mirror => {
                return refuse("belongs to another mirror, or to a state store that is gone".into());
            }
            None if self.has_rows => return refuse("already holds rows that no mirror wrote".into()),
            _ => {}
        }
        let mut places = Vec::new();
        for column in &table.columns {
            let is_it = |name: &String| {
                *name == column.sink_name
                    || column.aliases.iter().chain([&column.name]).any(|alias| *name == fold(alias))
            };
            // A name that another column answers to is that column's.
            let is_free = |name: &String| *name == column.sink_name || !is_taken(table, name);
            let found: Vec<_> = (0..self.columns.len())
                .filter(|&at| is_it(&self.columns[at].0) && is_free(&self.columns[at].0))
                .collect();
            match found[..] {
                [at] if self.columns[at].1 != type_of(column) => {
                    let (name, stored) = &self.columns[at];
                    return refuse(format!(
                        "has column {name} as {stored}, and the schema now makes it {}",
                        type_of(column)
                    ));
                }
                [a, b, ..] => {
                    let (a, b) = (&self.columns[a].0, &self.columns[b].0);
                    return refuse(format!(
                        "already has both {a} and {b}, so `renamed` cannot make them one column"
                    ));
                }
                [at] => places.push(Some(at)),
                [] => {
                    let is_stored = |old: &&String| {
                        self.columns.iter().any(|(name, _)| *name == fold(old) && !is_taken(table, name))
                    };
                    if let Some(old) = column.formerly.iter().find(is_stored) {
                        return refuse(format!(
                            "has column {old}, which the schema renames. To keep its values, set `renamed` = {{ {old:?} = {:?} }}",
                            column.name
                        ));
                    }
                    places.push(None);
                }
            }
        }
        let key: Option<Vec<_>> =
            table.key.iter().map(|&at| Some(self.columns[places[at]?].0.clone())).collect();
        if let Some(stored) = self.key.as_ref().filter(|stored| Some(*stored) != key.as_ref()) {
            let now: Vec<_> = table.key_columns().map(|column| column.sink_name.as_str()).collect();
            return refuse(format!(
                "has the key ({}), and the schema now gives ({}). If a key column was only renamed, set `renamed`",
                stored.join(", "),
                now.join(", ")
            ));
        }
        Ok(places)
    }

    /// A column that appears while another goes may be the same one.
    pub fn warn_of_possible_rename(&self, table: &TableSchema, places: &[Option<usize>]) {
        let is_ours = |name: &str| [VERSION_COLUMN, RESCUED_COLUMN].contains(&name);
        let left = (0..self.columns.len())
            .rev()
            .find(|at| !places.contains(&Some(*at)) && !is_ours(&self.columns[*at].0));
        if let Some((old, new)) = left.zip(places.iter().position(Option::is_none)) {
            let (old, new, name) = (&self.columns[old].0, &table.columns[new].name, &table.name);
            tracing::warn!(
                "{name} has a new column {new} and no longer has {old}; both are kept. \
                 To keep a renamed column as one, set `renamed` under [table.\"{name}\"] before the schema changes"
            );
        }
    }
}

fn is_taken(table: &TableSchema, name: &str) -> bool {
    [VERSION_COLUMN, RESCUED_COLUMN].contains(&name)
        || table.columns.iter().any(|column| column.sink_name == name)
}
