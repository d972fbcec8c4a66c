//! A mirrored table: its columns, key and name in the sink.

use std::{fmt, sync::Arc, time::Duration};

use arrow_array::RecordBatch;
use arrow_schema::{DataType, Field, Schema, SchemaRef, TimeUnit};

use super::{ColumnNumber, Deletes, Identity, Key, KeySeed, Privacy, SortKey, SourceType, TableKind};

pub const VERSION_COLUMN: &str = "_cdc_ts_ns";
pub const RESCUED_COLUMN: &str = "_cdc_rescued";

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TableName {
    pub schema: String,
    pub table: String,
}

impl TableName {
    pub fn new(schema: impl Into<String>, table: impl Into<String>) -> Self {
        Self { schema: schema.into(), table: table.into() }
    }

    /// Reads `schema.table`, or a bare name in `public`.
    pub fn parse(text: &str) -> Self {
        let (schema, table) = text.split_once('.').unwrap_or(("public", text));
        Self::new(schema, table)
    }

    pub fn id(&self) -> TableId {
        TableId(KeySeed::default().hash(format!("{}\0{}", self.schema, self.table).as_bytes()))
    }

    /// As it must be typed in a shell, for remedies that are pasted there.
    pub fn as_argument(&self) -> String {
        let name = self.to_string();
        if name.chars().all(|c| c.is_ascii_alphanumeric() || "._".contains(c)) {
            name
        } else {
            format!("'{}'", name.replace('\'', r"'\''"))
        }
    }
}

/// A hash of a table's source name, so it stays the same whichever other tables come and go.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TableId(Key);

impl TableId {
    pub(super) fn of_history(self) -> Self {
        Self(KeySeed(self.0.0, self.0.1).hash(b"history"))
    }
}

impl fmt::Display for TableName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.schema, self.table)
    }
}

/// PostgreSQL types, grouped by how their values are read and stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Int,
    Long,
    Float,
    Double,
    Decimal {
        precision: u8,
        scale: u8,
    },
    /// A numeric that no Iceberg decimal can hold, kept as text.
    WideNumeric {
        scale: u16,
    },
    Bool,
    Bytes,
    Date,
    Timestamp,
    Timestamptz,
    Time,
    Timetz,
    Interval,
    Uuid,
    Char,
    Text,
    Json,
    Jsonb,
    Other,
}

impl Kind {
    pub fn data_type(self) -> DataType {
        match self {
            Self::Int => DataType::Int32,
            Self::Long | Self::Interval => DataType::Int64,
            Self::Float => DataType::Float32,
            Self::Double => DataType::Float64,
            Self::Decimal { precision, scale } => DataType::Decimal128(precision, scale as i8),
            Self::Bool => DataType::Boolean,
            Self::Bytes => DataType::LargeBinary,
            Self::Date => DataType::Date32,
            Self::Timestamp => DataType::Timestamp(TimeUnit::Microsecond, None),
            Self::Timestamptz => DataType::Timestamp(TimeUnit::Microsecond, Some("+00:00".into())),
            _ => DataType::Utf8,
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Column {
    /// The name in the source database.
    pub name: String,
    pub sink_name: String,
    pub number: ColumnNumber,
    /// Its other names by the setting `renamed`, in records and in the sink.
    pub aliases: Vec<String>,
    /// The type as PostgreSQL's `format_type` spells it.
    pub sql_type: String,
    pub kind: Kind,
    pub hashed: Option<SourceType>,
}

/// A periodic incremental load.
#[derive(Clone, Debug, PartialEq)]
pub struct Lookback {
    pub column: String,
    pub overlap: Overlap,
    pub every: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Overlap {
    Time(Duration),
    Ids(u64),
}

#[derive(Clone, Debug, PartialEq)]
pub struct TableSchema {
    pub id: TableId,
    pub kind: TableKind,
    pub name: TableName,
    /// That of its history, if it has no key.
    pub target: TableName,
    pub history: Option<Arc<TableSchema>>,
    pub identity: Identity,
    pub columns: Vec<Column>,
    /// Indexes into `columns`, in key order.
    pub key: Vec<usize>,
    /// Source columns that the settings leave out.
    pub left_out: Vec<String>,
    /// With a column list, an unknown column may be an excluded or a hashed one under a new name.
    pub has_column_list: bool,
    pub privacy: Privacy,
    pub partition_by: Vec<String>,
    /// Each names a column as the sink does.
    pub sort_by: Vec<SortKey>,
    pub deletes: Deletes,
    pub lookback: Option<Lookback>,
}

impl TableSchema {
    pub fn key_columns(&self) -> impl Iterator<Item = &Column> {
        self.key.iter().map(|&at| &self.columns[at])
    }

    /// The column that a setting means by this name.
    pub fn column_called(&self, name: &str) -> Option<&Column> {
        let found = self.columns.iter().find(|column| column.name == name);
        found.or_else(|| self.columns.iter().find(|column| column.sink_name == name.to_lowercase()))
    }

    /// The names that migrations have taken from a column.
    pub fn former_names_of(&self, column: &Column) -> impl Iterator<Item = &String> {
        let number = column.number;
        self.identity
            .former_names
            .iter()
            .filter(move |former| former.number == number)
            .map(|former| &former.name)
    }

    /// The layout of every batch of rows: the columns, then the version, then rescued values.
    pub fn arrow(&self) -> SchemaRef {
        let columns = self.columns.iter().map(|c| Field::new(&c.sink_name, c.kind.data_type(), true));
        let ours = [
            Field::new(VERSION_COLUMN, DataType::Int64, true),
            Field::new(RESCUED_COLUMN, DataType::Utf8, true),
        ];
        Arc::new(Schema::new(columns.chain(ours).collect::<Vec<_>>()))
    }

    pub fn version_at(&self) -> usize {
        self.columns.len()
    }

    pub fn rescued_at(&self) -> usize {
        self.columns.len() + 1
    }

    /// The key of each of these rows, which are laid out as [`Self::arrow`].
    pub fn keys_of(&self, rows: &RecordBatch, seed: KeySeed) -> Vec<Key> {
        seed.keys(self.key.iter().map(|&at| rows.column(at)))
    }

    /// The end of every message that refuses a sink table.
    pub fn new_target_advice(&self) -> String {
        let setting = if self.is_history() { "history_target" } else { "target" };
        format!(
            "To build a new table beside it, set {setting} = \"{}_v2\" under [table.{:?}]",
            self.target,
            self.name.to_string()
        )
    }
}
