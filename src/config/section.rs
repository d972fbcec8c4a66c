//! Typed access to one TOML table. Every problem is noted under its full key and reading goes
//! on, so that one run reports them all. Any value may come as text, from the environment.

use std::{cell::RefCell, fmt::Display, time::Duration};

use toml::{Table, Value};

pub struct Section<'a> {
    path: String,
    unread: Table,
    known: Vec<&'static str>,
    problems: &'a RefCell<Vec<String>>,
}

impl<'a> Section<'a> {
    pub fn root(document: Table, problems: &'a RefCell<Vec<String>>) -> Self {
        Self { path: String::new(), unread: document, known: Vec::new(), problems }
    }

    pub fn is_empty(&self) -> bool {
        self.unread.is_empty()
    }

    pub fn problem(&self, key: &str, text: impl Display) {
        self.problems.borrow_mut().push(format!("{}{key}: {text}", self.path));
    }

    fn take(&mut self, key: &'static str) -> Option<Value> {
        self.known.push(key);
        self.unread.remove(key)
    }

    fn child(&self, key: &str, value: Option<Value>) -> Self {
        let unread = match value.map(inline) {
            Some(Value::Table(table)) => table,
            None => Table::new(),
            Some(_) => {
                self.problem(key, format!("expected a section, as [{}{key}]", self.path));
                Table::new()
            }
        };
        Self { path: format!("{}{key}.", self.path), unread, known: Vec::new(), problems: self.problems }
    }

    pub fn section(&mut self, key: &'static str) -> Self {
        let value = self.take(key);
        self.child(key, value)
    }

    /// The sections below this one, under names that the user chose.
    pub fn sections(mut self) -> Vec<(String, Self)> {
        let children = std::mem::take(&mut self.unread).into_iter();
        children.map(|(name, value)| (name.clone(), self.child(&format!("{name:?}"), Some(value)))).collect()
    }

    /// The text values of this section, under names that the user chose.
    pub fn pairs(mut self) -> Vec<(String, String)> {
        let pairs = std::mem::take(&mut self.unread).into_iter();
        pairs.filter_map(|(name, value)| Some((name.clone(), self.scalar(&name, value)?))).collect()
    }

    fn scalar(&self, key: &str, value: Value) -> Option<String> {
        match value {
            Value::String(text) if text.is_empty() => self.problem(key, "is empty"),
            Value::String(text) => return Some(text),
            Value::Integer(number) => return Some(number.to_string()),
            Value::Datetime(time) => return Some(time.to_string()),
            other => self.problem(key, format!("expected text in quotes, found {}", other.type_str())),
        }
        None
    }

    pub fn text(&mut self, key: &'static str) -> Option<String> {
        self.take(key).and_then(|value| self.scalar(key, value))
    }

    pub fn required(&mut self, key: &'static str, what: &str) -> String {
        if !self.unread.contains_key(key) {
            self.problem(key, format!("is missing; give {what}"));
        }
        self.text(key).unwrap_or_default()
    }

    pub fn parsed<T, E: Display>(
        &mut self,
        key: &'static str,
        parse: impl Fn(&str) -> Result<T, E>,
    ) -> Option<T> {
        parse(self.text(key)?.trim()).map_err(|error| self.problem(key, error)).ok()
    }

    pub fn count(&mut self, key: &'static str) -> Option<usize> {
        self.parsed(key, |text| text.parse().ok().filter(|&n| n > 0).ok_or("expected a whole number above 0"))
    }

    pub fn duration(&mut self, key: &'static str) -> Option<Duration> {
        self.parsed(key, duration)
    }

    pub fn flag(&mut self, key: &'static str) -> Option<bool> {
        if let Some(value) = self.unread.get_mut(key).filter(|value| value.is_bool()) {
            *value = value.to_string().into();
        }
        self.parsed(key, |text| text.to_lowercase().parse().map_err(|_| "expected true or false"))
    }

    /// The first option is the default.
    pub fn choice(&mut self, key: &'static str, options: &[&'static str]) -> &'static str {
        let find = |text: &str| options.iter().find(|option| option.eq_ignore_ascii_case(text));
        self.parsed(key, |text| find(text).ok_or(format!("expected one of {options:?}, found {text:?}")))
            .unwrap_or(&options[0])
    }

    pub fn list(&mut self, key: &'static str) -> Option<Vec<String>> {
        Some(match inline(self.take(key)?) {
            Value::Array(items) => items.into_iter().filter_map(|item| self.scalar(key, item)).collect(),
            other => self.scalar(key, other)?.split(',').map(|item| item.trim().to_owned()).collect(),
        })
    }
}

/// A key that nothing asked for is a mistake.
impl Drop for Section<'_> {
    fn drop(&mut self) {
        for key in self.unread.keys() {
            let hint = match nearest(key, self.known.iter().copied()) {
                Some(known) => format!("did you mean `{known}`?"),
                None => format!("the keys here are {}", self.known.join(", ")),
            };
            self.problem(key, format!("unknown key; {hint}"));
        }
    }
}

pub fn nearest<'a>(typed: &str, known: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let typed = typed.to_lowercase();
    let scored = known.map(|name| (strsim::jaro_winkler(&typed, &name.to_lowercase()), name));
    scored.filter(|(score, _)| *score > 0.75).max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, name)| name)
}

pub fn duration(text: &str) -> Result<Duration, &'static str> {
    const CENTURY: Duration = Duration::from_secs(100 * 365 * 86_400);
    // To the parser a capital M is a month, which nobody means here.
    let span = humantime::parse_duration(&text.to_lowercase()).ok().filter(|span| *span <= CENTURY);
    span.ok_or("expected a duration with its unit, as \"500ms\", \"10s\", \"5m\", \"1h\" or \"7d\"")
}

/// An override may spell out an array or a table in TOML.
fn inline(value: Value) -> Value {
    value
        .as_str()
        .filter(|text| text.starts_with(['[', '{']))
        .and_then(|text| text.parse().ok())
        .unwrap_or(value)
}
