//! The services that `tests/run` starts. Each test makes resources of its own in them.

use std::{
    io::Write,
    process::{Command, Stdio},
};

use base64::{Engine, engine::general_purpose::STANDARD};
use serde_json::{Value, json};

use super::{
    Project, eventually,
    http::{Request, request, serve},
};

pub fn service(name: &str) -> String {
    std::env::var(format!("TEST_{name}")).expect("this test needs its services; run it with tests/run")
}

pub fn unique() -> String {
    format!("x{:012x}", rand::random::<u64>() >> 16)
}

/// The emulators read the service from this header, and check no signature.
pub fn call(name: &str, method: &str, url: &str, target: &str, body: &str) -> (u16, String) {
    let signature = format!(
        "AWS4-HMAC-SHA256 Credential=test/20260101/us-east-1/{name}/aws4_request, SignedHeaders=host, Signature=0"
    );
    let mut headers = vec![("authorization", &*signature)];
    if !target.is_empty() {
        headers.extend([("x-amz-target", target), ("content-type", "application/x-amz-json-1.1")]);
    }
    request(method, url, &headers, body.into())
}

pub fn aws(emulator: &str, name: &str, target: &str, body: Value) -> Value {
    let (status, reply) = call(name, "POST", &service(emulator), target, &body.to_string());
    assert_eq!(status, 200, "{target}: {reply}");
    serde_json::from_str(&reply).unwrap_or_default()
}

pub fn s3(method: &str, path: &str, body: &str) -> String {
    let (status, reply) = call("s3", method, &format!("{}/{path}", service("LOCALSTACK")), "", body);
    assert_eq!(status, 200, "{path}: {reply}");
    reply
}

pub fn bucket() -> String {
    let name = unique();
    s3("PUT", &name, "");
    name
}

pub fn objects(bucket: &str) -> Vec<String> {
    keys_in(&s3("GET", bucket, ""))
}

pub struct Kinesis {
    pub name: String,
    emulator: &'static str,
}

impl Kinesis {
    pub fn new(shards: u32) -> Self {
        Self::on("LOCALSTACK", shards)
    }

    pub fn on(emulator: &'static str, shards: u32) -> Self {
        let stream = Self { name: unique(), emulator };
        stream.change("CreateStream", json!({"ShardCount": shards}));
        stream
    }

    pub fn call(&self, operation: &str, mut body: Value) -> Value {
        body["StreamName"] = self.name.clone().into();
        aws(self.emulator, "kinesis", &format!("Kinesis_20131202.{operation}"), body)
    }

    pub fn change(&self, operation: &str, body: Value) {
        self.call(operation, body);
        eventually("the stream is active", || {
            self.call("DescribeStreamSummary", json!({}))["StreamDescriptionSummary"]["StreamStatus"]
                == "ACTIVE"
        });
    }

    pub fn put(&self, records: &[String]) {
        for records in records.chunks(400) {
            let records: Vec<_> = records
                .iter()
                .map(|record| json!({"Data": STANDARD.encode(record), "PartitionKey": unique()}))
                .collect();
            assert_eq!(self.call("PutRecords", json!({"Records": records}))["FailedRecordCount"], 0);
        }
    }

    pub fn settings(&self) -> String {
        format!("source = {{ kind = 'kinesis', stream = '{}' }}\n", self.name)
    }
}

pub struct Postgres(pub String);

impl Postgres {
    pub fn new(setup: &str) -> Self {
        let name = unique();
        Self(format!("{}/postgres", service("POSTGRES"))).sql(&format!("CREATE DATABASE {name}"));
        let database = Self(format!("{}/{name}", service("POSTGRES")));
        database.sql(setup);
        database
    }

    #[track_caller]
    pub fn sql(&self, script: &str) -> String {
        let mut psql = Command::new("psql");
        psql.args([&self.0, "-XAtq", "-v", "ON_ERROR_STOP=1"])
            .env("PGTZ", "UTC")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped());
        let mut child = psql.spawn().unwrap();
        let mut input = child.stdin.take().unwrap();
        // A long script's output would fill the pipe before all of it was written.
        let output = std::thread::scope(|scope| {
            scope.spawn(move || input.write_all(script.as_bytes()));
            child.wait_with_output().unwrap()
        });
        assert!(output.status.success(), "{script}");
        String::from_utf8(output.stdout).unwrap().trim_end().into()
    }

    pub fn as_sink(&self) -> String {
        format!("sink = {{ kind = 'postgres', url = '{}' }}\n", self.0)
    }
}

/// A new table bucket in the REST catalog, reached as `catalog` at `url` or directly.
pub fn in_rest_catalog(project: Project, catalog: &str, url: Option<&str>) -> Project {
    let (name, server) = (unique(), service("MINISTACK"));
    let (_, reply) =
        call("s3tables", "PUT", &format!("{server}/buckets"), "", &json!({"name": name}).to_string());
    let arn = serde_json::from_str::<Value>(&reply).unwrap()["arn"].as_str().unwrap().to_owned();
    project.set(&format!(
        "sink = {{ catalog = '{catalog}', warehouse = '{arn}', url = '{}/iceberg' }}",
        url.unwrap_or(&server)
    ));
    let mut project = project.env("AWS_ENDPOINT_URL", &server);
    project.catalog = json!({
        "type": "rest", "uri": format!("{server}/iceberg"), "warehouse": arn, "s3.endpoint": server,
        "s3.region": "us-east-1", "s3.access-key-id": "test", "s3.secret-access-key": "test",
    });
    project
}

/// A new warehouse in the catalog that runs Iceberg's Java handlers, with its files in ministack's S3.
pub fn in_java_catalog(project: Project, url: Option<&str>) -> Project {
    let (bucket, server, storage) = (unique(), service("JAVA"), service("MINISTACK"));
    call("s3", "PUT", &format!("{storage}/{bucket}"), "", "");
    let url = url.unwrap_or(&server);
    project.set(&format!("sink = {{ catalog = 'rest', warehouse = '{bucket}', url = '{url}/iceberg' }}"));
    let mut project = project.env("AWS_ENDPOINT_URL", &storage);
    project.catalog = json!({
        "type": "rest", "uri": format!("{server}/iceberg"), "warehouse": bucket, "s3.endpoint": storage,
        "s3.region": "us-east-1", "s3.access-key-id": "test", "s3.secret-access-key": "test",
    });
    project
}

/// That catalog, behind a proxy that answers 503 to the calls that `refuses` picks.
pub fn in_faulty_catalog(
    project: Project,
    refuses: impl Fn(&Request) -> bool + Send + Sync + 'static,
) -> Project {
    let proxy = serve(move |sent| {
        if refuses(&sent) {
            return (503, String::new());
        }
        let url = format!("{}{}", service("JAVA"), sent.path);
        request(&sent.method, &url, &[("content-type", "application/json")], sent.body.to_vec())
    });
    in_java_catalog(project, Some(&proxy))
}

/// The files of a warehouse that [`in_java_catalog`] made.
pub fn warehouse_files(project: &Project) -> Vec<String> {
    let url = format!("{}/{}", service("MINISTACK"), project.catalog["warehouse"].as_str().unwrap());
    keys_in(&call("s3", "GET", &url, "", "").1)
}

pub fn keys_in(listing: &str) -> Vec<String> {
    listing.split("<Key>").skip(1).map(|rest| rest.split('<').next().unwrap().into()).collect()
}
