//! A validating JSON scanner that hands out slices of its input.
//!
//! A record's row comes before the name of its table, so `serde` would have to read it twice
//! or build a tree, and reading JSON is the largest cost of the mirror. Escapes are still decoded
//! by `serde_json`, and a property test holds that both accept the same documents.

use std::{borrow::Cow, fmt};

const MAX_DEPTH: usize = 128;

pub type Field<'a> = (Cow<'a, str>, Value<'a>);

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Value<'a> {
    pub shape: Shape,
    /// As it stands in the document, quotes included.
    pub raw: &'a str,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Shape {
    Null,
    Bool,
    Number,
    String,
    EscapedString,
    Nested,
}

impl Default for Value<'_> {
    fn default() -> Self {
        Self { shape: Shape::Null, raw: "null" }
    }
}

impl<'a> Value<'a> {
    #[inline(always)]
    pub fn text(&self) -> Option<Cow<'a, str>> {
        match self.shape {
            Shape::String => Some(self.raw[1..self.raw.len() - 1].into()),
            Shape::EscapedString => unescaped(self.raw).map(Cow::Owned),
            _ => None,
        }
    }

    /// The digits of a number, whether or not it is quoted.
    #[inline]
    pub fn numeral(&self) -> Option<Cow<'a, str>> {
        if self.shape == Shape::Number { Some(self.raw.into()) } else { self.text() }
    }

    pub fn is_null(&self) -> bool {
        self.shape == Shape::Null
    }
}

#[cold]
fn unescaped(raw: &str) -> Option<String> {
    serde_json::from_str(raw).ok()
}

/// Reads on from "the record …".
#[derive(Debug)]
pub enum Error {
    Syntax { at: usize },
    EndsEarly,
    TooDeep,
    NotAnObject,
    MoreFollows,
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Syntax { at } => write!(f, "is not valid JSON at byte {}", at + 1),
            Self::EndsEarly => f.write_str("is not valid JSON: it ends early (a record must be on one line)"),
            Self::TooDeep => write!(f, "is JSON nested deeper than the limit of {MAX_DEPTH}"),
            Self::NotAnObject => f.write_str("is not a JSON object"),
            Self::MoreFollows => f.write_str("has more text after its JSON object (give one record a line)"),
        }
    }
}

pub fn read_object<'a>(text: &'a str, fields: &mut Vec<Field<'a>>) -> Result<(), Error> {
    Scanner::document(text, |scanner, name| {
        fields.push((name, scanner.value()?));
        Ok(())
    })
}

pub struct Scanner<'a> {
    text: &'a str,
    at: usize,
    depth: usize,
}

impl<'a> Scanner<'a> {
    /// Reads text that is one object. `field` must consume each value.
    #[inline]
    pub fn document(
        text: &'a str,
        field: impl FnMut(&mut Self, Cow<'a, str>) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let mut scanner = Self { text, at: 0, depth: 0 };
        if !scanner.object(field)? {
            return Err(Error::NotAnObject);
        }
        scanner.peek();
        if scanner.at == text.len() { Ok(()) } else { Err(Error::MoreFollows) }
    }

    /// Reads the next value field by field if it is an object, and otherwise passes over it.
    #[inline]
    pub fn object(
        &mut self,
        mut field: impl FnMut(&mut Self, Cow<'a, str>) -> Result<(), Error>,
    ) -> Result<bool, Error> {
        if self.peek() != b'{' {
            return self.value().map(|_| false);
        }
        self.items(b'}', |scanner| {
            if scanner.peek() != b'"' {
                return Err(scanner.error());
            }
            let Some(name) = scanner.string()?.text() else { return Err(scanner.error()) };
            if scanner.peek() != b':' {
                return Err(scanner.error());
            }
            scanner.at += 1;
            field(scanner, name)
        })?;
        Ok(true)
    }

    #[inline(always)]
    pub fn value(&mut self) -> Result<Value<'a>, Error> {
        let first = self.peek();
        let start = self.at;
        let shape = match first {
            b'"' => return self.string(),
            b'-' | b'0'..=b'9' => self.number()?,
            b'n' => self.word("null", Shape::Null)?,
            b't' => self.word("true", Shape::Bool)?,
            b'f' => self.word("false", Shape::Bool)?,
            b'{' | b'[' => self.nested(first)?,
            _ => return Err(self.error()),
        };
        Ok(Value { shape, raw: &self.text[start..self.at] })
    }

    #[inline(never)]
    fn nested(&mut self, first: u8) -> Result<Shape, Error> {
        match first {
            b'[' => self.items(b']', |scanner| scanner.value().map(drop))?,
            _ => self.object(|scanner, _| scanner.value().map(drop)).map(drop)?,
        }
        Ok(Shape::Nested)
    }

    #[inline(always)]
    fn items(
        &mut self,
        close: u8,
        mut item: impl FnMut(&mut Self) -> Result<(), Error>,
    ) -> Result<(), Error> {
        self.at += 1;
        self.depth += 1;
        if self.depth > MAX_DEPTH {
            return Err(Error::TooDeep);
        }
        if self.peek() != close {
            loop {
                item(self)?;
                match self.peek() {
                    b',' => self.at += 1,
                    next if next == close => break,
                    _ => return Err(self.error()),
                }
            }
        }
        self.at += 1;
        self.depth -= 1;
        Ok(())
    }

    /// The current byte, or zero at the end.
    #[inline(always)]
    fn byte(&self) -> u8 {
        self.text.as_bytes().get(self.at).copied().unwrap_or(0)
    }

    /// The next byte that is not white space.
    #[inline(always)]
    fn peek(&mut self) -> u8 {
        loop {
            let byte = self.byte();
            if byte > b' ' || !matches!(byte, b' ' | b'\t' | b'\r' | b'\n') {
                return byte;
            }
            self.at += 1;
        }
    }

    /// Advances, eight bytes at a time, to the first byte whose top bit `stops` sets. Zeros
    /// follow the end, and must stop it.
    #[inline(always)]
    fn skip_until(&mut self, stops: impl Fn(u64) -> u64) {
        loop {
            let rest = &self.text.as_bytes()[self.at..];
            let word = match rest.first_chunk() {
                Some(chunk) => u64::from_le_bytes(*chunk),
                None => rest.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte)),
            };
            let found = stops(word) & repeated(0x80);
            if found != 0 {
                self.at += found.trailing_zeros() as usize / 8;
                return;
            }
            self.at += 8;
        }
    }

    #[inline(always)]
    fn string(&mut self) -> Result<Value<'a>, Error> {
        let (start, mut shape) = (self.at, Shape::String);
        self.at += 1;
        loop {
            let below = |word: u64, limit: u8| word.wrapping_sub(repeated(limit)) & !word;
            self.skip_until(|w| {
                below(w, b' ') | below(w ^ repeated(b'"'), 1) | below(w ^ repeated(b'\\'), 1)
            });
            if self.byte() == b'"' {
                self.at += 1;
                return Ok(Value { shape, raw: &self.text[start..self.at] });
            }
            self.escape()?;
            shape = Shape::EscapedString;
        }
    }

    fn escape(&mut self) -> Result<(), Error> {
        self.at += match &self.text.as_bytes()[self.at..] {
            [b'\\', b'"' | b'\\' | b'/' | b'b' | b'f' | b'n' | b'r' | b't', ..] => 2,
            [b'\\', b'u', a, b, c, d, ..] if [a, b, c, d].into_iter().all(u8::is_ascii_hexdigit) => 6,
            _ => return Err(self.error()),
        };
        Ok(())
    }

    #[inline(always)]
    fn number(&mut self) -> Result<Shape, Error> {
        self.at += usize::from(self.byte() == b'-');
        match self.byte() {
            b'0' => self.at += 1,
            _ => self.digits()?,
        }
        if self.byte() == b'.' {
            self.at += 1;
            self.digits()?;
        }
        if matches!(self.byte(), b'e' | b'E') {
            self.at += 1;
            self.at += usize::from(matches!(self.byte(), b'+' | b'-'));
            self.digits()?;
        }
        Ok(Shape::Number)
    }

    #[inline(always)]
    fn digits(&mut self) -> Result<(), Error> {
        let start = self.at;
        self.skip_until(|word| {
            let digit = word ^ repeated(b'0');
            digit | digit.wrapping_add(repeated(0x80 - 10))
        });
        if self.at > start { Ok(()) } else { Err(self.error()) }
    }

    #[inline(always)]
    fn word(&mut self, word: &str, shape: Shape) -> Result<Shape, Error> {
        if !self.text.as_bytes()[self.at..].starts_with(word.as_bytes()) {
            return Err(self.error());
        }
        self.at += word.len();
        Ok(shape)
    }

    #[cold]
    fn error(&self) -> Error {
        if self.at < self.text.len() { Error::Syntax { at: self.at } } else { Error::EndsEarly }
    }
}

const fn repeated(byte: u8) -> u64 {
    u64::from_ne_bytes([byte; 8])
}
