//! Which field of a row image is which column, and whether the image passes its table's filter.

use std::{collections::HashMap, sync::Arc};

use arrow_schema::SchemaRef;

use super::{
    hashing::as_marked,
    json::{Field, Value},
    values::convert,
};
use crate::model::{Cell, Column, Filter, Kind, Scalar, TableSchema, Version};

/// The last field of an image in a dead letter: the id of a filter that the whole row has passed, or empty.
pub const PASSED: &str = "_cdc_passed";

pub struct Layout {
    pub table: Arc<TableSchema>,
    pub arrow: SchemaRef,
    /// As [`TableSchema::source_columns`].
    pub columns: Vec<Column>,
    /// Every name that a column goes by.
    places: HashMap<String, Place>,
    /// No later record has a value that is in doubt for being a newcomer's.
    pub newcomers_until: Version,
}

#[derive(Clone, Copy)]
pub struct Place {
    /// None for one that is not read, or dropped.
    pub column: Option<usize>,
    /// A later record cannot mean this column by the name.
    until: Version,
}

impl Place {
    fn lasting(column: Option<usize>) -> Self {
        Self { column, until: Version(i64::MAX) }
    }
}

impl Layout {
    pub fn new(table: Arc<TableSchema>) -> Self {
        let columns = table.source_columns();
        let mut places = HashMap::from([(PASSED.to_owned(), Place::lasting(None))]);
        for former in &table.identity.former_names {
            let column = columns.iter().position(|column| column.number == former.number);
            if table.identity.is_live {
                places.insert(former.name.clone(), Place { column, until: former.until });
            } else if column.is_some() {
                // A file does not say when its statements were run.
                places.insert(former.name.clone(), Place::lasting(column));
            }
        }
        places.extend(table.left_out.iter().map(|name| (name.clone(), Place::lasting(None))));
        for (at, column) in columns.iter().enumerate() {
            let names = column.aliases.iter().chain([&column.name]);
            places.extend(names.map(|name| (name.clone(), Place::lasting(Some(at)))));
        }
        let newcomers_until = table.identity.newcomers.iter().map(|newcomers| newcomers.until).max();
        Self {
            arrow: table.arrow(),
            table,
            columns,
            places,
            newcomers_until: newcomers_until.unwrap_or(Version(i64::MIN)),
        }
    }

    /// None if no column had the name at that time.
    pub fn place(&self, name: &str, version: Version) -> Option<&Place> {
        self.places.get(name).filter(|place| version <= place.until)
    }

    pub fn knows_all(&self, image: &[Field], version: Version) -> bool {
        image.iter().all(|(name, _)| self.place(name, version).is_some())
    }

    /// For each column, where it is in the image.
    pub fn find_all(&self, image: &[Field], version: Version) -> Vec<Option<usize>> {
        let is_named =
            |column: usize, name: &str| self.place(name, version).is_some_and(|it| it.column == Some(column));
        (0..self.columns.len()).map(|at| image.iter().position(|(name, _)| is_named(at, name))).collect()
    }

    /// `found` is as from [`Self::find_all`]. The error is why the image cannot be judged.
    pub fn passes(
        &self,
        filter: &Filter,
        image: &[Field],
        found: &[Option<usize>],
        version: Version,
    ) -> Result<bool, String> {
        let value = |column: usize| found[column].map(|at| image[at].1).unwrap_or_default();
        let passed = image.last().filter(|(name, _)| name == PASSED).and_then(|(_, id)| id.text());
        if passed.as_deref() == Some(&filter.id) {
            return Ok(true);
        }
        for &at in &filter.columns {
            let (column, table) = (&self.columns[at].name, &self.table.name);
            // Taken for null, a renamed column would delete every row that changes.
            if found[at].is_none() && !self.knows_all(image, version) {
                return Err(format!(
                    "the record lacks {column}, which `where` needs, and has a column that the schema lacks; if it was \
                     renamed, set `renamed` under [table.\"{table}\"]"
                ));
            }
            if as_marked(value(at)).is_some() || (passed.is_some() && found[at].is_none()) {
                return Err(format!(
                    "this dead letter no longer has {column}, which `where` of {table} needs"
                ));
            }
        }
        Ok(filter.condition.judge(&|at| scalar(self.columns[at].kind, value(at))) == Some(true))
    }
}

/// None if the value is not of this kind. Unlike a cell, it can be all that the source's type can.
pub fn scalar(kind: Kind, value: Value) -> Option<Scalar> {
    if value.is_null() {
        return Some(Scalar::Null);
    }
    match (kind, convert(kind, value)) {
        (Kind::Decimal { .. } | Kind::WideNumeric { .. }, _) => Scalar::numeric(&value.numeral()?),
        (Kind::Date | Kind::Timestamp | Kind::Timestamptz, Err(Cell::Int(clamped))) => {
            Some(Scalar::Int(if clamped > 0 { i64::MAX } else { i64::MIN }))
        }
        (Kind::Date | Kind::Timestamp | Kind::Timestamptz, Err(_)) | (Kind::Time, _) => {
            value.raw.parse().ok().map(Scalar::Int)
        }
        (_, Ok(Cell::Int(number))) => Some(Scalar::Int(number)),
        (_, Ok(Cell::Bool(truth))) => Some(Scalar::Int(truth.into())),
        (_, Ok(Cell::Float(number))) => Some(Scalar::Float(number.into())),
        (_, Ok(Cell::Double(number))) => Some(Scalar::Float(number)),
        (_, Ok(Cell::Text(text))) => Some(Scalar::Text(text)),
        (_, Ok(Cell::Bytes(bytes))) => Some(Scalar::Bytes(bytes)),
        (_, Ok(Cell::Null | Cell::Decimal(_)) | Err(_)) => None,
    }
}
