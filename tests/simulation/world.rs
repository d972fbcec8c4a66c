//! All that lies outside the workers, and that a seed decides.

use std::{
    path::Path,
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use dsql_mirror::{
    config::Config,
    model::{Clock, TableName, TableSchema, Time, Version},
    schema::{self, Catalog, CatalogOrigin, Tables},
};
use rand::{Rng, SeedableRng, rngs::SmallRng};
use tokio::time::Instant;

use crate::{
    checker::{Checker, FILTERED, MATCHING, TABLES},
    sink::{self, Trouble},
    upstream::Stream,
};

pub struct World {
    pub rng: SmallRng,
    /// Zero once healed.
    pub fault_scale: u32,
    pub config: Arc<Config>,
    /// It may have one more history.
    final_config: Arc<Config>,
    pub checker: Checker,
    pub stream: Stream,
    /// How many tables the source has so far.
    pub source_tables: usize,
    /// Whether the first of them has gained its third column.
    pub has_extra_column: bool,
    /// The tables, and then their histories.
    pub sink: [sink::Table; 2 * TABLES],
    pub troubles: [Option<Trouble>; TABLES],
    pub commits_together: bool,
    /// It refuses some rows, which become dead letters.
    pub is_sink_picky: bool,
    pub clock: Clock,
    /// Wall time that passed without the workers' timers noticing.
    skipped: Arc<Mutex<Duration>>,
}

#[derive(Clone)]
pub struct Shared(Arc<Mutex<World>>);

impl Shared {
    pub fn new(seed: u64) -> Self {
        Self(Arc::new(World::new(seed).into()))
    }

    pub fn lock(&self) -> MutexGuard<'_, World> {
        self.0.lock().unwrap()
    }

    pub fn draw(&self, range: std::ops::Range<u64>) -> u64 {
        self.lock().rng.random_range(range)
    }
}

impl World {
    fn new(seed: u64) -> Self {
        let mut rng = SmallRng::seed_from_u64(seed);
        let mut checker = Checker::default();
        checker.whole_transactions = rng.random_bool(0.3);
        checker.has_scans = rng.random_bool(0.3);
        let has_markers = checker.has_scans && rng.random_bool(0.5);
        let mut settings = format!(
            "[commit]\ninterval = '{}s'\nmax_records = {}\nconsistency = '{}'\nallowed_lateness = '2s'\n[database]\n{}{}",
            rng.random_range(1..6),
            rng.random_range(2..20),
            if checker.whole_transactions { "transaction" } else { "row" },
            if checker.has_scans { "url = 'simulated'\n" } else { "" },
            if has_markers { "watermark_table = 'marks'" } else { "" },
        );
        // The last table may not exist yet.
        checker.is_filtered = rng.random_bool(0.5);
        for table in 0..TABLES - 1 {
            settings += &format!("\n[table.t{table}]");
            if table == FILTERED && checker.is_filtered {
                settings += &format!("\nwhere = 'value < {MATCHING}'");
            }
            if !checker.whole_transactions && rng.random_bool(0.2) {
                settings += &format!("\ninterval = '{}s'", rng.random_range(1..25));
            }
        }
        let config = |histories: &[usize]| {
            let names: Vec<_> = histories.iter().map(|table| format!("t{table}")).collect();
            Arc::new(
                Config::parse(&format!("tables.history = {names:?}\n{settings}"), Path::new("/")).unwrap(),
            )
        };
        // The first table always has one.
        let last = if rng.random_bool(0.5) { vec![0, 2] } else { vec![0] };
        checker.pasts[1].is_late = rng.random_bool(0.5);
        let all = config(&[&last[..], &[1]].concat());
        let first = if checker.pasts[1].is_late { config(&last) } else { all.clone() };
        let began = Instant::now();
        let skipped = Arc::new(Mutex::new(Duration::ZERO));
        let clock = Clock::new({
            let skipped = skipped.clone();
            move || {
                Time::from_timestamp(1_790_000_000, 0).unwrap() + began.elapsed() + *skipped.lock().unwrap()
            }
        });
        Self {
            fault_scale: rng.random_range(1..5),
            config: first,
            final_config: all,
            stream: Stream::default(),
            // Only a database can tell the workers of a new table.
            source_tables: if checker.has_scans { TABLES - 1 } else { TABLES },
            has_extra_column: false,
            sink: Default::default(),
            troubles: [None; TABLES],
            commits_together: rng.random_bool(0.3),
            is_sink_picky: !checker.whole_transactions && !checker.has_scans && rng.random_bool(0.3),
            checker,
            clock,
            skipped,
            rng,
        }
    }

    pub fn now(&self) -> Time {
        self.clock.now()
    }

    pub fn turn_on_more_history(&mut self) {
        self.config = self.final_config.clone();
    }

    pub fn has_history(&self, table: usize) -> bool {
        self.config.has_history(&TableName::parse(&format!("t{table}")))
    }

    pub fn skip(&self, span: Duration) {
        *self.skipped.lock().unwrap() += span;
    }

    /// The source's schema as it is now.
    pub fn catalog(&self) -> Catalog {
        let mut statements = String::new();
        for number in 0..self.source_tables {
            statements += &format!("CREATE TABLE t{number} (id bigint PRIMARY KEY, value bigint);");
        }
        if self.has_extra_column {
            statements += "ALTER TABLE t0 ADD COLUMN extra bigint";
        }
        let mut catalog = schema::parse(&statements).unwrap();
        if self.checker.has_scans {
            catalog.origin = CatalogOrigin::Live { read_at: Version::at(self.now()) };
            catalog.tables.iter_mut().for_each(|table| table.namings.clear());
        }
        catalog
    }

    pub fn tables(&self) -> Tables {
        schema::map(self.catalog(), &self.config).unwrap()
    }
}

pub fn table_number(table: &TableSchema) -> usize {
    table.name.table[1..].parse().unwrap()
}
