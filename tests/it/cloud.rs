//! What distance does: latency, credentials that expire, and calls that are never answered.

use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicU32, Ordering::SeqCst},
    },
    thread::sleep,
    time::{Duration, Instant},
};

use serde_json::json;

use crate::support::{
    Project, SCHEMA, assert_mentions, eventually,
    http::{request, serve},
    kinesis_stub::{Stream, now},
    records::{delete, upsert, versions},
    relay::relay,
    services::{bucket, in_java_catalog, service},
};

const ROLE: &str = "sink.role_arn = 'arn:aws:iam::000000000000:role/lake'";

/// An STS whose session tokens are `token-1` and so on. Returns its address, and when each was issued.
fn sts(lifetime: Duration) -> (String, Arc<Mutex<Vec<Instant>>>) {
    let issued = Arc::new(Mutex::new(Vec::new()));
    let log = issued.clone();
    let address = serve(move |_| {
        sleep(Duration::from_millis(30));
        let mut log = log.lock().unwrap();
        log.push(Instant::now());
        let (number, expiry) = (log.len(), (chrono::Utc::now() + lifetime).format("%FT%T%.3fZ"));
        let credentials = format!(
            "<AccessKeyId>test</AccessKeyId><SecretAccessKey>test</SecretAccessKey>\
             <SessionToken>token-{number}</SessionToken><Expiration>{expiry}</Expiration>"
        );
        let result = format!("<AssumeRoleResult><Credentials>{credentials}</Credentials></AssumeRoleResult>");
        (200, format!("<AssumeRoleResponse>{result}</AssumeRoleResponse>"))
    });
    (address, issued)
}

#[test]
fn a_table_of_several_files_opens_at_a_distance_under_short_lived_credentials() {
    let project = in_java_catalog(Project::new(SCHEMA, "commit.max_records = 1"), None);
    project.mirror(&(0..7).map(|id| upsert(id, 10)).collect::<Vec<_>>());
    let (sts, issued) = sts(Duration::from_secs(290));
    let storage = relay(service("MINISTACK"), None, |_| sleep(Duration::from_millis(30)));
    let project = project.env("AWS_ENDPOINT_URL_STS", &sts).env("AWS_ENDPOINT_URL_S3", &storage);
    project.set(ROLE);
    project.feed(&[upsert(7, 10)]);
    let worker = project.start();
    eventually("it commits", || worker.status()["records"]["applied"] == 8);
    assert_eq!(issued.lock().unwrap().len(), 1);
}

#[test]
fn credentials_for_s3_are_renewed_before_they_expire() {
    let lifetime = Duration::from_secs(8);
    let (sts, issued) = sts(lifetime);
    let (newest_used, was_expired) = (Arc::new(AtomicU32::new(0)), Arc::new(AtomicBool::new(false)));
    let (newest, expired, log) = (newest_used.clone(), was_expired.clone(), issued.clone());
    let storage = relay(service("MINISTACK"), None, move |sent| {
        let Some((_, rest)) = sent.split_once("x-amz-security-token: token-") else { return };
        let number: u32 = rest.lines().next().unwrap().parse().unwrap();
        newest.fetch_max(number, SeqCst);
        expired.fetch_or(log.lock().unwrap()[number as usize - 1].elapsed() > lifetime, SeqCst);
    });
    let project = in_java_catalog(Project::new(SCHEMA, ROLE), None);
    let project = project.env("AWS_ENDPOINT_URL_STS", &sts).env("AWS_ENDPOINT_URL_S3", &storage);
    let (worker, mut version) = (project.start(), 0);
    eventually("the fourth credentials are in use", || {
        version += 1;
        project.feed(&[upsert(1, version)]);
        newest_used.load(SeqCst) >= 4
    });
    assert!(!was_expired.load(SeqCst) && worker.metric("commit_failures_total") == Some(0.0));
    let issued = issued.lock().unwrap();
    assert!(
        issued.windows(2).all(|pair| pair[1] - pair[0] > lifetime / 4),
        "they were fetched more than once"
    );
}

#[test]
fn the_credentials_of_aws_login_are_used() {
    let signed_with = Arc::new(Mutex::new(String::new()));
    let seen = signed_with.clone();
    let storage = relay(service("LOCALSTACK"), None, move |sent| seen.lock().unwrap().push_str(sent));
    let project = Project::new(SCHEMA, &format!("state.url = 's3://{}'", bucket()));
    project.write("config", "[default]\nlogin_session = me");
    let token = json!({
        "accessToken": {
            "accessKeyId": "test", "secretAccessKey": "test", "sessionToken": "from-login",
            "accountId": "000000000000", "expiresAt": "2200-01-01T00:00:00Z",
        },
        "tokenType": "aws_sigv4", "refreshToken": "r", "idToken": "i", "clientId": "c", "dpopKey": "k",
        "signInRegion": "us-east-1",
    });
    // The cache is named by the SHA-256 of the session.
    project.write("2744ccd10c7533bd736ad890f9dd5cab2adb27b07d500b9493f29cdc420cb2e0.json", token.to_string());
    let folder = project.path("").display().to_string();
    let project = project
        .env("AWS_ENDPOINT_URL", &storage)
        .env("AWS_ACCESS_KEY_ID", "")
        .env("AWS_SECRET_ACCESS_KEY", "")
        .env("AWS_CONFIG_FILE", &format!("{folder}/config"))
        .env("AWS_SHARED_CREDENTIALS_FILE", &format!("{folder}/none"))
        .env("AWS_LOGIN_CACHE_DIRECTORY", &folder);
    project.exits(0, "check");
    assert_mentions(&signed_with.lock().unwrap(), &["x-amz-security-token: from-login"]);
}

#[test]
fn a_refusal_from_s3_is_reported_without_the_token_that_it_quotes() {
    let refusal = "<Error><Code>ExpiredToken</Code><Message>It has expired.</Message><Token-0>hunter2</Token-0></Error>";
    let project = Project::new(SCHEMA, "state.url = 's3://b'")
        .env("AWS_ENDPOINT_URL", &serve(|_| (400, refusal.into())));
    let report = project.exits(1, "check");
    assert!(report.contains("ExpiredToken: It has expired.") && !report.contains("hunter2"), "{report}");
}

/// Relays to `target`, but never passes on the first request that has `text` in it.
fn swallowing(target: String, text: &'static str) -> (String, Arc<AtomicBool>) {
    let was_swallowed = Arc::new(AtomicBool::new(false));
    let flag = was_swallowed.clone();
    let address = relay(target, None, move |sent| {
        if sent.contains(text) && !flag.swap(true, SeqCst) {
            sleep(Duration::from_secs(3600));
        }
    });
    (address, was_swallowed)
}

#[test]
fn a_call_that_is_never_answered_times_out_and_is_made_again() {
    let (stream, kinesis) = Stream::start(1);
    stream.lock().unwrap().put(0, &upsert(1, 10), now());
    // A worker for each service, so that they wait side by side.
    let java = service("JAVA");
    let swallowed = [
        ("AWS_ENDPOINT_URL_KINESIS", swallowing(kinesis.clone(), "GetRecords")),
        ("AWS_ENDPOINT_URL_S3", swallowing(service("MINISTACK"), ".parquet")),
        ("", swallowing(java.clone(), "add-snapshot")),
    ];
    let workers = swallowed.map(|(variable, (address, was_swallowed))| {
        let project = Project::new(SCHEMA, "source = { kind = 'kinesis', stream = 's' }");
        let project = project.env("AWS_ENDPOINT_URL_KINESIS", &kinesis);
        let project = match variable {
            "" => in_java_catalog(project, Some(&address)),
            _ => in_java_catalog(project, None).env(variable, &address),
        };
        (project.start(), project, was_swallowed)
    });
    for (worker, project, was_swallowed) in workers {
        eventually("the row is in", || worker.status()["records"]["applied"] == 1);
        assert!(was_swallowed.load(SeqCst) && project.versions("t") == [(1, 10)]);
    }
}

#[test]
fn a_kill_between_a_compactions_commit_and_its_read_back_loses_nothing() {
    let is_committed = Arc::new(AtomicBool::new(false));
    let committed = is_committed.clone();
    let catalog = serve(move |sent| {
        let reply =
            request(&sent.method, &format!("{}{}", service("JAVA"), sent.path), &[], sent.body.to_vec());
        if String::from_utf8_lossy(&sent.body).contains("\"replace\"") && !committed.swap(true, SeqCst) {
            sleep(Duration::from_secs(3600));
        }
        reply
    });
    let project = in_java_catalog(Project::new(SCHEMA, "commit.max_records = 2"), Some(&catalog));
    project.feed(&(0..16).map(|id| upsert(id, 10)).collect::<Vec<_>>());
    let worker = project.start();
    eventually("the compaction has landed", || is_committed.load(SeqCst));
    drop(worker);
    // These must find their rows in the compaction's output.
    project.mirror(&[delete(0, 20), upsert(15, 20), upsert(1, 5)]);
    let expected: Vec<_> = (1..15).map(|id| (id, 10)).chain([(15, 20)]).collect();
    assert_eq!(versions(&project.outside("rows", "public.t")), expected);
}

#[test]
fn opening_a_table_fetches_each_small_file_once() {
    let project = in_java_catalog(Project::new(SCHEMA, "commit.max_records = 1"), None);
    project.mirror(&(0..5).map(|id| upsert(id, 10)).collect::<Vec<_>>());
    let fetches = Arc::new(AtomicU32::new(0));
    let counted = fetches.clone();
    let storage = relay(service("MINISTACK"), None, move |sent| {
        counted.fetch_add(u32::from(sent.starts_with("GET") && sent.contains(".parquet")), SeqCst);
    });
    project.env("AWS_ENDPOINT_URL_S3", &storage).run();
    assert_eq!(fetches.load(SeqCst), 5);
}
