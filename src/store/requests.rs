//! How a verb asks the lease holder to change something.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::{
    Lease, Manifest, Store,
    manifest::{FORMAT, check_format},
};
use crate::model::{Start, Time};

const REMEMBERED: usize = 32;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    Replay(BTreeSet<String>),
    Drop(BTreeSet<String>),
    Reset(Start),
    Scan { tables: Vec<String>, from: Option<Vec<String>> },
    Skip { tables: Vec<String> },
}

#[derive(Serialize, Deserialize)]
struct Stored {
    format: u32,
    request: Request,
}

impl Store {
    /// Returns a name that appears in [`Manifest::finished_requests`] once it has been served.
    pub async fn ask(&self, request: Request, now: Time, asker: &str) -> Result<String> {
        let name = format!("{}-{asker}.json", now.timestamp_micros());
        self.put(
            &format!("requests/{name}"),
            serde_json::to_vec(&Stored { format: FORMAT, request })?.into(),
        )
        .await?;
        Ok(name)
    }
}

impl Manifest {
    pub fn finish_request(&mut self, name: String) {
        self.finished_requests.push(name);
        self.finished_requests.drain(..self.finished_requests.len().saturating_sub(REMEMBERED));
    }
}

impl Lease {
    /// Unfinished requests, oldest first.
    pub async fn requests(&self) -> Result<Vec<(String, Request)>> {
        let names = self.store.list("requests").await?.into_iter().filter(|name| name.ends_with(".json"));
        let (finished, open): (Vec<_>, Vec<_>) =
            names.partition(|n| self.manifest().finished_requests.contains(n));
        if !finished.is_empty() {
            // A request goes only after a stored manifest says that it is finished.
            self.write().await?;
            self.store.delete(finished.iter().map(|name| format!("requests/{name}")).collect()).await;
        }
        let mut requests = Vec::new();
        for name in open {
            let Some(bytes) = self.store.get(&format!("requests/{name}")).await? else { continue };
            let stored = check_format(&bytes).and_then(|()| Ok(serde_json::from_slice::<Stored>(&bytes)?));
            requests
                .push((name.clone(), stored.with_context(|| format!("state file requests/{name}"))?.request));
        }
        Ok(requests)
    }
}
