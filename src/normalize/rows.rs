//! Collects row images of one table into Arrow columns.

use std::{collections::HashMap, sync::Arc};

use arrow_array::{
    Array, ArrayRef, RecordBatch,
    builder::{
        BooleanBuilder, Date32Builder, Decimal128Builder, Float32Builder, Float64Builder, Int32Builder,
        Int64Builder, LargeBinaryBuilder, StringBuilder, TimestampMicrosecondBuilder,
    },
};
use arrow_schema::{DataType, SchemaRef};

use super::{Parsed, json::Field, values::convert};
use crate::model::{Cell, Changes, KeySeed, Op, Origin, TableSchema, Version};

pub struct Layout {
    table: Arc<TableSchema>,
    arrow: SchemaRef,
    /// Every name that a column goes by; None for one that is left out.
    places: HashMap<String, Option<usize>>,
}

impl Layout {
    pub fn new(table: Arc<TableSchema>) -> Self {
        let mut places: HashMap<_, _> = table.left_out.iter().map(|name| (name.clone(), None)).collect();
        for (at, column) in table.columns.iter().enumerate() {
            places.extend(column.aliases.iter().chain([&column.name]).map(|name| (name.clone(), Some(at))));
        }
        Self { arrow: table.arrow(), table, places }
    }
}

pub struct Rows<'n> {
    layout: &'n Layout,
    columns: Vec<Builder>,
    ops: Vec<Op>,
    /// For each column, where it is in the image at hand.
    found: Vec<Option<usize>>,
    rescued: String,
}

impl<'n> Rows<'n> {
    pub fn new(layout: &'n Layout, rows: usize) -> Self {
        Self {
            layout,
            columns: layout
                .arrow
                .fields()
                .iter()
                .map(|field| Builder::new(field.data_type(), rows))
                .collect(),
            ops: Vec::with_capacity(rows),
            found: vec![None; layout.table.columns.len()],
            rescued: String::new(),
        }
    }

    /// Adds nothing if the key is bad.
    pub fn push(
        &mut self,
        op: Op,
        version: Version,
        image: &[Field],
        out: &mut Parsed,
    ) -> Result<(), String> {
        let table = &*self.layout.table;
        self.rescued.clear();
        self.found.fill(None);
        let mut rescues = 0;
        for (at, field) in image.iter().enumerate() {
            let in_order = table.columns.get(at).is_some_and(|column| column.name == field.0);
            match if in_order { Some(Some(at)) } else { self.layout.places.get(&*field.0).copied() } {
                Some(Some(column)) if self.found[column].is_none() => self.found[column] = Some(at),
                Some(None) => {}
                known => {
                    if known.is_none() && out.unknown.len() < 100 {
                        out.unknown.insert((table.name.clone(), Some(field.0.to_string())));
                    }
                    if !table.has_column_list && !field.1.is_null() && op != Op::Delete {
                        rescues += rescue(&mut self.rescued, &field.0, field.1.raw);
                    }
                }
            }
        }
        let value = |column: usize| self.found[column].map(|at| image[at].1).unwrap_or_default();
        for &at in &table.key {
            let (column, name) = (&table.columns[at], &table.name);
            match convert(column.kind, value(at)) {
                Ok(Cell::Null) => {
                    return Err(format!(
                        "key column {} of {name} is missing or null; if it was renamed, set `renamed` under [table.\"{name}\"]",
                        column.name
                    ));
                }
                Ok(_) => {}
                Err(_) => {
                    return Err(format!(
                        "key column {} of {name} is no {} that can be stored",
                        column.name, column.sql_type
                    ));
                }
            }
        }
        for (at, (column, builder)) in table.columns.iter().zip(&mut self.columns).enumerate() {
            let converted = convert(column.kind, value(at));
            if converted.is_err() {
                rescues += rescue(&mut self.rescued, &column.sink_name, value(at).raw);
            }
            let (Ok(cell) | Err(cell)) = &converted;
            builder.push(cell);
        }
        self.columns[table.version_at()].push(&Cell::Int(version.0));
        self.rescued.push('}');
        self.columns[table.rescued_at()].push(&if rescues > 0 {
            Cell::Text(self.rescued.as_str().into())
        } else {
            Cell::Null
        });
        self.ops.push(op);
        out.rescued += rescues;
        Ok(())
    }

    /// The table's own columns.
    pub fn into_columns(self) -> Vec<ArrayRef> {
        self.columns.into_iter().take(self.layout.table.columns.len()).map(Builder::finish).collect()
    }

    pub fn finish(self, origin: Origin, seed: KeySeed) -> Changes {
        let columns: Vec<_> = self.columns.into_iter().map(Builder::finish).collect();
        let keys = seed.keys(self.layout.table.key.iter().map(|&at| &columns[at]));
        let rows = RecordBatch::try_new(self.layout.arrow.clone(), columns).expect("built from this layout");
        Changes { table: self.layout.table.id, origin, keys, ops: self.ops, rows }
    }
}

#[cold]
fn rescue(object: &mut String, name: &str, wire_text: &str) -> u64 {
    let opening = if object.is_empty() { '{' } else { ',' };
    object.push_str(&format!("{opening}{}:{wire_text}", serde_json::Value::from(name)));
    1
}

enum Builder {
    Int(Int32Builder),
    Long(Int64Builder),
    Date(Date32Builder),
    Timestamp(TimestampMicrosecondBuilder),
    Float(Float32Builder),
    Double(Float64Builder),
    Decimal(Decimal128Builder),
    Bool(BooleanBuilder),
    Bytes(LargeBinaryBuilder),
    Text(StringBuilder),
}

/// Runs the same expression on whichever builder it is.
macro_rules! on_builder {
    ($value:expr, $b:ident => $body:expr) => {
        match $value {
            Builder::Int($b) => $body,
            Builder::Long($b) => $body,
            Builder::Date($b) => $body,
            Builder::Timestamp($b) => $body,
            Builder::Float($b) => $body,
            Builder::Double($b) => $body,
            Builder::Decimal($b) => $body,
            Builder::Bool($b) => $body,
            Builder::Bytes($b) => $body,
            Builder::Text($b) => $body,
        }
    };
}

impl Builder {
    fn new(data_type: &DataType, rows: usize) -> Self {
        let exact = data_type.clone();
        match data_type {
            DataType::Int32 => Self::Int(Int32Builder::with_capacity(rows)),
            DataType::Int64 => Self::Long(Int64Builder::with_capacity(rows)),
            DataType::Date32 => Self::Date(Date32Builder::with_capacity(rows)),
            DataType::Timestamp(..) => {
                Self::Timestamp(TimestampMicrosecondBuilder::with_capacity(rows).with_data_type(exact))
            }
            DataType::Float32 => Self::Float(Float32Builder::with_capacity(rows)),
            DataType::Float64 => Self::Double(Float64Builder::with_capacity(rows)),
            DataType::Decimal128(..) => {
                Self::Decimal(Decimal128Builder::with_capacity(rows).with_data_type(exact))
            }
            DataType::Boolean => Self::Bool(BooleanBuilder::with_capacity(rows)),
            DataType::LargeBinary => Self::Bytes(LargeBinaryBuilder::with_capacity(rows, 0)),
            _ => Self::Text(StringBuilder::with_capacity(rows, 0)),
        }
    }

    #[inline(always)]
    fn push(&mut self, cell: &Cell) {
        match (self, cell) {
            (Self::Int(b), Cell::Int(v)) => b.append_value(*v as i32),
            (Self::Date(b), Cell::Int(v)) => b.append_value(*v as i32),
            (Self::Long(b), Cell::Int(v)) => b.append_value(*v),
            (Self::Timestamp(b), Cell::Int(v)) => b.append_value(*v),
            (Self::Float(b), Cell::Float(v)) => b.append_value(*v),
            (Self::Double(b), Cell::Double(v)) => b.append_value(*v),
            (Self::Decimal(b), Cell::Decimal(v)) => b.append_value(*v),
            (Self::Bool(b), Cell::Bool(v)) => b.append_value(*v),
            (Self::Bytes(b), Cell::Bytes(v)) => b.append_value(v),
            (Self::Text(b), Cell::Text(v)) => b.append_value(v),
            (builder, Cell::Null) => on_builder!(builder, b => b.append_null()),
            _ => unreachable!("a value is converted for its column's kind"),
        }
    }

    fn finish(mut self) -> ArrayRef {
        let mut array: ArrayRef = on_builder!(&mut self, b => Arc::new(b.finish()));
        array.shrink_to_fit();
        array
    }
}
