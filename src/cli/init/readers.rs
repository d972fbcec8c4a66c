//! Which engines read which deletes rightly. `docs/iceberg.md` has the evidence.

use crate::model::Deletes;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Reader {
    Athena,
    Clickhouse,
    Databricks,
    Duckdb,
    Pyiceberg,
    Redshift,
    Snowflake,
    Spark,
    Trino,
}

impl Reader {
    fn reads(self, deletes: Deletes) -> bool {
        match deletes {
            Deletes::Position => self != Self::Databricks,
            // Only recent releases of Trino do.
            Deletes::Vector => !matches!(self, Self::Athena | Self::Trino),
            Deletes::Rewrite => true,
        }
    }
}

/// The least costly format that suits them all.
pub fn deletes_for(readers: &[Reader]) -> Deletes {
    let suits_all = |deletes: &Deletes| readers.iter().all(|reader| reader.reads(*deletes));
    Deletes::ALL.into_iter().find(suits_all).unwrap_or(Deletes::Rewrite)
}

/// What a user should know of that choice.
pub fn remark(deletes: Deletes) -> &'static str {
    match deletes {
        Deletes::Position => "Iceberg v2 with position deletes",
        Deletes::Vector => {
            "Iceberg v3, which Databricks reads from runtime 18 on; before that, use \"rewrite\""
        }
        Deletes::Rewrite => "no delete files: a commit writes each file again that it changes",
    }
}
