//! What to fold, merge and rewrite. Everything merges by size, so each row or entry is rewritten
//! only a few times however long the table lives.

use std::collections::BTreeMap;

const FAN_IN: u64 = 8;
/// By then most rows of the oldest files have been replaced, and need no rewriting.
const FAN_IN_WHILE_BEHIND: u64 = 64;
const TINY_BYTES: u64 = 256 << 10;
/// A file this large is left alone unless many of its rows are deleted.
const FULL_BYTES: u64 = 32 << 20;
/// Rewriting a history frees nothing, and each file that grows covers a longer time.
const FULL_HISTORY_BYTES: u64 = 8 << 20;
const OUTPUT_BYTES: u64 = 256 << 20;
const MAX_INPUTS: usize = 256;
const MAX_CARRIED_FILES: usize = 16;
/// With `deletes = "rewrite"`, a file ends at either. Smaller ones would cost readers more than they save commits.
pub const SMALL_FILE_ROWS: u64 = 128 << 10;
pub const SMALL_FILE_BYTES: u64 = 8 << 20;

pub fn fits_a_small_file(rows: u64, bytes: u64) -> bool {
    rows <= SMALL_FILE_ROWS && bytes <= SMALL_FILE_BYTES
}

/// Whether sorting a file is worth a rewrite of its own. A smaller one is sorted when it is merged, or is
/// about to be carried into a commit's unsorted file.
pub fn is_worth_sorting(bytes: u64, small_table_bytes: u64) -> bool {
    bytes > TINY_BYTES.max(small_table_bytes)
}

/// How many of a data file's delete files, largest first, stay as they are when `new` more of
/// its rows are deleted. The rest are folded into the new one.
pub fn delete_files_to_keep(sizes: &[u64], mut new: u64) -> usize {
    let mut keep = sizes.len();
    while keep > 0 && (keep > 3 || sizes[keep - 1] <= new.max(512)) {
        keep -= 1;
        new += sizes[keep];
    }
    keep
}

/// How many untouched manifests, largest first, stay as they are when another is written.
pub fn manifests_to_keep(sizes: &[usize], full: usize) -> usize {
    let (mut keep, mut merged) = (sizes.len(), 0);
    while keep > 0 && sizes[keep - 1] < full / 2 && sizes[keep - 1] <= 2 * merged + 4 {
        keep -= 1;
        merged += sizes[keep];
    }
    keep
}

/// Which files, given with their sizes, a commit takes into its own: all of a small table's, and of a larger
/// table only the few that the last commits wrote.
pub fn to_carry<Id: Ord>(mut files: Vec<(u64, Id)>, small_table_bytes: u64) -> Vec<Id> {
    let is_small = files.iter().map(|(bytes, _)| bytes).sum::<u64>() <= small_table_bytes;
    let room = if is_small { small_table_bytes } else { small_table_bytes / 8 };
    files.retain(|(bytes, _)| *bytes <= room);
    files.sort_unstable();
    let mut taken = 0;
    let fitting = files.into_iter().take_while(|(bytes, _)| {
        taken += bytes;
        taken <= room
    });
    fitting.map(|(_, id)| id).take(MAX_CARRIED_FILES).collect()
}

#[derive(Clone, Copy, Debug)]
pub struct Candidate<Id> {
    pub id: Id,
    pub bytes: u64,
    pub rows: u64,
    pub live_rows: u64,
    /// It holds a deleted row that must leave the files now.
    pub is_overdue: bool,
    pub needs_sorting: bool,
}

impl<Id> Candidate<Id> {
    fn live_bytes(&self) -> u64 {
        (u128::from(self.bytes) * u128::from(self.live_rows) / u128::from(self.rows.max(1))) as u64
    }
}

/// What will happen to a partition.
#[derive(Clone, Copy, PartialEq)]
pub enum Growth {
    Changing,
    /// Today's of a history.
    Appending,
    /// An earlier day's, whose small files would wait for others for ever.
    Ended,
}

/// Which of one partition's files to rewrite together. While the mirror is behind, rows are
/// likely to be replaced again soon, and catching up matters more than readers' speed.
pub fn to_compact<Id: Copy>(
    files: &[Candidate<Id>],
    growth: Growth,
    keeps_files_small: bool,
    is_behind: bool,
    max_rows: u64,
) -> Vec<Candidate<Id>> {
    let tolerated_percent = if is_behind { 90 } else { 20 };
    let is_worn = |file: &Candidate<Id>| {
        let deleted = file.rows - file.live_rows;
        file.is_overdue
            || (file.needs_sorting && !is_behind)
            || (deleted * 100 > file.rows * tolerated_percent && file.bytes > TINY_BYTES)
    };
    let (mut chosen, sound): (Vec<_>, Vec<_>) = files.iter().copied().partition(is_worn);
    let mut tiers: BTreeMap<u32, Vec<_>> = BTreeMap::new();
    let full = if growth == Growth::Changing { FULL_BYTES } else { FULL_HISTORY_BYTES };
    let can_grow = |file: &Candidate<Id>| match keeps_files_small {
        true => fits_a_small_file(file.live_rows * 2, file.live_bytes() * 2),
        false => file.live_bytes() < full && file.live_rows * 2 <= max_rows,
    };
    for file in sound.into_iter().filter(can_grow) {
        let tier = (file.live_bytes() * FAN_IN / TINY_BYTES).max(1).ilog(FAN_IN);
        tiers.entry(if growth == Growth::Ended { 0 } else { tier }).or_default().push(file);
    }
    let fan_in = match growth {
        _ if is_behind => FAN_IN_WHILE_BEHIND,
        Growth::Ended => 2,
        Growth::Changing | Growth::Appending => FAN_IN,
    };
    chosen.extend(tiers.into_values().filter(|tier| tier.len() as u64 >= fan_in).flatten());
    let (mut rows, mut bytes) = (0, 0);
    let fitting = chosen.iter().take_while(|file| {
        (rows, bytes) = (rows + file.live_rows, bytes + file.live_bytes());
        rows <= max_rows && bytes <= OUTPUT_BYTES
    });
    chosen.truncate(fitting.count().clamp(1, MAX_INPUTS));
    chosen
}

#[cfg(test)]
mod tests {
    use super::*;

    fn file(id: u32, bytes: u64, live_percent: u64) -> Candidate<u32> {
        Candidate {
            id,
            bytes,
            rows: bytes / 100,
            live_rows: bytes / 100 * live_percent / 100,
            is_overdue: false,
            needs_sorting: false,
        }
    }

    fn ids(files: &[Candidate<u32>], is_behind: bool) -> Vec<u32> {
        to_compact(files, Growth::Changing, false, is_behind, 1 << 20).iter().map(|file| file.id).collect()
    }

    #[test]
    fn small_files_wait_for_their_like_and_leave_large_ones_alone() {
        let mut files: Vec<_> =
            (0..7).map(|id| file(id, 10_000, 100)).chain([file(99, 20 << 20, 95)]).collect();
        assert_eq!(ids(&files, false), [0u32; 0]);
        files.push(file(7, 12_000, 100));
        assert_eq!(ids(&files, false), [0, 1, 2, 3, 4, 5, 6, 7]);
    }

    #[test]
    fn a_much_deleted_file_is_rewritten_sooner_once_caught_up() {
        let files = [file(1, 20 << 20, 60), Candidate { is_overdue: true, ..file(2, 1000, 90) }];
        assert_eq!((ids(&files, true), ids(&files, false)), (vec![2], vec![1, 2]));
    }

    #[test]
    fn a_small_table_is_carried_whole_and_a_larger_one_only_in_its_smallest_files() {
        let files = vec![(600, 'a'), (40, 'b'), (50, 'c'), (30, 'd')];
        assert_eq!(to_carry(files.clone(), 720), ['d', 'b', 'c', 'a']);
        assert_eq!(to_carry(files.clone(), 719), ['d', 'b']);
        assert!(to_carry(files, 0).is_empty());
    }

    #[test]
    fn delete_files_stay_few_and_are_seldom_rewritten() {
        let (mut sizes, mut written) = (Vec::new(), 0);
        for _ in 0..10_000 {
            let folded: u64 = sizes.split_off(delete_files_to_keep(&sizes, 10)).iter().sum();
            sizes.push(folded + 10);
            written += folded + 10;
            assert!(sizes.len() <= 4);
        }
        assert!(written / 10_000 < 4000, "{written}");
    }
}
