//! Row identity. Keys and digests are stored, so nothing here may change between releases.

use arrow_array::ArrayRef;
use serde::{Deserialize, Serialize};
use siphasher::sip128::SipHasher13;

use super::{Cells, Version};

/// A keyed 128-bit hash of a row's typed key values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Key(pub u64, pub u64);

/// The hash key, drawn once per mirror so that nobody can choose colliding rows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct KeySeed(pub u64, pub u64);

impl KeySeed {
    pub fn hash(self, bytes: &[u8]) -> Key {
        let hash = SipHasher13::new_with_keys(self.0, self.1).hash(bytes);
        Key(hash.h1, hash.h2)
    }

    /// The key of each row, from the key columns in key order.
    pub fn keys<'a>(self, columns: impl IntoIterator<Item = &'a ArrayRef>) -> Vec<Key> {
        let (mut rows, mut bytes) = (0, Vec::new());
        let columns: Vec<_> = columns.into_iter().inspect(|c| rows = c.len()).map(|c| Cells::of(c)).collect();
        let (mut keys, mut ends) = (Vec::with_capacity(rows), Vec::new());
        // The processor stalls on bytes that it has only just written, so several rows are written first.
        for first in (0..rows).step_by(32) {
            bytes.clear();
            for row in first..rows.min(first + 32) {
                columns.iter().for_each(|column| column.get(row).encode(&mut bytes));
                ends.push(bytes.len());
            }
            let mut start = 0;
            keys.extend(ends.drain(..).map(|end| self.hash(&bytes[std::mem::replace(&mut start, end)..end])));
        }
        keys
    }
}

/// An order-independent sum over a table's live (key, version) pairs. An empty table's is zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Digest(u64);

impl Digest {
    pub fn add(&mut self, key: Key, version: Version) {
        self.0 = self.0.wrapping_add(Self::term(key, version));
    }

    pub fn add_all(&mut self, other: Self) {
        self.0 = self.0.wrapping_add(other.0);
    }

    pub fn remove(&mut self, key: Key, version: Version) {
        self.0 = self.0.wrapping_sub(Self::term(key, version));
    }

    fn term(key: Key, version: Version) -> u64 {
        let product = u128::from(key.0 ^ version.0 as u64) * u128::from(key.1 | 1);
        product as u64 ^ (product >> 64) as u64
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow_array::{Float64Array, StringArray, StringViewArray};

    use super::*;

    #[test]
    fn neighbouring_columns_do_not_run_together() {
        let a: ArrayRef = Arc::new(StringArray::from(vec!["ab", "a", "a,b", "a"]));
        let b: ArrayRef = Arc::new(StringArray::from(vec!["c", "bc", "c", "b,c"]));
        let keys: std::collections::BTreeSet<_> = KeySeed(1, 2).keys([&a, &b]).into_iter().collect();
        assert_eq!(keys.len(), 4);
    }

    #[test]
    fn text_is_the_same_key_when_it_is_read_as_a_view() {
        let texts = vec!["", "größe", "too long to lie inside its view"];
        let plain: ArrayRef = Arc::new(StringArray::from(texts.clone()));
        let views: ArrayRef = Arc::new(StringViewArray::from(texts));
        assert_eq!(KeySeed(1, 2).keys([&views]), KeySeed(1, 2).keys([&plain]));
    }

    #[test]
    fn floats_that_postgresql_calls_equal_are_one_key() {
        let column: ArrayRef = Arc::new(Float64Array::from(vec![0.0, -0.0, f64::NAN, -f64::NAN]));
        let keys = KeySeed(1, 2).keys([&column]);
        assert_eq!((keys[0], keys[2]), (keys[1], keys[3]));
        assert_ne!(keys[0], keys[2]);
    }
}
