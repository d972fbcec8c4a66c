//! Collects row images of one table into Arrow columns.

use arrow_array::{ArrayRef, RecordBatch, builder::StringBuilder};

use super::{
    Misfit, Parsed,
    builder::Builder,
    envelope::Ids,
    hashing::{as_marked, hash_value},
    json::{Field, Shape, Value, is_same_name},
    layout::{Layout, scalar},
    values::{convert, is_of_another_type},
};
use crate::model::{Cell, Changes, Filter, HashKey, KeySeed, Kind, Op, Origin, Version};

pub struct Rows<'n> {
    layout: &'n Layout,
    columns: Vec<Builder>,
    ops: Vec<Op>,
    /// For each column, where it is in the image at hand.
    found: Vec<Option<usize>>,
    rescued: String,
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
            columns: layout
                .arrow
                .fields()
                .iter()
                .map(|field| Builder::new(field.data_type(), rows))
                .collect(),
            ops: Vec::with_capacity(rows),
            found: vec![None; layout.columns.len()],
            rescued: String::new(),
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
        self.rescued.clear();
        let mut rescues = 0;
        self.found.fill(None);
        let columns = self.layout.columns.iter().zip(image);
        let in_order = columns.take_while(|(column, field)| is_same_name(&column.name, &field.0)).count();
        self.found.iter_mut().zip(0..in_order).for_each(|(found, at)| *found = Some(at));
        for (at, field) in image.iter().enumerate().skip(in_order) {
            let is_in_place = self.layout.columns.get(at).is_some_and(|column| column.name == field.0);
            let place = match is_in_place {
                true => Some(Some(at)),
                false => self.layout.place(&field.0, version).map(|place| place.column),
            };
            let (name, value) = match place {
                Some(None) => continue,
                Some(Some(column)) => match self.found[column] {
                    None => {
                        self.found[column] = Some(at);
                        continue;
                    }
                    // Of two names for one column, its present one counts.
                    Some(earlier)
                        if self.layout.columns[column].name == field.0 && image[earlier].0 != field.0 =>
                    {
                        self.found[column] = Some(at);
                        &image[earlier]
                    }
                    Some(_) => field,
                },
                None => field,
            };
            out.misfits.note(&table.name, Misfit::Column(name.to_string()), version);
            if !table.has_column_list && !value.is_null() && op != Op::Delete {
                rescues += rescue(&mut self.rescued, name, value.raw);
            }
        }
        if version <= self.layout.newcomers_until {
            self.note_newcomers(version, image, out);
        }
        let value = |column: usize| *self.found[column].map_or(&Value::NULL, |at| &image[at].1);
        for &at in &table.key {
            let (column, name) = (&table.columns[at], &table.name);
            if matches!((column.kind, value(at).shape), (Kind::Uuid | Kind::Text, Shape::String)) {
                continue;
            }
            let converted = convert(column.kind, value(at));
            if matches!(converted, Ok(Cell::Null) | Err(_)) {
                out.misfits.note(name, Misfit::Key, version);
            }
            match converted {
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
        if let Some(filter) = table.privacy.filter.as_ref().filter(|_| op != Op::Delete)
            && !self.passes(filter, image, version, out)?
        {
            if !table.has_key() {
                out.excluded += 1;
                return Ok(());
            }
            op = Op::Delete;
            rescues = 0;
            self.rescued.clear();
            self.found
                .iter_mut()
                .enumerate()
                .filter(|(at, _)| !table.key.contains(at))
                .for_each(|(_, at)| *at = None);
        }
        let value = |column: usize| *self.found[column].map_or(&Value::NULL, |at| &image[at].1);
        let hash_key = table.privacy.hash_key.as_ref();
        if let Some(key) = hash_key {
            self.refuse_other_keys(key, image)?;
        }
        for (at, (column, builder)) in table.columns.iter().zip(&mut self.columns).enumerate() {
            if let Some((source, key)) = column.hashed.as_ref().zip(hash_key) {
                with_hash(key, source.kind, value(at), |cell| builder.push(cell));
                continue;
            }
            if !builder.push_value(column.kind, value(at)) {
                rescues += rescue(&mut self.rescued, &column.sink_name, value(at).raw);
                if is_of_another_type(column.kind, value(at)) {
                    out.misfits.note(&table.name, Misfit::Value(column.name.clone()), version);
                }
            }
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
        if !self.labels.is_empty() {
            self.label(op, image, ids);
        }
        Ok(())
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
        self.columns.into_iter().take(self.layout.table.columns.len()).map(Builder::finish).collect()
    }

    pub fn finish(self, origin: Origin, seed: KeySeed) -> Changes {
        let columns: Vec<_> = self.columns.into_iter().map(Builder::finish).collect();
        let labels: Vec<_> = self.labels.into_iter().map(|label| Builder::Text(label).finish()).collect();
        let table = &self.layout.table;
        let rows = RecordBatch::try_new(self.layout.arrow.clone(), columns).expect("built from this layout");
        let keys = if table.has_key() { table.keys_of(&rows, seed) } else { seed.keys(&labels) };
        Changes { table: table.id, origin, keys, ops: self.ops, rows, labels }
    }
}

/// Calls `take` with the value's hash, which a dead letter has in its place already.
fn with_hash(key: &HashKey, kind: Kind, value: Value, take: impl FnOnce(&Cell)) {
    if let Some((hash, _)) = as_marked(value) {
        return take(&Cell::Text(hash));
    }
    match hash_value(key, kind, value) {
        Some(hash) => take(&Cell::Text(hash.as_str().into())),
        None => take(&Cell::Null),
    }
}

#[cold]
fn rescue(object: &mut String, name: &str, wire_text: &str) -> u64 {
    let opening = if object.is_empty() { '{' } else { ',' };
    object.push_str(&format!("{opening}{}:{wire_text}", serde_json::Value::from(name)));
    1
}
