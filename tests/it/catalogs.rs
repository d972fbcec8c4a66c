//! A real REST catalog and S3 server, behind proxies that misbehave or demand credentials.

use std::sync::{
    Arc, Mutex,
    atomic::{AtomicBool, AtomicU32, Ordering::SeqCst},
};

use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
use serde_json::{Value, json};
use tokio::net::{TcpListener, TcpStream};

use crate::support::{
    Project, SCHEMA, assert_mentions, eventually,
    http::{RUNTIME, Request, request, serve},
    records::{History, TWO_TABLES, change, delete, upsert, versions},
    services::{in_rest_catalog, service},
};

fn forward(sent: &Request) -> (u16, String) {
    request(
        &sent.method,
        &format!("{}{}", service("MINISTACK"), sent.path),
        &[("content-type", "application/json")],
        sent.body.to_vec(),
    )
}

fn is_commit(request: &Request) -> bool {
    request.json()["updates"].is_array()
}

/// Passes bytes on to `target`, first showing each piece that the client sent to `watch`.
fn relay(
    target: String,
    tls: Option<tokio_rustls::TlsAcceptor>,
    watch: impl Fn(&str) + Clone + Send + Sync + 'static,
) -> String {
    use tokio::io::{AsyncReadExt, AsyncWriteExt, copy, copy_bidirectional};
    let listener = RUNTIME.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
    let address =
        format!("{}://{}", if tls.is_some() { "https" } else { "http" }, listener.local_addr().unwrap());
    RUNTIME.spawn(async move {
        while let Ok((mut client, _)) = listener.accept().await {
            let (mut server, tls, watch) = (TcpStream::connect(&target["http://".len()..]).await.unwrap(), tls.clone(), watch.clone());
            tokio::spawn(async move {
                if let Some(tls) = tls {
                    return copy_bidirectional(&mut tls.accept(client).await?, &mut server).await.map(drop);
                }
                let ((mut asked, mut answered), (mut replies, mut requests), mut buffer) = (client.split(), server.split(), vec![0; 1 << 16]);
                let watching = async {
                    while let count @ 1.. = asked.read(&mut buffer).await? {
                        tokio::task::block_in_place(|| watch(&String::from_utf8_lossy(&buffer[..count])));
                        requests.write_all(&buffer[..count]).await?;
                    }
                    std::io::Result::Ok(())
                };
                tokio::select! { outcome = watching => outcome, outcome = copy(&mut replies, &mut answered) => outcome.map(drop) }
            });
        }
    });
    address
}

/// The catalog, sending its clients to `endpoint` for storage with whatever `settings` gives.
fn catalog_with_storage(endpoint: String, settings: impl Fn() -> Value + Send + Sync + 'static) -> String {
    serve(move |request| {
        let (status, body) = forward(&request);
        let mut reply: Value = serde_json::from_str(&body).unwrap_or_default();
        if reply["metadata"].is_object() {
            reply["config"] = settings();
            reply["config"]["s3.endpoint"] = endpoint.clone().into();
        }
        (status, reply.to_string())
    })
}

#[test]
fn c1_a_commit_whose_reply_is_lost_or_late_is_applied_once() {
    let (commits, delayed) = (AtomicU32::new(0), Mutex::new(None));
    let proxy = serve(move |request| {
        if !is_commit(&request) {
            return forward(&request);
        }
        delayed.lock().unwrap().take().iter().for_each(|late| drop(forward(late)));
        match commits.fetch_add(1, SeqCst) % 7 {
            2 => (504, forward(&request).1),
            3 => (409, forward(&request).1),
            5 => {
                *delayed.lock().unwrap() = Some(request);
                (503, String::new())
            }
            _ => forward(&request),
        }
    });
    let (project, history) = (
        in_rest_catalog(Project::new(TWO_TABLES, "commit.max_records = 30"), "rest", Some(&proxy)),
        History::new(1, 300, 20),
    );
    assert_mentions(&project.mirror(&history.records), &["503"]);
    assert_eq!(versions(&project.outside("rows", "public.t")), history.expected["t"]);
    assert!(history.is_in(&project));
}

#[test]
fn c3_a_rewrite_between_our_plan_and_our_commit_is_noticed() {
    let (hold, held) = (Arc::new(AtomicBool::new(false)), Arc::new(AtomicBool::new(false)));
    let (holding, is_held) = (hold.clone(), held.clone());
    let proxy = serve(move |request| {
        if is_commit(&request) && holding.load(SeqCst) {
            is_held.store(true, SeqCst);
            eventually("the rewrite is done", || !holding.load(SeqCst));
        }
        forward(&request)
    });
    let project = in_rest_catalog(Project::new(SCHEMA, ""), "rest", Some(&proxy));
    project.feed(&[upsert(1, 10), upsert(2, 10), upsert(3, 10)]);
    let worker = project.start();
    eventually("the rows are in", || project.versions("t").len() == 3);
    hold.store(true, SeqCst);
    project.feed(&[upsert(1, 20), delete(2, 20)]);
    eventually("our commit is on its way", || held.load(SeqCst));
    project.outside("rewrite", "public.t");
    hold.store(false, SeqCst);
    eventually("it is planned again", || project.versions("t") == [(1, 20), (3, 10)]);
    assert_mentions(&worker.log(), &["409", "followed"]);
}

#[test]
fn c5_commits_go_on_during_a_slow_compaction_which_keeps_their_deletes() {
    let (hold, held) = (Arc::new(AtomicBool::new(true)), Arc::new(AtomicBool::new(false)));
    let (holding, is_held) = (hold.clone(), held.clone());
    // While it runs, only a compaction makes the worker read a data file.
    let storage = relay(service("MINISTACK"), None, move |sent| {
        if sent.starts_with("GET") && sent.contains(".parquet") && !is_held.swap(true, SeqCst) {
            eventually("the commits are done", || !holding.load(SeqCst));
        }
    });
    let proxy = catalog_with_storage(storage, || json!({}));
    let project = in_rest_catalog(Project::new(SCHEMA, "commit.max_records = 3"), "rest", Some(&proxy));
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

#[test]
fn c8_tokens_and_vended_credentials_are_renewed_without_a_restart() {
    let (generation, seen) = (Arc::new(AtomicU32::new(1)), Arc::new(Mutex::new(String::new())));
    let (vending, current, log) = (generation.clone(), generation.clone(), seen.clone());
    let storage = relay(service("MINISTACK"), None, move |sent| log.lock().unwrap().push_str(sent));
    let credentials = move || json!({"s3.access-key-id": "test", "s3.secret-access-key": "s", "s3.session-token": format!("vended-{}", vending.load(SeqCst))});
    let catalog = catalog_with_storage(storage, credentials);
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
    let project = in_rest_catalog(
        Project::new(SCHEMA, "sink = { client_id = 'me', client_secret = 'hunter2' }"),
        "rest",
        Some(&guard),
    );
    let worker = project.start();
    for id in 1..=2 {
        generation.store(id, SeqCst);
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
                forward(&request)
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

#[test]
fn a_large_file_goes_up_in_parts() {
    let parts = Arc::new(AtomicU32::new(0));
    let counted = parts.clone();
    let storage = relay(service("MINISTACK"), None, move |sent| {
        _ = counted.fetch_add(sent.contains("partNumber=").into(), SeqCst)
    });
    let proxy = catalog_with_storage(storage, || json!({}));
    let project = in_rest_catalog(Project::new(SCHEMA, "commit.interval = '1h'"), "rest", Some(&proxy));
    let noise = || (0..100_000).map(|_| format!("{:032x}", rand::random::<u128>())).collect::<String>();
    project.mirror(
        &(0..7)
            .map(|id| change("c", "t", 10, &json!({"id": id, "note": noise()}).to_string()))
            .collect::<Vec<_>>(),
    );
    assert_eq!((parts.load(SeqCst), project.outside("rows", "public.t").len()), (3, 7));
}

#[test]
fn catalog_and_storage_are_reached_over_tls() {
    let folder = service("TLS");
    let certificate = CertificateDer::from_pem_file(format!("{folder}/server.pem")).unwrap();
    let key = PrivateKeyDer::from_pem_file(format!("{folder}/server.key")).unwrap();
    let builder =
        rustls::ServerConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into());
    let tls = Arc::new(
        builder
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(vec![certificate], key)
            .unwrap(),
    );
    let storage = relay(service("MINISTACK"), Some(tls.clone().into()), |_| {});
    let catalog = relay(catalog_with_storage(storage, || json!({})), Some(tls.into()), |_| {});
    let project = in_rest_catalog(Project::new(SCHEMA, ""), "rest", Some(&catalog));
    assert_mentions(&project.exits(1, "check"), &["certificate"]);
    let project = project.env("SSL_CERT_FILE", &format!("{folder}/root.pem"));
    project.mirror(&[upsert(1, 10)]);
    assert_eq!(project.versions("t"), [(1, 10)]);
}
