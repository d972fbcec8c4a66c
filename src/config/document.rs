//! Finds the configuration's text and lays the environment's overrides over it.

use std::{
    collections::BTreeMap,
    io::Read,
    path::{Path, PathBuf},
};

use toml::{Table, Value};

const MAX_BYTES: u64 = 1 << 20;
const OVERRIDE_PREFIX: &str = "DSQL_MIRROR__";

/// Reads a file that a person saved.
pub fn read_text(path: &Path, max_bytes: u64) -> Result<String, String> {
    let mut bytes = Vec::new();
    std::fs::File::open(path)
        .and_then(|file| file.take(max_bytes + 1).read_to_end(&mut bytes))
        .map_err(|error| format!("cannot read {}: {error}", path.display()))?;
    if bytes.len() as u64 > max_bytes {
        return Err(format!("{} is larger than the limit of {} MiB", path.display(), max_bytes >> 20));
    }
    match encoding_rs::UTF_8.decode(&bytes) {
        (text, _, false) if !text.contains('\0') => Ok(text.into_owned()),
        _ => Err(format!("{} is not UTF-8 text; save it as UTF-8", path.display())),
    }
}

/// The document, and the folder at which its relative paths start.
pub fn load(file: Option<&Path>, environment: &BTreeMap<String, String>) -> Result<(Table, PathBuf), String> {
    let overrides = || environment.iter().filter_map(|(k, v)| Some((k.strip_prefix(OVERRIDE_PREFIX)?, v)));
    let path = std::path::absolute(file.unwrap_or(Path::new("mirror.toml"))).map_err(|e| e.to_string())?;
    let mut document = match (file, environment.get("DSQL_MIRROR_TOML")) {
        (None, Some(text)) if text.len() as u64 > MAX_BYTES => {
            return Err("DSQL_MIRROR_TOML is larger than the limit of 1 MiB".into());
        }
        (None, Some(text)) => parse(text, "DSQL_MIRROR_TOML")?,
        // The image always sets the address to listen on, which alone is no configuration.
        (None, None) if !path.exists() && overrides().any(|(key, _)| key != "HTTP__LISTEN") => Table::new(),
        (None, None) if !path.exists() => {
            return Err("there is no mirror.toml here; name one with --config, or write one with \
                        `dsql-mirror init`"
                .into());
        }
        _ => parse(&read_text(&path, MAX_BYTES)?, &path.display().to_string())?,
    };
    for (key, value) in overrides() {
        set(&mut document, key, value).ok_or(format!("{OVERRIDE_PREFIX}{key} does not name a setting"))?;
    }
    Ok((document, path.parent().unwrap_or(&path).to_owned()))
}

pub fn parse(text: &str, origin: &str) -> Result<Table, String> {
    // The parser's own message quotes the line, which may hold a password.
    text.parse().map_err(|error: toml::de::Error| {
        let at = error.span().map_or(0, |span| span.start);
        let line = text.bytes().take(at).filter(|&byte| byte == b'\n').count() + 1;
        let key = text.lines().nth(line - 1).and_then(|line| line.split_once('=')).map(|(key, _)| key.trim());
        let key = key.filter(|key| key.chars().all(|c| c.is_alphanumeric() || c == '_'));
        let key = key.map(|key| format!(", at `{key}`")).unwrap_or_default();
        format!("{origin} is not valid TOML on line {line}{key}: {}", error.message())
    })
}

/// An override stays text; the setting that reads it decides what the text means.
fn set(document: &mut Table, key: &str, value: &str) -> Option<()> {
    let mut path: Vec<String> = key.split("__").map(str::to_owned).collect();
    let of_table = path[0].eq_ignore_ascii_case("table");
    let renames = path.get(2).is_some_and(|part| part.eq_ignore_ascii_case("renamed"));
    for (at, part) in path.iter_mut().enumerate() {
        let is_users_name = of_table && (at == 1 || (at == 3 && renames));
        if !is_users_name || !part.chars().any(char::is_lowercase) {
            *part = part.to_lowercase();
        }
    }
    let last = path.pop()?;
    let mut table = document;
    for part in path {
        table = table.entry(part).or_insert_with(|| Table::new().into()).as_table_mut()?;
    }
    table.insert(last, Value::String(value.to_owned()));
    Some(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::{SourceConfig, sections};

    #[test]
    fn an_override_of_a_text_setting_is_that_exact_text() {
        for text in ["00123", "true", "1e3", "[a]", " x "] {
            let environment = [
                ("DSQL_MIRROR_TOML", "[source]\nkind = 'kinesis'\nstream = 'x'"),
                ("DSQL_MIRROR__SOURCE__STREAM", text),
                ("DSQL_MIRROR__COMMIT__MAX_RECORDS", "12"),
            ];
            let environment = environment.iter().map(|(k, v)| (k.to_string(), v.to_string())).collect();
            let (document, folder) = load(None, &environment).unwrap();
            let config = sections::read(document, &folder).unwrap();
            let SourceConfig::Kinesis(source) = config.source else { panic!("not kinesis") };
            assert_eq!((source.stream.as_str(), config.commit.max_records), (text, 12));
        }
    }

    #[test]
    fn a_syntax_error_names_its_line_and_not_its_secret() {
        let error = parse("[database]\nurl = \"postgres://me:hunter2@host", "mirror.toml").unwrap_err();
        assert!(error.contains("line 2, at `url`") && !error.contains("hunter2"), "{error}");
    }
}
