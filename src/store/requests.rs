//! How a verb asks the lease holder to change something.

use std::collections::BTreeSet;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::{Lease, Store, manifest::check_format};
use crate::model::{Key, Start, Time};

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    Replay(BTreeSet<String>),
    Drop(BTreeSet<String>),
    Reset(Start),
    Scan {
        tables: Vec<String>,
        from: Option<Vec<String>>,
    },
    Skip {
        tables: Vec<String>,
    },
    Pause {
        tables: Vec<String>,
    },
    Resume {
        tables: Vec<String>,
    },
    Adopt {
        tables: Vec<String>,
    },
    Repair,
    /// The keys are hashed, since a key may itself be what must go.
    Erase {
        table: String,
        keys: Vec<Key>,
    },
}

/// What has come of a [`Request::Erase`].
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Erasure {
    /// Places among the request's keys. If there are any, nothing was done.
    pub live_keys: Vec<usize>,
    /// Any other reason why it is not done.
    pub refusal: Option<String>,
    /// Places of the keys for which no delete is known, as for one that is mistyped.
    pub unknown_keys: Vec<usize>,
    pub versions: u64,
    pub dead_letters: usize,
    pub parked_pieces: usize,
    /// What may still hold the rows, in plain words.
    pub still_held: Vec<String>,
}

impl Request {
    fn least_format(&self) -> u32 {
        match self {
            Self::Erase { .. } => 4,
            Self::Pause { .. } | Self::Resume { .. } | Self::Adopt { .. } | Self::Repair => 2,
            _ => 1,
        }
    }
}

/// Those that are unfinished, by name, oldest first.
#[derive(Default)]
pub struct Requests {
    pub open: Vec<(String, Request)>,
    /// With why this release cannot read them. They stay for one that can.
    pub set_aside: Vec<(String, String)>,
}

#[derive(Serialize, Deserialize)]
struct RequestFile {
    format: u32,
    request: Request,
}

impl Store {
    /// Returns a name that appears in [`super::Manifest::finished_requests`] once it has been served.
    pub async fn ask(&self, request: Request, now: Time, asker: &str) -> Result<String> {
        let name = format!("{}-{asker}.json", now.timestamp_micros());
        let file = RequestFile { format: request.least_format(), request };
        self.put(&format!("requests/{name}"), serde_json::to_vec(&file)?.into()).await?;
        Ok(name)
    }
}

impl Lease {
    pub async fn requests(&self) -> Result<Requests> {
        let names = self.store.list("requests").await?.into_iter().filter(|name| name.ends_with(".json"));
        let (finished, open): (Vec<_>, Vec<_>) =
            names.partition(|n| self.manifest().finished_requests.contains(n));
        if !finished.is_empty() {
            // A request goes only after a stored manifest says that it is finished.
            self.write().await?;
            self.store.delete(finished.iter().map(|name| format!("requests/{name}")).collect()).await;
        }
        let mut requests = Requests::default();
        for name in open {
            let Some(bytes) = self.store.get(&format!("requests/{name}")).await? else { continue };
            match check_format(&bytes).and_then(|()| Ok(serde_json::from_slice::<RequestFile>(&bytes)?)) {
                Ok(file) => requests.open.push((name, file.request)),
                Err(error) => requests.set_aside.push((name, format!("{error:#}"))),
            }
        }
        Ok(requests)
    }
}
