//! What is particular to DSQL: signing in, and asking how its stream is.

use std::sync::{Arc, Mutex};

use serde_json::json;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpListener,
};

use crate::support::{
    Project, SCHEMA, assert_mentions,
    http::{RUNTIME, serve},
    relay::tls,
    services::service,
};

/// A server that refuses each login as DSQL does. Returns its port, and all that clients sent it.
fn refusing_cluster() -> (u16, Arc<Mutex<String>>) {
    let listener = RUNTIME.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
    let (port, received) = (listener.local_addr().unwrap().port(), Arc::new(Mutex::new(String::new())));
    let log = received.clone();
    let message =
        |kind: u8, body: &[u8]| [&[kind], &(body.len() as u32 + 4).to_be_bytes()[..], body].concat();
    let ask_for_password = message(b'R', &3u32.to_be_bytes());
    let refuse = message(
        b'E',
        b"SFATAL\0C08006\0Munable to accept connection, access denied\0HRole mirror does not exist\0\0",
    );
    RUNTIME.spawn(async move {
        while let Ok((mut client, _)) = listener.accept().await {
            let login = async {
                client.read_u64().await?;
                client.write_all(b"S").await?;
                let mut client = tls().accept(client).await?;
                for answer in [&ask_for_password, &refuse] {
                    let mut buffer = vec![0; 1 << 16];
                    let count = client.read(&mut buffer).await?;
                    log.lock().unwrap().push_str(&String::from_utf8_lossy(&buffer[..count]));
                    client.write_all(answer).await?;
                }
                client.shutdown().await
            };
            login.await.ok();
        }
    });
    (port, received)
}

#[test]
fn a_login_through_privatelink_is_signed_for_the_cluster_and_its_refusal_keeps_the_hint() {
    let (port, received) = refusing_cluster();
    // With `hostaddr`, the name is never looked up.
    let url = |service_name: &str| {
        format!(
            "database.url = 'postgres://mirror@vpce-1-a.{service_name}.us-east-1.vpce.amazonaws.com:{port}/postgres\
             ?hostaddr=127.0.0.1&sslrootcert={}/root.pem&options=-c%20amzn-cluster-id%3Dabc'",
            service("TLS")
        )
    };
    let project = Project::new(SCHEMA, &url("dsql-test"));
    let report = project.exits(1, "check");
    assert_mentions(&report, &["access denied: Role mirror does not exist", "dsql:DbConnect on cluster/abc"]);
    assert!(!report.contains("X-Amz-Signature"));
    assert_mentions(
        &received.lock().unwrap(),
        &["amzn-cluster-id=abc", "abc.dsql.us-east-1.on.aws/?Action=DbConnect&"],
    );
    project.exits(0, "init");
    assert_mentions(&project.read("iam-policy.json"), &["arn:aws:dsql:us-east-1:*:cluster/abc"]);

    received.lock().unwrap().clear();
    project.set(&url("dsql-other"));
    assert_mentions(&project.exits(1, "check"), &["certificate"]);
    assert_eq!(*received.lock().unwrap(), "", "the token went to a server with another name");
}

#[test]
fn the_dsql_stream_is_asked_about_as_the_source_role_and_not_found_is_not_deleted() {
    let signatures = Arc::new(Mutex::new(String::new()));
    let seen = signatures.clone();
    let dsql = serve(move |request| {
        seen.lock().unwrap().push_str(request.header("authorization"));
        match request.path.as_str() {
            "/stream/c/deleted" => (200, json!({"status": "DELETED"}).to_string()),
            _ => (404, json!({"__type": "ResourceNotFoundException", "message": "no"}).to_string()),
        }
    });
    let project = Project::new(
        SCHEMA,
        "[source]\nkind = 'kinesis'\nstream = 'arn:aws:kinesis:eu-west-1:000000000000:stream/s'
         role_arn = 'arn:aws:iam::000000000000:role/reader'\ndsql_cluster = 'c'\ndsql_stream = 'mistyped'",
    )
    .env("AWS_ENDPOINT_URL_DSQL", &dsql);
    let report = project.exits(1, "check");
    assert!(
        report.contains("finds no stream mistyped of cluster c") && !report.contains("DELETED"),
        "{report}"
    );
    let signature = signatures.lock().unwrap().clone();
    assert!(signature.contains("/eu-west-1/dsql/") && !signature.contains("Credential=test/"), "{signature}");
    project.set("source.dsql_stream = 'deleted'");
    assert_mentions(&project.exits(1, "check"), &["as DELETED"]);
}
