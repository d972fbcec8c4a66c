//! Recognises JSON text that differs from some already read only within its plain strings and whole numbers.
//! Such text is valid too, and has its values in the same places. Checking that costs far less than reading it.

use std::ops::Range;

use wide::u8x16;

use super::json::{Shape, Value};

const BLOCK: usize = 16;

pub struct Mould<Name> {
    /// For each byte, the lowest that it may be and by how much it may be higher. None may be a backslash.
    lowest: Vec<u8>,
    leeway: Vec<u8>,
    values: Vec<(Name, Shape, Range<usize>)>,
}

impl<Name: Copy> Mould<Name> {
    /// `values` are slices of `text`. Those that have a name are wanted.
    pub fn new(text: &str, values: &[(Option<Name>, Value)]) -> Self {
        let mut mould = Self { lowest: text.into(), leeway: vec![0; text.len()], values: Vec::new() };
        for &(name, Value { shape, raw }) in values {
            let start = raw.as_ptr().addr() - text.as_ptr().addr();
            let end = start + raw.len();
            if shape == Shape::String {
                // A string with a space or an exclamation mark is read the long way.
                mould.allow(start + 1..end - 1, b'"' + 1, u8::MAX);
            } else if raw.bytes().all(|byte| byte.is_ascii_digit()) {
                mould.allow(start..end - 1, b'0', b'9');
                mould.allow(start..start + 1, b'1', b'9');
                mould.allow(end - 1..end, b'0', b'9');
            }
            mould.values.extend(name.map(|name| (name, shape, start..end)));
        }
        mould
    }

    fn allow(&mut self, places: Range<usize>, lowest: u8, highest: u8) {
        self.lowest[places.clone()].fill(lowest);
        self.leeway[places].fill(highest - lowest);
    }

    pub fn len(&self) -> usize {
        self.lowest.len()
    }

    #[inline]
    pub fn fits(&self, text: &str) -> bool {
        let excess = |bytes: &[u8; BLOCK], lowest: &[u8; BLOCK], leeway: &[u8; BLOCK]| {
            let bytes = u8x16::from_array(*bytes);
            let above = (bytes - u8x16::from_array(*lowest)).saturating_sub(u8x16::from_array(*leeway));
            above | bytes.simd_eq(u8x16::splat(b'\\'))
        };
        let all = [text.as_bytes(), &self.lowest, &self.leeway];
        let [Some(bytes), Some(lowest), Some(leeway)] = all.map(<[u8]>::last_chunk) else { return false };
        let last = excess(bytes, lowest, leeway);
        let [bytes, lowest, leeway] = all.map(|bytes| bytes.as_chunks().0);
        let blocks = bytes.iter().zip(lowest).zip(leeway);
        let found =
            blocks.fold(last, |found, ((bytes, lowest), leeway)| found | excess(bytes, lowest, leeway));
        text.len() == self.len() && found == u8x16::splat(0)
    }

    /// The wanted ones, of a text that fits.
    #[inline]
    pub fn values<'a>(&self, text: &'a str) -> impl Iterator<Item = (Name, Value<'a>)> {
        self.values
            .iter()
            .map(|(name, shape, place)| (*name, Value { shape: *shape, raw: &text[place.clone()] }))
    }
}
