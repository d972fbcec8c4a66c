//! The column of values that no other could hold. Few rows have any, so the others cost nothing until the end.

use arrow_array::{
    ArrayRef,
    builder::{ArrayBuilder, StringBuilder},
};

use super::builder::Builder;

pub struct Rescued {
    /// Up to the last row that had any.
    column: StringBuilder,
    /// The fields of a JSON object, for the row at hand.
    fields: Vec<String>,
}

impl Rescued {
    pub fn new(rows: usize) -> Self {
        Self { column: StringBuilder::with_capacity(rows, 0), fields: Vec::new() }
    }

    /// Forgets what was added for a row that did not end.
    pub fn begin_row(&mut self) {
        self.fields.clear();
    }

    #[cold]
    pub fn add(&mut self, name: &str, wire_text: &str) {
        self.fields.push(format!("{}:{wire_text}", serde_json::Value::from(name)));
    }

    /// Returns how many values the row has.
    #[inline]
    pub fn end_row(&mut self, row: usize) -> u64 {
        if !self.fields.is_empty() {
            self.fill_to(row);
            self.column.append_value(format!("{{{}}}", self.fields.join(",")));
        }
        self.fields.len() as u64
    }

    pub fn finish(mut self, rows: usize) -> ArrayRef {
        self.fill_to(rows);
        Builder::Text(self.column).finish()
    }

    fn fill_to(&mut self, rows: usize) {
        self.column.append_nulls(rows - self.column.len());
    }
}
