//! One Arrow column under construction, of any type that a source column maps to.

use std::sync::Arc;

use arrow_array::{
    Array, ArrayRef,
    builder::{
        BooleanBuilder, Date32Builder, Decimal128Builder, Float32Builder, Float64Builder, Int32Builder,
        Int64Builder, LargeBinaryBuilder, StringBuilder, TimestampMicrosecondBuilder,
    },
};
use arrow_schema::DataType;

use super::{json::Value, values::convert};
use crate::model::{Cell, Kind};

pub enum Builder {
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
    pub fn new(kind: Kind, rows: usize) -> Self {
        let exact = kind.data_type();
        // Growing would copy the text several times.
        let text_bytes = rows * if kind == Kind::Uuid { uuid::fmt::Hyphenated::LENGTH } else { 16 };
        match exact {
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
            _ => Self::Text(StringBuilder::with_capacity(rows, text_bytes)),
        }
    }

    /// Returns false if the column cannot hold the value, and has got a stand-in.
    #[inline(always)]
    pub fn push_value(&mut self, kind: Kind, value: Value) -> bool {
        // For a constant kind, the compiler goes from text to column without making a cell.
        match kind {
            Kind::Int => self.push_as(Kind::Int, value),
            Kind::Long => self.push_as(Kind::Long, value),
            Kind::Text => self.push_as(Kind::Text, value),
            Kind::Uuid => self.push_as(Kind::Uuid, value),
            Kind::Timestamp | Kind::Timestamptz => self.push_as(Kind::Timestamp, value),
            Kind::Decimal { precision, scale } => self.push_as(Kind::Decimal { precision, scale }, value),
            _ => self.push_as_any(kind, value),
        }
    }

    #[inline(never)]
    fn push_as_any(&mut self, kind: Kind, value: Value) -> bool {
        self.push_as(kind, value)
    }

    #[inline(always)]
    fn push_as(&mut self, kind: Kind, value: Value) -> bool {
        match convert(kind, value) {
            Ok(cell) => {
                self.push(cell);
                true
            }
            Err(stand_in) => {
                self.push_stand_in(stand_in);
                false
            }
        }
    }

    #[cold]
    fn push_stand_in(&mut self, cell: Cell) {
        self.push(cell);
    }

    #[inline(always)]
    pub fn push(&mut self, cell: Cell) {
        match (self, cell) {
            (Self::Int(b), Cell::Int(v)) => b.append_value(v as i32),
            (Self::Date(b), Cell::Int(v)) => b.append_value(v as i32),
            (Self::Long(b), Cell::Int(v)) => b.append_value(v),
            (Self::Timestamp(b), Cell::Int(v)) => b.append_value(v),
            (Self::Float(b), Cell::Float(v)) => b.append_value(v),
            (Self::Double(b), Cell::Double(v)) => b.append_value(v),
            (Self::Decimal(b), Cell::Decimal(v)) => b.append_value(v),
            (Self::Bool(b), Cell::Bool(v)) => b.append_value(v),
            (Self::Bytes(b), Cell::Bytes(v)) => b.append_value(v),
            (Self::Text(b), Cell::Text(v)) => b.append_value(v),
            (builder, Cell::Null) => on_builder!(builder, b => b.append_null()),
            _ => unreachable!("a value is converted for its column's kind"),
        }
    }

    pub fn finish(mut self) -> ArrayRef {
        let mut array: ArrayRef = on_builder!(&mut self, b => Arc::new(b.finish()));
        array.shrink_to_fit();
        array
    }
}
