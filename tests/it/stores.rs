//! What the state store must do in a folder and on S3.

use std::sync::Arc;

use arrow_array::{ArrayRef, Int32Array};
use dsql_mirror::{
    model::{Clock, KeySeed, Stop, Version},
    platform::{aws::Aws, objects::Location},
    store::{Candidate, Lease, Request, Standby, Store, ledger},
};

use crate::support::{
    Project, SCHEMA, assert_mentions, eventually,
    http::RUNTIME,
    records::{delete, upsert},
    services::{bucket, service, unique},
};

async fn open(location: Location) -> Store {
    Store::open(&location, &Aws::default()).await.unwrap()
}

async fn take(store: &Store) -> Option<Lease> {
    let mut standby =
        Standby::new(store.clone(), Candidate { id: unique(), seed: KeySeed(1, 2) }, Clock::system());
    standby.look(standby.highest().await.unwrap()).await.unwrap();
    standby.try_take_over().await.unwrap()
}

/// Takes over as a standby does once the holder has been silent for long enough.
async fn take_from_paused(store: &Store) -> Lease {
    let mut standby =
        Standby::new(store.clone(), Candidate { id: unique(), seed: KeySeed(1, 2) }, Clock::system());
    loop {
        standby.look(standby.highest().await.unwrap()).await.unwrap();
        if let Some(lease) = standby.try_take_over().await.unwrap() {
            return lease;
        }
        tokio::time::sleep(std::time::Duration::from_millis(500)).await;
    }
}

pub fn store_tombstone(project: &Project, id: i32, version: i64) {
    RUNTIME.block_on(async {
        let lease = take(&open(Location::Folder(project.path("state"))).await).await.unwrap();
        let key = lease.manifest().seed.keys([&(Arc::new(Int32Array::from(vec![id])) as ArrayRef)])[0];
        let sections = [(lease.change().ledger_of("public.t"), vec![(key, Version(version))])].into();
        let file = ledger::write(&lease, sections, chrono::Utc::now()).await.unwrap();
        lease.change().replace_tombstones(&[], file);
        lease.write().await.unwrap();
    });
}

fn is_fenced(outcome: anyhow::Result<()>) -> bool {
    matches!(Stop::of(&outcome.unwrap_err()), Some(Stop::Fenced))
}

async fn conforms(store: Store) {
    assert!(store.manifest().await.unwrap().is_none());
    let (a, b) = tokio::join!(take(&store), take(&store));
    assert!(a.is_some() != b.is_some(), "exactly one of two racing workers wins");
    let first = a.or(b).unwrap();
    assert!(take(&store).await.is_none());
    first.release().await.unwrap();
    let paused = take(&store).await.expect("a released lease is free at once");

    // The successor's files and manifests outlive whatever the paused worker goes on to do.
    let abandoned = paused.put_file("piece", "old".into()).await.unwrap();
    let holder = take_from_paused(&store).await;
    assert_eq!(holder.manifest().epoch.0, 3);
    let sections = [(holder.change().ledger_of("t"), vec![(KeySeed(1, 2).hash(b"key"), Version(1))])].into();
    let file = ledger::write(&holder, sections, chrono::Utc::now()).await.unwrap().unwrap();
    assert!(is_fenced(paused.collect().await) && is_fenced(paused.confirm().await));
    holder.change().replace_tombstones(&[], Some(file.clone()));
    holder.write().await.unwrap();
    let request = store.ask(Request::Skip { tables: Vec::new() }, chrono::Utc::now(), "verb").await.unwrap();
    for _ in 0..20 {
        holder.collect().await.unwrap();
    }
    // Its next number has been collected by now, and so is free.
    assert!(is_fenced(paused.write().await));
    assert_eq!(store.manifest().await.unwrap().unwrap().epoch.0, 3);
    assert!(store.file(&file.name).await.is_ok() && store.file(&abandoned).await.is_err());
    assert_eq!(holder.requests().await.unwrap().open[0].0, request);
}

#[test]
fn a_folder_conforms() {
    let folder = tempfile::tempdir().unwrap();
    RUNTIME.block_on(async { conforms(open(Location::Folder(folder.path().into())).await).await });
}

#[test]
fn s3_conforms() {
    assert_eq!(std::env::var("AWS_ENDPOINT_URL").unwrap(), service("LOCALSTACK"));
    let location = Location::S3 { bucket: bucket(), prefix: "a/b".into() };
    RUNTIME.block_on(async { conforms(open(location).await).await });
}

#[test]
fn a_standby_is_ready_and_takes_over_after_a_stop_and_after_a_kill() {
    let project = Project::new(SCHEMA, &format!("state.url = 's3://{}/state'", bucket()));
    let mut holder = project.start();
    for (id, is_clean) in [(1, true), (2, false)] {
        eventually("it holds the lease", || holder.status()["role"] == "holder");
        let standby = project.start();
        eventually("the standby is ready", || standby.get("/readyz").0 == 200);
        assert_eq!((standby.metric("lease_holder"), holder.metric("lease_holder")), (Some(0.0), Some(1.0)));
        let former = std::mem::replace(&mut holder, standby);
        if is_clean {
            former.stop()
        } else {
            drop(former)
        }
        project.feed(&[upsert(id, 10)]);
        eventually("the row arrives", || project.versions("t").len() == id as usize);
    }
}

#[test]
fn a_change_older_than_expired_tombstones_is_a_dead_letter() {
    let project = Project::new(SCHEMA, "state.keep_tombstones = '1ms'");
    project.mirror(&[upsert(2, 5), delete(1, 30)]);
    project.run();
    project.mirror(&[delete(1, 10), upsert(1, 20), upsert(2, 25), upsert(3, 31)]);
    assert_eq!(project.versions("t"), [(2, 25), (3, 31)]);
    let letters = project.letters();
    assert_eq!(letters.len(), 1);
    assert_mentions(
        &project.exits(0, &format!("dead-letters show {}", letters[0]["id"].as_str().unwrap())),
        &["expired", r#""note":"v20""#],
    );
}

#[test]
fn the_store_stays_small_over_many_commits_and_files() {
    let project = Project::new(SCHEMA, "commit.max_records = 1");
    (0..300).for_each(|id| project.feed(&[delete(id, 30)]));
    project.run();
    assert!(project.files_in("state").len() < 25, "{:?}", project.files_in("state"));
    project.set("commit.max_records = 1000");
    project.mirror(&(0..301).map(|id| upsert(id, 20)).collect::<Vec<_>>());
    assert_eq!(project.versions("t"), [(300, 20)]);
    assert_eq!(project.status()["records"]["superseded"], 300, "no file was read twice");
    assert_eq!(project.json("checkpoint show --json").len(), 301);
}
