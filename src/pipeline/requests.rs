//! Serves those of verbs' requests that need no batch. The session serves the rest.

use anyhow::Result;

use super::{
    context::Context,
    dead_letters::drop_letters,
    table::{Event, Roster, Table},
};
use crate::{
    model::Version,
    observe::Trouble,
    store::{Request, Requests},
};

/// Those that are unfinished and can be read, by name and oldest first.
pub async fn open(context: &Context) -> Result<Vec<(String, Request)>> {
    let Requests { open, set_aside } = context.lease.requests().await?;
    let troubles = set_aside.into_iter().map(|(name, why)| {
        let message = format!("request {name} cannot be read, and is set aside: {why}");
        let remedy = format!("Run the release that wrote it, or delete requests/{name} under state.url.");
        (name, Trouble::warning(message, remedy))
    });
    context.board.set_troubles("request", troubles);
    Ok(open)
}

/// These need neither the source nor the sink, which may be why they were asked for.
pub async fn serve_before_reading(context: &Context, roster: &mut Roster) -> Result<()> {
    for (name, request) in open(context).await? {
        match request {
            Request::Drop(ids) => drop_letters(&context.lease, name, &ids).await?,
            Request::Reset(start) => {
                tracing::warn!(?start, "resetting the checkpoint");
                roster.clear();
                let scan_after = context.can_scan().then(|| context.clock.now());
                context.lease.change().reset(name, start, context.abilities.is_readable(), scan_after);
                context.lease.write().await?;
            }
            Request::Pause { tables } => pause(context, roster, name, tables).await?,
            Request::Resume { tables } => resume(context, roster, name, &tables).await?,
            Request::Adopt { tables } => {
                tracing::info!(?tables, "adopting");
                for table in roster.named(&tables) {
                    table.close();
                    table.note(Event::Resume);
                }
                let scan_after = context.can_scan().then(|| Version::at(context.clock.now()));
                context.lease.change().adopt(name, &tables, scan_after);
                super::report::store(context, roster).await?;
            }
            Request::Repair => repair(context, roster, name).await?,
            Request::Replay(_) | Request::Scan { .. } | Request::Skip { .. } | Request::Erase { .. } => {}
        }
    }
    Ok(())
}

async fn repair(context: &Context, roster: &mut Roster, request: String) -> Result<()> {
    let lease = &context.lease;
    lease.write().await?;
    let manifest = lease.manifest().clone();
    let mut lost = Vec::new();
    for (damaged, content) in lease.store.damaged_files(&manifest).await? {
        tracing::warn!("{damaged}; going on without it");
        lost.push(content);
    }
    // Those that such a file has stopped are opened afresh.
    let stopped: Vec<_> =
        roster.iter().filter(|table| table.state().fault().is_some()).map(Table::id).collect();
    stopped.into_iter().for_each(|id| roster.get_mut(id).note(Event::Resume));
    lease.change().forget_files(request, &lost, context.can_scan(), context.clock.now());
    context.board.set_trouble("ledger", None);
    super::report::store(context, roster).await
}

/// For while the sink holds everything else up.
pub async fn serve_pauses(context: &Context, roster: &mut Roster) -> Result<()> {
    for (name, request) in open(context).await? {
        match request {
            Request::Pause { tables } => pause(context, roster, name, tables).await?,
            Request::Resume { tables } => resume(context, roster, name, &tables).await?,
            _ => {}
        }
    }
    Ok(())
}

pub async fn pause(
    context: &Context,
    roster: &mut Roster,
    request: String,
    tables: Vec<String>,
) -> Result<()> {
    tracing::info!(?tables, "pausing");
    roster.named(&tables).for_each(|table| table.note(Event::Pause));
    context.lease.change().pause(request, tables);
    super::report::store(context, roster).await
}

pub async fn resume(
    context: &Context,
    roster: &mut Roster,
    request: String,
    tables: &[String],
) -> Result<()> {
    tracing::info!(?tables, "resuming");
    roster.named(tables).for_each(|table| table.note(Event::Resume));
    context.lease.change().resume(request, tables);
    super::report::store(context, roster).await
}
