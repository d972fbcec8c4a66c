//! A validating JSON scanner that hands out slices of its input.
//!
//! A record's row comes before the name of its table, so `serde` would have to read it twice
//! or build a tree, and reading JSON is the largest cost of the mirror. Escapes are still decoded
//! by `serde_json`, and a property test holds that both accept the same documents.

use std::{borrow::Cow, fmt};

use wide::u8x16;

const MAX_DEPTH: usize = 128;
/// Far more than any table has columns. A record of millions of tiny fields would take many times its size.
const MAX_FIELDS: usize = 10_000;

pub type Field<'a> = (Cow<'a, str>, Value<'a>);
pub type Object<'a> = Outline<'a, Field<'a>>;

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
        Self::NULL
    }
}

impl<'a> Value<'a> {
    pub const NULL: Self = Self { shape: Shape::Null, raw: "null" };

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

/// As `==`, which calls the C library even for a name of a few bytes.
#[inline(always)]
pub fn is_same_name(a: &str, b: &str) -> bool {
    fn have_same_ends<const N: usize>(a: &[u8], b: &[u8]) -> bool {
        a.first_chunk::<N>() == b.first_chunk() && a.last_chunk::<N>() == b.last_chunk()
    }
    a.len() == b.len()
        && match a.len() {
            8..=16 => have_same_ends::<8>(a.as_bytes(), b.as_bytes()),
            4..8 => have_same_ends::<4>(a.as_bytes(), b.as_bytes()),
            2..4 => have_same_ends::<2>(a.as_bytes(), b.as_bytes()),
            _ => a == b,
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
    TooWide,
    NotAnObject,
    MoreFollows,
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Syntax { at } => write!(f, "is not valid JSON at byte {}", at + 1),
            Self::EndsEarly => f.write_str("is not valid JSON: it ends early (a record must be on one line)"),
            Self::TooDeep => write!(f, "is JSON nested deeper than the limit of {MAX_DEPTH}"),
            Self::TooWide => write!(f, "has more fields than the limit of {MAX_FIELDS}"),
            Self::NotAnObject => f.write_str("is not a JSON object"),
            Self::MoreFollows => f.write_str("has more text after its JSON object (give one record a line)"),
        }
    }
}

pub fn read_object<'a>(text: &'a str, object: &mut Object<'a>) -> Result<(), Error> {
    Scanner::document(text, |scanner| scanner.fields(object))
}

/// An object as it was last read. The next one mostly has the same names in the same order, and
/// comparing their text costs far less than reading and looking up each.
pub struct Outline<'a, T> {
    leads: Vec<Lead<'a>>,
    fields: Vec<T>,
    /// How many of them the last object had.
    len: usize,
}

/// The text from the brace or the previous value up to a value.
struct Lead<'a> {
    text: &'a [u8],
    start: u8x16,
    /// A bit for each byte of `start` that is part of the text.
    mask: u32,
}

impl<'a> Lead<'a> {
    fn new(text: &'a [u8]) -> Self {
        Self { text, start: padded(text), mask: (1 << text.len().min(16)) - 1 }
    }
}

impl<T> Default for Outline<'_, T> {
    fn default() -> Self {
        Self { leads: Vec::new(), fields: Vec::new(), len: 0 }
    }
}

impl<T> Outline<'_, T> {
    pub fn fields(&self) -> &[T] {
        &self.fields[..self.len]
    }

    fn truncate(&mut self, len: usize) {
        self.leads.truncate(len);
        self.fields.truncate(len);
        self.len = self.len.min(len);
    }
}

impl<'a> Object<'a> {
    /// Null if there is no such field.
    #[inline]
    pub fn get(&self, name: &str) -> Value<'a> {
        self.fields().iter().find(|field| field.0 == name).map(|field| field.1).unwrap_or_default()
    }
}

pub struct Scanner<'a> {
    text: &'a str,
    at: usize,
    depth: usize,
}

impl<'a> Scanner<'a> {
    /// Reads text that is one object. `read` says whether it was one.
    #[inline]
    pub fn document(text: &'a str, read: impl FnOnce(&mut Self) -> Result<bool, Error>) -> Result<(), Error> {
        let mut scanner = Self { text, at: 0, depth: 0 };
        if !read(&mut scanner)? {
            return Err(Error::NotAnObject);
        }
        scanner.peek();
        if scanner.at == text.len() { Ok(()) } else { Err(Error::MoreFollows) }
    }

    /// What has yet to be read.
    #[inline(always)]
    pub fn rest(&self) -> &'a str {
        &self.text[self.at..]
    }

    /// For a caller that knows the rest of the document to be valid, and is in its outermost object.
    pub fn skip_to_last_brace(&mut self) {
        self.at = self.text.trim_ascii_end().len() - 1;
    }

    /// Reads the next value into `object` if it is one, and otherwise passes over it.
    #[inline(never)]
    pub fn fields(&mut self, object: &mut Object<'a>) -> Result<bool, Error> {
        let named = |name| (name, Value::default());
        self.object(
            object,
            named,
            #[inline(always)]
            |scanner, field| scanner.value().map(|value| field.1 = value),
        )
    }

    /// Reads the next value field by field if it is an object, and otherwise passes over it.
    /// `named` is asked only about a name that `outline` did not foresee. `read` must consume the value.
    #[inline(always)]
    pub fn object<T>(
        &mut self,
        outline: &mut Outline<'a, T>,
        named: impl Fn(Cow<'a, str>) -> T,
        mut read: impl FnMut(&mut Self, &mut T) -> Result<(), Error>,
    ) -> Result<bool, Error> {
        if self.peek() != b'{' {
            return self.value().map(|_| false);
        }
        self.enter()?;
        for n in 0.. {
            let start = self.at;
            if let Some(lead) = outline.leads.get(n).filter(|lead| self.is_at(lead)) {
                self.at += lead.text.len();
            } else if self.has_item(n == 0, b'}')? {
                if n == MAX_FIELDS {
                    return Err(Error::TooWide);
                }
                outline.truncate(n);
                outline.fields.push(named(self.name()?));
                outline.leads.push(Lead::new(&self.text.as_bytes()[start..self.at]));
            } else {
                outline.len = n;
                break;
            }
            read(self, &mut outline.fields[n])?;
        }
        Ok(true)
    }

    /// Reads the next value item by item if it is an array, and otherwise passes over it. `read` must consume an item.
    pub fn array(&mut self, mut read: impl FnMut(&mut Self) -> Result<(), Error>) -> Result<bool, Error> {
        if self.peek() != b'[' {
            return self.value().map(|_| false);
        }
        self.enter()?;
        let mut is_first = true;
        while self.has_item(std::mem::take(&mut is_first), b']')? {
            read(self)?;
        }
        Ok(true)
    }

    /// Passes a string without checking it, if `read` makes something of the text up to the next quote.
    /// That must refuse backslashes and control characters.
    pub fn unchecked_string<T>(&mut self, read: impl FnOnce(&'a str) -> Option<T>) -> Option<T> {
        self.peek();
        let inside = self.rest().strip_prefix('"')?;
        let length = memchr::memchr(b'"', inside.as_bytes())?;
        read(&inside[..length]).inspect(|_| self.at += length + 2)
    }

    #[inline(never)]
    fn name(&mut self) -> Result<Cow<'a, str>, Error> {
        if self.peek() != b'"' {
            return Err(self.error());
        }
        let Some(name) = self.string()?.text() else { return Err(self.error()) };
        if self.peek() != b':' {
            return Err(self.error());
        }
        self.at += 1;
        Ok(name)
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
        let (close, mut is_first) = (if first == b'[' { b']' } else { b'}' }, true);
        self.enter()?;
        while self.has_item(std::mem::take(&mut is_first), close)? {
            if first == b'{' {
                self.name()?;
            }
            self.value()?;
        }
        Ok(Shape::Nested)
    }

    #[inline(always)]
    fn enter(&mut self) -> Result<(), Error> {
        self.at += 1;
        self.depth += 1;
        if self.depth > MAX_DEPTH { Err(Error::TooDeep) } else { Ok(()) }
    }

    /// Passes the comma before another item, or else the closing bracket.
    #[inline(always)]
    fn has_item(&mut self, is_first: bool, close: u8) -> Result<bool, Error> {
        match self.peek() {
            next if next == close => {
                self.at += 1;
                self.depth -= 1;
                return Ok(false);
            }
            _ if is_first => {}
            b',' => self.at += 1,
            _ => return Err(self.error()),
        }
        Ok(true)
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

    /// Advances to the first byte that `stops` marks, or to the end.
    #[inline(always)]
    fn skip_until(&mut self, stops: impl Fn(u8x16) -> u8x16) {
        let bytes = self.text.as_bytes();
        let mut at = self.at;
        while let Some(block) = bytes[at..].first_chunk() {
            let found = stops(u8x16::from_array(*block)).to_bitmask();
            if found != 0 {
                self.at = at + found.trailing_zeros() as usize;
                return;
            }
            at += 16;
        }
        let left = bytes.len() - at;
        let found = match bytes.last_chunk() {
            Some(last) => stops(u8x16::from_array(*last)).to_bitmask() >> (16 - left),
            None => stops(padded(&bytes[at..])).to_bitmask(),
        };
        self.at = at + left.min(found.trailing_zeros() as usize);
    }

    #[inline(always)]
    fn is_at(&self, lead: &Lead) -> bool {
        let rest = &self.text.as_bytes()[self.at..];
        match rest.first_chunk() {
            Some(block) if lead.text.len() <= 16 => {
                u8x16::from_array(*block).simd_eq(lead.start).to_bitmask() & lead.mask == lead.mask
            }
            _ => rest.starts_with(lead.text),
        }
    }

    #[inline(always)]
    fn string(&mut self) -> Result<Value<'a>, Error> {
        let (start, mut shape) = (self.at, Shape::String);
        self.at += 1;
        loop {
            self.skip_until(|bytes| is(bytes, b'"') | is(bytes, b'\\') | is_at_most(bytes, 0x1f));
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
        self.skip_until(|bytes| !is_at_most(bytes - u8x16::splat(b'0'), 9));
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

#[inline(always)]
fn is(bytes: u8x16, byte: u8) -> u8x16 {
    bytes.simd_eq(u8x16::splat(byte))
}

#[inline(always)]
fn is_at_most(bytes: u8x16, limit: u8) -> u8x16 {
    bytes.min(u8x16::splat(limit)).simd_eq(bytes)
}

#[cold]
#[inline(never)]
fn padded(bytes: &[u8]) -> u8x16 {
    let mut block = [0; 16];
    let len = bytes.len().min(16);
    block[..len].copy_from_slice(&bytes[..len]);
    u8x16::from_array(block)
}
