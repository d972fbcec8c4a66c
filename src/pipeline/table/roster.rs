//! All the tables. They join, open and leave one by one, and no table's index is rebuilt for another.

use std::{collections::BTreeMap, sync::Arc};

use anyhow::{Result, bail};
use futures::{StreamExt, stream::FuturesUnordered};
use tokio::{sync::Notify, time::Instant};

use super::{
    Access, Event, State, Table,
    opening::{self, Opening, QUIET},
};
use crate::{
    model::{Fault, Next, TableId, TableName, Version},
    pipeline::{
        context::{Context, OPENINGS_AT_ONCE},
        patience::GIVE_UP_AFTER,
    },
    schema::Tables,
    sink::{Pace, STEP_LIMIT},
    store::Shelf,
};

const UPKEEP_AT_ONCE: usize = 64;

pub struct Roster {
    context: Arc<Context>,
    tables: BTreeMap<TableId, Table>,
    /// By name, which is the order in which people see them.
    order: Vec<TableId>,
    opening_ended: Arc<Notify>,
    /// Set while any table is being opened.
    shelf: Option<Arc<Shelf>>,
    /// The first table that the last round of upkeep had no time for.
    upkeep_from: Option<TableId>,
    /// The highest commit time that any table held when it was opened.
    newest: Version,
}

impl Roster {
    pub fn new(context: Arc<Context>) -> Self {
        Self {
            context,
            tables: BTreeMap::new(),
            order: Vec::new(),
            opening_ended: Arc::default(),
            shelf: None,
            upkeep_from: None,
            newest: Version(0),
        }
    }

    /// A table whose schema is the same is left alone. Fills in which of their records are in doubt.
    pub fn match_schema(&mut self, tables: &mut Tables) {
        let Context { lease, clock, .. } = &*self.context;
        lease.change().match_tables(tables, self.context.can_scan(), clock.now());
        for table in &tables.mirrored {
            tables
                .doubted_until
                .extend(lease.manifest().table(&table.name).doubt.map(|doubt| (table.id, doubt.until)));
        }

        let mirrored = tables.mirrored.iter().map(|table| (&table.name, Ok(table.clone())));
        let refused = tables.refused.iter().map(|(name, refusal)| (name, Err(refusal.reason.clone())));
        let schemas: BTreeMap<_, _> = mirrored.chain(refused).collect();
        let is_held =
            |name: &TableName| tables.migrations.iter().any(|it| it.table == *name && !it.holds.is_empty());
        let is_gone = |table: &Table| schemas.get(&table.name) != Some(&table.schema) || is_held(&table.name);
        self.tables.extract_if(.., |_, table| is_gone(table)).for_each(|(_, mut table)| table.close());
        self.order = schemas.keys().map(|name| name.id()).collect();
        for (name, schema) in schemas {
            self.tables
                .entry(name.id())
                .or_insert_with(|| Table::new(self.context.clone(), name.clone(), schema));
        }
    }

    /// They are opened afresh when they next join.
    pub fn clear(&mut self) {
        self.order.clear();
        std::mem::take(&mut self.tables).into_values().for_each(|mut table| table.close());
    }

    pub fn iter(&self) -> impl Iterator<Item = &Table> {
        self.order.iter().map(|id| &self.tables[id])
    }

    /// It must be on the roster, as every table is that the session's normalizer knows.
    pub fn get(&self, id: TableId) -> &Table {
        &self.tables[&id]
    }

    pub fn get_mut(&mut self, id: TableId) -> &mut Table {
        self.tables.get_mut(&id).expect("the table is on the roster")
    }

    /// Those that have one of these source names.
    pub fn named<'a>(&'a mut self, names: &'a [String]) -> impl Iterator<Item = &'a mut Table> {
        self.tables.values_mut().filter(|table| names.contains(&table.name.to_string()))
    }

    /// Each that is due for that, so that it is opened again.
    pub fn close_to_settle(&mut self) {
        for table in self.tables.values_mut().filter(|table| table.is_due_to_settle()) {
            table.is_settling = true;
            table.close();
        }
    }

    pub fn find(&self, name: &str) -> Option<&Table> {
        self.iter().find(|table| table.name.to_string() == name)
    }

    pub fn newest(&self) -> Version {
        self.newest
    }

    /// Resolves when [`Self::tend`] may have an opening to finish.
    pub async fn opening_ended(&self) {
        self.opening_ended.notified().await;
    }

    /// Finishes and starts openings. Returns whether any table has been opened, and fails if none can go on.
    pub async fn tend(&mut self) -> Result<bool> {
        let mut has_opened = false;
        for table in self.tables.values_mut() {
            let Access::Opening(opening) = &mut table.access else { continue };
            match opening.outcome() {
                None => {}
                Some(Ok(opened)) => {
                    opening::heal(&self.context, &opened).await?;
                    self.newest = self.newest.max(opened.index.newest);
                    table.finish_opening(opened);
                    has_opened = true;
                }
                Some(Err(error)) => {
                    table.close();
                    table.fail(Fault::of(&error))?;
                }
            }
        }
        if !self.context.until.is_service() {
            self.give_up_on_the_failing();
        }
        let needs_a_restart = |fault: &Fault| fault.next != Next::Hold || !self.context.until.is_service();
        if self
            .iter()
            .all(|table| matches!(&table.state, State::Paused(Some(fault)) if needs_a_restart(fault)))
            && let Some(fault) = self.first_fault()
        {
            bail!(fault.to_stop());
        }
        self.start_openings();
        Ok(has_opened)
    }

    fn give_up_on_the_failing(&mut self) {
        for table in self.tables.values_mut() {
            let State::Failing { since, .. } = table.state else { continue };
            // A table gets a place only if the sink is up, so its trouble is its own.
            let limit = if table.place().is_some() { GIVE_UP_AFTER / 2 } else { GIVE_UP_AFTER };
            if since.elapsed() >= limit && !table.state.may_try(Instant::now()) {
                table.note(Event::GivenUp);
            }
        }
    }

    fn start_openings(&mut self) {
        let now = Instant::now();
        let at_once = OPENINGS_AT_ONCE.min(self.context.sink.tables_at_once());
        let room = at_once.saturating_sub(self.lively_openings());
        let is_due = |table: &&Table| matches!(table.access, Access::Closed) && table.state.may_try(now);
        let mut due: Vec<_> = self.iter().filter(is_due).collect();
        // Those that have failed must not keep the others from their turn.
        due.sort_by_key(|table| {
            if let State::Failing { rests_until, .. } = table.state { Some(rests_until) } else { None }
        });
        let due = due.into_iter().filter_map(|table| Some((table.schema()?.clone(), table.occasion())));
        for (schema, occasion) in due.take(room).collect::<Vec<_>>() {
            let id = schema.id;
            let Context { lease, config, .. } = &*self.context;
            let shelf = self
                .shelf
                .get_or_insert_with(|| Shelf::new(lease.clone(), &config.limits.spill_folder).into());
            let opening = Opening::start(
                self.context.clone(),
                schema,
                occasion,
                shelf.clone(),
                self.opening_ended.clone(),
            );
            self.get_mut(id).begin_opening(opening);
        }
        self.shelf.take_if(|_| self.tables.values().all(|table| table.opening_silence().is_none()));
    }

    /// State files that an opening may be about to read.
    pub fn files_in_use(&self) -> Vec<String> {
        self.shelf.as_ref().map(|shelf| shelf.lent()).unwrap_or_default()
    }

    fn lively_openings(&self) -> usize {
        self.tables.values().filter_map(Table::opening_silence).filter(|silence| *silence < QUIET).count()
    }

    /// Whether the first attempt to open each table is over or has gone quiet, and the sink has been seen to be up.
    pub fn has_started(&self) -> bool {
        let is_awaited = |table: &Table| match &table.access {
            Access::Closed => table.state == State::Sound,
            Access::Opening(opening) => table.state == State::Sound && opening.silence() < QUIET,
            Access::Open(_) => false,
        };
        let is_sink_up = self.iter().any(|table| table.index().is_some())
            || self.iter().all(|table| table.state.is_paused());
        is_sink_up && !self.iter().any(is_awaited)
    }

    /// For between commits, when a table that has no place is owed nothing.
    pub fn mark_sound(&mut self) {
        for table in self.tables.values_mut() {
            if table.state != State::Sound
                && table.is_writable()
                && !table.has_rows_to_remove()
                && table.place().is_none()
            {
                table.note(Event::Succeeded);
            }
        }
    }

    /// A step of upkeep for each table that `pace` gives one for. None begins after `until`, and the next round
    /// begins with those that had no turn. Returns whether the sink has more to do for the others.
    pub async fn keep_up(
        &mut self,
        pace: impl Fn(&Table) -> Option<Pace>,
        until: Option<Instant>,
    ) -> Result<bool> {
        let board = &self.context.board;
        let at_once = UPKEEP_AT_ONCE.min(self.context.sink.tables_at_once());
        let mut due: Vec<_> =
            self.tables.values_mut().filter_map(|table| Some((pace(table)?, table))).collect();
        let first = due.partition_point(|(_, table)| Some(table.id) < self.upkeep_from);
        due.rotate_left(first);
        let mut due = due.into_iter();
        let mut steps: FuturesUnordered<_> =
            due.by_ref().take(at_once).map(|(pace, table)| table.keep_up(pace)).collect();
        let mut is_busy = false;
        loop {
            board.turning.expect_wait("the sink's upkeep", 3 * STEP_LIMIT);
            let Some(step) = steps.next().await else { break };
            is_busy |= step?;
            if until.is_none_or(|until| Instant::now() < until)
                && let Some((pace, table)) = due.next()
            {
                steps.push(table.keep_up(pace));
            }
        }
        self.upkeep_from = due.next().map(|(_, table)| table.id);
        board.turning.note_turn();
        Ok(is_busy)
    }

    pub fn first_fault(&self) -> Option<&Fault> {
        self.iter().find_map(|table| table.state.fault())
    }
}
