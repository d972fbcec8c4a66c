//! A mirrored table's schema in Iceberg's terms.

use std::sync::Arc;

use anyhow::{Context, Result};
use arrow_array::{ArrayRef, RecordBatch, new_null_array};
use arrow_schema::SchemaRef;
use iceberg::{
    arrow::{arrow_type_to_type, schema_to_arrow_schema},
    spec::{FormatVersion, NestedField, PartitionSpec, PrimitiveType, Schema, TableMetadata, Type},
};

use super::{
    catalog::NewTable,
    order::Order,
    read::{self, Wanted},
    row_lineage,
    spec::spec,
};
use crate::model::{Column, Deletes, Kind, RESCUED_COLUMN, TableSchema, VERSION_COLUMN};

pub const OWNER: &str = "dsql-mirror.owner";
pub const DELETE_MODE: &str = "write.delete.mode";

/// How a table's rows go into, and come out of, its data files.
pub struct Layout {
    pub schema: Arc<Schema>,
    pub format: FormatVersion,
    /// Set if compaction is to sort.
    pub order: Option<Order>,
    /// Every field of the table, also those that the source no longer has. In v3, its rows' lineage follows.
    pub all: Wanted,
    /// The key columns in key order, then the version.
    pub key: Wanted,
    /// For each field, its column in a batch of changes.
    sources: Vec<Option<usize>>,
    /// The field of a history that has one value in each commit.
    load_time: Option<i32>,
}

impl Layout {
    pub fn new(table: &TableSchema, metadata: &TableMetadata) -> Result<Self> {
        let (schema, format) = (metadata.current_schema(), metadata.format_version());
        let ours = Self::readable(table, schema);
        let mut ids: Vec<_> = schema.as_struct().fields().iter().map(|field| field.id).collect();
        let mut fields = schema_to_arrow_schema(schema)?.fields().to_vec();
        if format == FormatVersion::V3 {
            ids.extend(row_lineage::COLUMNS.map(|(id, _)| id));
            fields.extend(row_lineage::fields().map(Arc::new));
        }
        let key: Vec<_> = table.key.iter().copied().chain([table.version_at()]).collect();
        Ok(Self {
            schema: schema.clone(),
            format,
            order: Order::of(table, metadata),
            load_time: table.is_history().then(|| ours.ids[table.loaded_at()]),
            sources: ids.iter().map(|id| ours.ids.iter().position(|ours| ours == id)).collect(),
            all: Wanted::new(ids, Arc::new(arrow_schema::Schema::new(fields))),
            key: Wanted::new(
                key.iter().map(|&at| ours.ids[at]).collect(),
                read::with_text_views(&ours.arrow.project(&key)?),
            ),
        })
    }

    /// The fields behind [`TableSchema::arrow`]. One that the table lacks is read as null.
    pub fn readable(table: &TableSchema, schema: &Schema) -> Wanted {
        let id = |name: &str| schema.as_struct().field_by_name(name).map(|field| field.id);
        let columns = table.columns.iter().map(|column| {
            id(&column.sink_name).or_else(|| {
                column
                    .aliases
                    .iter()
                    .chain([&column.name])
                    .chain(table.former_names_of(column))
                    .find_map(|alias| id(&alias.to_lowercase()))
            })
        });
        let ids =
            columns.chain([id(VERSION_COLUMN), id(RESCUED_COLUMN)]).map(|id| id.unwrap_or(read::NO_FIELD));
        Wanted::new(ids.collect(), table.arrow())
    }

    pub fn arrow(&self) -> &SchemaRef {
        &self.all.arrow
    }

    pub fn is_in_key(&self, id: i32) -> bool {
        self.key.ids[..self.key.ids.len() - 1].contains(&id)
    }

    /// The field that tells how recently a row came: its version, or in a history its load time.
    pub fn recency_id(&self) -> i32 {
        self.load_time.unwrap_or(self.key.ids[self.key.ids.len() - 1])
    }

    pub fn partitions_by_load_time(&self, spec: &PartitionSpec) -> bool {
        spec.fields().iter().all(|field| Some(field.source_id) == self.load_time)
    }

    /// From a batch for a data file to its key columns and version.
    pub fn key_of(&self, rows: &RecordBatch) -> Result<RecordBatch> {
        let places = self.key.ids.iter().map(|id| self.all.ids.iter().position(|other| other == id));
        Ok(rows.project(&places.collect::<Option<Vec<_>>>().context("the table lacks a key column")?)?)
    }

    /// Where a column of [`TableSchema::arrow`] is in a batch for a data file. The table must have been reshaped for it.
    pub fn field_of(&self, column: usize) -> usize {
        self.sources.iter().position(|source| *source == Some(column)).expect("the table has every column")
    }

    /// The reverse of the next.
    pub fn narrow(&self, rows: &RecordBatch, layout: SchemaRef) -> Result<RecordBatch> {
        let columns = (0..layout.fields().len()).map(|at| rows.column(self.field_of(at)).clone()).collect();
        Ok(RecordBatch::try_new(layout, columns)?)
    }

    /// For a file of only new rows, which have no lineage to store.
    pub fn without_lineage(&self, rows: RecordBatch) -> Result<RecordBatch> {
        Ok(rows.project(&Vec::from_iter(0..self.schema.as_struct().fields().len()))?)
    }

    /// A batch for a data file, of rows whose values the next commit changes.
    pub fn as_updated(&self, mut columns: Vec<ArrayRef>) -> Result<RecordBatch> {
        if let Some(last_updated) = columns.last_mut().filter(|_| self.format == FormatVersion::V3) {
            *last_updated = new_null_array(last_updated.data_type(), last_updated.len());
        }
        Ok(RecordBatch::try_new(self.arrow().clone(), columns)?)
    }

    /// From a batch of changes to a batch for a data file.
    pub fn widen(&self, rows: &RecordBatch) -> Result<RecordBatch> {
        let columns = self.sources.iter().zip(self.arrow().fields()).map(|(source, field)| match source {
            Some(at) => rows.column(*at).clone(),
            None => new_null_array(field.data_type(), rows.num_rows()),
        });
        Ok(RecordBatch::try_new(self.arrow().clone(), columns.collect())?)
    }
}

pub fn iceberg_type(column: &Column) -> Type {
    arrow_type_to_type(&column.kind.data_type()).expect("every kind has an Iceberg type")
}

pub fn own_columns() -> [(&'static str, Type); 2] {
    [(VERSION_COLUMN, PrimitiveType::Long.into()), (RESCUED_COLUMN, PrimitiveType::String.into())]
}

/// Identifier fields cannot be floats, and a key does not identify a row of a history.
pub fn can_identify(table: &TableSchema) -> bool {
    !table.is_history()
        && table.key_columns().all(|column| !matches!(column.kind, Kind::Float | Kind::Double))
}

fn new_schema(table: &TableSchema) -> Result<Schema> {
    let columns =
        table.columns.iter().map(|column| (&*column.sink_name, iceberg_type(column))).chain(own_columns());
    let fields = columns.enumerate().map(|(at, (name, kind))| {
        NestedField::new(at as i32 + 1, name, kind, table.key.contains(&at) && !table.is_history())
    });
    let identifiers = table.key.iter().filter(|_| can_identify(table)).map(|&at| at as i32 + 1);
    Ok(Schema::builder().with_fields(fields.map(Arc::new)).with_identifier_field_ids(identifiers).build()?)
}

pub fn new_table(table: &TableSchema, mirror: &str) -> Result<NewTable> {
    let schema = new_schema(table)?;
    let format = if table.deletes == Deletes::Vector { FormatVersion::V3 } else { FormatVersion::V2 };
    let properties = [
        (OWNER, mirror),
        (DELETE_MODE, "merge-on-read"),
        ("write.parquet.compression-codec", "zstd"),
        ("write.metadata.previous-versions-max", "10"),
        ("write.metadata.delete-after-commit.enabled", "true"),
    ];
    let properties = properties.map(|(key, value)| (key.to_owned(), value.to_owned())).into();
    Ok(NewTable { spec: spec(table, &schema)?, schema, format, properties })
}

pub fn check_partitioning(table: &TableSchema) -> Result<()> {
    spec(table, &new_schema(table)?).map(drop)
}
