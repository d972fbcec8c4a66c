//! An orchestrator: it keeps a worker running, and now and then replaces it.

use std::{sync::Arc, time::Duration};

use dsql_mirror::{
    model::{KeySeed, Stop},
    observe::Board,
    pipeline::{Pipeline, Until},
    store::{Candidate, Store},
};
use object_store::memory::InMemory;
use tokio::time::sleep;
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use crate::{faults::Process, sink, store::FaultyStore, world::Shared};

pub async fn keep_running(world: Shared, objects: Arc<InMemory>) {
    loop {
        let process = Process::new(world.clone());
        let pipeline = pipeline(&process, objects.clone());
        let id = pipeline.candidate.id.clone();
        let stop = pipeline.stop.clone();
        let config = pipeline.config.clone();
        let reconfigured = async {
            while Arc::ptr_eq(&config, &world.lock().config) {
                sleep(Duration::from_secs(5)).await;
            }
        };
        let rollout = async {
            sleep(Duration::from_secs(world.draw(1..120))).await;
            if world.lock().fault_scale > 0 {
                stop.cancel();
            }
            std::future::pending().await
        };
        let outcome = tokio::select! {
            biased;
            () = process.killed.cancelled() => Ok(()),
            outcome = AbortOnDropHandle::new(tokio::spawn(pipeline.run())) => outcome.unwrap_or_else(|panic| Err(panic.into())),
            () = rollout => Ok(()),
            () = reconfigured => Ok(()),
        };
        process.killed.cancel();
        if let Err(error) = outcome {
            let holder = Store::over(objects.clone()).manifest().await.unwrap().unwrap_or_default().writer;
            let text = format!("{error:#}");
            // A replaced worker may find that its successor has collected a file.
            let was_replaced = holder != id && (Stop::is_fenced(&error) || text.contains("is missing"));
            if !was_replaced && !text.contains("injected") {
                world.lock().checker.fail(format!("a worker stopped: {text}"));
            }
        }
        sleep(Duration::from_millis(world.draw(0..5000))).await;
    }
}

fn pipeline(process: &Process, objects: Arc<InMemory>) -> Pipeline {
    let candidate = Candidate {
        id: format!("{:012x}", process.world.draw(0..1 << 48)),
        seed: KeySeed(process.world.draw(0..u64::MAX), 1),
    };
    let world = process.world.lock();
    Pipeline {
        config: world.config.clone(),
        tables: world.tables(),
        source: Some(Arc::new(process.clone())),
        sink: Arc::new(sink::Tables::new(process.clone())),
        database: world.config.database.as_ref().map(|_| Arc::new(process.clone()) as _),
        store: Store::over(Arc::new(FaultyStore(process.clone(), objects))),
        candidate,
        board: Board::new(world.clock.clone()),
        clock: world.clock.clone(),
        until: Until::Stopped,
        stop: CancellationToken::new(),
    }
}
