//! As much of a REST catalog as the mirror uses while no schema changes. Snapshots are kept as text, so that
//! a reply with thousands of them costs only its copying.

use std::collections::{BTreeMap, VecDeque};

use axum::{
    http::StatusCode,
    response::{IntoResponse, Response},
};
use serde_json::{Value, json};

use super::s3::Objects;

/// Leaves room for [`Catalog::age`] to put snapshots before the first.
const FIRST_SEQUENCE: i64 = 20_000;

#[derive(Default)]
pub struct Catalog {
    tables: BTreeMap<String, Table>,
    /// Snapshots that were added for changes, and not for claims or compactions.
    pub table_commits: usize,
}

struct Table {
    /// Without its snapshots.
    metadata: Value,
    snapshots: VecDeque<Snapshot>,
    version: usize,
}

struct Snapshot {
    id: i64,
    json: String,
    log_entry: String,
}

impl Snapshot {
    fn new(it: &Value) -> Self {
        let log_entry =
            json!({"snapshot-id": it["snapshot-id"], "timestamp-ms": it["timestamp-ms"]}).to_string();
        Self { id: it["snapshot-id"].as_i64().unwrap(), json: it.to_string(), log_entry }
    }
}

impl Catalog {
    pub fn create(&mut self, request: &Value) -> Response {
        let name = request["name"].as_str().unwrap();
        let metadata = json!({
            "format-version": 2, "table-uuid": uuid::Uuid::new_v4().to_string(), "location": format!("s3://lake/{name}"),
            "last-sequence-number": FIRST_SEQUENCE, "last-updated-ms": chrono::Utc::now().timestamp_millis(),
            "last-column-id": request["schema"]["fields"].as_array().unwrap().len(),
            "schemas": [request["schema"]], "current-schema-id": 0,
            "partition-specs": [request["partition-spec"]], "default-spec-id": 0, "last-partition-id": 999,
            "sort-orders": [{"order-id": 0, "fields": []}], "default-sort-order-id": 0,
            "properties": request["properties"], "refs": {},
        });
        self.tables
            .entry(name.into())
            .or_insert(Table { metadata, snapshots: VecDeque::new(), version: 0 })
            .reply(false)
    }

    pub fn load(&self, name: &str, only_refs: bool) -> Response {
        self.tables.get(name).map_or(StatusCode::NOT_FOUND.into_response(), |table| table.reply(only_refs))
    }

    pub fn commit(&mut self, name: &str, request: &Value) -> Response {
        let Table { metadata, snapshots, version } = self.tables.get_mut(name).unwrap();
        let is_unmet =
            |it: &Value| it["ref"] == "main" && it["snapshot-id"] != metadata["current-snapshot-id"];
        if request["requirements"].as_array().unwrap().iter().any(is_unmet) {
            return StatusCode::CONFLICT.into_response();
        }
        for update in request["updates"].as_array().unwrap() {
            match update["action"].as_str().unwrap() {
                "add-snapshot" => {
                    let snapshot = &update["snapshot"];
                    let summary = &snapshot["summary"];
                    self.table_commits += usize::from(
                        summary["operation"] != "replace" && summary["added-records"].is_string(),
                    );
                    metadata["last-sequence-number"] = snapshot["sequence-number"].clone();
                    metadata["last-updated-ms"] = snapshot["timestamp-ms"].clone();
                    snapshots.push_back(Snapshot::new(snapshot));
                }
                "set-snapshot-ref" => {
                    metadata["current-snapshot-id"] = update["snapshot-id"].clone();
                    metadata["refs"]["main"] =
                        json!({"snapshot-id": update["snapshot-id"], "type": "branch"});
                }
                "remove-snapshots" => {
                    let at = snapshots.iter().position(|it| update["snapshot-ids"][0] == it.id);
                    snapshots.remove(at.unwrap());
                }
                "set-properties" => metadata["properties"]
                    .as_object_mut()
                    .unwrap()
                    .extend(update["updates"].as_object().unwrap().clone()),
                other => panic!("the stand-in does not know {other}"),
            }
        }
        *version += 1;
        self.tables[name].reply(false)
    }

    pub fn snapshots(&self) -> usize {
        self.tables.values().map(|table| table.snapshots.len()).sum()
    }

    /// Gives each table a past of `count` snapshots, `apart_ms` from each other and with three files each.
    pub fn age(&mut self, count: i64, apart_ms: i64, objects: &mut Objects) {
        for (name, table) in &mut self.tables {
            let parse =
                |snapshot: Option<&Snapshot>| serde_json::from_str::<Value>(&snapshot.unwrap().json).unwrap();
            let (mut claim, mut old) = (parse(table.snapshots.front()), parse(table.snapshots.get(1)));
            let list = claim["manifest-list"].as_str().unwrap().trim_start_matches("s3://").to_owned();
            let (empty_list, writer) = (objects.0[&list].clone(), list.split('-').nth(1).unwrap());
            claim["parent-snapshot-id"] = FIRST_SEQUENCE.into();
            table.snapshots[0] = Snapshot::new(&claim);
            for age in 0..count {
                let sequence = FIRST_SEQUENCE - age;
                let path =
                    |ending| format!("lake/{name}/metadata/m-{writer}-1-{sequence}-0123456789ab{ending}");
                objects.0.extend(
                    [".list.avro", ".avro", ".parquet"].map(|ending| (path(ending), empty_list.clone())),
                );
                old["snapshot-id"] = sequence.into();
                old["parent-snapshot-id"] = (sequence - 1).into();
                old["sequence-number"] = sequence.into();
                old["timestamp-ms"] = (claim["timestamp-ms"].as_i64().unwrap() - (age + 1) * apart_ms).into();
                old["manifest-list"] = format!("s3://{}", path(".list.avro")).into();
                table.snapshots.push_front(Snapshot::new(&old));
            }
        }
    }
}

impl Table {
    fn reply(&self, only_refs: bool) -> Response {
        let skipped = if only_refs { self.snapshots.len().saturating_sub(1) } else { 0 };
        let snapshots: Vec<_> = self.snapshots.iter().skip(skipped).map(|it| it.json.as_str()).collect();
        let log: Vec<_> = self.snapshots.iter().skip(skipped).map(|it| it.log_entry.as_str()).collect();
        format!(
            r#"{{"metadata-location":"s3://lake/{}.json","metadata":{{"snapshots":[{}],"snapshot-log":[{}],{}}}"#,
            self.version,
            snapshots.join(","),
            log.join(","),
            &self.metadata.to_string()[1..]
        )
        .into_response()
    }
}
