//! The setting `sort_by` as a sort order.

use anyhow::{Context, Result};
use arrow_schema::SortOptions;
use iceberg::spec::{NullOrder, Schema, SortDirection, SortField, SortOrder, TableMetadata, Transform};

use crate::model::TableSchema;

/// A table's declared order, in terms of a batch for a data file.
#[derive(Clone)]
pub struct Order {
    pub id: i32,
    pub columns: Vec<(usize, SortOptions)>,
}

impl Order {
    /// None unless the settings ask for an order, and the table has been given it.
    pub fn of(table: &TableSchema, metadata: &TableMetadata) -> Option<Self> {
        let (schema, declared) = (metadata.current_schema(), metadata.default_sort_order());
        if table.sort_by.is_empty() || wanted(table, schema).ok()?.fields != declared.fields {
            return None;
        }
        let columns = declared.fields.iter().map(|field| {
            let at = schema.as_struct().fields().iter().position(|it| it.id == field.source_id)?;
            let descending = field.direction == SortDirection::Descending;
            Some((at, SortOptions { descending, nulls_first: field.null_order == NullOrder::First }))
        });
        Some(Self { id: declared.order_id as i32, columns: columns.collect::<Option<_>>()? })
    }
}

/// Nulls count as the lowest values, as they do by default in Iceberg.
pub fn wanted(table: &TableSchema, schema: &Schema) -> Result<SortOrder> {
    let mut fields = Vec::new();
    for key in &table.sort_by {
        let field = schema.as_struct().field_by_name(&key.column).context("the table lacks a column")?;
        let (direction, null_order) = match key.is_descending {
            true => (SortDirection::Descending, NullOrder::Last),
            false => (SortDirection::Ascending, NullOrder::First),
        };
        fields.push(SortField { source_id: field.id, transform: Transform::Identity, direction, null_order });
    }
    Ok(SortOrder::builder().with_fields(fields).build(schema)?)
}
