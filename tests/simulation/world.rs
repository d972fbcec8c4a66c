//! One seed's story: write and break things, heal, and demand an exact mirror.

use std::{
    path::Path,
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use dsql_mirror::{
    config::Config,
    model::{Clock, KeySeed, Start, Stop, TableSchema, Time},
    observe::Board,
    pipeline::{Pipeline, Until},
    schema::{self, Tables},
    store::{Candidate, Request, Store, letters},
};
use object_store::memory::InMemory;
use rand::{Rng, SeedableRng, rngs::SmallRng};
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use crate::{
    checker::{Checker, TABLES},
    faults::Process,
    sink,
    store::FaultyStore,
    upstream::Stream,
};

const DAY: Duration = Duration::from_secs(86_400);
const SCHEMA: &str =
    "CREATE TABLE t0 (id bigint PRIMARY KEY, value bigint); CREATE TABLE t1 (LIKE t0 INCLUDING ALL)";

pub struct World {
    pub rng: SmallRng,
    /// Zero once healed.
    pub fault_scale: u32,
    pub checker: Checker,
    pub stream: Stream,
    pub sink: [sink::Table; TABLES],
    /// Wall time that passed without the workers' timers noticing.
    skipped: Arc<Mutex<Duration>>,
    clock: Clock,
}

#[derive(Clone)]
pub struct Shared(Arc<Mutex<World>>);

impl Shared {
    pub fn lock(&self) -> MutexGuard<'_, World> {
        self.0.lock().unwrap()
    }

    fn draw(&self, range: std::ops::Range<u64>) -> u64 {
        self.lock().rng.random_range(range)
    }
}

impl World {
    pub fn now(&self) -> Time {
        self.clock.now()
    }

    fn skip(&self, span: Duration) {
        *self.skipped.lock().unwrap() += span;
    }
}

pub fn table_number(table: &TableSchema) -> usize {
    table.name.table[1..].parse().unwrap()
}

/// Returns a number that depends on everything that happened.
pub async fn run(seed: u64) -> Result<u64, String> {
    let mut rng = SmallRng::seed_from_u64(seed);
    let (whole_transactions, has_scans, has_markers) =
        (rng.random_bool(0.3), rng.random_bool(0.3), rng.random_bool(0.5));
    let settings = format!(
        "[commit]\ninterval = '{}s'\nmax_records = {}\nconsistency = '{}'\nallowed_lateness = '2s'\n[database]\n{}{}",
        rng.random_range(1..6),
        rng.random_range(2..20),
        if whole_transactions { "transaction" } else { "row" },
        if has_scans { "url = 'simulated'\n" } else { "" },
        if has_scans && has_markers { "watermark_table = 'marks'" } else { "" },
    );
    let config = Arc::new(Config::parse(&settings, Path::new("/")).unwrap());
    let tables = schema::map(schema::parse(SCHEMA).unwrap(), &config).unwrap();
    let (began, skipped) = (Instant::now(), Arc::new(Mutex::new(Duration::ZERO)));
    let clock = Clock::new({
        let skipped = skipped.clone();
        move || Time::from_timestamp(1_790_000_000, 0).unwrap() + began.elapsed() + *skipped.lock().unwrap()
    });
    let mut checker = Checker::default();
    (checker.whole_transactions, checker.has_scans) = (whole_transactions, has_scans);
    let fault_scale = rng.random_range(1..5);
    let world = World {
        rng,
        fault_scale,
        checker,
        stream: Stream::default(),
        sink: Default::default(),
        skipped,
        clock,
    };
    let (world, objects) = (Shared(Arc::new(world.into())), Arc::new(InMemory::new()));
    let store = Store::over(objects.clone());

    world.lock().reshard();
    (0..if has_scans { 6 } else { 0 }).for_each(|_| world.lock().transact(false));
    for _ in 0..2 {
        tokio::spawn(keep_a_worker_running(world.clone(), objects.clone(), config.clone(), tables.clone()));
    }
    for _ in 0..50 {
        sleep(Duration::from_millis(world.draw(0..3000))).await;
        let now = world.lock().now();
        match world.draw(0..50) {
            0..2 => world.lock().reshard(),
            2 if has_scans => world.lock().trim(),
            3 if !has_scans => world.lock().send_bad_record(),
            4 if world.draw(0..3) == 0 => {
                drop(store.ask(Request::Reset(Start::Earliest), now, "operator").await.unwrap())
            }
            5 if has_scans => drop(
                store
                    .ask(Request::Scan { tables: vec!["public.t0".into()], from: None }, now, "operator")
                    .await
                    .unwrap(),
            ),
            _ => world.lock().transact(true),
        }
    }
    if !whole_transactions && !has_scans {
        let mut world = world.lock();
        world.skip(7 * DAY);
        std::mem::take(&mut world.stream.impaired)
            .into_iter()
            .for_each(|record| world.deliver(record, 10_000));
    }
    sleep(Duration::from_secs(10)).await;
    world.lock().fault_scale = 0;
    converge(&world, &store).await?;

    // Tombstones expire, and then the oldest records come yet again.
    if world.draw(0..3) == 0 {
        world.lock().skip(15 * DAY);
        sleep(Duration::from_secs(60)).await;
        let records = world.lock().stream.ever_sent.clone();
        records.into_iter().for_each(|record| world.lock().deliver(record, 15_000));
        converge(&world, &store).await?;
    }
    let (manifest, mut stored) = (store.manifest().await.unwrap().unwrap(), Vec::new());
    for file in &manifest.letters {
        stored.extend(
            letters::read(&store, file).await.unwrap().iter().flat_map(|letter| letter.records().unwrap()),
        );
    }
    let mut world = world.lock();
    match world
        .stream
        .bad_records
        .iter()
        .find(|bad| stored.iter().filter(|record| record == bad).count() != 1)
    {
        Some(bad) => Err(format!("{bad:?} is not exactly one dead letter")),
        None => Ok(world.rng.random::<u64>() ^ manifest.number),
    }
}

/// Waits until the checkpoint has passed everything, and then demands that the tables are exact.
async fn converge(world: &Shared, store: &Store) -> Result<(), String> {
    let mut drained_at = None;
    for _ in 0..200 {
        sleep(Duration::from_secs(3)).await;
        let manifest = store.manifest().await.unwrap().unwrap_or_default();
        let mut world = world.lock();
        if let Some(violation) = &world.checker.violation {
            return Err(violation.clone());
        }
        // Without a marker, a repair is sure to be complete only once the stream has moved on.
        if world.is_drained() && manifest.tables.values().any(|table| table.load.again_after.is_some()) {
            world.transact(true);
            drained_at = None;
        }
        drained_at = drained_at.or((world.is_drained()).then(|| world.now()));
        let is_loaded =
            |load: &dsql_mirror::store::Load| load.loaded && !load.is_busy() && load.again_after.is_none();
        let is_scanning =
            world.checker.has_scans && !manifest.tables.values().all(|table| is_loaded(&table.load));
        if drained_at.is_some() && manifest.checkpoint.read_to > drained_at && !is_scanning {
            let Some(table) =
                (0..TABLES).find(|&table| !world.checker.is_exact(table, world.sink[table].rows()))
            else {
                return Ok(());
            };
            // A set of pieces that was completed in a full batch is applied by the next.
            if manifest.checkpoint.read_to > drained_at.map(|at| at + Duration::from_secs(60)) {
                return Err(format!(
                    "table {table} is {:?}, not {:?}",
                    world.sink[table].rows(),
                    world.checker.source_at(table, i64::MAX)
                ));
            }
        }
    }
    Err("the mirror never caught up".into())
}

async fn keep_a_worker_running(world: Shared, objects: Arc<InMemory>, config: Arc<Config>, tables: Tables) {
    loop {
        let (process, stop, clock) =
            (Process::new(world.clone()), CancellationToken::new(), world.lock().clock.clone());
        let pipeline = Pipeline {
            config: config.clone(),
            tables: tables.clone(),
            source: Some(Arc::new(process.clone())),
            sink: Box::new(sink::Tables { process: process.clone(), snapshots: [0; TABLES] }),
            database: config.database.as_ref().map(|_| Arc::new(process.clone()) as _),
            store: Store::over(Arc::new(FaultyStore(process.clone(), objects.clone()))),
            candidate: Candidate {
                id: format!("{:012x}", world.draw(0..1 << 48)),
                seed: KeySeed(world.draw(0..u64::MAX), 1),
            },
            board: Board::new(clock.clone()),
            clock,
            until: Until::Stopped,
            stop: stop.clone(),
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
            outcome = tokio_util::task::AbortOnDropHandle::new(tokio::spawn(pipeline.run())) => outcome.unwrap_or_else(|panic| Err(panic.into())),
            () = rollout => Ok(()),
        };
        process.killed.cancel();
        if let Err(error) = outcome {
            let text = format!("{error:#}");
            // A replaced worker may also find that its successor has collected a file.
            let is_expected =
                ["injected", "committed first", "is missing"].iter().any(|part| text.contains(part));
            if !is_expected && !matches!(Stop::of(&error), Some(Stop::Fenced)) {
                world.lock().checker.fail(format!("a worker stopped: {text}"));
            }
        }
        sleep(Duration::from_millis(world.draw(0..5000))).await;
    }
}
