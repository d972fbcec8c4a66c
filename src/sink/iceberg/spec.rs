//! The setting `partition_by` as a partition spec.

use anyhow::{Context, Result, bail};
use iceberg::spec::{
    PartitionSpec, Schema, TableMetadata, Transform, UnboundPartitionField, UnboundPartitionSpec,
};

use crate::model::{Column, Stop, TableSchema};

pub fn spec(table: &TableSchema, schema: &Schema) -> Result<UnboundPartitionSpec> {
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
            // Iceberg ties a partition's name to its column for good, so no migration could give it to another.
            if transform == Transform::Identity && is_plain && !table.identity.is_live {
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
    let find = |name: &str| table.column_called(name.trim().trim_matches('"'));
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

/// Gives each field the id that it had in an earlier spec, or a new one. A Java server would
/// otherwise number them from 1000 again.
pub fn numbered(spec: &UnboundPartitionSpec, metadata: &TableMetadata) -> Result<UnboundPartitionSpec> {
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
        let is_anothers = known.iter().any(|old| old.name == field.name && old.source_id != field.source_id);
        let name = if is_anothers { format!("{}_{id}", field.name) } else { field.name.clone() };
        fields.push(UnboundPartitionField { field_id: Some(id), name, ..field.clone() });
    }
    Ok(UnboundPartitionSpec::builder().add_partition_fields(fields)?.build())
}
