//! What earlier releases stored must keep opening, and what later ones store must be refused.

use std::fs;

use crate::support::{
    Project, SCHEMA, assert_mentions,
    records::{chunked, upsert},
};

/// Written by format 1 after `d(1,30)`, a broken record, and all but the last piece of row 2.
#[test]
fn a_format_1_state_store_opens_whole() {
    let project = Project::new(SCHEMA, "state.keep_tombstones = '99y'");
    let fixture = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/state-1");
    assert!(project.program("cp").args(["-r", fixture, "state"]).status().unwrap().success());
    project.mirror(&[upsert(1, 20), chunked("t", 40, r#"{"id":2,"note":"in pieces"}"#, 2).remove(2)]);
    assert_eq!(project.versions("t"), [(2, 40)]);
    assert_eq!(project.letters().len(), 1);
}

#[test]
fn a_newer_or_damaged_state_store_is_refused() {
    let project = Project::new(SCHEMA, "");
    project.mirror(&[crate::support::records::delete(1, 10)]);
    let tombstones = project.files_in("state/files").remove(0);
    fs::write(&tombstones, &fs::read(&tombstones).unwrap()[1..]).unwrap();
    assert_mentions(&project.exits(1, "run --until-caught-up"), &["is damaged"]);
    project.write("state/manifests/00000000000000009999.json", r#"{"format": 2}"#);
    assert_mentions(&project.exits(1, "run --until-caught-up"), &["format 2", "upgrade"]);
}
