//! `ALTER TABLE`.

use super::{
    Script, Shape, TEMPORARY,
    statements::{Tokens, clauses, eat, lone, name, starts_with},
};
use crate::model::TableName;

impl Script {
    pub fn alter_table(&mut self, t: &mut Tokens) -> Result<(), String> {
        eat(t, "ASYNC");
        let if_present = eat(t, "IF EXISTS");
        eat(t, "ONLY");
        let mut table = self.qualified(t)?;
        lone(t)?;
        if table.schema == TEMPORARY {
            return Ok(());
        }
        let Some(mut shape) = self.tables.remove(&table) else {
            // Dumps also say ALTER TABLE of views and sequences, to set an owner or a default.
            let shapes_it = clauses(t).iter().any(|action| starts_with(action, "ADD"));
            return if shapes_it && !if_present {
                Err(format!("table {table} has not been created yet"))
            } else {
                Ok(())
            };
        };
        for action in clauses(t) {
            self.alter(&mut table, &mut shape, action)
                .and_then(|()| shape.check_key())
                .map_err(|error| format!("cannot read ALTER TABLE {table}: {error}"))?;
        }
        self.tables.insert(table, shape);
        Ok(())
    }

    fn alter(&self, table: &mut TableName, shape: &mut Shape, mut action: Tokens) -> Result<(), String> {
        const HARMLESS: &[&str] = &[
            "OWNER",
            "SET",
            "RESET",
            "ENABLE",
            "DISABLE",
            "FORCE",
            "NO",
            "NOT",
            "OF",
            "CLUSTER",
            "REPLICA",
            "VALIDATE",
            "ATTACH",
            "DETACH",
            "INHERIT",
            "ALTER CONSTRAINT",
        ];
        let t = &mut action;
        if eat(t, "ADD") {
            self.add(shape, t)?;
        } else if eat(t, "DROP CONSTRAINT") {
            eat(t, "IF EXISTS");
            if name(t)? == shape.key_name {
                shape.key.clear();
            }
        } else if eat(t, "DROP") {
            eat(t, "COLUMN");
            let if_present = eat(t, "IF EXISTS") || self.is_in_block;
            let column = name(t)?;
            match shape.at(&column) {
                Ok(at) => drop(shape.columns.remove(at)),
                Err(error) if !if_present => return Err(error),
                Err(_) => {}
            }
            if shape.key.contains(&column) {
                shape.key.clear();
            }
        } else if eat(t, "RENAME TO") {
            table.table = name(t)?;
        } else if eat(t, "SET SCHEMA") {
            table.schema = name(t)?;
        } else if eat(t, "RENAME CONSTRAINT") {
            if name(t)? == shape.key_name && eat(t, "TO") {
                shape.key_name = name(t)?;
            }
        } else if eat(t, "RENAME") {
            eat(t, "COLUMN");
            let (old, _, new) = (name(t)?, eat(t, "TO"), name(t)?);
            shape.rename_column(&old, new)?;
        } else if HARMLESS.iter().any(|words| starts_with(t, words)) {
        } else if eat(t, "ALTER") {
            eat(t, "COLUMN");
            let column = name(t)?;
            if eat(t, "TYPE") || eat(t, "SET DATA TYPE") {
                let at = shape.at(&column)?;
                shape.columns[at].sql_type = self.data_type(t)?;
            }
        } else {
            return Err(format!("`{}` is not an action", t[0].token));
        }
        Ok(())
    }
}
