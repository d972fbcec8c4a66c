//! Inserts every key, then updates (90%) or deletes (10%) keys chosen uniformly. Records are
//! shuffled locally; 1% are far later, and 2% come twice.

use std::{cmp::Reverse, collections::BinaryHeap, fmt::Write};

use rand::{Rng, SeedableRng, rngs::SmallRng};
use serde_json::{Value, json};

const FIRST_COMMIT_NS: u64 = 1_790_000_000_000_000_000;
const ABSENT: u32 = u32::MAX;

#[derive(Clone, Copy)]
pub struct Shape {
    pub keys: usize,
    pub changes: usize,
    pub tables: usize,
    pub extra_columns: usize,
}

impl Shape {
    fn table(&self, key: usize) -> String {
        if self.tables == 1 { "orders".into() } else { format!("orders{}", key % self.tables) }
    }

    pub fn schema(&self) -> String {
        let extra: String =
            (0..self.extra_columns).map(|n| format!(", c{n} {}", ["bigint", "text"][n % 2])).collect();
        let columns = "id uuid PRIMARY KEY, customer_id bigint, status text, quantity integer, price numeric(12,2), \
                       note text, created_at timestamptz, updated_at timestamptz";
        (0..self.tables)
            .map(|key| format!("CREATE TABLE {} ({columns}{extra});\n", self.table(key)))
            .collect()
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Change {
    number: u32,
    key: u32,
    op: char,
}

pub struct Workload {
    shape: Shape,
    /// By how many places a record may be late. Without it, a fifth of the stream.
    lateness: Option<usize>,
    /// Keys before this one do not change any more.
    first_changing: usize,
    /// No key is deleted after so many changes.
    deletes_until: usize,
    rng: SmallRng,
    made: usize,
    /// Each key's last change, while it is live.
    live: Vec<u32>,
    on_the_way: BinaryHeap<Reverse<(usize, Change)>>,
}

fn version(number: u32) -> u64 {
    FIRST_COMMIT_NS + u64::from(number) * 100_001
}

fn bits(seed: u64) -> u128 {
    SmallRng::seed_from_u64(seed).random()
}

fn quantity(number: u32) -> u64 {
    bits(version(number)) as u64 % 19 + 1
}

impl Workload {
    pub fn new(shape: Shape) -> Self {
        Self {
            shape,
            lateness: None,
            first_changing: 0,
            deletes_until: usize::MAX,
            rng: SmallRng::seed_from_u64(1),
            made: 0,
            live: vec![ABSENT; shape.keys],
            on_the_way: BinaryHeap::new(),
        }
    }

    pub fn late_by(self, places: usize) -> Self {
        Self { lateness: Some(places), ..self }
    }

    pub fn deleting_until(self, changes: usize) -> Self {
        Self { deletes_until: changes, ..self }
    }

    pub fn change_only_the_last(&mut self, keys: usize) {
        self.first_changing = self.shape.keys - keys;
    }

    pub fn schema(&self) -> String {
        self.shape.schema()
    }

    pub fn extend(&mut self, changes: usize) {
        self.shape.changes += changes;
    }

    /// Makes no more changes, and only delivers those that are on their way.
    pub fn draining(&mut self) -> &mut Self {
        self.shape.changes = self.made;
        self
    }

    /// The rows, the distinct keys, and a sum that depends on each row's version and a value.
    pub fn tally(&self) -> Value {
        let live = || self.live.iter().filter(|&&number| number != ABSENT);
        json!([
            live().count(),
            live().count(),
            live().map(|&number| version(number) % 1_000_003 * quantity(number)).sum::<u64>()
        ])
    }

    fn make(&mut self) {
        let key = if self.made < self.shape.keys {
            self.made
        } else {
            self.rng.random_range(self.first_changing..self.shape.keys)
        };
        let op = match self.live[key] {
            ABSENT => 'c',
            _ if self.rng.random_bool(0.1) && self.made < self.deletes_until => 'd',
            _ => 'u',
        };
        let (change, far) = (
            Change { number: self.made as u32, key: key as u32, op },
            self.lateness.unwrap_or(self.shape.changes / 5),
        );
        self.live[key] = if op == 'd' { ABSENT } else { change.number };
        let delay = if self.rng.random_bool(0.01) { far } else { 200 };
        self.on_the_way.push(Reverse((self.made + self.rng.random_range(0..delay), change)));
        if self.rng.random_bool(0.02) {
            self.on_the_way.push(Reverse((self.made + self.rng.random_range(0..far), change)));
        }
        self.made += 1;
    }

    fn record(&self, Change { number, key, op }: Change) -> Result<String, std::fmt::Error> {
        let (id, nanos, mut text) =
            (uuid::Uuid::from_u128(bits(key.into())), version(number), String::with_capacity(600));
        let (noise, start) = (bits(nanos), FIRST_COMMIT_NS / 1000);
        let low = noise as u64;
        if op == 'd' {
            write!(text, r#"{{"type":"full","op":"d","before":{{"id":"{id}"}},"after":null"#)?;
        } else {
            let (customer, status) =
                (u64::from(key) * 7919 % 100_000, ["new", "paid", "packed", "shipped"][low as usize & 3]);
            write!(
                text,
                r#"{{"type":"full","op":"{op}","before":null,"after":{{"id":"{id}","customer_id":{customer},"status":"{status}""#
            )?;
            write!(
                text,
                r#","quantity":{},"price":"{}.{}","note":"#,
                quantity(number),
                low % 997,
                low % 89 + 10
            )?;
            if low & 4 == 0 {
                write!(text, r#""leave at door {}""#, low % 100_003)?
            } else {
                text.push_str("null")
            }
            write!(
                text,
                r#","created_at":{},"updated_at":{}"#,
                start + u64::from(key) * 100,
                start + u64::from(number) * 100
            )?;
            for n in 0..self.shape.extra_columns {
                let (quote, value) = (["", "\""][n % 2], (noise >> n) as u16);
                write!(text, r#","c{n}":{quote}{value}{quote}"#)?;
            }
            text.push('}');
        }
        let (table, millis, transaction) = (self.shape.table(key as usize), nanos / 1_000_000, noise >> 24);
        write!(
            text,
            r#","source":{{"version":"1.1","ts_ms":{millis},"ts_ns":{nanos},"txId":"{transaction:026x}","schema":"public","table":"{table}""#
        )?;
        write!(
            text,
            r#","db":"postgres","cluster":"exampleclusteridentifier00"}},"ts_ms":{},"ts_ns":{}"#,
            millis + 125,
            nanos + 125_000_000
        )?;
        write!(text, r#","transaction":{{"total_records":1,"record_id":"{noise:032x}"}}}}"#)?;
        Ok(text)
    }
}

impl Iterator for Workload {
    type Item = String;

    fn next(&mut self) -> Option<String> {
        while self.made < self.shape.changes
            && self.on_the_way.peek().is_none_or(|next| next.0.0 >= self.made)
        {
            self.make();
        }
        let Reverse((_, change)) = self.on_the_way.pop()?;
        self.record(change).ok()
    }
}
