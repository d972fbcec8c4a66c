//! A worker and `check --deep` under exactly the policy that `init` writes, with IAM enforced.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::support::{
    Project, SCHEMA, assert_mentions,
    records::{delete, upsert},
    services::{service, unique},
};

const ACCOUNT: &str = "000000000000";

/// A stream, a state bucket and an IAM user, all with one new name.
struct Account {
    name: String,
    project: Project,
}

/// Calls the emulator as the account's root, with AWS's own client.
#[track_caller]
fn root(service_name: &str, operation: &str, parameters: Value) -> Value {
    let project = Project::new("", "").env("AWS_ENDPOINT_URL", &service("IAM"));
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/services/call_aws.py");
    let output = project
        .program("python")
        .args([script, service_name, operation, &parameters.to_string()])
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

/// Returns the ARN of a role for an AWS service.
fn new_role(name: &str, service_name: &str, statement: Value) -> Value {
    let document = |statement: Value| json!({"Version": "2012-10-17", "Statement": [statement]}).to_string();
    let principal = json!({"Service": format!("{service_name}.amazonaws.com")});
    let trust = document(json!({"Effect": "Allow", "Action": "sts:AssumeRole", "Principal": principal}));
    let role = root("iam", "create_role", json!({"RoleName": name, "AssumeRolePolicyDocument": trust}));
    root(
        "iam",
        "put_role_policy",
        json!({"RoleName": name, "PolicyName": "p", "PolicyDocument": document(statement)}),
    );
    role["Role"]["Arn"].clone()
}

impl Account {
    /// `sink` is given the name, and returns its settings.
    fn new(sink: fn(&str) -> String) -> Self {
        let name = unique();
        let stream = format!("arn:aws:kinesis:us-east-1:{ACCOUNT}:stream/{name}");
        root("kinesis", "create_stream", json!({"StreamName": name, "ShardCount": 1}));
        root("s3", "create_bucket", json!({"Bucket": format!("{name}-state")}));
        root("iam", "create_user", json!({"UserName": name}));
        let key = root("iam", "create_access_key", json!({"UserName": name}));
        let writes = json!({"Effect": "Allow", "Action": "kinesis:*", "Resource": stream});
        let role = new_role(&format!("{name}-dsql"), "dsql", writes);
        let cluster = root("dsql", "create_cluster", json!({}))["identifier"].clone();
        let target = json!({"kinesis": {"streamArn": stream, "roleArn": role}});
        let upstream = json!({"clusterIdentifier": cluster, "targetDefinition": target, "ordering": "UNORDERED", "format": "JSON"});
        let upstream = root("dsql", "create_stream", upstream)["streamIdentifier"].clone();
        let settings = format!(
            "source = {{ kind = 'kinesis', stream = '{stream}', consumer = 'lake', dsql_cluster = {cluster}, dsql_stream = {upstream} }}
             state.url = 's3://{name}-state/all'\n{}",
            sink(&name)
        );
        let project = Project::new(SCHEMA, &settings)
            .env("AWS_ENDPOINT_URL", &service("IAM"))
            .env("AWS_ACCESS_KEY_ID", key["AccessKey"]["AccessKeyId"].as_str().unwrap())
            .env("AWS_SECRET_ACCESS_KEY", key["AccessKey"]["SecretAccessKey"].as_str().unwrap());
        project.exits(0, "init");
        Self { name, project }
    }

    fn policy(&self) -> Value {
        serde_json::from_str(&self.project.read("iam-policy.json")).unwrap()
    }

    fn attach(&self, policy: &Value) {
        let grant =
            json!({"UserName": self.name, "PolicyName": "mirror", "PolicyDocument": policy.to_string()});
        root("iam", "put_user_policy", grant);
    }

    fn mirror_under_the_policy(&self) -> String {
        self.attach(&self.policy());
        for record in [upsert(1, 10), upsert(2, 10), delete(1, 20)] {
            root(
                "kinesis",
                "put_record",
                json!({"StreamName": self.name, "PartitionKey": "k", "Data": record}),
            );
        }
        let log = self.project.run();
        assert!(!log.contains("WARN") && !log.contains("ERROR"), "{log}");
        assert_eq!(self.project.status()["records"]["applied"].as_u64().map(|count| count >= 2), Some(true));
        let report = self.project.exits(0, "check --deep");
        assert!(!report.to_lowercase().contains("denied:") && !report.contains("cleaning up"), "{report}");
        report
    }

    /// Takes each action out of each statement that `is_chosen`, one at a time.
    fn check_names_each_missing_action(&self, is_chosen: impl Fn(&str) -> bool) -> BTreeSet<String> {
        let (whole, mut tried) = (self.policy(), BTreeSet::new());
        for (at, statement) in whole["Statement"].as_array().unwrap().iter().enumerate() {
            let actions = statement["Action"].as_array().unwrap();
            for action in actions.iter().filter(|_| is_chosen(statement["Sid"].as_str().unwrap())) {
                let mut policy = whole.clone();
                match actions.iter().filter(|other| *other != action).collect::<Vec<_>>() {
                    others if others.is_empty() => {
                        drop(policy["Statement"].as_array_mut().unwrap().remove(at))
                    }
                    others => policy["Statement"][at]["Action"] = json!(others),
                }
                self.attach(&policy);
                let output = self.project.output("check --deep --json");
                let findings = crate::support::json_lines(&String::from_utf8(output.stdout).unwrap());
                let action = action.as_str().unwrap();
                let names_it =
                    |finding: &Value| finding["fix"].as_str().is_some_and(|fix| fix.contains(action));
                assert!(findings.iter().any(names_it), "no fix names {action}: {findings:#?}");
                tried.insert(action.to_owned());
            }
        }
        tried
    }
}

#[test]
fn the_policy_for_s3_tables_suffices_and_each_of_its_actions_is_checked() {
    let account = Account::new(|name| {
        let arn = root("s3tables", "create_table_bucket", json!({"name": name}))["arn"].clone();
        format!("sink = {{ catalog = 's3tables', warehouse = {arn} }}\ncommit.interval = false")
    });
    account.mirror_under_the_policy();
    assert_eq!(account.project.versions("t"), [(2, 10)]);
    assert_eq!(account.check_names_each_missing_action(|_| true).len(), 22);
}

#[test]
fn the_policy_for_glue_suffices_and_each_of_its_actions_is_checked() {
    let account = Account::new(|name| {
        root("s3", "create_bucket", json!({"Bucket": name}));
        format!(
            "sink = {{ catalog = 'glue', warehouse = '{ACCOUNT}', location = 's3://{name}/lake' }}\ntable.t.target = '{name}.t'"
        )
    });
    assert_mentions(&account.mirror_under_the_policy(), &["compacted, expired"]);
    assert_eq!(account.project.versions("t"), [(2, 10)]);
    let is_of_the_sink =
        |id: &str| ["Catalog", "RemoveScratchTable", "WarehouseObjects", "WarehouseListing"].contains(&id);
    assert_eq!(account.check_names_each_missing_action(is_of_the_sink).len(), 12);
}

#[test]
fn the_policy_for_firehose_suffices_and_each_of_its_actions_is_checked() {
    let account = Account::new(|name| {
        root("s3", "create_bucket", json!({"Bucket": name}));
        let role = new_role(name, "firehose", json!({"Effect": "Allow", "Action": "s3:*", "Resource": "*"}));
        let destination = json!({"RoleARN": role, "BucketARN": format!("arn:aws:s3:::{name}")});
        root(
            "firehose",
            "create_delivery_stream",
            json!({"DeliveryStreamName": name, "S3DestinationConfiguration": destination}),
        );
        format!("sink = {{ kind = 'firehose', stream = '{name}' }}")
    });
    account.mirror_under_the_policy();
    assert_eq!(account.check_names_each_missing_action(|id| id == "WriteFirehose").len(), 2);
}

#[test]
fn a_role_that_cannot_be_assumed_is_named() {
    let account = Account::new(|name| {
        format!(
            "sink = {{ kind = 'firehose', stream = 'f', role_arn = 'arn:aws:iam::{ACCOUNT}:role/{name}' }}"
        )
    });
    assert_eq!(account.check_names_each_missing_action(|id| id == "AssumeSinkRole").len(), 1);
}
