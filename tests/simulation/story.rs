//! One seed's story: write and break things, heal, and demand an exact mirror.

use std::{sync::Arc, time::Duration};

use arrow_array::{ArrayRef, Int64Array};
use dsql_mirror::{
    model::{Start, Time},
    observe::TableCondition,
    pipeline::stored_status,
    store::{
        Agreement, Load, Manifest, Request, Store,
        letters::{self, StoredLetter},
    },
};
use object_store::memory::InMemory;
use rand::Rng;
use tokio::time::sleep;

use crate::{
    checker::TABLES,
    sink::Trouble,
    upstream::KEYS,
    worker,
    world::{Shared, World},
};

const DAY: Duration = Duration::from_secs(86_400);
const LOOK_EVERY: Duration = Duration::from_secs(3);

struct Story {
    world: Shared,
    /// Without faults.
    store: Store,
    has_scans: bool,
}

/// Returns a number that depends on everything that happened.
pub async fn run(seed: u64) -> Result<u64, String> {
    let world = Shared::new(seed);
    let objects = Arc::new(InMemory::new());
    let has_scans = world.lock().checker.has_scans;
    let story = Story { world: world.clone(), store: Store::over(objects.clone()), has_scans };

    world.lock().reshard();
    if has_scans {
        (0..6).for_each(|_| world.lock().transact(false));
    }
    for _ in 0..2 {
        tokio::spawn(worker::keep_running(world.clone(), objects.clone()));
    }
    for _ in 0..60 {
        sleep(Duration::from_millis(world.draw(0..3000))).await;
        story.let_something_happen().await;
    }
    story.heal().await?;
    match world.draw(0..4) {
        0 => story.send_everything_again_after_tombstones_expire().await?,
        1 if !has_scans => story.pause_for_longer_than_tombstones_last().await?,
        _ => {}
    }

    let stored: Vec<_> = story.letters().await.iter().flat_map(|letter| letter.records().unwrap()).collect();
    let number = story.manifest().await.number;
    let mut world = world.lock();
    for bad in &world.stream.bad_records {
        if stored.iter().filter(|record| *record == bad).count() != 1 {
            return Err(format!("{bad:?} is not exactly one dead letter"));
        }
    }
    Ok(world.rng.random::<u64>() ^ number)
}

fn judge(world: &World, table: usize) -> Result<(), String> {
    let rows = world.sink[table].rows();
    if !world.checker.is_exact(table, &rows) {
        return Err(format!("table {table} is {rows:?}, not {:?}", world.checker.source_at(table, i64::MAX)));
    }
    if world.has_history(table) {
        world.checker.judge_history(table, &world.sink[TABLES + table].entries, &rows)?;
    }
    Ok(())
}

impl Story {
    async fn let_something_happen(&self) {
        let world = &self.world;
        let table = world.draw(0..TABLES as u64) as usize;
        let tables = vec![format!("public.t{table}")];
        match world.draw(0..64) {
            0..2 => world.lock().reshard(),
            2 if self.has_scans => world.lock().trim(),
            3 if !self.has_scans => world.lock().send_bad_record(),
            4 if world.draw(0..3) == 0 => self.ask(Request::Reset(Start::Earliest)).await,
            5 if self.has_scans => {
                self.ask(Request::Scan { tables: vec!["public.t0".into()], from: None }).await
            }
            5 => self.replay().await,
            6 => world.lock().troubles[table] = Some(Trouble::Failing),
            7 if world.draw(0..2) == 0 => world.lock().troubles[table] = Some(Trouble::NeedsPerson),
            8 => self.ask(Request::Pause { tables }).await,
            9..13 => {
                world.lock().troubles[table] = None;
                self.ask(Request::Resume { tables }).await;
            }
            13 => world.lock().has_extra_column = true,
            14 => world.lock().source_tables = TABLES,
            15 => world.lock().troubles[table] = Some(Trouble::HistoryFailing),
            16 => world.lock().turn_on_more_history(),
            17 => self.erase(table).await,
            _ => world.lock().transact(true),
        }
    }

    /// A dead letter would go with its key, and the row that it holds would be missed.
    async fn erase(&self, table: usize) {
        let id: ArrayRef = Arc::new(Int64Array::from(vec![self.world.draw(0..KEYS as u64) as i64]));
        let keys = self.manifest().await.seed.keys([&id]);
        if !self.world.lock().is_sink_picky {
            self.ask(Request::Erase { table: format!("public.t{table}"), keys }).await;
        }
    }

    async fn heal(&self) -> Result<(), String> {
        self.world.lock().turn_on_more_history();
        if self.world.lock().stream.has_impaired_records() {
            self.world.lock().skip(7 * DAY);
            self.world.lock().deliver_impaired_records();
        }
        self.world.lock().troubles = [None; TABLES];
        self.ask(Request::Resume { tables: (0..TABLES).map(|table| format!("public.t{table}")).collect() })
            .await;
        sleep(Duration::from_secs(10)).await;
        self.world.lock().fault_scale = 0;
        if std::mem::take(&mut self.world.lock().is_sink_picky) {
            // A commit that is under way may still refuse rows.
            self.wait_until_caught_up(self.wait_until_drained().await).await?;
            self.replay().await;
            sleep(Duration::from_secs(10)).await;
        }
        self.demand_exact_tables().await?;
        self.demand_no_good_record_among_letters().await
    }

    async fn send_everything_again_after_tombstones_expire(&self) -> Result<(), String> {
        self.world.lock().skip(15 * DAY);
        sleep(Duration::from_secs(60)).await;
        self.world.lock().send_everything_again();
        self.demand_exact_tables().await
    }

    /// The paused table has yet to meet old records, so it needs its tombstones however old they are.
    async fn pause_for_longer_than_tombstones_last(&self) -> Result<(), String> {
        let world = &self.world;
        let tables = vec![format!("public.t{}", world.draw(0..TABLES as u64))];
        self.ask(Request::Pause { tables: tables.clone() }).await;
        sleep(Duration::from_secs(10)).await;
        world.lock().fault_scale = 1;
        world.lock().send_everything_again();
        for _ in 0..10 {
            sleep(Duration::from_millis(world.draw(0..3000))).await;
            world.lock().transact(true);
        }
        world.lock().deliver_impaired_records();
        world.lock().fault_scale = 0;
        let drained_at = self.wait_until_drained().await;
        self.wait_until("the other tables went on", |manifest| {
            manifest.main.checkpoint.read_to > Some(drained_at)
        })
        .await?;
        sleep(Duration::from_secs(30)).await;
        world.lock().skip(15 * DAY);
        sleep(Duration::from_secs(60)).await;
        self.ask(Request::Resume { tables }).await;
        self.demand_exact_tables().await?;
        self.demand_no_good_record_among_letters().await
    }

    async fn demand_exact_tables(&self) -> Result<(), String> {
        let mut drained_at = self.wait_until_drained().await;
        loop {
            let manifest = self.wait_until_caught_up(drained_at).await?;
            // Without a marker, a repair is sure to be complete only once the stream has moved on.
            if manifest.tables.values().any(|table| table.load.again_after.is_some()) {
                self.world.lock().transact(true);
                drained_at = self.wait_until_drained().await;
                continue;
            }
            let world = self.world.lock();
            let Err(violation) = (0..TABLES).try_for_each(|table| judge(&world, table)) else {
                return Ok(());
            };
            // A set of pieces that was completed in a full batch is applied by the next.
            if manifest.main.checkpoint.read_to > Some(drained_at + Duration::from_secs(60)) {
                return Err(violation);
            }
        }
    }

    async fn demand_no_good_record_among_letters(&self) -> Result<(), String> {
        let letters = self.letters().await;
        match letters.iter().find(|letter| !letter.records().unwrap()[0].starts_with(b"{broken")) {
            Some(letter) => Err(format!("{} is a dead letter: {}", letter.position, letter.cause)),
            None => Ok(()),
        }
    }

    async fn wait_until_drained(&self) -> Time {
        // Workers write markers for as long as they run.
        let due = self.world.lock().stream.last_due();
        tokio::time::sleep_until(due + Duration::from_millis(1)).await;
        self.world.lock().now()
    }

    /// Until every table has all that reached the stream by then, and no scan is left.
    async fn wait_until_caught_up(&self, time: Time) -> Result<Manifest, String> {
        let is_loaded = |load: &Load| !self.has_scans || (load.loaded && !load.is_busy());
        self.wait_until("the mirror caught up", |manifest| {
            manifest.main.checkpoint.read_to > Some(time)
                && manifest.places.is_empty()
                && manifest.paused.is_empty()
                && manifest
                    .tables
                    .values()
                    .all(|table| is_loaded(&table.load) && table.agreement() == Agreement::Sure)
        })
        .await
    }

    async fn wait_until(&self, what: &str, holds: impl Fn(&Manifest) -> bool) -> Result<Manifest, String> {
        for _ in 0..400 {
            sleep(LOOK_EVERY).await;
            let manifest = self.manifest().await;
            if let Some(violation) = &self.world.lock().checker.violation {
                return Err(violation.clone());
            }
            if holds(&manifest) {
                return Ok(manifest);
            }
            // A worker may hear of a table's trouble only after it has been mended and resumed.
            for table in stored_status(&manifest).tables {
                if table.state == TableCondition::Paused && !manifest.paused.contains(&table.name) {
                    self.ask(Request::Resume { tables: vec![table.name] }).await;
                }
            }
        }
        Err(format!("it never happened that {what}"))
    }

    async fn manifest(&self) -> Manifest {
        self.store.manifest().await.unwrap().unwrap_or_default()
    }

    async fn letters(&self) -> Vec<StoredLetter> {
        let mut all = Vec::new();
        for file in &self.manifest().await.letters {
            all.extend(letters::read(&self.store, file).await.unwrap());
        }
        all
    }

    async fn replay(&self) {
        let ids = self.letters().await.into_iter().map(|letter| letter.id).collect();
        self.ask(Request::Replay(ids)).await;
    }

    async fn ask(&self, request: Request) {
        // A request is named by its time.
        sleep(Duration::from_millis(1)).await;
        let now = self.world.lock().now();
        self.store.ask(request, now, "operator").await.unwrap();
    }
}
