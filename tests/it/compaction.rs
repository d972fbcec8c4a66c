//! Changes must find their rows after compactions have moved them.

use std::collections::BTreeMap;

use rand::{Rng, SeedableRng, rngs::SmallRng};

use crate::support::{
    Project, SCHEMA, eventually,
    records::{delete, upsert, versions},
};

const NEW_ROWS: i64 = 100;
const FILES_A_COMPACTION: i64 = 8;

/// Files then lose few rows, so that the index keeps their slots through a first compaction and follows a second.
#[test]
fn a_table_that_mostly_grows_stays_exact_through_our_compactions_and_anothers() {
    for (deletes, rewrite_below) in
        [("position", "0"), ("position", "24KiB"), ("vector", "0"), ("rewrite", "0")]
    {
        let sink = format!("sink = {{ deletes = '{deletes}', rewrite_below = '{rewrite_below}' }}");
        let project = Project::new(SCHEMA, &format!("commit.interval = '10ms'\n{sink}"));
        let worker = project.start();
        let mut rng = SmallRng::seed_from_u64(1);
        let mut expected = BTreeMap::new();
        let mut sent = 0;
        for round in 1..=36 {
            let new_ids = round * NEW_ROWS..(round + 1) * NEW_ROWS;
            let mut records = Vec::from_iter(new_ids.clone().map(|id| upsert(id, round)));
            expected.extend(new_ids.clone().map(|id| (id, round)));
            // Nothing is carried or rewritten before the first compaction.
            if round > FILES_A_COMPACTION {
                let updated = rng.random_range(NEW_ROWS / 2..new_ids.start / 2) * 2;
                let deleted = rng.random_range(NEW_ROWS / 2..new_ids.start / 2) * 2 + 1;
                records.extend([upsert(updated, round), delete(deleted, round)]);
                expected.insert(updated, round);
                expected.remove(&deleted);
            }
            project.feed(&records);
            sent += records.len();
            eventually("the round is in", || worker.status()["records"]["applied"] == sent);
            if round == FILES_A_COMPACTION {
                eventually("it has compacted", || has_compacted(&project));
            }
            // PyIceberg cannot write to a table that has vectors.
            if round == 12 && deletes != "vector" {
                project.outside("rewrite", "public.t");
            }
        }
        assert_eq!(worker.log().matches("\"opened\"").count(), 1, "the index was not rebuilt");
        assert_eq!(versions(&project.outside("rows", "public.t")), Vec::from_iter(expected), "{sink}");
    }
}

fn has_compacted(project: &Project) -> bool {
    project.outside("facts", "public.t")[0]["metadata"].to_string().contains("\"replace\"")
}
