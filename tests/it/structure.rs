//! Imports run one way between the folders of `src`, and no dependency is built twice.

use std::{collections::BTreeSet, fs, path::Path, process::Command};

/// Each may import only those before it.
const FOLDERS: [&str; 14] = [
    "model",
    "platform",
    "config",
    "observe",
    "database",
    "schema",
    "normalize",
    "state",
    "store",
    "source",
    "sink",
    "scan",
    "pipeline",
    "cli",
];

fn text_below(path: &Path) -> String {
    match fs::read_dir(path) {
        Ok(entries) => entries.map(|entry| text_below(&entry.unwrap().path())).collect(),
        Err(_) if path.ends_with("tests.rs") => String::new(),
        Err(_) => fs::read_to_string(path).unwrap().split("#[cfg(test)]\nmod tests {").next().unwrap().into(),
    }
}

/// The first name of each path that begins with `crate::`.
fn imports(text: &str) -> Vec<&str> {
    fn first_name(path: &str) -> &str {
        path.trim_start().split(|c: char| !c.is_alphanumeric() && c != '_').next().unwrap()
    }
    let mut names = Vec::new();
    for (at, _) in text.match_indices("crate::") {
        let rest = &text[at + "crate::".len()..];
        if text[..at].ends_with("[`") {
            continue;
        }
        names.push(first_name(rest));
        let mut depth = 0;
        for (at, character) in rest.char_indices() {
            depth += i32::from(character == '{') - i32::from(character == '}');
            match (depth, character) {
                (0, _) => break,
                (1, '{' | ',') => names.push(first_name(&rest[at + 1..])),
                _ => {}
            }
        }
    }
    names
}

#[test]
fn no_folder_imports_a_later_one() {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let folders = fs::read_dir(&source).unwrap().filter(|entry| entry.as_ref().unwrap().path().is_dir());
    assert_eq!(folders.count(), FOLDERS.len());
    let mut wrong = Vec::new();
    for (at, folder) in FOLDERS.iter().enumerate() {
        let text = text_below(&source.join(folder));
        let later = FOLDERS[at + 1..].iter().filter(|later| imports(&text).contains(later));
        wrong.extend(later.map(|later| format!("{folder} imports {later}")));
    }
    assert_eq!(wrong, [] as [String; 0]);
}

#[test]
fn the_tests_build_each_dependency_as_the_binary_does() {
    let crates = |edges: &str| {
        let mut tree = Command::new(env!("CARGO"));
        tree.args(["tree", "--frozen", "--prefix=none", "--format={p} {f}", "--edges", edges]);
        let text = String::from_utf8(tree.output().unwrap().stdout).unwrap();
        BTreeSet::from_iter(text.lines().map(|line| line.trim_end_matches(" (*)").to_owned()))
    };
    let (of_binary, of_tests) = (crates("normal,build"), crates("normal,build,dev"));
    assert!(of_binary.len() > 100);
    assert_eq!(Vec::from_iter(of_binary.difference(&of_tests)), [] as [&String; 0]);
}
