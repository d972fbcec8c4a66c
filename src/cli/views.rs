//! `views`: prints the SQL views over each history table.

use anyhow::{Result, ensure};

use super::{output::print, parts::Parts};
use crate::{
    config::{CatalogConfig, Flavor, SinkConfig},
    model::{
        COMMITTED_AT_COLUMN, Kind, LOADED_AT_COLUMN, OP_COLUMN, RESCUED_COLUMN, Stop, TableSchema,
        VERSION_COLUMN,
    },
};

#[derive(clap::Args)]
pub struct Args {
    /// [default: the usual engine for the sink]
    #[arg(long)]
    dialect: Option<Dialect>,
    /// The engine's name for the catalog that has the tables, if that is not its default one
    #[arg(long, value_name = "NAME")]
    catalog: Option<String>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Dialect {
    Athena,
    Duckdb,
    Postgres,
    Spark,
}

pub async fn run(args: Args, parts: &Parts) -> Result<()> {
    let tables = parts.tables().await?;
    let dialect = args.dialect.unwrap_or_else(|| Dialect::usual_for(&parts.config.sink));
    let with_history: Vec<_> =
        tables.mirrored.iter().filter_map(|it| Some((it, it.history.as_ref()?))).collect();
    ensure!(
        !with_history.is_empty(),
        Stop::Usage("no table has a history; set tables.history, or history = true under a [table]".into())
    );
    for (table, history) in with_history {
        if table.has_key() {
            let views = Views { dialect, catalog: args.catalog.as_deref(), table, history };
            print(format!("{};\n\n{};\n", views.versions(), views.soft_delete()))?;
        } else {
            tracing::warn!("{} has no key to match its versions by, so it has no views", table.name);
        }
    }
    Ok(())
}

impl Dialect {
    fn usual_for(sink: &SinkConfig) -> Self {
        let SinkConfig::Iceberg(iceberg) = sink else { return Self::Postgres };
        match &iceberg.catalog {
            CatalogConfig::Sqlite { .. } => Self::Duckdb,
            CatalogConfig::Rest(rest) if rest.flavor == Flavor::Plain => Self::Spark,
            CatalogConfig::Rest(_) => Self::Athena,
        }
    }

    fn quoted(self, name: &str) -> String {
        let quote = if self == Self::Spark { "`" } else { "\"" };
        format!("{quote}{}{quote}", name.replace(quote, &quote.repeat(2)))
    }
}

struct Views<'a> {
    dialect: Dialect,
    catalog: Option<&'a str>,
    table: &'a TableSchema,
    history: &'a TableSchema,
}

impl Views<'_> {
    /// A row for each version that is no delete, with the time for which it held.
    fn versions(&self) -> String {
        let own = [
            self.column(OP_COLUMN),
            self.column("_cdc_tx_id"),
            format!("{} AS _cdc_valid_from", self.time(COMMITTED_AT_COLUMN)),
            format!("{} AS _cdc_valid_to", self.time("_cdc_next_at")),
            "_cdc_next_ts_ns AS _cdc_valid_to_ts_ns".into(),
            "_cdc_next_ts_ns IS NULL AS _cdc_is_current".into(),
        ];
        let next =
            [self.next(COMMITTED_AT_COLUMN, "_cdc_next_at"), self.next(VERSION_COLUMN, "_cdc_next_ts_ns")];
        self.view("versions", &own, &next, &format!("{OP_COLUMN} <> 'delete'"))
    }

    /// A row for each key: its last version that is no delete. If only a delete is known, that one.
    fn soft_delete(&self) -> String {
        let deleted_at =
            format!("CASE {OP_COLUMN} WHEN 'delete' THEN {COMMITTED_AT_COLUMN} ELSE _cdc_next_at END");
        let own = [
            format!("({OP_COLUMN} = 'delete' OR _cdc_next_at IS NOT NULL) AS _cdc_is_deleted"),
            format!("{} AS _cdc_deleted_at", self.time(&deleted_at)),
        ];
        let rank = format!(
            "row_number() OVER (PARTITION BY {} ORDER BY CASE {OP_COLUMN} WHEN 'delete' THEN 1 ELSE 0 END, \
             {VERSION_COLUMN} DESC, {LOADED_AT_COLUMN} DESC) AS _cdc_rank",
            self.key(", ")
        );
        self.view(
            "soft_delete",
            &own,
            &[self.next(COMMITTED_AT_COLUMN, "_cdc_next_at"), rank],
            "_cdc_rank = 1",
        )
    }

    fn view(&self, suffix: &str, own: &[String], windowed: &[String], condition: &str) -> String {
        let quoted = |name: &str| self.dialect.quoted(name);
        let (schema, table) = (&self.history.target.schema, &self.history.target.table);
        // PostgreSQL keeps 63 bytes of a name, and the two views must differ within those.
        let room = if self.dialect == Dialect::Postgres { 62 - suffix.len() } else { table.len() };
        let name = format!("{}_{suffix}", &table[..table.floor_char_boundary(room)]);
        let view = format!("{}.{}", quoted(schema), quoted(&name));
        let create = match self.dialect {
            // A view that gains a column cannot be replaced there.
            Dialect::Postgres => format!("DROP VIEW IF EXISTS {view};\nCREATE VIEW"),
            Dialect::Duckdb => {
                format!("CREATE SCHEMA IF NOT EXISTS {};\nCREATE OR REPLACE VIEW", quoted(schema))
            }
            Dialect::Athena | Dialect::Spark => "CREATE OR REPLACE VIEW".into(),
        };
        let names = self.table.columns.iter().map(|column| column.sink_name.as_str());
        let shown = names.chain([VERSION_COLUMN, RESCUED_COLUMN]).map(|name| self.column(name));
        let shown: Vec<_> = shown.chain(own.iter().cloned()).collect();
        let read = self.history.columns.iter().map(|column| quoted(&column.sink_name));
        let read: Vec<_> = read.chain([VERSION_COLUMN, RESCUED_COLUMN].map(quoted)).collect();
        let catalog = self.catalog.map(|name| quoted(name) + ".").unwrap_or_default();
        // Rows from before the table was created anew may lack a column of today's key.
        format!(
            "{create} {view} AS\nSELECT {}\nFROM (\n  SELECT {},\n    {}\n  FROM {catalog}{}.{}\n  WHERE {} IS NOT NULL\n) h\n\
             WHERE {condition}",
            shown.join(",\n  "),
            read.join(", "),
            windowed.join(",\n    "),
            quoted(schema),
            quoted(table),
            self.key(" IS NOT NULL AND "),
        )
    }

    fn key(&self, separator: &str) -> String {
        let names = self.table.key_columns().map(|column| self.dialect.quoted(&column.sink_name));
        names.collect::<Vec<_>>().join(separator)
    }

    fn next(&self, column: &str, name: &str) -> String {
        let key = self.key(", ");
        format!(
            "lead({column}) OVER (PARTITION BY {key} ORDER BY {VERSION_COLUMN}, {LOADED_AT_COLUMN}) AS {name}"
        )
    }

    fn column(&self, name: &str) -> String {
        let quoted = self.dialect.quoted(name);
        let kind =
            self.table.columns.iter().find(|column| column.sink_name == name).map(|column| column.kind);
        match (self.dialect, kind) {
            (Dialect::Athena, Some(Kind::Timestamp | Kind::Timestamptz)) => {
                format!("{} AS {quoted}", self.time(&quoted))
            }
            _ => quoted,
        }
    }

    /// Athena stores a view's columns as Hive types, which have neither microseconds nor zones.
    fn time(&self, expression: &str) -> String {
        if self.dialect == Dialect::Athena {
            format!("CAST({expression} AS timestamp(3))")
        } else {
            expression.into()
        }
    }
}
