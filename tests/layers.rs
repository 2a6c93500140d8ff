//! The imports between the folders of `src/`, held to the table in `docs/developers/architecture.md`.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

const PROJECT: &str = env!("CARGO_MANIFEST_DIR");
/// The table leaves these out of its last column.
const COMMON: [&str; 2] = ["model", "config"];

/// Each row's folder and those that it is said to use, from the top.
fn table() -> Vec<(String, BTreeSet<String>)> {
    let page = fs::read_to_string(Path::new(PROJECT).join("docs/developers/architecture.md")).unwrap();
    let lines = page.lines().skip_while(|line| !line.starts_with("| Folder in `src/`")).skip(2);
    let row = |line: &str| {
        let cells: Vec<&str> = line.split('|').collect();
        let uses = cells[3].split([',', ' ']).filter(|name| !name.is_empty());
        (cells[1].trim_matches([' ', '`', '/']).to_owned(), uses.map(str::to_owned).collect())
    };
    lines.take_while(|line| line.starts_with('|')).map(row).collect()
}

/// The other folders that a folder's code names after `crate::`.
fn imports(folder: &str) -> BTreeSet<String> {
    let mut found = BTreeSet::new();
    for file in walkdir::WalkDir::new(Path::new(PROJECT).join("src").join(folder)) {
        let file = file.unwrap().into_path();
        if file.extension().is_some_and(|extension| extension == "rs") {
            let text = fs::read_to_string(file).unwrap();
            let code: String = text.lines().filter(|line| !line.trim_start().starts_with("//")).collect();
            found.extend(code.split("crate::").skip(1).flat_map(first_segments).map(str::to_owned));
        }
    }
    found.retain(|name| name != folder && name != "testing");
    found
}

/// `a` of `a::b`, and `a` and `d` of `{a::{b, c}, d}`.
fn first_segments(path: &str) -> Vec<&str> {
    let mut starts = vec![path];
    let mut depth = 0;
    for (at, sign) in path.char_indices() {
        depth += i32::from(sign == '{') - i32::from(sign == '}');
        match (depth, sign) {
            (0, _) => break,
            (1, '{' | ',') => starts.push(path[at + 1..].trim_start()),
            _ => {}
        }
    }
    let names = starts.into_iter().filter_map(|rest| rest.split(|c: char| !c.is_alphanumeric() && c != '_').next());
    names.filter(|name| !name.is_empty()).collect()
}

#[test]
fn the_table_has_every_folder_and_what_it_uses() {
    let entries = fs::read_dir(Path::new(PROJECT).join("src")).unwrap().map(Result::unwrap);
    let folders = entries.filter(|entry| entry.path().is_dir()).map(|entry| entry.file_name().into_string().unwrap());
    assert_eq!(BTreeSet::from_iter(folders), table().into_iter().map(|(folder, _)| folder).collect());
    for (folder, said) in table() {
        let used = &imports(&folder) - &COMMON.map(String::from).into();
        assert_eq!(used, said, "what src/{folder} uses, and its row in docs/developers/architecture.md");
    }
}

#[test]
fn a_folder_uses_only_those_above_it_in_the_table() {
    let mut above = BTreeSet::new();
    for (folder, _) in table() {
        let below = &imports(&folder) - &above;
        assert!(below.is_empty(), "src/{folder} uses {below:?}");
        above.insert(folder);
    }
}
