//! One typed value, and a view that reads such values out of an Arrow column.

use std::borrow::Cow;

use arrow_array::{
    Array, BooleanArray, LargeBinaryArray, StringArray, StringViewArray,
    cast::AsArray,
    types::{
        Date32Type, Decimal128Type, Float32Type, Float64Type, Int32Type, Int64Type, TimestampMicrosecondType,
    },
};
use arrow_buffer::NullBuffer;
use arrow_schema::DataType;

#[derive(Clone, Debug, PartialEq)]
pub enum Cell<'a> {
    Null,
    /// Also days and microseconds.
    Int(i64),
    Float(f32),
    Double(f64),
    /// Unscaled.
    Decimal(i128),
    Bool(bool),
    Bytes(Cow<'a, [u8]>),
    Text(Cow<'a, str>),
}

impl Cell<'_> {
    /// Appends bytes that are equal exactly when PostgreSQL would call the values equal, and
    /// that cannot run into a neighbour's.
    #[inline(always)]
    pub fn encode(&self, out: &mut Vec<u8>) {
        let mut put = |tag: u32, bytes: &[u8]| {
            out.extend_from_slice(&tag.to_le_bytes());
            out.extend_from_slice(bytes);
        };
        let float = |v: f64| if v.is_nan() { f64::NAN } else { v + 0.0 }.to_le_bytes();
        match self {
            Cell::Null => put(u32::MAX, &[]),
            Cell::Int(v) => put(8, &v.to_le_bytes()),
            Cell::Float(v) => put(8, &float(f64::from(*v))),
            Cell::Double(v) => put(8, &float(*v)),
            Cell::Decimal(v) => put(16, &v.to_le_bytes()),
            Cell::Bool(v) => put(1, &[u8::from(*v)]),
            Cell::Bytes(v) => put(v.len() as u32, v),
            Cell::Text(v) => put(v.len() as u32, v.as_bytes()),
        }
    }
}

pub fn decimal_text(unscaled: i128, scale: u8) -> String {
    let digits = format!("{:0width$}", unscaled.unsigned_abs(), width = usize::from(scale) + 1);
    let (whole, fraction) = digits.split_at(digits.len() - usize::from(scale));
    format!("{}{whole}{}{fraction}", if unscaled < 0 { "-" } else { "" }, if scale > 0 { "." } else { "" })
}

/// JSON has no numbers for these three, so DSQL sends them as text.
pub fn float_json<F: Into<f64> + Copy + std::fmt::Debug>(number: F) -> String {
    match number.into() {
        f64::INFINITY => "\"Infinity\"".into(),
        f64::NEG_INFINITY => "\"-Infinity\"".into(),
        wide if wide.is_nan() => "\"NaN\"".into(),
        _ => format!("{number:?}"),
    }
}

/// A column of one of the types in [`super::Kind::data_type`], or of text views.
pub struct Cells<'a> {
    values: Values<'a>,
    nulls: Option<&'a NullBuffer>,
}

enum Values<'a> {
    Int(&'a [i32]),
    Long(&'a [i64]),
    Float(&'a [f32]),
    Double(&'a [f64]),
    Decimal(&'a [i128]),
    Bool(&'a BooleanArray),
    Bytes(&'a LargeBinaryArray),
    Text(&'a StringArray),
    TextView(&'a StringViewArray),
}

impl<'a> Cells<'a> {
    pub fn of(array: &'a dyn Array) -> Self {
        let values = match array.data_type() {
            DataType::Int32 => Values::Int(array.as_primitive::<Int32Type>().values()),
            DataType::Date32 => Values::Int(array.as_primitive::<Date32Type>().values()),
            DataType::Int64 => Values::Long(array.as_primitive::<Int64Type>().values()),
            DataType::Timestamp(..) => {
                Values::Long(array.as_primitive::<TimestampMicrosecondType>().values())
            }
            DataType::Float32 => Values::Float(array.as_primitive::<Float32Type>().values()),
            DataType::Float64 => Values::Double(array.as_primitive::<Float64Type>().values()),
            DataType::Decimal128(..) => Values::Decimal(array.as_primitive::<Decimal128Type>().values()),
            DataType::Boolean => Values::Bool(array.as_boolean()),
            DataType::LargeBinary => Values::Bytes(array.as_binary()),
            DataType::Utf8View => Values::TextView(array.as_string_view()),
            _ => Values::Text(array.as_string()),
        };
        Self { values, nulls: array.nulls() }
    }

    pub fn all(rows: &'a arrow_array::RecordBatch) -> Vec<Self> {
        rows.columns().iter().map(|column| Self::of(column)).collect()
    }

    #[inline(always)]
    pub fn get(&self, row: usize) -> Cell<'a> {
        if self.nulls.is_some_and(|nulls| nulls.is_null(row)) {
            return Cell::Null;
        }
        match self.values {
            Values::Int(v) => Cell::Int(v[row].into()),
            Values::Long(v) => Cell::Int(v[row]),
            Values::Float(v) => Cell::Float(v[row]),
            Values::Double(v) => Cell::Double(v[row]),
            Values::Decimal(v) => Cell::Decimal(v[row]),
            Values::Bool(v) => Cell::Bool(v.value(row)),
            Values::Bytes(v) => Cell::Bytes(v.value(row).into()),
            Values::Text(v) => Cell::Text(v.value(row).into()),
            Values::TextView(v) => Cell::Text(v.value(row).into()),
        }
    }
}
