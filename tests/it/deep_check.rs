//! `check --deep` on sound services and on faulty ones. `iam.rs` has its permissions.

use std::{collections::BTreeSet, process::Stdio};

use serde_json::json;

use crate::support::{
    Project, SCHEMA, assert_mentions, eventually,
    http::{request, serve_with},
    records::upsert,
    services::{Kinesis, Postgres, bucket, in_java_catalog, objects, service, warehouse_files},
    source::{MARKS, Source},
};

#[test]
fn it_runs_beside_a_worker_touches_no_mirrored_table_and_cleans_up() {
    let (stream, state) = (Kinesis::new(2), bucket());
    let source = Source::under_dsql_rules(
        &format!("{MARKS}; INSERT INTO t VALUES (31337, 'private')"),
        &stream.settings(),
    );
    source.capture("marks");
    let source = Source { project: in_java_catalog(source.project, None), ..source };
    let project = source.project.env("AWS_ENDPOINT_URL_KINESIS", &service("LOCALSTACK"));
    let source = Source { project, ..source };
    let project = &source.project;
    crate::support::services::call("s3", "PUT", &format!("{}/{state}", service("MINISTACK")), "", "");
    project.set(&format!(
        "source.consumer = 'm'\nstate.url = 's3://{state}'\ndatabase.watermark_table = 'marks'"
    ));
    let pass_on =
        || stream.put(&source.write("SELECT").into_iter().filter(|r| !r.is_empty()).collect::<Vec<_>>());
    let worker = project.start();
    eventually("it is loaded", || (pass_on(), worker.log().contains("\"scanned\"")).1);
    eventually("that is committed", || worker.status()["tables"][0]["complete"] == true);
    let before = warehouse_files(project);

    let mut checking = project.program(env!("CARGO_BIN_EXE_dsql-mirror"));
    let mut checking = checking.args(["check", "--deep"]).stdout(Stdio::piped()).spawn().unwrap();
    eventually("the check ends", || (pass_on(), checking.try_wait().unwrap().is_some()).1);
    let output = checking.wait_with_output().unwrap();
    let report = String::from_utf8(output.stdout).unwrap();
    assert!(output.status.success() && !report.contains("31337") && !report.contains("private"), "{report}");
    assert_mentions(
        &report,
        &[
            "ok      state writes",
            "repartitioned, compacted, expired and read back",
            "by fan-out",
            "came back in",
            "in 1 of 1 tables",
        ],
    );
    assert_eq!(warehouse_files(project), before);
    let warehouse = project.catalog["warehouse"].as_str().unwrap();
    let tables = request(
        "GET",
        &format!("{}/iceberg/v1/{warehouse}/namespaces/public/tables", service("JAVA")),
        &[],
        Vec::new(),
    );
    assert!(tables.1.contains("\"t\"") && !tables.1.contains("check"), "{tables:?}");
    let arn = &stream.call("DescribeStreamSummary", json!({}))["StreamDescriptionSummary"]["StreamARN"];
    eventually("only the worker's consumer is left", || {
        stream.call("ListStreamConsumers", json!({"StreamARN": arn}))["Consumers"].as_array().unwrap().len()
            == 1
    });
    assert_eq!((&worker.status()["trouble"], &worker.status()["role"]), (&json!([]), &json!("holder")));
}

#[test]
fn a_local_warehouse_a_postgresql_sink_and_a_state_on_s3_are_left_as_they_were() {
    let (sink, state) = (Postgres::new(""), bucket());
    let project = Project::new(SCHEMA, "");
    project.mirror(&[upsert(1, 10)]);
    let files = || {
        [project.files_in("warehouse/public"), project.files_in("state")]
            .concat()
            .into_iter()
            .collect::<BTreeSet<_>>()
    };
    let before = files();
    assert_mentions(&project.exits(0, "check --deep"), &["compacted, expired and read back"]);
    assert_eq!(files(), before);

    project.set(&format!("{}state.url = 's3://{state}'", sink.as_sink()));
    assert_mentions(&project.exits(0, "check --deep"), &["updated and read back"]);
    assert_eq!(
        sink.sql(
            "SELECT relname FROM pg_stat_user_tables WHERE schemaname = 'public'; TABLE dsql_mirror.control"
        ),
        ""
    );
    assert_eq!(objects(&state), [""; 0]);
}

#[test]
fn a_store_that_ignores_conditional_writes_is_refused() {
    let careless = serve_with(&[("etag", "1"), ("last-modified", "Thu, 01 Jan 2026 00:00:00 GMT")], |sent| {
        request(&sent.method, &format!("{}{}", service("LOCALSTACK"), sent.path), &[], sent.body.to_vec())
    });
    let project =
        Project::new(SCHEMA, &format!("state.url = 's3://{}'", bucket())).env("AWS_ENDPOINT_URL", &careless);
    assert_mentions(&project.exits(1, "check --deep"), &["ignores If-None-Match"]);
}

#[test]
fn a_statement_that_would_read_the_whole_table_is_warned_of() {
    let source = Source::under_dsql_rules(
        "CREATE TABLE k (a int, b text, at timestamptz, PRIMARY KEY (a, b)); INSERT INTO k VALUES (1, 'private', now())",
        "table.k.lookback = { column = 'at' }",
    );
    let report = source.project.exits(0, "check --deep");
    let warnings: Vec<_> = report.lines().filter(|line| line.contains("full scan")).collect();
    assert_eq!(warnings, ["warning plans of public.k: each lookback would be a full scan of the table"]);
    source.database.sql(report.lines().find(|line| line.contains("CREATE INDEX")).unwrap());
    assert!(!source.project.exits(0, "check --deep").contains("full scan") && !report.contains("private"));
}
