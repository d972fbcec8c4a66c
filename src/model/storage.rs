//! How an Iceberg table's files are kept.

use std::{fmt, str::FromStr};

/// How a replaced or deleted row leaves the table.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Deletes {
    /// Format v2's position delete files.
    #[default]
    Position,
    /// Format v3's deletion vectors.
    Vector,
    /// Its file is written again without it.
    Rewrite,
}

impl Deletes {
    /// From the most usual to the most costly.
    pub const ALL: [Self; 3] = [Self::Position, Self::Vector, Self::Rewrite];
}

impl fmt::Display for Deletes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Position => "position",
            Self::Vector => "vector",
            Self::Rewrite => "rewrite",
        })
    }
}

impl FromStr for Deletes {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let found = Self::ALL.into_iter().find(|deletes| deletes.to_string().eq_ignore_ascii_case(text));
        found.ok_or(format!("expected \"position\", \"vector\" or \"rewrite\", found {text:?}"))
    }
}

/// One item of the setting `sort_by`.
#[derive(Clone, Debug, PartialEq)]
pub struct SortKey {
    pub column: String,
    pub is_descending: bool,
}

impl SortKey {
    /// Reads `column`, `column asc` or `column desc`. A name that itself ends like that goes in double quotes.
    pub fn parse(text: &str) -> Self {
        let text = text.trim();
        let (column, is_descending) = match text.rsplit_once(char::is_whitespace) {
            Some((column, last)) if last.eq_ignore_ascii_case("desc") => (column, true),
            Some((column, last)) if last.eq_ignore_ascii_case("asc") => (column, false),
            _ => (text, false),
        };
        Self { column: column.trim().trim_matches('"').to_owned(), is_descending }
    }
}
