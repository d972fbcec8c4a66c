//! The commit that makes an existing table ours, and gives it the columns, partitioning and order that are wanted.

use std::{collections::HashMap, sync::Arc};

use anyhow::{Result, bail, ensure};
use iceberg::spec::{FormatVersion, NestedField, Schema, TableMetadata, TableMetadataBuilder};

use super::{
    catalog::Loaded,
    layout::{DELETE_MODE, OWNER, can_identify, iceberg_type, own_columns},
    order, row_lineage,
    spec::{numbered, spec},
};
use crate::{
    model::{Deletes, Stop, TableSchema},
    sink::{
        Fit, Terms,
        fit::{Dialect, Existing, Provenance, Reshaping},
    },
};

/// Field ids in key order. Identifier fields have no order, and cannot be floats.
const KEY: &str = "dsql-mirror.key";
const PROVENANCE: &str = "dsql-mirror.source";
const FORMAT: &str = "dsql-mirror.format";
const THIS_FORMAT: u32 = 1;

const DIALECT: Dialect =
    Dialect { type_of: |column| iceberg_type(column).to_string(), fold: str::to_lowercase };

pub struct Evolution {
    /// The start of the commit.
    pub builder: TableMetadataBuilder,
    /// Field ids: the second takes the value of the first wherever it has none.
    pub merged: Vec<(i32, i32)>,
    /// Set if every file must be written anew: fields in the clear, each with the place of the column that gets its hashes.
    pub hashed: Option<Vec<(i32, usize)>>,
    pub fit: Fit,
}

pub fn owner(loaded: &Loaded) -> Option<&str> {
    loaded.metadata.properties().get(OWNER).map(String::as_str)
}

pub fn evolve(
    table: &TableSchema,
    loaded: &Loaded,
    mirror: &str,
    terms: &Terms,
    has_rows: bool,
) -> Result<Evolution> {
    let metadata = &*loaded.metadata;
    let mut existing = existing(table, metadata, has_rows)?;
    let mut plan = existing.fit(table, mirror, terms, DIALECT)?;
    let (mut schema, mut key) = reshaped(table, metadata, &plan)?;
    if partition_name_taken(metadata, &schema).is_some() && terms.may_discard {
        // The name must stay with its field, so a scan moves the values instead.
        existing.provenance.forget_numbers();
        plan = existing.fit(table, mirror, terms, DIALECT)?;
        plan.fit.needs_scan = true;
        plan.fit.discards.push("is partitioned by a column whose name has gone to another".into());
        (schema, key) = reshaped(table, metadata, &plan)?;
    }
    if let Some(name) = partition_name_taken(metadata, &schema) {
        bail!(refusal(
            table,
            &format!(
                "has had a partition named {name}, so no new column can be; `renamed` gives it another name"
            )
        ));
    }

    let fields = metadata.current_schema().as_struct().fields();
    if let Some((at, _)) = plan.hashed.iter().find(|(at, _)| is_referred_to(metadata, fields[*at].id)) {
        let name = &fields[*at].name;
        bail!(refusal(
            table,
            &format!("has been partitioned or sorted by {name}, so its values cannot all be hashed")
        ));
    }

    check_format(table, metadata, &schema)?;

    let mut builder = metadata.clone().into_builder(loaded.location.clone());
    let wanted = spec(table, &schema)?;
    let order = order::wanted(table, &schema)?;
    let current = metadata.current_schema();
    if schema.as_struct() != current.as_struct() {
        let clash = |error| {
            refusal(
                table,
                &format!("cannot take the new columns ({error}); `renamed` gives one another name"),
            )
        };
        builder = builder.add_current_schema(schema).map_err(clash)?;
    }
    // Without the setting, whatever partitioning the table has stays.
    let now =
        metadata.default_partition_spec().fields().iter().map(|field| (field.source_id, field.transform));
    let is_same = wanted.fields().iter().map(|field| (field.source_id, field.transform)).eq(now);
    if !table.partition_by.is_empty() && !is_same {
        builder = builder.add_default_partition_spec(numbered(&wanted, metadata)?)?;
    }
    // So does its order.
    if !order.is_unsorted() && order.fields != metadata.default_sort_order().fields {
        let last_added = TableMetadataBuilder::LAST_ADDED.into();
        builder = builder.add_sort_order(order)?.set_default_sort_order(last_added)?;
    }
    let key = key.iter().map(i32::to_string).collect::<Vec<_>>().join(",");
    let properties = [
        (OWNER, mirror.to_owned()),
        (KEY, key),
        (PROVENANCE, plan.provenance.to_json()),
        (FORMAT, THIS_FORMAT.to_string()),
    ];
    // So that another engine's `DELETE` leaves no delete file either.
    let mode = (table.deletes == Deletes::Rewrite).then(|| (DELETE_MODE, "copy-on-write".to_owned()));
    let changed = properties
        .into_iter()
        .chain(mode)
        .filter(|(name, value)| metadata.properties().get(*name) != Some(value));
    let changed: HashMap<_, _> = changed.map(|(name, value)| (name.to_owned(), value)).collect();
    let id = |at: usize| current.as_struct().fields()[at].id;
    Ok(Evolution {
        builder: builder.set_properties(changed)?,
        merged: plan.merged.iter().map(|&(from, into)| (id(from), id(into))).collect(),
        hashed: plan.rewrites.then(|| plan.hashed.iter().map(|&(from, into)| (id(from), into)).collect()),
        fit: plan.fit,
    })
}

pub fn needs_upgrade(table: &TableSchema, metadata: &TableMetadata) -> bool {
    table.deletes == Deletes::Vector && metadata.format_version() == FormatVersion::V2
}

fn check_format(table: &TableSchema, metadata: &TableMetadata, next: &Schema) -> Result<()> {
    match (metadata.format_version(), table.deletes) {
        (FormatVersion::V1, _) => bail!(refusal(table, "is not an Iceberg v2 or v3 table")),
        (FormatVersion::V2, Deletes::Position | Deletes::Rewrite) => return Ok(()),
        (FormatVersion::V3, Deletes::Position) => {
            let why = format!(
                "is Iceberg v3, which takes no position deletes and cannot go back to v2. \
                 To go on with it, set deletes = \"vector\" or \"rewrite\" under [table.{:?}]",
                table.name.to_string()
            );
            bail!(refusal(table, &why))
        }
        _ => {}
    }
    for field in next.as_struct().fields() {
        let name = &field.name;
        if row_lineage::COLUMNS.iter().any(|(_, reserved)| reserved == name) {
            let why = "a name that Iceberg v3 keeps for itself; `renamed` gives it another";
            bail!(refusal(table, &format!("would have a column {name}, {why}")));
        }
        // A compaction would store nulls in its place.
        if field.initial_default.is_some() {
            bail!(refusal(table, &format!("has been given a column with a default value, {name}")));
        }
    }
    Ok(())
}

/// The next schema, and its key's field ids.
fn reshaped(table: &TableSchema, metadata: &TableMetadata, plan: &Reshaping) -> Result<(Schema, Vec<i32>)> {
    let current = metadata.current_schema();
    let mut fields: Vec<NestedField> =
        current.as_struct().fields().iter().map(|field| (**field).clone()).collect();
    for (at, name) in &plan.set_aside {
        fields[*at].name.clone_from(name);
    }
    let own =
        own_columns().map(|(name, kind)| (name, kind, fields.iter().position(|field| field.name == name)));
    let columns = table
        .columns
        .iter()
        .zip(&plan.places)
        .map(|(column, at)| (&*column.sink_name, iceberg_type(column), *at));
    let mut last_id = metadata.last_column_id();
    let mut ids = Vec::new();
    for (name, kind, at) in columns.chain(own) {
        let at = at.unwrap_or_else(|| {
            last_id += 1;
            fields.push(NestedField::optional(last_id, name, kind.clone()));
            fields.len() - 1
        });
        ensure!(
            *fields[at].field_type == kind,
            refusal(table, &format!("has column {name} with another type than {kind}"))
        );
        fields[at].name = name.into();
        ids.push(fields[at].id);
    }
    let dropped: Vec<_> = plan.dropped.iter().map(|&at| fields[at].id).collect();
    fields.retain(|field| !dropped.contains(&field.id) || is_referred_to(metadata, field.id));
    for field in fields.iter_mut().filter(|field| dropped.contains(&field.id)) {
        field.name = format!("{}_dropped_{}", field.name, field.id);
    }

    let key: Vec<_> = table.key.iter().map(|&at| ids[at]).collect();
    // A value never blocks its row, so only the key may be required.
    for field in &mut fields {
        field.required = key.contains(&field.id) && (field.required || plan.fit.empties);
    }
    let identifiers: Vec<_> = match plan.fit.empties {
        true => key.iter().copied().filter(|_| can_identify(table)).collect(),
        false => current.identifier_field_ids().filter(|id| key.contains(id)).collect(),
    };
    let builder = Schema::builder().with_fields(fields.into_iter().map(Arc::new));
    Ok((builder.with_identifier_field_ids(identifiers).build()?, key))
}

/// Readers bind every spec and sort order that a table has had to its present schema, so such a field must stay.
fn is_referred_to(metadata: &TableMetadata, id: i32) -> bool {
    metadata.partition_specs_iter().flat_map(|spec| spec.fields()).any(|field| field.source_id == id)
        || metadata.sort_orders_iter().flat_map(|order| &order.fields).any(|field| field.source_id == id)
}

/// Java readers refuse a table in which a partition has the name of a column other than its own.
fn partition_name_taken<'m>(metadata: &'m TableMetadata, schema: &Schema) -> Option<&'m str> {
    let mut partitions = metadata.partition_specs_iter().flat_map(|spec| spec.fields());
    let taken = partitions.find(|partition| {
        schema.as_struct().field_by_name(&partition.name).is_some_and(|field| field.id != partition.source_id)
    });
    taken.map(|partition| partition.name.as_str())
}

fn refusal(table: &TableSchema, why: &str) -> Stop {
    Stop::Usage(format!("sink table {} {why}. {}", table.target, table.new_target_advice()))
}

fn existing(table: &TableSchema, metadata: &TableMetadata, has_rows: bool) -> Result<Existing> {
    let (schema, property) = (metadata.current_schema(), |key: &str| metadata.properties().get(key));
    if property(FORMAT)
        .is_some_and(|format| format.parse().ok().is_none_or(|format: u32| format > THIS_FORMAT))
    {
        bail!(Stop::Failed(format!(
            "sink table {} was written by a newer release; upgrade dsql-mirror",
            table.target
        )));
    }
    let fields = schema.as_struct().fields();
    ensure!(
        fields.iter().all(|field| field.field_type.is_primitive()),
        refusal(table, "has a nested column")
    );
    let name = |id: &str| {
        id.parse().ok().and_then(|id| schema.name_by_field_id(id)).unwrap_or("a dropped column").to_owned()
    };
    Ok(Existing {
        columns: fields.iter().map(|field| (field.name.clone(), field.field_type.to_string())).collect(),
        key: property(KEY).map(|ids| ids.split(',').map(name).collect()),
        owner: property(OWNER).cloned(),
        has_rows,
        provenance: Provenance::parse(property(PROVENANCE).map(String::as_str)),
    })
}
