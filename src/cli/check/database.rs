//! Checks that the source database lets the mirror in, and lists the grants that it lacks.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;

use super::findings::Findings;
use crate::{
    cli::parts::Parts,
    database::{Database, quoted, quoted_table, sqlstate},
    model::TableName,
    scan::{Range, sql::create_watermarks},
    schema::Tables,
};

const INSUFFICIENT_PRIVILEGE: &str = "42501";
// By oid, since a name cannot even be looked up in a schema that lacks USAGE.
const PRIVILEGES: &str = "
    SELECT n.nspname::text, c.relname::text, has_schema_privilege(n.oid, 'USAGE'), has_schema_privilege(n.oid, 'CREATE'),
           has_table_privilege(c.oid, 'SELECT'), has_table_privilege(c.oid, 'INSERT') AND has_table_privilege(c.oid, 'UPDATE')
    FROM pg_namespace n LEFT JOIN pg_class c ON c.relnamespace = n.oid AND c.relkind = 'r'";

/// Returns whether there is a database, and it let us in.
pub async fn connect(parts: &Parts, findings: &mut Findings) -> bool {
    let Some(database) = &parts.database else { return false };
    let fix = match &database.cluster {
        Some(cluster) => format!(
            "Check database.url. The IAM role needs {} on cluster/{}, and an AWS IAM GRANT of the database role.",
            cluster.action(),
            cluster.id
        ),
        None => "Check database.url, and that this machine can reach it.".into(),
    };
    findings.report("database", database.connect().await.map(|_| "connected".into()), &fix)
}

/// Returns whether the role may do all that it must.
pub async fn check(parts: &Parts, tables: &Tables, findings: &mut Findings) -> bool {
    let (Some(database), Ok(source)) = (&parts.database, parts.source_database()) else { return false };
    // Reading decides, since a grant may be on single columns.
    let mut refused = Vec::new();
    for table in tables.mirrored.iter().filter(|table| table.has_key()) {
        match source.page(table, &Range::default(), 1).await {
            Err(error) if sqlstate(&error) == Some(INSUFFICIENT_PRIVILEGE) => refused.push(&table.name),
            outcome => {
                drop(findings.note("database", outcome, "Check that the schema matches the database."))
            }
        }
    }
    let Some(privileges) = findings.note("grants", Privileges::read(database).await, "Check database.url.")
    else {
        return false;
    };
    let missing = privileges.missing(&refused, tables.watermarks.as_ref());
    if !missing.is_empty() {
        let detail = format!(
            "role {} lacks what follows. Run it as the tables' owner, such as admin",
            privileges.role
        );
        findings.fail("grants", detail, missing.join("\n"));
        return false;
    }
    match &tables.watermarks {
        Some(table) if privileges.tables.contains_key(table) => {
            findings.ok("watermarks", format!("{table} can be written"))
        }
        Some(table) => findings.ok("watermarks", format!("{table} will be created")),
        None => {}
    }
    true
}

#[derive(Default)]
struct Privileges {
    /// Quoted.
    role: String,
    schemas: BTreeMap<String, OnSchema>,
    tables: BTreeMap<TableName, OnTable>,
}

struct OnSchema {
    usage: bool,
    create: bool,
}

struct OnTable {
    select: bool,
    write: bool,
}

impl Privileges {
    async fn read(database: &Database) -> Result<Self> {
        let role = database.query("SELECT current_user::text", &[]).await?;
        let mut all = Self { role: quoted(role[0].get(0)), ..Self::default() };
        for row in database.query(PRIVILEGES, &[]).await? {
            let schema: &str = row.get(0);
            all.schemas.insert(schema.into(), OnSchema { usage: row.get(2), create: row.get(3) });
            if let Some(table) = row.get::<_, Option<&str>>(1) {
                // Null for a table that is dropped meanwhile.
                let has = |at: usize| row.get::<_, Option<bool>>(at) == Some(true);
                all.tables.insert(TableName::new(schema, table), OnTable { select: has(4), write: has(5) });
            }
        }
        Ok(all)
    }

    /// Statements, each of which DSQL wants in a transaction of its own.
    fn missing(&self, refused: &[&TableName], watermarks: Option<&TableName>) -> Vec<String> {
        let (role, mut statements) = (&self.role, Vec::new());
        let schemas: BTreeSet<_> =
            refused.iter().copied().chain(watermarks).map(|table| &table.schema).collect();
        for name in schemas {
            let schema = self.schemas.get(name);
            if schema.is_none() {
                statements.push(format!("CREATE SCHEMA {};", quoted(name)));
            }
            if schema.is_none_or(|schema| !schema.usage) {
                statements.push(format!("GRANT USAGE ON SCHEMA {} TO {role};", quoted(name)));
            }
        }
        let unreadable = refused.iter().filter(|table| self.tables.get(table).is_none_or(|has| !has.select));
        let mut with_later_tables = BTreeSet::new();
        for table in unreadable {
            statements.push(format!("GRANT SELECT ON {} TO {role};", quoted_table(table)));
            with_later_tables.insert(quoted(&table.schema));
        }
        for schema in with_later_tables {
            statements.push(format!(
                "ALTER DEFAULT PRIVILEGES IN SCHEMA {schema} GRANT SELECT ON TABLES TO {role};"
            ));
        }
        if let Some(table) = watermarks {
            let grant = format!("GRANT SELECT, INSERT, UPDATE ON {} TO {role};", quoted_table(table));
            match self.tables.get(table) {
                Some(OnTable { select: true, write: true }) => {}
                Some(_) => statements.push(grant),
                None if self.schemas.get(&table.schema).is_some_and(|schema| schema.create) => {}
                None => statements.extend([format!("{};", create_watermarks(table)), grant]),
            }
        }
        statements
    }
}
