//! Creates or reshapes a table, reads its keys, and claims it.

use std::{collections::HashMap, sync::Arc};

use anyhow::{Context as _, Result, ensure};
use futures::TryStreamExt;
use iceberg::spec::{FormatVersion, Operation, Snapshot};
use tokio::time::Instant;

use super::{
    Context,
    catalog::{Loaded, NEWEST},
    commit::CUT,
    evolution::{self, Evolution},
    expiry::Purged,
    files::Files,
    forwards::Forwards,
    inventory::Inventory,
    joining,
    layout::{self, Layout},
    read,
    table::{Failure, Table, renewal_time},
    upkeep::Upkeep,
};
use crate::{
    model::{Stop, TableSchema, Time, Version},
    sink::{Claimed, Terms, Writer},
    state::Found,
};

impl Table {
    pub async fn open(
        context: Arc<Context>,
        schema: &Arc<TableSchema>,
        terms: &Terms,
        writer: &Writer,
        found: &mut (dyn FnMut(Found) -> Result<()> + Send),
    ) -> Result<(Self, Claimed)> {
        let loaded = load_or_create(&context, schema, writer).await?;
        let files = Files::of(&loaded, &context.aws).await?;
        let inventory =
            Inventory::load(&files, &loaded.metadata, &Inventory::default(), &terms.without).await?;
        let layout = Arc::new(Layout::new(schema, &loaded.metadata)?);
        let mut table = Self {
            context,
            name: schema.target.clone(),
            schema: schema.clone(),
            notes: last_notes(&loaded, Version::ceiling(writer.clock.now())),
            load_at: renewal_time(&loaded, writer.clock.now()),
            loaded,
            seen_at: Instant::now(),
            files,
            layout,
            inventory,
            forwards: Forwards::default(),
            unindexed: Vec::new(),
            upkeep: Upkeep::default(),
            decoded_row_bytes: 0,
        };

        if terms.adopts && terms.without.is_empty() && evolution::owner(&table.loaded) != Some(&writer.mirror)
        {
            // A former owner that is still running would commit again before the keys had been read.
            let ours =
                table.builder().set_properties([(layout::OWNER.into(), writer.mirror.clone())].into())?;
            writer.lease.confirm().await?;
            table
                .publish(table.draft(writer), Operation::Append, ours, &[])
                .await
                .map_err(Failure::into_error)?;
        }
        if table.loaded.metadata.current_snapshot().is_none() {
            table.upkeep.purged = Some(Purged { until: writer.clock.now(), is_all_of: None });
        }
        let has_rows = !table.inventory.data.is_empty();
        if evolution::needs_upgrade(schema, &table.loaded.metadata) {
            // It cannot be undone, so it is not done to a table that would then be refused.
            evolution::evolve(schema, &table.loaded, &writer.mirror, terms, has_rows)?;
            table.upgrade(writer).await?;
        }
        let Evolution { builder, merged, hashed, fit } =
            evolution::evolve(schema, &table.loaded, &writer.mirror, terms, has_rows)?;
        table.layout = Arc::new(Layout::new(schema, &builder.clone().build()?.metadata)?);

        let mut draft = table.draft(writer);
        let mut beat = || found(Found::Rows(Vec::new()));
        if fit.empties {
            draft.inventory.data.clear();
        }
        if let Some(fields) = &hashed {
            table.hash_files(&mut draft, fields, &mut beat).await?;
        } else if !merged.is_empty() {
            let to = table.destination(draft.names.clone());
            joining::rewrite(&mut draft, &to, &merged, &mut beat).await?;
        }
        if terms.purges {
            table
                .purge_files(&mut draft, terms.fates.clone().filter(|_| schema.is_history()), &mut beat)
                .await?;
        }
        let mut claimed = Claimed::default();
        if !terms.erased.is_empty() {
            claimed.erased_versions =
                table.rewrite_without(&mut draft, &terms.erased, writer.seed, &mut beat).await?;
        }
        let has_converted = table.convert_files(&mut draft, beat).await?;
        if !schema.is_history() {
            found(Found::Count(draft.inventory.live_rows() as usize))?;
            let all = draft.inventory.data.clone().into_iter().collect();
            let mut groups = table.keys_of(all, writer.seed, read::groups_at_once());
            while let Some(group) = groups.try_next().await? {
                found(Found::Rows(group))?;
            }
        }

        // The claim: a new snapshot, on which no earlier writer's commit was planned. It comes last, so that
        // an attempt that fails leaves none, and it succeeds only on the snapshot that was read.
        let keeps_rows = terms.without.is_empty()
            && !fit.empties
            && merged.is_empty()
            && hashed.is_none()
            && !terms.drops_the_past();
        let operation = match (keeps_rows, has_converted) {
            (true, false) => Operation::Append,
            (true, true) => Operation::Replace,
            (false, _) => Operation::Overwrite,
        };
        draft.now = table.context.clock.now();
        if let Err(error) = writer.lease.confirm().await {
            return Err(table.discard(&draft, error).await.into_error());
        }
        table.publish(draft, operation, builder, &[]).await.map_err(Failure::into_error)?;
        ensure!(
            table.loaded.metadata.format_version() == table.layout.format,
            "the table was upgraded meanwhile"
        );
        table.layout = Arc::new(Layout::new(schema, &table.loaded.metadata)?);
        if terms.drops_the_past() {
            claimed.still_held = table.drop_the_past(writer).await?;
        }
        if schema.is_history() {
            claimed.has_unkeyed_rows = table.may_lack_keys();
            claimed.newest = table.highest(schema.version_at()).await?.map(Version);
            claimed.loaded_at =
                table.highest(schema.loaded_at()).await?.and_then(Time::from_timestamp_micros);
        }
        Ok((table, claimed))
    }

    /// In a commit of its own, so that no vector goes into a table which the catalog has left at v2.
    async fn upgrade(&mut self, writer: &Writer) -> Result<()> {
        writer.lease.confirm().await?;
        let next = self.builder().upgrade_format_version(FormatVersion::V3)?.build()?;
        let loaded = self.context.catalog.swap(&self.name, &self.loaded, next, &[]).await;
        let loaded = loaded.context("cannot upgrade it to Iceberg v3, which deletes = \"vector\" needs")?;
        ensure!(
            loaded.metadata.format_version() == FormatVersion::V3,
            Stop::Usage(format!(
                "the catalog has kept {} at Iceberg v2, so it cannot have deletes = \"vector\"",
                self.name
            ))
        );
        let (now, known) = (&loaded.metadata, &self.loaded.metadata);
        ensure!(now.current_snapshot_id() == known.current_snapshot_id(), "the table moved");
        tracing::info!(table = %self.name, "upgraded to Iceberg v3");
        self.loaded = loaded;
        Ok(())
    }
}

async fn load_or_create(context: &Context, schema: &TableSchema, writer: &Writer) -> Result<Loaded> {
    let catalog = &context.catalog;
    let Some(loaded) = catalog.load(&schema.target).await? else {
        writer.lease.confirm().await?;
        catalog.create(&schema.target, layout::new_table(schema, &writer.mirror)?).await?;
        let created = catalog.load(&schema.target).await?;
        return created.context("the catalog lacks the table that it just created");
    };
    let hides_notes = |it: &Snapshot| it.parent_snapshot_id().is_some() && !summary(it).contains_key(NEWEST);
    if loaded.history.is_none() && loaded.metadata.current_snapshot().is_some_and(|it| hides_notes(it)) {
        return catalog.load_with_history(&schema.target).await?.context("the table has been dropped");
    }
    Ok(loaded)
}

fn summary(snapshot: &Snapshot) -> &HashMap<String, String> {
    &snapshot.summary().additional_properties
}

fn last_notes(loaded: &Loaded, ceiling: Version) -> HashMap<String, String> {
    let of_history = loaded.history.as_ref().map(|history| &history.last_summary);
    let last = of_history.or(loaded.metadata.current_snapshot().map(|it| summary(it)));
    let mut notes = last.cloned().unwrap_or_default();
    let is_possible = |nanos: &str| nanos.parse().is_ok_and(|nanos| Version(nanos) <= ceiling);
    notes.retain(|name, nanos| [NEWEST, CUT].contains(&name.as_str()) && is_possible(nanos));
    notes
}
