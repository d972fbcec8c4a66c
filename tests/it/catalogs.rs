//! Real REST catalogs and an S3 server, behind proxies that misbehave or demand credentials.

use std::sync::{
    Arc, Mutex,
    atomic::{AtomicBool, AtomicU32, Ordering::SeqCst},
};

use serde_json::{Value, json};

use crate::support::{
    Project, SCHEMA, assert_mentions, eventually,
    http::{Request, request, serve},
    on_each,
    records::{History, TWO_TABLES, change, delete, upsert, versions},
    relay::{relay, tls},
    services::{in_java_catalog, in_rest_catalog, service, warehouse_files},
};

#[derive(Clone, Copy)]
enum Server {
    Ministack,
    Java,
}

impl Server {
    fn forward(self, sent: &Request) -> (u16, String) {
        let server = service(if let Self::Java = self { "JAVA" } else { "MINISTACK" });
        request(
            &sent.method,
            &format!("{server}{}", sent.path),
            &[("content-type", "application/json")],
            sent.body.to_vec(),
        )
    }

    fn project(self, schema: &str, settings: &str, proxy: &str) -> Project {
        match self {
            Self::Ministack => in_rest_catalog(Project::new(schema, settings), "rest", Some(proxy)),
            Self::Java => in_java_catalog(Project::new(schema, settings), Some(proxy)),
        }
    }
}

on_each!([ministack: Server::Ministack, java: Server::Java], [
    a_commit_whose_reply_is_lost_or_late_is_applied_once,
    a_rewrite_between_our_plan_and_our_commit_is_noticed,
    commits_go_on_during_a_slow_compaction_which_keeps_their_deletes,
    tokens_and_vended_credentials_are_renewed_without_a_restart,
    a_large_file_goes_up_in_parts,
    catalog_and_storage_are_reached_over_tls,
]);

fn is_commit(request: &Request) -> bool {
    request.json()["updates"].is_array()
}

/// The catalog, sending its clients to `endpoint` for storage with whatever `settings` gives.
fn catalog_with_storage(
    server: Server,
    endpoint: String,
    settings: impl Fn() -> Value + Send + Sync + 'static,
) -> String {
    serve(move |request| {
        let (status, body) = server.forward(&request);
        let mut reply: Value = serde_json::from_str(&body).unwrap_or_default();
        if reply["metadata"].is_object() {
            reply["config"] = settings();
            reply["config"]["s3.endpoint"] = endpoint.clone().into();
        }
        (status, reply.to_string())
    })
}

fn a_commit_whose_reply_is_lost_or_late_is_applied_once(server: Server) {
    let (commits, delayed) = (AtomicU32::new(0), Mutex::new(None));
    let proxy = serve(move |request| {
        if !is_commit(&request) {
            return server.forward(&request);
        }
        delayed.lock().unwrap().take().iter().for_each(|late| drop(server.forward(late)));
        match commits.fetch_add(1, SeqCst) % 7 {
            2 => (504, server.forward(&request).1),
            3 => (409, server.forward(&request).1),
            5 => {
                *delayed.lock().unwrap() = Some(request);
                (503, String::new())
            }
            _ => server.forward(&request),
        }
    });
    let (project, history) =
        (server.project(TWO_TABLES, "commit.max_records = 30", &proxy), History::new(1, 300, 20));
    assert_mentions(&project.mirror(&history.records), &["503"]);
    assert_eq!(versions(&project.outside("rows", "public.t")), history.expected["t"]);
    assert!(history.is_in(&project));
}

fn a_rewrite_between_our_plan_and_our_commit_is_noticed(server: Server) {
    let (hold, held) = (Arc::new(AtomicBool::new(false)), Arc::new(AtomicBool::new(false)));
    let (holding, is_held) = (hold.clone(), held.clone());
    let proxy = serve(move |request| {
        if is_commit(&request) && holding.load(SeqCst) {
            is_held.store(true, SeqCst);
            eventually("the rewrite is done", || !holding.load(SeqCst));
        }
        server.forward(&request)
    });
    let project = server.project(SCHEMA, "", &proxy);
    project.feed(&[upsert(1, 10), upsert(2, 10), upsert(3, 10)]);
    let worker = project.start();
    eventually("the rows are in", || project.versions("t").len() == 3);
    hold.store(true, SeqCst);
    project.feed(&[upsert(1, 20), delete(2, 20)]);
    eventually("our commit is on its way", || held.load(SeqCst));
    project.outside("rewrite", "public.t");
    hold.store(false, SeqCst);
    eventually("it is planned again", || project.versions("t") == [(1, 20), (3, 10)]);
    assert_mentions(&worker.log(), &["409", "following another writer"]);
}

fn commits_go_on_during_a_slow_compaction_which_keeps_their_deletes(server: Server) {
    let (hold, held) = (Arc::new(AtomicBool::new(true)), Arc::new(AtomicBool::new(false)));
    let (holding, is_held) = (hold.clone(), held.clone());
    // While it runs, only a compaction makes the worker read a data file.
    let storage = relay(service("MINISTACK"), None, move |sent| {
        if sent.starts_with("GET") && sent.contains(".parquet") && !is_held.swap(true, SeqCst) {
            eventually("the commits are done", || !holding.load(SeqCst));
        }
    });
    let proxy = catalog_with_storage(server, storage, || json!({}));
    let project = server.project(SCHEMA, "commit.max_records = 3\nsink.rewrite_below = 0", &proxy);
    project.feed(&(0..24).map(|id| upsert(id, 10)).collect::<Vec<_>>());
    let worker = project.start();
    eventually("a compaction has begun", || held.load(SeqCst));
    for id in 0..10 {
        project.feed(&[if id % 2 == 0 { delete(id, 20) } else { upsert(id, 20) }]);
        eventually("the commit is done", || worker.status()["records"]["applied"] == 25 + id);
    }
    hold.store(false, SeqCst);
    eventually("it is committed", || {
        project.outside("facts", "public.t")[0]["metadata"].to_string().contains("\"replace\"")
    });
    project.feed(&[delete(23, 30)]);
    eventually("the index has followed", || worker.status()["records"]["applied"] == 35);
    let expected: Vec<_> = (1..10).step_by(2).map(|id| (id, 20)).chain((10..23).map(|id| (id, 10))).collect();
    assert_eq!(versions(&project.outside("rows", "public.t")), expected);
}

fn tokens_and_vended_credentials_are_renewed_without_a_restart(server: Server) {
    let (generation, seen) = (Arc::new(AtomicU32::new(1)), Arc::new(Mutex::new(String::new())));
    let (vending, current, log) = (generation.clone(), generation.clone(), seen.clone());
    let storage = relay(service("MINISTACK"), None, move |sent| log.lock().unwrap().push_str(sent));
    let credentials = move || {
        json!({
            "s3.access-key-id": "test", "s3.secret-access-key": "s",
            "s3.session-token": format!("vended-{}", vending.load(SeqCst)),
            "s3.session-token-expires-at-ms": (chrono::Utc::now().timestamp_millis() + 2000).to_string(),
        })
    };
    let catalog = catalog_with_storage(server, storage, credentials);
    let guard = serve(move |sent| {
        let token = format!("token-{}", current.load(SeqCst));
        match sent.path.as_str() {
            "/iceberg/v1/oauth/tokens"
                if String::from_utf8_lossy(&sent.body).contains("client_secret=hunter2") =>
            {
                (200, json!({"access_token": token, "expires_in": 3600}).to_string())
            }
            path if sent.header("authorization") == format!("Bearer {token}") => {
                request(&sent.method, &format!("{catalog}{path}"), &[], sent.body.to_vec())
            }
            _ => (401, String::new()),
        }
    });
    let project = server.project(SCHEMA, "sink = { client_id = 'me', client_secret = 'hunter2' }", &guard);
    let worker = project.start();
    for id in 1..=2 {
        generation.store(id, SeqCst);
        // Past the life of the last ones.
        std::thread::sleep(std::time::Duration::from_secs(2));
        project.feed(&[upsert(id.into(), 10)]);
        eventually("the row is in", || worker.status()["records"]["applied"] == id);
        assert!(seen.lock().unwrap().contains(&format!("vended-{id}")));
    }
    assert!(!worker.log().contains("hunter2") && !worker.log().contains("ERROR"));
    project.set("sink = { client_id = false, client_secret = false, token = 'token-2' }");
    project.exits(0, "check");
    project.set("sink.token = 'stale'");
    assert_mentions(&project.exits(1, "check"), &["401"]);
}

#[test]
fn glue_is_reached_with_sigv4_under_its_prefix_and_names() {
    let direct = in_rest_catalog(Project::new("", ""), "rest", None);
    let prefix: String =
        url::form_urlencoded::byte_serialize(direct.catalog["warehouse"].as_str().unwrap().as_bytes())
            .collect();
    let proxy = serve(move |mut request| {
        match request.header("authorization").contains("/us-east-1/glue/aws4_request") {
            true if request.path.starts_with("/iceberg/v1/config?warehouse=111122223333") => {
                (200, "{}".into())
            }
            true if request.path.starts_with("/iceberg/v1/catalogs/111122223333/") => {
                request.path = request.path.replace("catalogs/111122223333", &prefix);
                Server::Ministack.forward(&request)
            }
            _ => (403, String::new()),
        }
    });
    let bucket = crate::support::services::unique();
    crate::support::services::call("s3", "PUT", &format!("{}/{bucket}", service("MINISTACK")), "", "");
    let settings = format!(
        "sink = {{ catalog = 'glue', warehouse = '111122223333', location = 's3://{bucket}/lake', url = '{proxy}/iceberg' }}"
    );
    let project = Project::new(r#"CREATE TABLE "_Order Lines" (id int PRIMARY KEY)"#, &settings)
        .env("AWS_ENDPOINT_URL", &service("MINISTACK"));
    project.mirror(&[change("c", "_Order Lines", 10, r#"{"id":1}"#)]);
    assert_eq!(versions(&direct.outside("rows", "public.x_order_lines")), [(1, 10)]);
}

fn a_large_file_goes_up_in_parts(server: Server) {
    let parts = Arc::new(AtomicU32::new(0));
    let counted = parts.clone();
    let storage = relay(service("MINISTACK"), None, move |sent| {
        _ = counted.fetch_add(sent.contains("partNumber=").into(), SeqCst)
    });
    let proxy = catalog_with_storage(server, storage, || json!({}));
    let project = server.project(SCHEMA, "commit.interval = '1h'", &proxy);
    let noise = || (0..100_000).map(|_| format!("{:032x}", rand::random::<u128>())).collect::<String>();
    project.mirror(
        &(0..7)
            .map(|id| change("c", "t", 10, &json!({"id": id, "note": noise()}).to_string()))
            .collect::<Vec<_>>(),
    );
    assert_eq!((parts.load(SeqCst), project.outside("rows", "public.t").len()), (3, 7));
}

fn catalog_and_storage_are_reached_over_tls(server: Server) {
    let folder = service("TLS");
    let storage = relay(service("MINISTACK"), Some(tls()), |_| {});
    let catalog = relay(catalog_with_storage(server, storage, || json!({})), Some(tls()), |_| {});
    let project = server.project(SCHEMA, "", &catalog);
    assert_mentions(&project.exits(1, "check"), &["certificate"]);
    let project = project.env("SSL_CERT_FILE", &format!("{folder}/root.pem"));
    project.mirror(&[upsert(1, 10)]);
    assert_eq!(project.versions("t"), [(1, 10)]);
}

#[test]
fn a_java_catalog_accepts_new_partitioning_and_no_two_fields_share_an_id() {
    let project =
        in_java_catalog(Project::new("CREATE TABLE t (id int PRIMARY KEY, a text, c timestamptz)", ""), None);
    for (id, fields) in
        (1..).zip(["'day(c)'", "'day(c)', 'bucket(4, id)'", "'a'", "'a', 'day(c)'", "'day(c)'"])
    {
        project.set(&format!("table.t.partition_by = [{fields}]"));
        project.mirror(&[change("c", "t", 10, &json!({"id": id, "a": "x", "c": 0}).to_string())]);
    }
    assert_eq!(project.outside("rows", "public.t").len(), 5);
    let metadata = &project.outside("facts", "public.t")[0]["metadata"];
    let ids = |spec: &Value| {
        spec["fields"].as_array().unwrap().iter().map(|f| f["field-id"].clone()).collect::<Value>()
    };
    let ids: Value = metadata["partition-specs"].as_array().unwrap().iter().map(ids).collect();
    assert_eq!(
        (ids, &metadata["default-spec-id"]),
        (json!([[1000], [1000, 1001], [1002], [1002, 1000]]), &json!(0))
    );
}

#[test]
fn a_java_catalog_lets_a_column_go_back_to_its_old_name() {
    let project = in_java_catalog(Project::new(SCHEMA, ""), None);
    project.mirror(&[upsert(1, 10)]);
    project.set("table.t.renamed = { note = 'remark' }");
    project.run();
    project.set("table.t.renamed = { note = false, remark = 'note' }");
    project.run();
    assert_eq!(project.outside("rows", "public.t")[0]["note"], "v10");
}

fn snapshots(project: &Project) -> usize {
    project.outside("facts", "public.t")[0]["metadata"]["snapshots"].as_array().unwrap().len()
}

#[test]
fn a_java_catalog_expires_many_snapshots_in_one_commit_and_their_files_go() {
    let project = in_java_catalog(Project::new(SCHEMA, "commit.max_records = 1"), None);
    project.mirror(&(10..16).map(|version| upsert(1, version)).collect::<Vec<_>>());
    assert_eq!(snapshots(&project), 7);
    std::thread::sleep(std::time::Duration::from_millis(1100));
    project.set("sink.keep_snapshots = '0s'");
    let log = project.run();
    assert!(snapshots(&project) <= 2 && !log.contains("WARN"), "{log}");
    assert_eq!(warehouse_files(&project).iter().filter(|file| file.ends_with(".parquet")).count(), 1);
    assert_eq!(versions(&project.outside("rows", "public.t")), [(1, 15)]);
}

#[test]
fn nothing_is_expired_or_deleted_in_a_table_that_forbids_it() {
    let project = in_java_catalog(Project::new(SCHEMA, "commit.max_records = 1"), None);
    project.mirror(&(10..13).map(|version| upsert(1, version)).collect::<Vec<_>>());
    project.outside("forbid_gc", "public.t");
    let before = warehouse_files(&project);
    std::thread::sleep(std::time::Duration::from_millis(1100));
    project.set("sink.keep_snapshots = '0s'");
    assert_mentions(&project.mirror(&[upsert(1, 20)]), &["gc.enabled=false"]);
    let after = warehouse_files(&project);
    assert_eq!((snapshots(&project), before.iter().find(|file| !after.contains(file))), (6, None));
}

#[test]
fn a_catalog_that_cannot_vend_credentials_is_not_asked_to() {
    let proxy = serve(|request| match request.header("x-iceberg-access-delegation") {
        "" => Server::Java.forward(&request),
        _ => (
            400,
            json!({"error": {"message": "Credential vending was requested, but none are available"}})
                .to_string(),
        ),
    });
    let project = Server::Java.project(SCHEMA, "", &proxy);
    assert_mentions(&project.exits(1, "check"), &["sink.vended_credentials = false"]);
    project.write(
        "mirror.toml",
        project.read("mirror.toml").replace("[sink]", "[sink]\nvended_credentials = false"),
    );
    project.mirror(&[upsert(1, 10)]);
    assert_eq!(project.versions("t"), [(1, 10)]);
}
