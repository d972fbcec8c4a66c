//! Reads a selection of a table's rows, passing over the files and row groups whose bounds rule it out.

use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};
use iceberg::spec::{DataFile, Datum, PrimitiveType, Schema};
use parquet::file::metadata::RowGroupMetaData;

use super::{
    files::Files,
    inventory::{Data, FileId, Inventory},
    layout::Layout,
    read::{self, Wanted},
    statistics,
};
use crate::{
    model::{Cell, Cells, TableSchema},
    sink::{RowStream, Selection, Sieve, Versions},
};

/// So many keys are in every file.
const MOST_KEYS: usize = 10_000;

/// What a selection demands of some fields.
#[derive(Default)]
pub struct Demands(Vec<(i32, PrimitiveType, Demand)>);

enum Demand {
    /// Sorted.
    OneOf(Vec<Datum>),
    AtMost(Datum),
}

impl Demand {
    fn admits(&self, lower: &Datum, upper: &Datum) -> bool {
        match self {
            Self::OneOf(values) => {
                values.get(values.partition_point(|value| value < lower)).is_some_and(|value| value <= upper)
            }
            Self::AtMost(most) => lower <= most,
        }
    }
}

impl Demands {
    /// `ids` are the fields behind [`TableSchema::arrow`].
    fn new(table: &TableSchema, schema: &Schema, ids: &[i32], selection: &Selection) -> Self {
        let mut demands = Vec::new();
        let versions = match &selection.versions {
            Versions::All => None,
            Versions::UpTo(until) => Some(Demand::AtMost(Datum::long(until.0))),
            Versions::Each(versions) => {
                let mut sorted = versions.clone();
                sorted.sort_unstable();
                Some(Demand::OneOf(sorted.into_iter().map(|version| Datum::long(version.0)).collect()))
            }
        };
        demands.extend(versions.map(|demand| (ids[table.version_at()], PrimitiveType::Long, demand)));
        for (&at, column) in table.key.iter().zip(selection.keys.iter().flatten()) {
            let kind = schema.field_by_id(ids[at]).and_then(|field| field.field_type.as_primitive_type());
            let Some(kind) = kind.filter(|_| column.len() <= MOST_KEYS) else { continue };
            let cells = Cells::of(column);
            let values: Option<Vec<_>> = (0..column.len()).map(|row| datum(kind, cells.get(row))).collect();
            if let Some(mut values) = values {
                values.sort_by(|a, b| a.partial_cmp(b).expect("they are of one type, and no floats"));
                demands.push((ids[at], kind.clone(), Demand::OneOf(values)));
            }
        }
        Self(demands)
    }

    fn admit_file(&self, file: &DataFile) -> bool {
        self.0.iter().all(|(id, kind, demand)| {
            let bounds = file.lower_bounds().get(id).zip(file.upper_bounds().get(id));
            bounds.is_none_or(|(lower, upper)| lower.data_type() != kind || demand.admits(lower, upper))
        })
    }

    pub fn admit_group(&self, group: &RowGroupMetaData) -> bool {
        self.0.iter().all(|(id, kind, demand)| {
            let chunk = group.columns().iter().find(|chunk| {
                let field = chunk.column_descr().self_type().get_basic_info();
                field.has_id() && field.id() == *id
            });
            let bounds = chunk.and_then(|chunk| statistics::bounds(chunk.statistics()?, kind));
            bounds.is_none_or(|(lower, upper)| demand.admits(&lower, &upper))
        })
    }
}

/// None for the types that keys seldom have.
fn datum(kind: &PrimitiveType, cell: Cell) -> Option<Datum> {
    Some(match (kind, cell) {
        (PrimitiveType::Int, Cell::Int(number)) => Datum::int(number as i32),
        (PrimitiveType::Long, Cell::Int(number)) => Datum::long(number),
        (PrimitiveType::Date, Cell::Int(days)) => Datum::date(days as i32),
        (PrimitiveType::Timestamp, Cell::Int(micros)) => Datum::timestamp_micros(micros),
        (PrimitiveType::Timestamptz, Cell::Int(micros)) => Datum::timestamptz_micros(micros),
        (PrimitiveType::String, Cell::Text(text)) => Datum::string(text),
        _ => return None,
    })
}

/// The files that may hold selected rows, and what to read of them.
#[derive(Clone)]
pub struct Search {
    pub data: Vec<(FileId, Arc<Data>)>,
    pub wanted: Wanted,
    sieve: Arc<Sieve>,
}

impl Search {
    pub fn new(table: &TableSchema, schema: &Schema, inventory: &Inventory, selection: &Selection) -> Self {
        let mut wanted = Layout::readable(table, schema);
        let demands = Demands::new(table, schema, &wanted.ids, selection);
        let admitted = inventory.data.iter().filter(|(_, data)| demands.admit_file(&data.entry.file));
        let data = admitted.map(|(id, data)| (*id, data.clone())).collect();
        if let Some(columns) = &selection.columns {
            let unwanted = wanted.ids.iter_mut().enumerate().filter(|(at, _)| !columns.contains(at));
            unwanted.for_each(|(_, id)| *id = read::NO_FIELD);
        }
        wanted.demands = Arc::new(demands);
        Self { data, wanted, sieve: Arc::new(Sieve::new(table, selection)) }
    }

    pub fn rows(self, files: Files) -> RowStream {
        let Self { data, wanted, sieve } = self;
        let groups = read::live_rows(files, data, wanted, move |live| Ok(sieve.pick(&live.rows)));
        let batches = groups.try_buffered(read::groups_at_once()).map_ok(|all| stream::iter(all).map(Ok));
        batches.try_flatten().boxed()
    }
}
