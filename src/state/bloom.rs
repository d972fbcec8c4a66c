//! Tells most keys that a spilled run lacks, without reading it.

use super::index::PART_BITS;
use crate::model::Key;

/// About one absent key in fifty then costs a read.
const MOST_BITS_A_KEY: usize = 10;

/// A Bloom filter that keeps each key's bits in one word. Keys in order meet the words in order.
pub struct Bloom {
    words: Vec<u64>,
}

impl Bloom {
    pub fn new(keys: usize, most_bytes: usize) -> Self {
        Self { words: vec![0; (keys * MOST_BITS_A_KEY / 8).min(most_bytes) / 8 + 1] }
    }

    pub fn bytes(&self) -> usize {
        size_of_val(&self.words[..])
    }

    pub fn insert(&mut self, key: Key) {
        let (word, bits) = self.place(key);
        self.words[word] |= bits;
    }

    pub fn may_have(&self, key: Key) -> bool {
        let (word, bits) = self.place(key);
        self.words[word] & bits == bits
    }

    fn place(&self, key: Key) -> (usize, u64) {
        let word = (u128::from(key.0 << PART_BITS) * self.words.len() as u128) >> 64;
        let bit = |n: u32| 1 << ((key.1 >> (6 * n)) & 63);
        (word as usize, bit(0) | bit(1) | bit(2) | bit(3))
    }
}
