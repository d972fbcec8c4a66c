//! Tells most keys that a spilled run lacks, without reading it.

use super::index::PART_BITS;
use crate::model::Key;

/// About one absent key in two hundred then costs a read.
const MOST_BITS_A_KEY: usize = 12;
const MOST_PROBES: usize = 6;

type Block = [u64; 8];

/// A Bloom filter that keeps each key's bits in one block. Keys in order meet the blocks in order.
pub struct Bloom {
    blocks: Vec<Block>,
    /// How many bits a key sets.
    probes: usize,
}

impl Bloom {
    pub fn new(keys: usize, most_bytes: usize) -> Self {
        let bytes = (keys * MOST_BITS_A_KEY / 8).min(most_bytes);
        // A filter errs least when about half of its bits are set.
        let probes = (bytes * 8 * 7 / 10 / keys.max(1)).clamp(1, MOST_PROBES);
        Self { blocks: vec![Block::default(); bytes / size_of::<Block>() + 1], probes }
    }

    pub fn bytes(&self) -> usize {
        size_of_val(&self.blocks[..])
    }

    pub fn insert(&mut self, key: Key) {
        let at = self.block_of(key);
        let block = &mut self.blocks[at];
        bits_of(key, self.probes).for_each(|(word, bit)| block[word] |= bit);
    }

    pub fn may_have(&self, key: Key) -> bool {
        let block = &self.blocks[self.block_of(key)];
        // Stopping at the first that is missing would be a branch that is often guessed wrong.
        bits_of(key, self.probes).fold(0, |missing, (word, bit)| missing | bit & !block[word]) == 0
    }

    fn block_of(&self, key: Key) -> usize {
        ((u128::from(key.0 << PART_BITS) * self.blocks.len() as u128) >> 64) as usize
    }
}

/// Each one's word in the block, and its mask there.
fn bits_of(key: Key, probes: usize) -> impl Iterator<Item = (usize, u64)> {
    (0..probes)
        .map(move |probe| key.1 >> (9 * probe))
        .map(|nine| ((nine >> 6) as usize % 8, 1 << (nine % 64)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::KeySeed;

    #[test]
    fn it_has_every_key_and_few_others_for_the_memory_that_it_gets() {
        const KEYS: usize = 100_000;
        let keys = |first: usize| (first..first + KEYS).map(|n| KeySeed(3, 4).hash(&n.to_le_bytes()));
        for (bits_a_key, most_false_matches) in [(0, KEYS), (5, KEYS / 10), (99, KEYS / 180)] {
            let mut filter = Bloom::new(KEYS, KEYS * bits_a_key / 8);
            keys(0).for_each(|key| filter.insert(key));
            assert!(keys(0).all(|key| filter.may_have(key)));
            let false_matches = keys(KEYS).filter(|key| filter.may_have(*key)).count();
            assert!(false_matches <= most_false_matches, "{false_matches} with {bits_a_key} bits");
        }
    }
}
