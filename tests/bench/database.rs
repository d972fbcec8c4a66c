//! The PostgreSQL sink against one-row statements, and scans against `COPY`.

use std::{
    process::Command,
    time::{Duration, Instant},
};

use futures::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, BufReader, copy_buf},
    net::{TcpListener, TcpStream},
};
use tokio_postgres::NoTls;

use crate::{
    FILE_RECORDS, ORDERS, ROUNDS,
    http::RUNTIME,
    prepared,
    process::{Folder, median},
    report,
    workload::{Shape, Workload},
};

fn url() -> String {
    format!(
        "{}/postgres?sslmode=disable",
        std::env::var("TEST_POSTGRES").expect("run this with tests/bench/run")
    )
}

fn sql(statement: &str) -> String {
    let output = Command::new("psql").args([&url(), "-XAtqc", statement]).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn tally(filter: &str) -> Value {
    let query = format!(
        "SELECT json_build_array(count(*), count(DISTINCT id), sum(_cdc_ts_ns % 1000003 * quantity)) FROM orders {filter}"
    );
    serde_json::from_str(&sql(&query)).unwrap()
}

/// What a user would write: a prepared upsert for each record, pipelined, with deletes kept as
/// flagged rows. Parsing the records is not timed.
fn one_row_statements(shape: Shape) -> f64 {
    sql(&format!("{} ALTER TABLE orders ADD _cdc_ts_ns bigint, ADD deleted boolean", shape.schema()));
    let upsert = "INSERT INTO orders AS o VALUES ($1::text::uuid, $2, $3, $4::bigint, $5::text::numeric, $6,
            to_timestamp($7::bigint / 1e6::float8), to_timestamp($8::bigint / 1e6::float8), $9, $10)
        ON CONFLICT (id) DO UPDATE SET (customer_id, status, quantity, price, note, created_at, updated_at, _cdc_ts_ns, deleted) =
            ($2, $3, excluded.quantity, excluded.price, $6, excluded.created_at, excluded.updated_at, $9, $10) WHERE o._cdc_ts_ns < $9";
    RUNTIME.block_on(async {
        let (client, connection) = tokio_postgres::connect(&url(), NoTls).await.unwrap();
        tokio::spawn(connection);
        let (statement, mut records, mut seconds) =
            (client.prepare(upsert).await.unwrap(), Workload::new(shape).peekable(), 0.0);
        while records.peek().is_some() {
            let batch: Vec<Value> = records
                .by_ref()
                .take(FILE_RECORDS)
                .map(|record| serde_json::from_str(&record).unwrap())
                .collect();
            let began = Instant::now();
            client.batch_execute("BEGIN").await.unwrap();
            let apply = async |record: &Value| {
                let deleted = record["op"] == "d";
                let row = &record[if deleted { "before" } else { "after" }];
                let [id, status, price, note] =
                    ["id", "status", "price", "note"].map(|name| row[name].as_str());
                let [customer, quantity, created, updated] =
                    ["customer_id", "quantity", "created_at", "updated_at"].map(|name| row[name].as_i64());
                let version = record["source"]["ts_ns"].as_i64();
                client
                    .execute(
                        &statement,
                        &[
                            &id, &customer, &status, &quantity, &price, &note, &created, &updated, &version,
                            &deleted,
                        ],
                    )
                    .await
            };
            stream::iter(&batch).map(apply).buffered(1000).try_collect::<Vec<_>>().await.unwrap();
            client.batch_execute("COMMIT").await.unwrap();
            seconds += began.elapsed().as_secs_f64();
        }
        seconds
    })
}

pub fn sink() {
    let shape = Shape { keys: ORDERS.keys / 5, changes: ORDERS.changes / 5, ..ORDERS };
    let (folder, workload, records) = prepared(shape);
    let round = |_| {
        folder.clear();
        sql("DROP TABLE IF EXISTS orders");
        let ours = folder
            .start("run --until-caught-up", &format!("SINK__KIND=postgres SINK__URL={}", url()))
            .finish();
        assert_eq!(tally(""), workload.tally());
        sql("DROP TABLE orders");
        let theirs = one_row_statements(shape);
        assert_eq!(tally("WHERE NOT deleted"), workload.tally());
        (ours, theirs)
    };
    let (ours, theirs) = (0..ROUNDS).map(round).unzip();
    let (ours, theirs) = (report("PostgreSQL sink", records, ours).seconds, median(theirs));
    println!("  one-row statements take {theirs:.1} s, {:.1} times as long", theirs / ours);
}

fn fill_orders(rows: usize) {
    sql(&format!(
        "DROP TABLE IF EXISTS orders; {} INSERT INTO orders SELECT lpad(to_hex(n), 32, '0')::uuid, n % 100000, 'paid', n % 19,
         n % 99700 / 100.0, 'leave at door ' || n % 1003, now(), now() FROM generate_series(1, {rows}) n",
        ORDERS.schema().replace("TABLE", "UNLOGGED TABLE")
    ));
    sql("VACUUM ANALYZE orders");
}

/// The database's address, behind a relay that holds up whatever a client sends.
fn delayed_by(delay: Duration) -> String {
    let listener = RUNTIME.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
    let mut url = url::Url::parse(&url()).unwrap();
    let port = url.port().unwrap();
    url.set_port(Some(listener.local_addr().unwrap().port())).unwrap();
    RUNTIME.spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            let server = TcpStream::connect(("127.0.0.1", port)).await.unwrap();
            client.set_nodelay(true).and(server.set_nodelay(true)).unwrap();
            let ((mut asked, mut replies), (answered, mut requests)) =
                (client.into_split(), server.into_split());
            tokio::spawn(async move {
                copy_buf(&mut BufReader::with_capacity(1 << 20, answered), &mut replies).await
            });
            tokio::spawn(async move {
                let mut buffer = vec![0; 1 << 16];
                while let count @ 1.. = asked.read(&mut buffer).await? {
                    tokio::time::sleep(delay).await;
                    requests.write_all(&buffer[..count]).await?;
                }
                std::io::Result::Ok(())
            });
        }
    });
    url.into()
}

pub fn connections() {
    const ROWS: usize = 1_000_000;
    fill_orders(ROWS);
    let folder = Folder::new(&ORDERS.schema());
    for delay in [20, 200].map(Duration::from_millis) {
        let url = delayed_by(delay);
        let load = |connections: usize| {
            folder.clear();
            let settings = format!("DATABASE__URL={url} DATABASE__CONNECTIONS={connections}");
            let usage = folder.start("run --until-caught-up", &settings).finish();
            assert_eq!(folder.peer("check")["tally"], json!([ROWS, ROWS, 0]));
            usage
        };
        let (one, eight) = (0..ROUNDS).map(|_| (load(1), load(8))).unzip();
        let one = report(&format!("first load, {delay:?} a query"), ROWS, one);
        let eight = report("the same on eight connections", ROWS, eight);
        println!("  {:.1} times as fast", one.seconds / eight.seconds);
    }
}

pub fn scan() {
    let schema = Shape { tables: 1, ..ORDERS }.schema();
    for (rows, rounds) in [(1_000_000, ROUNDS), (10_000_000, 1)] {
        fill_orders(rows);
        let (folder, settings) = (Folder::new(&schema), format!("DATABASE__URL={}", url()));
        let (mut copies, mut loads, mut verifies) = (Vec::new(), Vec::new(), Vec::new());
        for _ in 0..rounds {
            let began = Instant::now();
            sql("\\copy orders TO /dev/null");
            copies.push(began.elapsed().as_secs_f64());
            folder.clear();
            loads.push(folder.start("run --until-caught-up", &settings).finish());
            // It exits 0 only if every value is equal.
            verifies.push(folder.start("verify", &settings).finish());
            assert_eq!(folder.peer("check")["tally"], json!([rows, rows, 0]));
        }
        let copy = median(copies);
        for (name, runs) in [("first load", loads), ("verify", verifies)] {
            println!(
                "  {:.0}% of the rate of COPY",
                100.0 * copy / report(&format!("{name}, {rows} rows"), rows, runs).seconds
            );
        }
    }
}

/// Changes a hundred rows of the table, and prints their records.
const CHANGE: &str = "WITH changed AS (
        UPDATE TABLE_NAME SET quantity = quantity + 1 WHERE id <= lpad('64', 32, '0')::uuid RETURNING *)
    SELECT jsonb_build_object('op', 'u',
        'after', to_jsonb(changed) || jsonb_build_object('price', price::text,
            'created_at', (extract(epoch FROM created_at) * 1e6)::bigint,
            'updated_at', (extract(epoch FROM updated_at) * 1e6)::bigint),
        'source', jsonb_build_object('schema', 'public', 'table', 'TABLE_NAME',
            'ts_ns', (extract(epoch FROM now()) * 1e9)::bigint))
    FROM changed;";

/// Each table has rows that change all the time, which `verify` must wait for and look at again.
pub fn busy_tables() {
    const TABLES: usize = 15;
    const ROWS: usize = 100_000;
    let for_each_table = |statement: &str| {
        sql(&String::from_iter((0..TABLES).map(|n| statement.replace("TABLE_NAME", &format!("orders{n}")))))
    };
    let schema = Shape { tables: TABLES, ..ORDERS }.schema();
    fill_orders(ROWS);
    for_each_table("DROP TABLE IF EXISTS TABLE_NAME;");
    sql(&schema);
    for_each_table("INSERT INTO TABLE_NAME SELECT * FROM orders; ANALYZE TABLE_NAME;");
    let folder = Folder::new(&schema);
    let settings = format!("DATABASE__URL={} DATABASE__SETTLE=5s COMMIT__INTERVAL=1s", url());
    folder.start("run --until-caught-up", &settings).finish();
    let worker = folder.start("run", &settings);
    worker.await_ready();
    let verify = |arguments| {
        let verifying = folder.start(arguments, &settings);
        while verifying.is_running() {
            folder.feed(&mut for_each_table(CHANGE).lines().map(String::from), usize::MAX);
            std::thread::sleep(Duration::from_millis(200));
        }
        verifying.finish()
    };
    let (one, all) = (0..ROUNDS).map(|_| (verify("verify orders0"), verify("verify"))).unzip();
    let one = report("verify, one busy table", ROWS, one);
    let all = report("verify, 15 of them", TABLES * ROWS, all);
    println!("  {:.2} times as long", all.seconds / one.seconds);
}
