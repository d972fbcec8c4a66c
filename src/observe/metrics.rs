//! Prometheus metrics. Their names are a public interface. Labels are outcomes, kinds of request, tables
//! and open shards, so their number is bounded.

use prometheus::{
    Gauge, GaugeVec, Histogram, HistogramOpts, IntCounter, IntCounterVec, Opts, Registry, TextEncoder,
    core::Collector, exponential_buckets,
};

use super::{Role, Status, TableCondition};
use crate::{model::Counts, platform::bill};

pub struct Metrics {
    registry: Registry,
    pub records_read: IntCounter,
    records: IntCounterVec,
    pub rescued_values: IntCounter,
    pub scanned_rows: IntCounter,
    pub history_versions: IntCounter,
    pub late_arrivals: IntCounter,
    pub greatest_lateness: Gauge,
    pub late_changes: IntCounter,
    pub forced_releases: IntCounter,
    pub commit_seconds: Histogram,
    pub commit_failures: IntCounter,
    pub source_throttles: IntCounter,
    pub retention: Gauge,
    pub upstream_active: GaugeVec,
    pub verify_differences: GaugeVec,
    pub memory_limit: Gauge,
    table_changes: IntCounterVec,
    table_rows_written: IntCounterVec,
    write_amplification: GaugeVec,
}

fn registry() -> Registry {
    Registry::new_custom(Some("dsql_mirror".into()), None).expect("the prefix is valid")
}

fn add<M: Collector + Clone + 'static>(registry: &Registry, metric: prometheus::Result<M>) -> M {
    let metric = metric.expect("the metric is valid");
    registry.register(Box::new(metric.clone())).expect("its name is new");
    metric
}

impl Metrics {
    pub(super) fn new() -> Self {
        let registry = registry();
        let counter = |name: &str, help: &str| add(&registry, IntCounter::new(name, help));
        let gauge = |name: &str, help: &str| add(&registry, Gauge::new(name, help));
        let gauges = |name: &str, help: &str, label: &str| {
            add(&registry, GaugeVec::new(Opts::new(name, help), &[label]))
        };
        let by_table =
            |name: &str, help: &str| add(&registry, IntCounterVec::new(Opts::new(name, help), &["table"]));
        let commits =
            HistogramOpts::new("commit_duration_seconds", "Time from sealing a batch to its checkpoint.");
        let metrics = Self {
            records_read: counter("records_read_total", "Records read from the source."),
            records: add(
                &registry,
                IntCounterVec::new(
                    Opts::new("records_total", "Records by what became of them."),
                    &["outcome"],
                ),
            ),
            rescued_values: counter("rescued_values_total", "Values put in _cdc_rescued."),
            history_versions: counter("history_versions_total", "Rows added to history tables."),
            scanned_rows: counter(
                "scanned_rows_total",
                "Rows that scans read from the database and committed.",
            ),
            late_arrivals: counter(
                "late_arrivals_total",
                "Records older than their shard's newest by more than the allowed lateness.",
            ),
            greatest_lateness: gauge(
                "greatest_lateness_seconds",
                "The most that a record has trailed its shard's newest.",
            ),
            late_changes: counter(
                "late_changes_total",
                "Changes applied at or below a cut that was already published.",
            ),
            forced_releases: counter(
                "forced_releases_total",
                "Times that held changes were released without being whole.",
            ),
            commit_seconds: add(
                &registry,
                Histogram::with_opts(commits.buckets(exponential_buckets(0.01, 2.0, 14).expect("valid"))),
            ),
            commit_failures: counter(
                "commit_failures_total",
                "Failed attempts to open a table or commit to it.",
            ),
            source_throttles: counter("source_throttles_total", "Reads that Kinesis throttled."),
            retention: gauge("source_retention_seconds", "How long Kinesis keeps records; 0 for files."),
            upstream_active: gauges("upstream_active", "Whether DSQL reports its stream ACTIVE.", "stream"),
            verify_differences: gauges(
                "verify_differences",
                "Rows that the last scheduled verify found wrong.",
                "table",
            ),
            memory_limit: gauge("memory_limit_bytes", "The setting limits.memory."),
            table_changes: by_table("table_changes_total", "Changes committed to an Iceberg table."),
            table_rows_written: by_table(
                "table_rows_written_total",
                "Rows written to an Iceberg table's data files, rewritten ones included.",
            ),
            write_amplification: gauges(
                "table_write_amplification",
                "Rows written for each change, since the worker started.",
                "table",
            ),
            registry: registry.clone(),
        };
        add(&registry, Ok(bill::REQUESTS.clone()));
        metrics.count(Counts::default());
        metrics
    }

    pub fn count(&self, counts: Counts) {
        counts
            .by_outcome()
            .into_iter()
            .for_each(|(outcome, count)| self.records.with_label_values(&[outcome]).inc_by(count));
    }

    pub fn count_writes(&self, table: &str, changes: u64, rows: u64) {
        let all_changes = self.table_changes.with_label_values(&[table]);
        let all_rows = self.table_rows_written.with_label_values(&[table]);
        all_changes.inc_by(changes);
        all_rows.inc_by(rows);
        if all_changes.get() > 0 {
            let amplification = all_rows.get() as f64 / all_changes.get() as f64;
            self.write_amplification.with_label_values(&[table]).set(amplification);
        }
    }

    pub(super) fn render(&self, status: &Status) -> String {
        let now = registry();
        let set = |name: &str, help: &str, label: Option<&str>, values: Vec<(&str, Option<f64>)>| {
            let gauges = add(&now, GaugeVec::new(Opts::new(name, help), label.as_slice()));
            for (of, value) in values.into_iter().filter_map(|(of, value)| Some((of, value?))) {
                gauges.with_label_values(label.map(|_| of).as_slice()).set(value);
            }
        };
        let one = |name: &str, help: &str, value: Option<f64>| set(name, help, None, vec![("", value)]);
        let (flag, seconds) = (|is: bool| Some(f64::from(u8::from(is))), |nanos: i64| nanos as f64 / 1e9);
        one(
            "lease_holder",
            "1 on the worker that holds the lease, 0 on a standby.",
            flag(status.role == Role::Holder),
        );
        one("healthy", "0 while there is trouble that needs a person.", flag(status.healthy));
        one("memory_bytes", "Anonymous memory of the process.", anonymous_memory());
        // A standby only relays these, and sums over workers would count them twice.
        if status.role != Role::Standby {
            one(
                "lag_seconds",
                "Age of the moment up to which the sink holds the stream.",
                status.lag_seconds,
            );
            one("dead_letters", "Dead letters waiting.", Some(status.dead_letters as f64));
            one(
                "parked_pieces",
                "Pieces of chunked records that wait for the rest.",
                Some(status.parked_pieces as f64),
            );
            one(
                "cut_timestamp_seconds",
                "Commit time up to which every table holds whole transactions.",
                status.cut_ts_ns.map(seconds),
            );
            one(
                "heartbeat_timestamp_seconds",
                "Commit time of the last heartbeat that came back.",
                status.heartbeat_at.map(|t| t.timestamp() as f64),
            );
            let shards = status.shards.iter().map(|shard| (&*shard.id, shard.lag_seconds)).collect();
            set(
                "shard_lag_seconds",
                "Age of the moment up to which a shard has been read.",
                Some("shard"),
                shards,
            );
            let tables = |name: &str, help: &str, value: &dyn Fn(&super::TableStatus) -> Option<f64>| {
                set(
                    name,
                    help,
                    Some("table"),
                    status.tables.iter().map(|table| (&*table.name, value(table))).collect(),
                );
            };
            tables("table_rows", "Live rows.", &|table| table.rows.map(|rows| rows as f64));
            tables(
                "table_freshness_seconds",
                "Time from the source's commit of the newest change to the sink's.",
                &|table| table.freshness_seconds,
            );
            tables(
                "table_deletes_purged_timestamp_seconds",
                "Rows that the mirror deleted before this time have left every file.",
                &|table| table.deletes_purged_until.map(|time| time.timestamp() as f64),
            );
            tables("table_complete", "0 while a table waits for a scan or is being scanned.", &|table| {
                flag(table.complete)
            });
            tables(
                "table_lag_seconds",
                "Age of the moment up to which a table holds the stream.",
                &|table| table.lag_seconds,
            );
            tables(
                "table_retention_left_seconds",
                "Time until the stream drops records that a stopped table lacks.",
                &|table| table.seconds_left,
            );
            let options = Opts::new("table_state", "1 for the state that a table is in, 0 for the others.");
            let states = add(&now, GaugeVec::new(options, &["table", "state"]));
            for table in &status.tables {
                for state in TableCondition::ALL {
                    states
                        .with_label_values(&[&table.name, state.name()])
                        .set(u8::from(table.state == state).into());
                }
            }
        }
        TextEncoder::new()
            .encode_to_string(&[self.registry.gather(), now.gather()].concat())
            .unwrap_or_default()
    }
}

fn anonymous_memory() -> Option<f64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kibibytes =
        status.lines().find_map(|line| line.strip_prefix("RssAnon:"))?.split_whitespace().next()?;
    kibibytes.parse::<f64>().ok().map(|kibibytes| kibibytes * 1024.0)
}
