//! Collects row images of one table into Arrow columns.

use std::sync::Arc;

use arrow_array::{ArrayRef, Int64Array, RecordBatch, builder::StringBuilder};

use super::{
    Misfit, Parsed,
    builder::Builder,
    envelope::Ids,
    hashing::{as_marked, hash_value},
    json::{Field, Shape, Value, is_same_name},
    layout::{Layout, scalar},
    rescued::Rescued,
    values::{convert, is_of_another_type},
};
use crate::model::{Cell, Changes, Column, Filter, HashKey, KeySeed, Kind, Op, Origin, Version};

pub struct Rows<'n> {
    layout: &'n Layout,
    columns: Vec<Builder>,
    ops: Vec<Op>,
    versions: Vec<i64>,
    /// For each column, where it is in the image at hand.
    found: Vec<Option<usize>>,
    rescued: Rescued,
    /// As [`Changes::labels`].
    labels: Vec<StringBuilder>,
}

impl<'n> Rows<'n> {
    pub fn new(layout: &'n Layout, rows: usize) -> Self {
        let table = &layout.table;
        let labels = table.history.as_ref().map_or(0, |_| if table.has_key() { 1 } else { 2 });
        Self {
            labels: (0..labels).map(|_| StringBuilder::with_capacity(rows, 26 * rows)).collect(),
            layout,
            columns: table.columns.iter().map(|column| Builder::new(column.kind, rows)).collect(),
            ops: Vec::with_capacity(rows),
            versions: Vec::with_capacity(rows),
            found: vec![None; layout.columns.len()],
            rescued: Rescued::new(rows),
        }
    }

    /// Adds nothing if the key is bad. A row that fails the filter is added as a delete.
    pub fn push(
        &mut self,
        mut op: Op,
        version: Version,
        image: &[Field],
        ids: Ids,
        out: &mut Parsed,
    ) -> Result<(), String> {
        let table = &*self.layout.table;
        self.rescued.begin_row();
        self.find_columns(op, version, image, out);
        if version <= self.layout.newcomers_until {
            self.note_newcomers(version, image, out);
        }
        for &at in &table.key {
            let (column, value) = (&table.columns[at], value_at(self.found[at], image));
            if !matches!((column.kind, value.shape), (Kind::Uuid | Kind::Text, Shape::String)) {
                self.check_key(column, value, version, out)?;
            }
        }
        if let Some(filter) = table.privacy.filter.as_ref().filter(|_| op != Op::Delete)
            && !self.passes(filter, image, version, out)?
        {
            if !table.has_key() {
                out.excluded += 1;
                return Ok(());
            }
            op = Op::Delete;
            self.keep_only_the_key();
        }
        if let Some(key) = &table.privacy.hash_key {
            self.refuse_other_keys(key, image)?;
        }
        self.push_values(version, image, out);
        out.rescued += self.rescued.end_row(self.ops.len());
        self.versions.push(version.0);
        self.ops.push(op);
        if !self.labels.is_empty() {
            self.label(op, image, ids);
        }
        Ok(())
    }

    fn find_columns(&mut self, op: Op, version: Version, image: &[Field], out: &mut Parsed) {
        let mut in_order = 0;
        for ((column, field), found) in self.layout.columns.iter().zip(image).zip(&mut self.found) {
            if !is_same_name(&column.name, &field.0) {
                break;
            }
            *found = Some(in_order);
            in_order += 1;
        }
        self.found[in_order..].fill(None);
        for at in in_order..image.len() {
            let Some((name, value)) = self.place(at, version, image) else { continue };
            let table = &self.layout.table;
            out.misfits.note(&table.name, Misfit::Column(name.to_string()), version);
            if !table.has_column_list && !value.is_null() && op != Op::Delete {
                self.rescued.add(name, value.raw);
            }
        }
    }

    /// Looks for the column of the image's field `at`. Returns a field that this leaves without one.
    #[inline(never)]
    fn place<'i, 'a>(
        &mut self,
        at: usize,
        version: Version,
        image: &'i [Field<'a>],
    ) -> Option<&'i Field<'a>> {
        let field = &image[at];
        let is_in_place = self.layout.columns.get(at).is_some_and(|column| column.name == field.0);
        let column = if is_in_place {
            at
        } else {
            let Some(place) = self.layout.place(&field.0, version) else { return Some(field) };
            place.column?
        };
        match self.found[column] {
            None => {
                self.found[column] = Some(at);
                None
            }
            // Of two names for one column, its present one counts.
            Some(earlier) if self.layout.columns[column].name == field.0 && image[earlier].0 != field.0 => {
                self.found[column] = Some(at);
                Some(&image[earlier])
            }
            Some(_) => Some(field),
        }
    }

    #[inline(never)]
    fn check_key(
        &self,
        column: &Column,
        value: Value,
        version: Version,
        out: &mut Parsed,
    ) -> Result<(), String> {
        let name = &self.layout.table.name;
        let problem = match convert(column.kind, value) {
            Ok(Cell::Null) => {
                format!("is missing or null; if it was renamed, set `renamed` under [table.\"{name}\"]")
            }
            Ok(_) => return Ok(()),
            Err(_) => format!("is no {} that can be stored", column.sql_type),
        };
        out.misfits.note(name, Misfit::Key, version);
        Err(format!("key column {} of {name} {problem}", column.name))
    }

    fn keep_only_the_key(&mut self) {
        self.rescued.begin_row();
        for (at, found) in self.found.iter_mut().enumerate() {
            found.take_if(|_| !self.layout.table.key.contains(&at));
        }
    }

    fn push_values(&mut self, version: Version, image: &[Field], out: &mut Parsed) {
        let table = &*self.layout.table;
        for ((column, builder), found) in table.columns.iter().zip(&mut self.columns).zip(&self.found) {
            let value = value_at(*found, image);
            if let Some(key) = &table.privacy.hash_key
                && let Some(source) = &column.hashed
            {
                with_hash(key, source.kind, value, |cell| builder.push(cell));
            } else if !builder.push_value(column.kind, value) {
                self.rescued.add(&column.sink_name, value.raw);
                if is_of_another_type(column.kind, value) {
                    out.misfits.note(&table.name, Misfit::Value(column.name.clone()), version);
                }
            }
        }
    }

    fn passes(
        &self,
        filter: &Filter,
        image: &[Field],
        version: Version,
        out: &mut Parsed,
    ) -> Result<bool, String> {
        let passes = self.layout.passes(filter, image, &self.found, version)?;
        // Nothing else would show that such a value is taking rows away.
        for &at in filter.columns.iter().filter(|_| !passes) {
            let column = &self.layout.columns[at];
            if self.found[at].is_some_and(|found| scalar(column.kind, image[found].1).is_none()) {
                out.misfits.note(&self.layout.table.name, Misfit::Value(column.name.clone()), version);
            }
        }
        Ok(passes)
    }

    fn refuse_other_keys(&self, key: &HashKey, image: &[Field]) -> Result<(), String> {
        let table = &self.layout.table;
        for (column, found) in table.columns.iter().zip(&self.found).filter(|(it, _)| it.hashed.is_some()) {
            if found.and_then(|at| as_marked(image[at].1)).is_some_and(|(_, id)| id != key.id()) {
                return Err(format!(
                    "column {} of {} was hashed with another privacy.hash_key",
                    column.name, table.name
                ));
            }
        }
        Ok(())
    }

    fn label(&mut self, op: Op, image: &[Field], ids: Ids) {
        if !self.layout.table.has_key() {
            let record = ids.record.numeral().unwrap_or_else(|| self.stand_in_id(op, image).into());
            self.labels[0].append_value(record);
        }
        self.labels.last_mut().expect("it has labels").append_option(ids.transaction.numeral());
    }

    /// For a version 1.0 record, which has no id. It is stored, so it must outlast renames and new columns.
    fn stand_in_id(&self, op: Op, image: &[Field]) -> String {
        let mut bytes = vec![op as u8];
        let table = &self.layout.table;
        for (column, found) in table.columns.iter().zip(&self.found) {
            let Some(value) = found.map(|at| image[at].1).filter(|value| !value.is_null()) else { continue };
            match column.hashed.as_ref().zip(table.privacy.hash_key.as_ref()) {
                Some((source, key)) => with_hash(key, source.kind, value, |cell| cell.encode(&mut bytes)),
                None => {
                    convert(column.kind, value).unwrap_or(Cell::Text(value.raw.into())).encode(&mut bytes)
                }
            }
            Cell::Int(column.number.0.into()).encode(&mut bytes);
        }
        let hash = KeySeed::default().hash(&bytes);
        format!("{:016x}{:016x}", hash.0, hash.1)
    }

    #[cold]
    fn note_newcomers(&self, version: Version, image: &[Field], out: &mut Parsed) {
        let table = &*self.layout.table;
        let newcomers = || table.identity.newcomers.iter().filter(|newcomers| version <= newcomers.until);
        for (column, found) in self.layout.columns.iter().zip(&self.found) {
            let has_value = found.is_some_and(|at| !image[at].1.is_null());
            if has_value && newcomers().any(|newcomers| column.number >= newcomers.first) {
                out.misfits.note(&table.name, Misfit::Column(column.name.clone()), version);
            }
        }
    }

    /// The table's own columns.
    pub fn into_columns(self) -> Vec<ArrayRef> {
        self.columns.into_iter().map(Builder::finish).collect()
    }

    pub fn finish(mut self, origin: Origin, seed: KeySeed) -> Changes {
        let mut columns: Vec<_> = self.columns.into_iter().map(Builder::finish).collect();
        self.versions.shrink_to_fit();
        columns.push(Arc::new(Int64Array::from(self.versions)));
        columns.push(self.rescued.finish(self.ops.len()));
        let labels: Vec<_> = self.labels.into_iter().map(|label| Builder::Text(label).finish()).collect();
        let table = &self.layout.table;
        let rows = RecordBatch::try_new(self.layout.arrow.clone(), columns).expect("built from this layout");
        let keys = if table.has_key() { table.keys_of(&rows, seed) } else { seed.keys(&labels) };
        Changes { table: table.id, origin, keys, ops: self.ops, rows, labels }
    }
}

#[inline(always)]
fn value_at<'a>(found: Option<usize>, image: &[Field<'a>]) -> Value<'a> {
    found.map_or(Value::NULL, |at| image[at].1)
}

/// Calls `take` with the value's hash, which a dead letter has in its place already.
fn with_hash(key: &HashKey, kind: Kind, value: Value, take: impl FnOnce(Cell)) {
    if let Some((hash, _)) = as_marked(value) {
        return take(Cell::Text(hash));
    }
    match hash_value(key, kind, value) {
        Some(hash) => take(Cell::Text(hash.as_str().into())),
        None => take(Cell::Null),
    }
}
