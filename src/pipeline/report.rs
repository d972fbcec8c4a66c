//! Posts how the tables are on the board, and a copy in the manifest for `status` and standbys.

use std::collections::BTreeMap;

use anyhow::Result;

use super::{
    catch_up::{REMEDY_FOR_LOSS, loss_of},
    context::Context,
    table::{Roster, State, Table},
};
use crate::{
    model::{Fault, TableName},
    observe::{Board, Role, Status, TableCondition, TableStatus, Trouble},
    store::{Agreement, LaneId, Lease, Manifest, Reading},
};

const PAUSED_BY_THE_VERB: &str = "it was paused on request";
const WAITING_FOR_A_SCAN: &str = "waiting for a scan";

pub fn to_store(status: &Status) -> serde_json::Value {
    serde_json::to_value(status).unwrap_or_default()
}

/// Writes the manifest, with a report that agrees with it.
pub async fn store(context: &Context, roster: &Roster) -> Result<()> {
    // A verb that opens no tables knows less of them than the last report does.
    if roster.iter().next().is_some() {
        post_tables(context, roster);
        let status = to_store(&context.board.status());
        context.lease.change().report(status);
    }
    context.lease.write().await
}

/// The `cause` is logged where the program ends, so it goes only into the stored report.
pub fn stopped(board: &Board, lease: &Lease, cause: Option<Trouble>) {
    board.post(|status| status.role = Role::Stopped);
    let mut status = board.status();
    status.trouble.splice(..0, cause);
    lease.change().report(to_store(&status));
}

pub fn stored_status(manifest: &Manifest) -> Status {
    let mut status: Status = serde_json::from_value(manifest.status.clone()).unwrap_or_default();
    fill(&mut status, manifest);
    status
}

/// Sets all that the manifest knows better than a report.
fn fill(status: &mut Status, manifest: &Manifest) {
    let checkpoints = || manifest.readings().map(|(_, reading)| &reading.checkpoint);
    let totals = &manifest.main.checkpoint;
    // Waiting for a table's own interval is no lag of the mirror's.
    let read_to = |(lane, reading): (_, &Reading)| match &totals.ahead {
        Some(ahead) if lane == LaneId::Main => Some(ahead.read_to),
        _ => reading.unread_since(),
    };
    status.read_to = totals.read_to.and_then(|_| manifest.readings().map(read_to).min().flatten());
    status.cut_ts_ns = checkpoints().map(|checkpoint| checkpoint.cut).min().flatten().map(|cut| cut.0);
    status.commits = totals.commits;
    status.committed_at = totals.committed_at;
    status.records = totals.counts;
    status.dead_letters = manifest.dead_letters();
    status.parked_pieces = manifest.main.parked.values().map(|set| set.pieces.len()).sum();
    status.schema_changes.clone_from(&manifest.schema_changes);
    status.unmirrored = manifest.unmirrored.iter().cloned().collect();
    for table in &mut status.tables {
        // A renewal may have stored the need for a scan before the next report.
        if table.complete && manifest.awaits_scan(&table.name) {
            table.complete = false;
            if table.state == TableCondition::Following {
                table.state = TableCondition::Loading;
            }
        }
        let place = manifest.places.iter().find(|place| place.tables.contains(&table.name));
        let reading = place.map_or(&manifest.main, |place| &place.reading);
        table.read_to =
            if place.is_some() { reading.unread_since() } else { totals.read_to_for(&table.name) };
        // A history keeps deleted rows.
        let purged_until =
            manifest.table(&table.name).purged_until.filter(|_| table.history_target.is_none());
        table.deletes_purged_until = purged_until.min(table.read_to);
        table.cut_ts_ns = reading.checkpoint.cut.map(|cut| cut.0);
        if manifest.paused.contains(&table.name) {
            table.state = TableCondition::Paused;
            table.reason = Some(PAUSED_BY_THE_VERB.into());
            table.remedy =
                Some(format!("dsql-mirror resume {}", TableName::parse(&table.name).as_argument()));
        } else if table.reason.as_deref() == Some(PAUSED_BY_THE_VERB) {
            table.state =
                if place.is_some() { TableCondition::CatchingUp } else { TableCondition::Following };
            table.reason = None;
            table.remedy = None;
        }
    }
}

pub fn sink_is_down(context: &Context, message: String) {
    let remedy = "The mirror keeps trying and loses nothing. `dsql-mirror check` tries the sink.";
    context.board.set_trouble("sink", Some(Trouble::error(message, remedy)));
}

pub fn post_tables(context: &Context, roster: &Roster) {
    let board = &context.board;
    let tables: Vec<_> = roster.iter().map(|table| status_of(context, table)).collect();
    let troubles = roster.iter().zip(&tables).flat_map(|(table, status)| troubles_of(context, table, status));
    board.set_troubles("table", troubles);
    let manifest = context.lease.manifest();
    for table in &tables {
        if let Some(wrong) = manifest.table(&table.name).differences {
            board.metrics.verify_differences.with_label_values(&[&table.name]).set(wrong as f64);
        }
    }
    board.set_trouble("dead_letters", (manifest.dead_letters() > 0).then(dead_letters));
    board.set_trouble("unmirrored", unmirrored(&manifest));
    let has_loss = manifest.main.checkpoint.lost_to_the_future;
    board.set_trouble("healed", has_loss.then(|| loss_to_the_future(context.abilities.is_readable())));
    board.post(|status| {
        // A running scan describes itself, less often than this is posted.
        let mut scans: BTreeMap<_, _> =
            status.tables.drain(..).map(|table| (table.name, table.scan)).collect();
        status.tables = tables;
        for table in status.tables.iter_mut().filter(|table| !table.complete) {
            table.scan = scans.remove(&table.name).flatten().or(Some(WAITING_FOR_A_SCAN.into()));
        }
        status.commit_interval_seconds = context.config.commit.interval.as_secs_f64();
        fill(status, &manifest);
    });
}

/// `running` is the table that is being scanned, and how far that has got.
pub fn post_scan(board: &Board, running: &BTreeMap<String, String>) {
    board.post(|status| {
        for table in status.tables.iter_mut().filter(|table| !table.complete) {
            table.scan = Some(running.get(&table.name).map_or(WAITING_FOR_A_SCAN, String::as_str).into());
        }
    });
}

fn status_of(context: &Context, table: &Table) -> TableStatus {
    let place = table.place();
    let manifest = context.lease.manifest();
    let stored = manifest.table(table.name());
    let complete = !manifest.awaits_scan(table.name()) && (stored.load.loaded || !context.can_scan());
    let state = match table.state() {
        State::Paused(_) => TableCondition::Paused,
        State::Failing { .. } => TableCondition::Failing,
        State::Sound if place.is_some() => TableCondition::CatchingUp,
        State::Sound if table.index().is_none() || !complete => TableCondition::Loading,
        State::Sound => TableCondition::Following,
    };
    let fault = table.state().fault();
    let unread_since = place.and_then(|place| manifest.place(place)?.reading.unread_since());
    TableStatus {
        name: table.name().to_string(),
        target: table.schema().map_or_else(|| stored.target.clone(), |schema| schema.target.to_string()),
        history_target: table.schema().and_then(|schema| Some(schema.history.as_ref()?.target.to_string())),
        history_agrees: stored.history.as_ref().map(|history| history.agreement == Agreement::Sure),
        state,
        reason: fault.map(|fault| fault.cause.to_string()),
        remedy: fault.map(|fault| remedy(table, fault)),
        records_expire_at: unread_since
            .zip(context.board.retention())
            .map(|(since, retention)| since + retention),
        rows: table
            .index()
            .filter(|index| context.abilities.is_readable() && index.table.has_key())
            .map(|index| index.rows),
        newest_ts_ns: table.index().map(|index| index.newest.0).filter(|&nanos| nanos > 0),
        freshness_seconds: table.freshness().map(|freshness| freshness.as_secs_f64()),
        purging: stored.purge.is_some(),
        complete,
        ..TableStatus::default()
    }
}

fn remedy(table: &Table, fault: &Fault) -> String {
    let name = table.name().as_argument();
    fault.remedy.clone().unwrap_or_else(|| match table.state().is_paused() {
        true => format!(
            "Mend that, then run `dsql-mirror resume {name}`. After a change to the settings or the schema file, \
             restart the worker instead."
        ),
        false => format!(
            "It is tried again by itself and loses nothing. `dsql-mirror check` tries the sink, and \
             `dsql-mirror pause {name}` stops the attempts."
        ),
    })
}

/// Each with its kind.
fn troubles_of(context: &Context, table: &Table, status: &TableStatus) -> Vec<(String, Trouble)> {
    let name = &status.name;
    let mut all = Vec::new();
    let mut add = |kind: &str, trouble| all.push((format!("{name}/{kind}"), trouble));
    if let Some((reason, remedy)) = status.reason.as_ref().zip(status.remedy.as_ref()) {
        add("stopped", Trouble::error(format!("{name} is {}: {reason}", status.state.name()), remedy));
    }
    if let Some(message) = unmendable_loss(context, table, status) {
        add("expired", Trouble::error(message, REMEDY_FOR_LOSS));
    }
    if table.opening_silence().is_some_and(|silence| silence >= context.stalled_after()) {
        let remedy =
            "It is given up after five minutes, and tried again. `dsql-mirror check` tries the sink.";
        add("opening", Trouble::error(format!("the opening of {name} has not moved for a while"), remedy));
    }
    if let Some(failure) = table.upkeep_failure() {
        let remedy = "It is tried again every 30 s. `dsql-mirror check --deep` tries all that upkeep does.";
        let severity = if failure.is_repeated { Trouble::error } else { Trouble::warning };
        add("upkeep", severity(failure.fault.cause.to_string(), remedy));
    }
    if status.purging {
        let message = format!("the files of {name} still hold what hash_columns or `where` now hides");
        add(
            "purge",
            Trouble::warning(message, "It is purged once the table has caught up and any scan is done."),
        );
    }
    if table.has_overdue_erasure() {
        let message = format!("deleted rows of {name} are still in its files, past sink.purge_deleted_after");
        let remedy = "Compaction removes them once it succeeds. `dsql-mirror check --deep` tries it.";
        add("erasure", Trouble::error(message, remedy));
    }
    if table.index().is_some_and(|index| index.future_rows > 0) {
        let message = format!("rows of {name} have a commit time in the future, and may be wrong");
        let remedy = "Any change to such a row replaces it. With a [database], a scan replaces them all.";
        add("future_rows", Trouble::warning(message, remedy));
    }
    let mistyped = Vec::from_iter(context.lease.manifest().table(name).mistyped.clone());
    if !mistyped.is_empty() {
        let message = format!(
            "values of {name} do not fit the type of column {}, and are in _cdc_rescued instead, unless `where` has dropped their rows",
            mistyped.join(", ")
        );
        let remedy = format!(
            "If the type has changed, correct the schema file and restart. Otherwise `dsql-mirror resume {}` dismisses this.",
            table.name().as_argument()
        );
        add("mistyped", Trouble::warning(message, remedy));
    }
    if let Some((first, last)) = context.lease.manifest().table(name).history.as_ref().and_then(|it| it.gap) {
        let message = format!(
            "the history of {name} lacks changes from {first} to {last}, whose column names a migration has put in doubt"
        );
        let remedy = format!(
            "A scan has added each row as it is now. `dsql-mirror resume {}` dismisses this.",
            table.name().as_argument()
        );
        add("history_gap", Trouble::warning(message, remedy));
    }
    if let Some(wrong) = context.lease.manifest().table(name).differences.filter(|&wrong| wrong > 0) {
        let remedy = format!("dsql-mirror verify --repair {}", table.name().as_argument());
        add("differs", Trouble::error(format!("{wrong} rows of {name} differ from the source"), remedy));
    }
    all
}

/// Records that a stopped table will never get, where no scan can make up for them.
fn unmendable_loss(context: &Context, table: &Table, status: &TableStatus) -> Option<String> {
    if context.can_scan() {
        return None;
    }
    let name = table.name();
    if let Some(what) = table.place().and_then(|place| loss_of(&context.lease, place)) {
        return Some(format!("records are lost to {name}: {what}"));
    }
    let has_expired = status.records_expire_at.is_some_and(|at| at <= context.clock.now());
    has_expired.then(|| format!("records that {name} has yet to get are leaving the stream"))
}

fn unmirrored(manifest: &Manifest) -> Option<Trouble> {
    let names: Vec<_> = manifest.unmirrored.iter().map(String::as_str).collect();
    let message =
        format!("no longer mirrored, and may hold rows that the source has erased: {}", names.join(", "));
    (!names.is_empty()).then(|| Trouble::warning(message, "Drop each from the sink once nobody needs it."))
}

fn dead_letters() -> Trouble {
    Trouble::warning(
        "records that could not be applied are waiting as dead letters",
        "dsql-mirror dead-letters list",
    )
}

/// For while changes that lost to such a time have been neither scanned nor read again.
fn loss_to_the_future(is_readable: bool) -> Trouble {
    let remedy = "Run `dsql-mirror checkpoint reset` to read again the changes that lost to it, \
        and `dsql-mirror dead-letters replay` for those that it made dead letters.";
    let first =
        "First delete the rows whose _cdc_ts_ns is in the future from the tables that Firehose fills.";
    Trouble::error(
        "the state held a commit time in the future; it has been healed, but changes may be missing",
        if is_readable { remedy.to_string() } else { format!("{first} {remedy}") },
    )
}
