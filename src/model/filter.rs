//! A table's `where`, with its columns and types resolved. It has SQL's three values: None is unknown.

use std::{cmp::Ordering, collections::BTreeSet};

use regex::Regex;
use serde::{Deserialize, Serialize};

use super::Scalar;

#[derive(Debug)]
pub struct Filter {
    pub condition: Condition,
    /// Places in [`super::TableSchema::source_columns`], as in the condition.
    pub columns: BTreeSet<usize>,
    /// Whether the sink has each of those in the clear.
    pub can_judge_stored_rows: bool,
    pub terms: Vec<Term>,
    /// The same as long as the setting's text means the same.
    pub id: String,
}

#[derive(Debug)]
pub enum Condition {
    Constant(Option<bool>),
    Not(Box<Condition>),
    All(Vec<Condition>),
    Any(Vec<Condition>),
    IsNull(usize),
    WithValue(usize, Operator, Scalar<'static>),
    WithColumn(usize, Operator, usize),
    /// A `char(n)` is matched with the spaces that fill it to this length.
    Like {
        column: usize,
        pattern: Regex,
        length: usize,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub enum Operator {
    Equal,
    Unequal,
    Less,
    AtMost,
    Greater,
    AtLeast,
}

/// One of the conditions that a filter joins by AND. A sink table records them, so that a change can be told, and
/// whether it can only take rows away or only add some.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Term {
    /// With columns by the names in the setting.
    pub named: String,
    /// With columns by their numbers, which outlast a rename.
    pub numbered: String,
    /// Set if the term is only a column, which must be one of these.
    pub values: Option<BTreeSet<String>>,
}

/// What can tell which stored rows a filter no longer admits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Judge {
    Filter,
    /// The rows lack what the filter would judge them by.
    Scan,
}

impl Term {
    /// Whether every row that meets `these` is known to meet `those`.
    pub fn imply(these: &[Self], those: &[Self], has_same_numbers: bool) -> bool {
        let implies = |this: &Self, that: &Self| {
            let is_same =
                if has_same_numbers { this.numbered == that.numbered } else { this.named == that.named };
            is_same
                && match (&this.values, &that.values) {
                    (Some(few), Some(many)) => few.is_subset(many),
                    (this, that) => this == that,
                }
        };
        those.iter().all(|that| these.iter().any(|this| implies(this, that)))
    }
}

impl PartialEq for Filter {
    fn eq(&self, other: &Self) -> bool {
        self.terms == other.terms && self.columns == other.columns
    }
}

impl Operator {
    /// For the operands the other way round.
    pub fn mirrored(self) -> Self {
        match self {
            Self::Less => Self::Greater,
            Self::AtMost => Self::AtLeast,
            Self::Greater => Self::Less,
            Self::AtLeast => Self::AtMost,
            Self::Equal | Self::Unequal => self,
        }
    }

    fn holds(self, order: Ordering) -> bool {
        match self {
            Self::Equal => order.is_eq(),
            Self::Unequal => order.is_ne(),
            Self::Less => order.is_lt(),
            Self::AtMost => order.is_le(),
            Self::Greater => order.is_gt(),
            Self::AtLeast => order.is_ge(),
        }
    }
}

impl Condition {
    /// `value` gives None for a value that is not of its column's type. That is not null, and compares as unknown.
    pub fn judge<'v>(&self, value: &impl Fn(usize) -> Option<Scalar<'v>>) -> Option<bool> {
        match self {
            Self::Constant(truth) => *truth,
            Self::Not(inner) => inner.judge(value).map(|truth| !truth),
            Self::All(parts) => decided_by(false, parts.iter().map(|part| part.judge(value))),
            Self::Any(parts) => decided_by(true, parts.iter().map(|part| part.judge(value))),
            Self::IsNull(column) => Some(matches!(value(*column), Some(Scalar::Null))),
            Self::WithValue(column, operator, other) => Some(operator.holds(value(*column)?.compare(other)?)),
            Self::WithColumn(column, operator, other) => {
                Some(operator.holds(value(*column)?.compare(&value(*other)?)?))
            }
            Self::Like { column, pattern, length } => match value(*column)? {
                Scalar::Text(text) if *length == 0 => Some(pattern.is_match(&text)),
                Scalar::Text(text) => Some(pattern.is_match(&format!("{text:length$}"))),
                _ => None,
            },
        }
    }
}

/// AND is decided by one false part, and OR by one true part.
fn decided_by(deciding: bool, parts: impl Iterator<Item = Option<bool>>) -> Option<bool> {
    let mut outcome = Some(!deciding);
    for part in parts {
        if part == Some(deciding) {
            return part;
        }
        outcome = outcome.and(part);
    }
    outcome
}
