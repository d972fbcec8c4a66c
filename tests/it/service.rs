//! The command line, HTTP, and what the docs and deployment files say of them.

use std::{collections::BTreeSet, fs, path::Path};

use serde_json::{Value, json};

use crate::support::{
    Project, SCHEMA, assert_mentions, eventually, json_lines,
    records::{change, chunked, delete, upsert},
    services::Postgres,
};

#[test]
fn the_demo_mirrors_its_stream_and_keeps_out_of_other_folders() {
    let project = Project::new("", "");
    for _ in 0..2 {
        assert_mentions(
            &project.exits(0, "demo d"),
            &["shipped", "Corner Cafe & Bakery", "5 were filtered out"],
        );
    }
    assert_eq!(project.json("show orders --json --config d/mirror.toml").len(), 2);
    assert_mentions(&project.exits(2, "demo ."), &["not empty"]);
}

#[test]
fn transform_flattens_each_record() {
    let project = Project::new(SCHEMA, "");
    project.feed(
        &[
            vec![upsert(1, 9_007_199_254_740_993), "junk".into(), delete(1, 2)],
            chunked("t", 3, r#"{"id":2,"note":"é"}"#, 2),
        ]
        .concat(),
    );
    let line = |op: &str, id: i32, version: i64| json!({"_cdc_op": op, "_cdc_table": "public.t", "_cdc_key": {"id": id}, "_cdc_ts_ns": version, "id": id});
    let mut expected = [line("update", 1, 9_007_199_254_740_993), line("delete", 1, 2), line("insert", 2, 3)];
    (expected[0]["note"], expected[2]["note"]) = (json!("v9007199254740993"), json!("é"));
    assert_eq!(project.json("transform stream/00000.jsonl"), expected);
}

#[test]
fn sigterm_commits_what_was_read_and_the_outcomes_add_up() {
    let project = Project::new(
        r#"CREATE TABLE "<script>" (id int PRIMARY KEY);"#,
        "commit.interval = '1h'\ntables.exclude = ['t']",
    );
    let row = |id: i32| change("c", "<script>", 10, &format!(r#"{{"id":{id}}}"#));
    project.feed(
        &[vec![row(1), row(1), upsert(1, 1), "junk".into()], chunked("<script>", 11, r#"{"id":2}"#, 1)]
            .concat(),
    );
    let worker = project.start();
    eventually("the first records are in", || {
        worker.metric("records_total{outcome=\"parked\"}") == Some(2.0)
    });
    let outcomes = ["applied", "superseded", "excluded", "dead_letter"]
        .map(|outcome| worker.metric(&format!("records_total{{outcome=\"{outcome}\"}}")));
    assert_eq!((outcomes, worker.metric("records_read_total")), ([Some(1.0); 4], Some(6.0)));
    let page = worker.get("/").1;
    assert!(
        page.contains("&lt;script&gt;") && page.contains("dead-letters list") && !page.contains("<script")
    );
    assert_eq!((worker.get("/livez").0, worker.get("/readyz").0), (200, 200));
    project.set(&format!("http.listen = '{}'", worker.address()));
    project.exits(0, "healthcheck");

    project.feed(&[row(3)]);
    eventually("it is read", || worker.metric("records_read_total") == Some(7.0));
    assert!(json_lines(&worker.log()).iter().all(|line| line["level"].is_string()));
    worker.stop();
    assert_eq!(project.versions("<script>").len(), 3);
    project.exits(1, "healthcheck");
}

#[test]
fn status_tells_a_dead_worker_from_a_stopped_one() {
    let project = Project::new(SCHEMA, "");
    let worker = project.start();
    eventually("it is fresh", || project.exits(0, "status").starts_with("Healthy and fresh"));
    drop(worker);
    assert_mentions(&project.exits(0, "status"), &["In trouble", "died"]);
    project.run();
    assert_mentions(&project.exits(0, "status"), &["Stopped"]);
}

#[test]
fn a_container_needs_no_file_and_bad_settings_name_their_key() {
    let project = Project::new("", "");
    fs::remove_file(project.path("mirror.toml")).unwrap();
    assert_mentions(&project.exits(2, "run"), &["mirror.toml", "init"]);
    let project = project
        .env("DSQL_MIRROR_TOML", &format!("schema.sql = '{SCHEMA}'\nhttp.listen = '127.0.0.1:0'"))
        .env("DSQL_MIRROR__STATE__URL", "00123");
    project.mirror(&[upsert(1, 10)]);
    assert!(project.path("00123/manifests").is_dir());
    assert_mentions(
        &project.env("DSQL_MIRROR__COMMIT__INTERVAL", "10").exits(2, "run"),
        &["commit.interval", "unit"],
    );
}

#[test]
fn init_writes_a_working_project_and_a_policy_for_it() {
    let (project, database) =
        (Project::new("", ""), Postgres::new(&format!("{SCHEMA} INSERT INTO t VALUES (1, 'a')")));
    project.exits(0, &format!("init --config a/mirror.toml --database {}", database.0));
    assert_eq!(project.files_in("a"), [project.path("a/mirror.toml")], "the settings use no other file");
    let project = project.env("DSQL_MIRROR__HTTP__LISTEN", "127.0.0.1:0");
    project.exits(0, "run --until-caught-up --config a/mirror.toml");
    assert_eq!(project.json("show t --json --config a/mirror.toml").len(), 1);
    project.exits(2, "init --config a/mirror.toml --state elsewhere");
    project.write("a/mirror.toml", project.read("a/mirror.toml").replace("# file =", "file ="));
    project.exits(0, "init --config a/mirror.toml");
    assert_mentions(&project.read("a/schema.sql"), &["PRIMARY KEY (\"id\")"]);

    let (stream, lake) = (
        "arn:aws:kinesis:eu-west-1:111122223333:stream/s",
        "arn:aws:s3tables:eu-west-1:111122223333:bucket/lake",
    );
    project.exits(0, &format!("init --config b/mirror.toml --stream {stream} --state s3://b/p --catalog s3tables --warehouse {lake}"));
    project.exits(0, "check --offline --config b/mirror.toml");
    let policy: Value = serde_json::from_str(&project.read("b/iam-policy.json")).unwrap();
    let resources: Vec<_> =
        policy["Statement"].as_array().unwrap().iter().map(|statement| &statement["Resource"][0]).collect();
    assert_eq!(resources, [stream, "arn:aws:s3:::b/p/*", "arn:aws:s3:::b", lake, &format!("{lake}/table/*")]);
}

#[test]
fn the_policy_covers_customer_managed_keys_and_lake_formation() {
    let key = |name: &str| format!("arn:aws:kms:us-east-1:111122223333:key/{name}");
    let project = Project::new(
        SCHEMA,
        &format!(
            "source = {{ kind = 'kinesis', stream = 's', kms_key = '{}' }}\nstate = {{ url = 's3://b', kms_key = '{}' }}
             sink = {{ catalog = 'glue', warehouse = '111122223333', location = 's3://l', lake_formation = true, kms_key = '{}' }}",
            key("stream"),
            key("state"),
            key("lake")
        ),
    );
    project.exits(0, "init");
    let policy: Value = serde_json::from_str(&project.read("iam-policy.json")).unwrap();
    let actions_on = |resource: &str| {
        let mut statements = policy["Statement"].as_array().unwrap().iter();
        statements.find(|statement| statement["Resource"][0] == resource).unwrap()["Action"].clone()
    };
    assert_eq!(actions_on(&key("stream")), json!(["kms:Decrypt"]));
    for name in ["state", "lake"] {
        assert_eq!(actions_on(&key(name)), json!(["kms:GenerateDataKey", "kms:Decrypt"]));
    }
    assert_eq!(actions_on("*"), json!(["lakeformation:GetDataAccess"]));
    project.set("sink.kms_key = 'alias/lake'");
    assert_mentions(&project.exits(2, "init"), &["sink.kms_key", "ARN"]);
}

#[test]
fn the_policy_covers_a_table_bucket_that_is_reached_through_glue() {
    let sink = "[sink]\ncatalog = 'rest'\nurl = 'http://127.0.0.1:1'\nsigning_name = 'glue'
        warehouse = '111122223333:s3tablescatalog/lake'";
    let project = Project::new(SCHEMA, sink);
    project.exits(0, "init");
    let parts = [":111122223333:catalog/s3tablescatalog/lake", ":111122223333:table/*/*", "GetDataAccess"];
    assert_mentions(&project.read("iam-policy.json"), &parts);
}

#[test]
fn every_example_configuration_is_valid() {
    for entry in fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/config")).unwrap() {
        let path = entry.unwrap().path();
        if path.extension().unwrap() == "toml" {
            Project::new("", "").exits(0, &format!("check --offline --config {}", path.display()));
        }
    }
}

#[test]
fn every_metric_that_is_named_exists_and_is_documented() {
    let names = |text: &str| -> BTreeSet<String> {
        let words = text
            .split(|c: char| !c.is_ascii_alphanumeric() && c != '_')
            .filter_map(|word| word.strip_prefix("dsql_mirror_"));
        let families = words.map(|name| {
            ["_bucket", "_sum", "_count"].iter().fold(name, |name, suffix| name.trim_end_matches(suffix))
        });
        // These are the names of tables.
        families.filter(|name| !["", "watermarks", "check_"].contains(name)).map(str::to_owned).collect()
    };
    // A mirror with everything switched on, since a metric appears only once it has a value.
    let (project, database) = (
        Project::new(SCHEMA, "commit.consistency = 'transaction'\ncommit.allowed_lateness = '1ms'"),
        Postgres::new(SCHEMA),
    );
    let dsql = crate::support::http::serve(|_| (200, json!({"status": "ACTIVE"}).to_string()));
    let project = project.env("AWS_ENDPOINT_URL", &dsql);
    project.set(&format!("source = {{ dsql_cluster = 'c', dsql_stream = 's' }}\ndatabase = {{ url = '{}', watermark_table = 'marks', verify_every = '1s', settle = '1ms' }}", database.0));
    project.exits(0, "backfill --skip");
    // That may have left a row of its own, which would be no heartbeat of the worker's.
    database.sql("DROP TABLE IF EXISTS marks");
    let worker = project.start();
    eventually("a heartbeat is written", || {
        database.sql("SELECT count(*) FROM pg_stat_user_tables WHERE relname = 'marks'") == "1"
            && !database.sql("TABLE marks").is_empty()
    });
    project.feed(&[upsert(1, 10), change("u", "marks", 20, &database.sql("SELECT to_json(m) FROM marks m"))]);
    let read = |path: &str| fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join(path)).unwrap();
    let documented = names(&read("docs/operations.md"));
    // That one needs a table that is behind on Kinesis, so the containment tests look for it.
    let shown = || names(&(worker.get("/metrics").1 + " dsql_mirror_table_retention_left_seconds"));
    eventually("the metrics are those documented", || shown() == documented);
    let docs = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/docs"))
        .unwrap()
        .map(|entry| entry.unwrap().path());
    let docs = docs.filter(|path| path.extension().unwrap() == "md").map(|path| path.display().to_string());
    for path in docs.chain(["deploy/alerts.yaml".into(), "deploy/grafana.json".into()]) {
        assert_eq!(names(&read(&path)).difference(&documented).next(), None, "{path}");
    }
}

#[test]
fn bash_completes_a_verb() {
    let project = Project::new(SCHEMA, "");
    project.write("completions", project.exits(0, "completions bash"));
    let script = r#"source ./completions; COMP_WORDS=(dsql-mirror ver); COMP_CWORD=1
        $(complete -p dsql-mirror | grep -o '_dsql[^ ]*') dsql-mirror ver dsql-mirror; echo "${COMPREPLY[@]}""#;
    assert_eq!(project.program("bash").args(["-c", script]).output().unwrap().stdout, b"verify\n");
}
