//! `verify` on a schedule, and the wait that tells a late change from a lost one.

use std::time::Duration;

use anyhow::Result;
use futures::FutureExt;
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use crate::{model::Clock, observe::Trouble, pipeline::Pipeline, scan::Scanner, store::Store};

pub fn verify_regularly(
    pipeline: &Pipeline,
    scanner: Scanner,
    every: Duration,
    settle: Duration,
) -> AbortOnDropHandle<()> {
    let (store, clock, board) = (pipeline.store.clone(), pipeline.clock.clone(), pipeline.board.clone());
    AbortOnDropHandle::new(tokio::spawn(async move {
        let wait = || settled(store.clone(), clock.clone(), settle).boxed();
        loop {
            sleep(every).await;
            for (table, schema) in scanner.normalizer.tables().iter().enumerate() {
                let name = schema.name.to_string();
                if board.status().tables.iter().any(|table| table.name == name && !table.complete) {
                    continue;
                }
                match scanner
                    .verify(table, &wait, &mut |_, _| Ok(()))
                    .await
                    .map(|verdict| verdict.differences())
                {
                    Ok(wrong) => {
                        let trouble = Trouble::error(
                            format!("{wrong} rows of {name} differ from the source"),
                            format!("dsql-mirror verify --repair {name}"),
                        );
                        board.set_trouble(&format!("verify/{name}"), (wrong > 0).then_some(trouble));
                        board.metrics.verify_differences.with_label_values(&[&name]).set(wrong as f64);
                    }
                    Err(error) => tracing::warn!("cannot verify {name}: {error:#}"),
                }
            }
        }
    }))
}

/// Waits until the sink holds all that reaches the stream within `settle` from now. With no
/// worker running nothing more will come, so there is nothing to wait for.
pub async fn settled(store: Store, clock: Clock, settle: Duration) -> Result<()> {
    let wanted = clock.now() + settle;
    loop {
        match store.manifest().await? {
            Some(manifest) if manifest.checkpoint.read_to >= Some(wanted) => return Ok(()),
            Some(manifest) if store.is_attended(&manifest, &clock) => {}
            _ => return Ok(()),
        }
        sleep(Duration::from_millis(500)).await;
    }
}
