//! The Firehose sink, and the Lambda transform.

use std::sync::{Arc, Mutex, mpsc};

use base64::{Engine, engine::general_purpose::STANDARD};
use serde_json::{Value, json};

use crate::support::{
    Project, SCHEMA, assert_mentions, eventually,
    http::{serve, serve_with},
    records::{History, TWO_TABLES, change, chunked, delete, upsert, versions},
    services::{aws, bucket, objects, s3, unique},
};

/// Each request's records, each with whether it was accepted.
pub type Requests = Arc<Mutex<Vec<Vec<(Value, bool)>>>>;

pub fn decoded(data: &Value) -> Value {
    serde_json::from_slice(&STANDARD.decode(data.as_str().unwrap()).unwrap()).unwrap()
}

/// A Firehose that enforces its limits, and refuses the entries that `refuses` picks by request and id.
pub fn stubbed(refuses: fn(usize, i64) -> bool) -> (Requests, Project) {
    let requests = Requests::default();
    let seen = requests.clone();
    let address = serve(move |request| {
        let Some(records) = request.json()["Records"].as_array().cloned() else { return (200, "{}".into()) };
        if records.len() > 500 || request.body.len() * 3 / 4 > (4 << 20) + 10_000 {
            return (400, json!({"__type": "InvalidArgumentException"}).to_string());
        }
        let mut seen = seen.lock().unwrap();
        let rows = records.iter().map(|record| decoded(&record["Data"]));
        let rows: Vec<_> = rows
            .map(|row| (!refuses(seen.len(), row["id"].as_i64().unwrap()), row))
            .map(|(is_taken, row)| (row, is_taken))
            .collect();
        let results: Vec<_> = rows
            .iter()
            .map(|(_, is_taken)| {
                if *is_taken {
                    json!({"RecordId": "r"})
                } else {
                    json!({"ErrorCode": "ServiceUnavailableException"})
                }
            })
            .collect();
        let reply = json!({"FailedPutCount": rows.iter().filter(|(_, is_taken)| !is_taken).count(), "RequestResponses": results});
        seen.push(rows);
        (200, reply.to_string())
    });
    (
        requests,
        Project::new(SCHEMA, "sink = { kind = 'firehose', stream = 'f' }").env("AWS_ENDPOINT_URL", &address),
    )
}

pub fn sent(requests: &Requests) -> Vec<String> {
    let describe = |(row, _): &(Value, bool)| {
        format!("{} {} {}", row["_cdc_op"].as_str().unwrap(), row["id"], row["_cdc_ts_ns"])
    };
    requests
        .lock()
        .unwrap()
        .iter()
        .map(|rows| rows.iter().map(describe).collect::<Vec<_>>().join(", "))
        .collect()
}

#[test]
fn only_failed_entries_are_resent_and_before_any_newer_version() {
    let (requests, project) = stubbed(|request, id| request < 2 && id == 2);
    project.set("commit.max_records = 3");
    project.mirror(&[change("c", "t", 10, r#"{"id":1}"#), upsert(2, 10), delete(3, 10), upsert(2, 20)]);
    assert_eq!(
        sent(&requests),
        ["update 1 10, update 2 10, delete 3 10", "update 2 10", "update 2 10", "update 2 20"]
    );
}

#[test]
fn requests_keep_the_limits_and_an_oversized_row_is_a_dead_letter() {
    let (requests, project) = stubbed(|_, _| false);
    let large =
        |id: i64, bytes| change("c", "t", 10, &json!({"id": id, "note": "x".repeat(bytes)}).to_string());
    project.set("commit.interval = '1h'");
    project.mirror(
        &(0..6)
            .map(|id| large(id, 900_000))
            .chain([large(6, 1_024_000)])
            .chain((7..1200).map(|id| upsert(id, 10)))
            .collect::<Vec<_>>(),
    );
    assert_eq!(requests.lock().unwrap().iter().map(Vec::len).sum::<usize>(), 1199);
    assert_mentions(&json!(project.letters()).to_string(), &["1,024,000 bytes"]);
    assert_eq!(project.letters().len(), 1);
}

#[test]
fn stale_and_duplicate_changes_are_not_sent_after_a_restart() {
    let (requests, project) = stubbed(|_, _| false);
    project.mirror(&[upsert(1, 30), delete(2, 30)]);
    project.mirror(&[upsert(1, 20), upsert(1, 30), upsert(2, 20), delete(2, 30)]);
    assert_eq!(sent(&requests), ["update 1 30, delete 2 30"]);
    project.exits(0, "checkpoint reset");
    project.run();
    assert_eq!(sent(&requests).len(), 2, "a reset sends everything again");
    project.exits(2, "show t");
    project.exits(2, "verify");
}

#[test]
fn the_generated_view_over_appended_changes_is_exact_through_kills() {
    let (name, bucket, history) = (unique(), bucket(), History::new(8, 600, 30));
    let destination =
        json!({"RoleARN": "arn:aws:iam::000000000000:role/r", "BucketARN": format!("arn:aws:s3:::{bucket}")});
    aws(
        "LOCALSTACK",
        "firehose",
        "Firehose_20150804.CreateDeliveryStream",
        json!({"DeliveryStreamName": name, "ExtendedS3DestinationConfiguration": destination}),
    );
    let project = Project::new(
        TWO_TABLES,
        &format!(
            "sink = {{ kind = 'firehose', stream = '{name}', mode = 'append' }}\ncommit.max_records = 50"
        ),
    );
    for records in history.records.chunks(250) {
        project.feed(records);
        let worker = project.start();
        eventually("it is sending", || worker.metric("records_read_total") > Some(0.0));
    }
    project.run();
    project.exits(0, "init");
    project.write(
        "delivered.json",
        objects(&bucket).iter().map(|key| s3("GET", &format!("{bucket}/{key}"), "")).collect::<String>(),
    );
    let tables = ["t", "u"].map(|t| format!("CREATE TABLE public.{t} AS FROM read_json('delivered.json', columns = {{_cdc_op: text, _cdc_table: text, _cdc_ts_ns: bigint, _cdc_rescued: text, id: int, note: text}}) WHERE _cdc_table = 'public.{t}';"));
    for (table, rows) in &history.expected {
        let sql = format!(
            "CREATE SCHEMA public; {} {} FROM public.{table}_latest",
            tables.concat(),
            project.read("firehose/views.sql")
        );
        assert_eq!(versions(&project.readers(&["sql", &sql])), *rows);
    }
    assert_mentions(&project.read("firehose/tables.sql"), &["CREATE TABLE `public`.`t`", "`_cdc_op` string"]);
}

#[test]
fn the_lambda_answers_every_record_within_its_reply_limit() {
    let mut records = vec![
        change("c", "t", 1, r#"{"id":1}"#),
        upsert(1, 2),
        delete(1, 3),
        change("c", "u", 1, "{}"),
        "{".into(),
    ];
    records.push(chunked("t", 4, r#"{"id":2}"#, 1).remove(1));
    records.extend(
        (3..8).map(|id| change("c", "t", 5, &json!({"id": id, "note": "x".repeat(950_000)}).to_string())),
    );
    let records: Vec<_> = records
        .iter()
        .enumerate()
        .map(|(at, record)| json!({"recordId": at.to_string(), "data": STANDARD.encode(record)}))
        .collect();
    let (event, (answer, answers)) =
        (Mutex::new(Some(json!({"records": records}).to_string())), mpsc::channel());
    let headers = &[("lambda-runtime-aws-request-id", "1"), ("lambda-runtime-deadline-ms", "9999999999999")];
    let runtime = serve_with(headers, move |request| {
        if request.path.ends_with("/response") {
            return (202, answer.send((request.body.len(), request.json())).map(|()| String::new()).unwrap());
        }
        let next = event.lock().unwrap().take();
        next.map_or_else(
            || (std::thread::sleep(std::time::Duration::from_secs(60)), (500, String::new())).1,
            |event| (200, event),
        )
    });
    let mut project = Project::new("", "").env("AWS_LAMBDA_RUNTIME_API", &runtime["http://".len()..]);
    std::fs::remove_file(project.path("mirror.toml")).unwrap();
    for (name, value) in [("FUNCTION_NAME", "f"), ("FUNCTION_MEMORY_SIZE", "128"), ("FUNCTION_VERSION", "1")]
    {
        project = project.env(&format!("AWS_LAMBDA_{name}"), value);
    }
    let project =
        project.env("DSQL_MIRROR__SCHEMA__SQL", TWO_TABLES).env("DSQL_MIRROR__TABLES__EXCLUDE", "public.u");
    let worker = project.start_with("lambda");
    let (bytes, reply) = answers.recv_timeout(std::time::Duration::from_secs(120)).unwrap();
    let column = |pointer: &str| {
        reply["records"]
            .as_array()
            .unwrap()
            .iter()
            .map(|r| r.pointer(pointer).and_then(Value::as_str).unwrap_or("-"))
            .collect::<Vec<_>>()
            .join(" ")
    };
    assert_eq!(
        column("/result"),
        "Ok Ok Ok Dropped ProcessingFailed ProcessingFailed Ok Ok Ok Ok ProcessingFailed"
    );
    assert!(
        column("/metadata/otfMetadata/operation").starts_with("update update delete -") && bytes <= 6_000_000
    );
    assert_eq!(reply["records"][2]["metadata"]["otfMetadata"]["destinationTableName"], "t");
    assert_eq!(decoded(&reply["records"][1]["data"])["note"], "v2");
    assert_mentions(&worker.log(), &["not valid JSON", "chunked", "6 MB"]);
}
