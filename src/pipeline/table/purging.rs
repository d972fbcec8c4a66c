//! The part of opening a table that follows a change to `hash_columns`, the hash key or `where`.
//!
//! The first opening hashes what the sink has, and stores that a purge is owed. Any scan follows. Once the table has
//! caught up it is opened again, loses the rows that no longer match, and then its old files and snapshots.

use std::sync::Arc;

use anyhow::{Context as _, Result, bail};
use futures::{StreamExt, TryStreamExt};

use super::opening::held;
use crate::{
    model::{Judge, Key, KeySeed, Stop, TableSchema, Version, versions_of},
    normalize::passing,
    pipeline::context::Context,
    platform::{Pulse, cpu},
    sink::{Fate, Fates, Fit, RowStream, Terms},
    state::{Entry, Index, Slot},
    store::Purge,
};

/// What a pending delete takes, with a null in each column.
const DELETE_BYTES: usize = 200;

/// A sink that can be read back records the settings itself. For any other, only the manifest can show a change.
pub fn note_protection(context: &Context, table: &TableSchema) -> Result<()> {
    let hashed: Vec<_> =
        table.columns.iter().filter_map(|it| Some((&it.sink_name, table.hashed_with(it)?))).collect();
    let filter = table.privacy.filter.as_ref().map(|filter| &filter.id);
    let protection = (!hashed.is_empty() || filter.is_some()).then(|| {
        format!(
            "{:016x}",
            KeySeed::default().hash(serde_json::json!([hashed, filter]).to_string().as_bytes()).0
        )
    });
    let (has_changed, is_approved) = {
        let manifest = context.lease.manifest();
        let stored = manifest.table(&table.name);
        let differs = stored.protection.as_ref().filter(|it| !it.is_empty()) != protection.as_ref();
        (differs && manifest.is_incumbent(table) && !context.abilities.is_readable(), stored.is_approved)
    };
    if has_changed && !is_approved {
        let reason = "hash_columns, privacy.hash_key or `where` has changed, and the mirror cannot change what Firehose \
            has delivered. Delete the rows of the table that it fills, and give each hashed column the type string. With a \
            [database], every row is then sent again";
        context.lease.change().hold(&table.name, reason.into());
        bail!(held(table, reason));
    }
    context.lease.change().note_protection(&table.name, protection, has_changed && context.can_scan());
    Ok(())
}

/// Comes before the sink reshapes the table or its history, so that one `resume` does for both.
pub async fn prepare(context: &Context, table: &TableSchema, fit: &Fit, terms: &Terms) -> Result<()> {
    let Context { lease, sink, writer, .. } = context;
    let mut losses: Vec<_> = objections(table, fit).collect();
    let mut history_fit = Fit::default();
    if let Some(history) = &table.history {
        history_fit = sink.check(history, &writer.mirror, &terms.for_a_history()).await?.unwrap_or_default();
        losses.extend(objections(history, &history_fit));
    }
    let more = Purge { rows: fit.removes_rows, versions: history_fit.removes_rows };
    let purge = lease.manifest().table(&table.name).purge.unwrap_or_default().and(more);
    let is_blind = table.privacy.filter.as_ref().is_some_and(|filter| !filter.can_judge_stored_rows);
    if is_blind && [purge.rows, purge.versions].contains(&Some(Judge::Filter)) {
        bail!(Stop::Usage(format!(
            "{} has yet to lose the rows that `where` no longer admits; exclude or hash its columns only after that",
            table.name
        )));
    }
    if !losses.iter().all(|loss| lease.manifest().table(&table.name).approves(loss)) {
        let reason = losses.join(". And ");
        lease.change().note_shown(&table.name, losses);
        lease.change().hold(&table.name, reason.clone());
        bail!(held(table, &reason));
    }
    if fit.purges || history_fit.purges {
        lease.change().begin_purge(&table.name, purge);
        lease.write().await?;
    }
    Ok(())
}

fn objections(table: &TableSchema, fit: &Fit) -> impl Iterator<Item = String> {
    fit.objections.iter().map(|why| format!("sink table {} {why}", table.target))
}

/// Sets the terms for a purge that is owed. If the table has rows to lose first, returns some of those instead.
pub async fn plan(
    context: &Context,
    table: &Arc<TableSchema>,
    pulse: &Pulse,
    terms: &mut Terms,
) -> Result<Vec<(Key, Version)>> {
    let Some(purge) = context.lease.manifest().table(&table.name).purge else { return Ok(Vec::new()) };
    let purger = Purger { context, table, pulse };
    if table.privacy.filter.is_some() {
        let needs_scan = [purge.rows, purge.versions].contains(&Some(Judge::Scan));
        if needs_scan && context.lease.manifest().awaits_scan(&table.name) {
            bail!(Stop::Usage(format!(
                "`where` of {} has changed, and only a scan can apply it; add a [database]",
                table.name
            )));
        }
        if purge.rows == Some(Judge::Filter) {
            let unwanted = purger.unwanted_rows().await?;
            if !unwanted.is_empty() {
                return Ok(unwanted);
            }
        }
        terms.fates = match table.history.as_ref().zip(purge.versions) {
            None => None,
            Some((history, Judge::Filter)) => Some(purger.fates_by_the_filter(history).await?),
            Some((history, Judge::Scan)) => Some(purger.fates_by_the_table(history).await?),
        };
    }
    terms.purges = true;
    Ok(Vec::new())
}

struct Purger<'a> {
    context: &'a Context,
    table: &'a Arc<TableSchema>,
    pulse: &'a Pulse,
}

impl Purger<'_> {
    async fn read(&self, table: &Arc<TableSchema>) -> Result<RowStream> {
        let reader = self.context.abilities.reader.as_ref().context("this sink cannot be read back")?;
        let pulse = self.pulse.clone();
        Ok(futures::stream::iter(reader.rows(table).await?).flatten().inspect(move |_| pulse.beat()).boxed())
    }

    /// As many as a batch has room for.
    async fn unwanted_rows(&self) -> Result<Vec<(Key, Version)>> {
        let Self { context, table, .. } = *self;
        let most = context.config.limits.batch_bytes() / DELETE_BYTES.max(16 * table.columns.len());
        let mut unwanted = Vec::new();
        let mut batches = self.read(table).await?;
        while unwanted.len() < most
            && let Some(rows) = batches.try_next().await?
        {
            let each = table.keys_of(&rows, context.writer.seed).into_iter().zip(versions_of(&rows));
            let passes = cpu::in_place(|| passing(table, &rows));
            unwanted.extend(each.zip(passes).filter(|(_, passes)| !passes).map(|(row, _)| row));
        }
        Ok(unwanted)
    }

    /// A version that does not match is its row's departure, if an earlier one matched. Otherwise it goes.
    async fn fates_by_the_filter(&self, history: &Arc<TableSchema>) -> Result<Fates> {
        let (table, history, seed) = (self.table.clone(), history.clone(), self.context.writer.seed);
        let mut first_matches = Index::new(&self.context.budget);
        let mut batches = self.read(&history).await?;
        while let Some(rows) = batches.try_next().await?.filter(|_| table.has_key()) {
            let keys = history.keys_of(&rows, seed);
            let passes = cpu::in_place(|| passing(&table, &table.without_history_columns(&rows)));
            let (deletes, known) = (history.deletes_among(&rows), first_matches.get_all(&keys)?);
            let is_earlier = |(row, version): &(usize, Version)| {
                passes[*row] && !deletes[*row] && known[*row].is_none_or(|entry| *version < entry.version)
            };
            let mut earlier: Vec<_> = versions_of(&rows).enumerate().filter(is_earlier).collect();
            // The last that is put for a key stays.
            earlier.sort_by_key(|(_, version)| std::cmp::Reverse(*version));
            first_matches.put_all(
                earlier.into_iter().map(|(row, version)| (keys[row], Entry { version, slot: Slot(0) })),
            )?;
        }
        Ok(Arc::new(move |rows| {
            let passes = passing(&table, &table.without_history_columns(rows));
            let deletes = history.deletes_among(rows);
            let firsts = first_matches.get_all(&history.keys_of(rows, seed))?;
            let fate = |(row, version): (usize, Version)| {
                let has_matched = firsts[row].is_some_and(|first| first.version <= version);
                match (deletes[row], passes[row]) {
                    (false, true) => Fate::Stays,
                    (true, _) if has_matched || !table.has_key() => Fate::Stays,
                    (false, false) if has_matched => Fate::BecomesDelete,
                    _ => Fate::Goes,
                }
            };
            Ok(versions_of(rows).enumerate().map(fate).collect())
        }))
    }

    /// Only a key that is live is known to have matched.
    async fn fates_by_the_table(&self, history: &Arc<TableSchema>) -> Result<Fates> {
        let (history, seed) = (history.clone(), self.context.writer.seed);
        let mut live = Index::new(&self.context.budget);
        let mut batches = self.read(self.table).await?;
        while let Some(rows) = batches.try_next().await? {
            let entries = versions_of(&rows).map(|version| Entry { version, slot: Slot(0) });
            live.put_all(self.table.keys_of(&rows, seed).into_iter().zip(entries))?;
        }
        Ok(Arc::new(move |rows| {
            let entries = live.get_all(&history.keys_of(rows, seed))?;
            Ok(entries
                .into_iter()
                .map(|entry| if entry.is_some() { Fate::Stays } else { Fate::Goes })
                .collect())
        }))
    }
}
