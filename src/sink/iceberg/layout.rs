//! A mirrored table's schema, partitioning and properties in Iceberg's terms.

use std::{collections::HashMap, sync::Arc};

use anyhow::{Context, Result, bail, ensure};
use arrow_array::{RecordBatch, new_null_array};
use arrow_schema::SchemaRef;
use iceberg::{
    arrow::{arrow_type_to_type, schema_to_arrow_schema},
    spec::{
        FormatVersion, NestedField, PartitionSpec, PrimitiveType, Schema, TableMetadata,
        TableMetadataBuilder, Transform, Type, UnboundPartitionField, UnboundPartitionSpec,
    },
};

use super::{
    catalog::{Loaded, NewTable},
    read::{self, Wanted},
};
use crate::{
    model::{Column, Kind, RESCUED_COLUMN, Stop, TableSchema, VERSION_COLUMN},
    sink::fit::Existing,
};

const OWNER: &str = "dsql-mirror.owner";
/// Field ids in key order. Identifier fields have no order, and cannot be floats.
const KEY: &str = "dsql-mirror.key";
const FORMAT: &str = "dsql-mirror.format";
const THIS_FORMAT: u32 = 1;

/// How a table's rows go into, and come out of, its data files.
pub struct Layout {
    pub schema: Arc<Schema>,
    /// Every field of the table, also those that the source no longer has.
    pub all: Wanted,
    /// The key columns in key order, then the version.
    pub key: Wanted,
    /// For each field, its column in a batch of changes.
    sources: Vec<Option<usize>>,
}

impl Layout {
    pub fn new(table: &TableSchema, schema: &Arc<Schema>) -> Result<Self> {
        let ours = Self::readable(table, schema);
        let ids: Vec<_> = schema.as_struct().fields().iter().map(|field| field.id).collect();
        let key: Vec<_> = table.key.iter().copied().chain([table.version_at()]).collect();
        Ok(Self {
            schema: schema.clone(),
            sources: ids.iter().map(|id| ours.ids.iter().position(|ours| ours == id)).collect(),
            all: Wanted { ids, arrow: Arc::new(schema_to_arrow_schema(schema)?) },
            key: Wanted {
                ids: key.iter().map(|&at| ours.ids[at]).collect(),
                arrow: read::with_text_views(&ours.arrow.project(&key)?),
            },
        })
    }

    /// The fields behind [`TableSchema::arrow`]. One that the table lacks is read as null.
    pub fn readable(table: &TableSchema, schema: &Schema) -> Wanted {
        let id = |name: &str| schema.as_struct().field_by_name(name).map(|field| field.id);
        let columns = table.columns.iter().map(|column| {
            id(&column.sink_name).or_else(|| {
                column.aliases.iter().chain([&column.name]).find_map(|alias| id(&alias.to_lowercase()))
            })
        });
        let ids = columns.chain([id(VERSION_COLUMN), id(RESCUED_COLUMN)]).map(|id| id.unwrap_or(-1));
        Wanted { ids: ids.collect(), arrow: table.arrow() }
    }

    pub fn arrow(&self) -> &SchemaRef {
        &self.all.arrow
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

fn iceberg_type(column: &Column) -> Type {
    arrow_type_to_type(&column.kind.data_type()).expect("every kind has an Iceberg type")
}

fn own_columns() -> [(&'static str, Type); 2] {
    [(VERSION_COLUMN, PrimitiveType::Long.into()), (RESCUED_COLUMN, PrimitiveType::String.into())]
}

fn new_schema(table: &TableSchema) -> Result<Schema> {
    let columns =
        table.columns.iter().map(|column| (&*column.sink_name, iceberg_type(column))).chain(own_columns());
    let fields = columns
        .enumerate()
        .map(|(at, (name, kind))| NestedField::new(at as i32 + 1, name, kind, table.key.contains(&at)));
    let has_float_key = table.key_columns().any(|column| matches!(column.kind, Kind::Float | Kind::Double));
    let identifiers = table.key.iter().filter(|_| !has_float_key).map(|&at| at as i32 + 1);
    Ok(Schema::builder().with_fields(fields.map(Arc::new)).with_identifier_field_ids(identifiers).build()?)
}

pub fn new_table(table: &TableSchema, mirror: &str) -> Result<NewTable> {
    let schema = new_schema(table)?;
    let properties = [
        (OWNER, mirror),
        ("write.delete.mode", "merge-on-read"),
        ("write.parquet.compression-codec", "zstd"),
        ("write.metadata.previous-versions-max", "10"),
        ("write.metadata.delete-after-commit.enabled", "true"),
    ];
    let properties = properties.map(|(key, value)| (key.to_owned(), value.to_owned())).into();
    Ok(NewTable { spec: spec(table, &schema)?, schema, properties })
}

pub fn check_partitioning(table: &TableSchema) -> Result<()> {
    spec(table, &new_schema(table)?).map(drop)
}

/// Starts a commit that makes the table ours and gives it the columns and partitioning wanted.
pub fn evolve(
    table: &TableSchema,
    loaded: &Loaded,
    mirror: &str,
    has_rows: bool,
    warn: bool,
) -> Result<TableMetadataBuilder> {
    let metadata = &*loaded.metadata;
    let existing = existing(table, metadata, has_rows)?;
    let places = existing.fit(table, mirror, |column| iceberg_type(column).to_string(), str::to_lowercase)?;
    if warn {
        existing.warn_of_possible_rename(table, &places);
    }
    let current = metadata.current_schema();
    let mut fields: Vec<NestedField> =
        current.as_struct().fields().iter().map(|field| (**field).clone()).collect();
    let own =
        own_columns().map(|(name, kind)| (name, kind, fields.iter().position(|field| field.name == name)));
    let columns =
        table.columns.iter().zip(places).map(|(column, at)| (&*column.sink_name, iceberg_type(column), at));
    let (mut last_id, mut ids) = (metadata.last_column_id(), Vec::new());
    for (name, kind, at) in columns.chain(own) {
        let at = at.unwrap_or_else(|| {
            last_id += 1;
            fields.push(NestedField::optional(last_id, name, kind.clone()));
            fields.len() - 1
        });
        ensure!(
            *fields[at].field_type == kind,
            refusal(table, &format!("has column {name} with another type than {kind}"))
        );
        fields[at].name = name.into();
        ids.push(fields[at].id);
    }
    let key: Vec<_> = table.key.iter().map(|&at| ids[at]).collect();
    // A value never blocks its row, so only the key may be required.
    fields.iter_mut().for_each(|field| field.required &= key.contains(&field.id));
    let identifiers: Vec<_> = current.identifier_field_ids().filter(|id| key.contains(id)).collect();
    let schema = Schema::builder()
        .with_fields(fields.into_iter().map(Arc::new))
        .with_identifier_field_ids(identifiers)
        .build()?;

    let mut builder = metadata.clone().into_builder(loaded.location.clone());
    let (wanted, now) = (spec(table, &schema)?, metadata.default_partition_spec());
    if schema.as_struct() != current.as_struct() {
        let clash = |error| {
            refusal(
                table,
                &format!("cannot take the new columns ({error}); `renamed` gives one another name"),
            )
        };
        builder = builder.add_current_schema(schema).map_err(clash)?;
    }
    // Without the setting, whatever partitioning the table has stays.
    let same = wanted
        .fields()
        .iter()
        .map(|f| (f.source_id, f.transform))
        .eq(now.fields().iter().map(|f| (f.source_id, f.transform)));
    if !table.partition_by.is_empty() && !same {
        builder = builder.add_default_partition_spec(numbered(&wanted, metadata)?)?;
    }
    let key = key.iter().map(i32::to_string).collect::<Vec<_>>().join(",");
    let properties = [(OWNER, mirror.to_owned()), (KEY, key), (FORMAT, THIS_FORMAT.to_string())];
    let changed =
        properties.into_iter().filter(|(key, value)| metadata.properties().get(*key) != Some(value));
    Ok(builder
        .set_properties(changed.map(|(key, value)| (key.to_owned(), value)).collect::<HashMap<_, _>>())?)
}

/// Gives each field the id that it had in an earlier spec, or a new one. A Java server would
/// otherwise number them from 1000 again.
fn numbered(spec: &UnboundPartitionSpec, metadata: &TableMetadata) -> Result<UnboundPartitionSpec> {
    let known: Vec<_> = metadata.partition_specs_iter().flat_map(|spec| spec.fields()).collect();
    let mut last_id = known.iter().map(|field| field.field_id).fold(metadata.last_partition_id(), i32::max);
    let mut fields: Vec<UnboundPartitionField> = Vec::new();
    for field in spec.fields() {
        let same =
            known.iter().find(|old| (old.source_id, old.transform) == (field.source_id, field.transform));
        // Such a server may already have given one id to two fields.
        let is_free = |id: &i32| fields.iter().all(|other| other.field_id != Some(*id));
        let id = same.map(|old| old.field_id).filter(is_free).unwrap_or_else(|| {
            last_id += 1;
            last_id
        });
        fields.push(UnboundPartitionField { field_id: Some(id), ..field.clone() });
    }
    Ok(UnboundPartitionSpec::builder().add_partition_fields(fields)?.build())
}

fn refusal(table: &TableSchema, why: &str) -> Stop {
    Stop::Usage(format!("sink table {} {why}. {}", table.target, table.new_target_advice()))
}

pub fn has_owner(loaded: &Loaded) -> bool {
    loaded.metadata.properties().contains_key(OWNER)
}

fn existing(table: &TableSchema, metadata: &TableMetadata, has_rows: bool) -> Result<Existing> {
    let (schema, property) = (metadata.current_schema(), |key: &str| metadata.properties().get(key));
    if property(FORMAT)
        .is_some_and(|format| format.parse().ok().is_none_or(|format: u32| format > THIS_FORMAT))
    {
        bail!(Stop::Failed(format!(
            "sink table {} was written by a newer release; upgrade dsql-mirror",
            table.target
        )));
    }
    ensure!(metadata.format_version() == FormatVersion::V2, refusal(table, "is not an Iceberg v2 table"));
    let fields = schema.as_struct().fields();
    ensure!(
        fields.iter().all(|field| field.field_type.is_primitive()),
        refusal(table, "has a nested column")
    );
    let name = |id: &str| {
        id.parse().ok().and_then(|id| schema.name_by_field_id(id)).unwrap_or("a dropped column").to_owned()
    };
    Ok(Existing {
        columns: fields.iter().map(|field| (field.name.clone(), field.field_type.to_string())).collect(),
        key: property(KEY).map(|ids| ids.split(',').map(name).collect()),
        owner: property(OWNER).cloned(),
        has_rows,
    })
}

fn spec(table: &TableSchema, schema: &Schema) -> Result<UnboundPartitionSpec> {
    let mut builder = PartitionSpec::builder(schema.clone());
    for text in &table.partition_by {
        let added = partition_field(table, text).and_then(|(column, transform)| {
            // The name goes into Avro, which takes few characters.
            let plain = column.sink_name.replace(|c: char| !c.is_ascii_alphanumeric(), "_");
            let field =
                schema.as_struct().field_by_name(&column.sink_name).context("the table lacks the column")?;
            let is_plain = plain == column.sink_name && !plain.starts_with(|c: char| c.is_ascii_digit());
            let stem = if is_plain { plain } else { format!("p{}_{plain}", field.id) };
            let mut name = format!("{stem}_{}", transform.to_string().replace('[', "_").replace(']', ""));
            if transform == Transform::Identity && is_plain {
                name = stem;
            } else if schema.field_by_name(&name).is_some() {
                name += "_partition";
            }
            Ok(builder.add_partition_field(&column.sink_name, name, transform)?)
        });
        let name = table.name.to_string();
        builder =
            added.map_err(|error| Stop::Usage(format!("table.{name:?}.partition_by: {text}: {error}")))?;
    }
    Ok(builder.build()?.into_unbound())
}

/// Reads `column`, `day(column)` or `bucket(16, column)`.
fn partition_field<'a>(table: &'a TableSchema, text: &str) -> Result<(&'a Column, Transform)> {
    let find = |name: &str| {
        let name = name.trim().trim_matches('"');
        let found = table.columns.iter().find(|column| column.name == name);
        found.or_else(|| table.columns.iter().find(|column| column.sink_name == name.to_lowercase()))
    };
    if let Some(column) = find(text) {
        return Ok((column, Transform::Identity));
    }
    let (function, arguments) =
        text.trim().strip_suffix(')').and_then(|call| call.split_once('(')).context("no such column")?;
    let sized = arguments.split_once(',').and_then(|(a, b)| {
        let size =
            |text: &str| text.trim().parse::<i32>().ok().filter(|&size| size > 0).map(i32::unsigned_abs);
        size(a).map(|size| (size, b)).or(size(b).map(|size| (size, a)))
    });
    let (transform, name) = match (function.trim().to_lowercase().trim_end_matches('s'), sized) {
        ("identity", _) => (Transform::Identity, arguments),
        ("year", _) => (Transform::Year, arguments),
        ("month", _) => (Transform::Month, arguments),
        ("day", _) => (Transform::Day, arguments),
        ("hour", _) => (Transform::Hour, arguments),
        ("bucket", Some((size, name))) => (Transform::Bucket(size), name),
        ("truncate", Some((size, name))) => (Transform::Truncate(size), name),
        _ => bail!("expected a column, year(c), month(c), day(c), hour(c), bucket(N, c) or truncate(N, c)"),
    };
    Ok((find(name).context("no such column")?, transform))
}
