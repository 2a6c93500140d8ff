//! The options of each command, read from the table in the manual.

use super::Program;

const PAGE: &str = include_str!("../../../docs/reference/slurm-options.md");

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Treatment {
    Honoured,
    Kept,
    AlwaysSo,
    Refused,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Takes {
    Nothing,
    Value,
    /// Only in the same word, as in `--nice=5` and `-K1`.
    OptionalValue,
}

/// One option of one command.
#[derive(Clone, Copy, Debug)]
pub(super) struct Definition {
    pub short: Option<char>,
    pub name: &'static str,
    pub takes: Takes,
    pub treatment: Treatment,
    pub note: &'static str,
}

/// The options, the treatment and the note of each row that is for this command.
fn rows(program: Program) -> impl Iterator<Item = [&'static str; 3]> {
    PAGE.lines().filter(|line| line.starts_with("| `")).filter_map(move |line| {
        let cells = Vec::from_iter(line.split('|').map(str::trim));
        cells[2].split(' ').any(|name| name == program.name()).then(|| [cells[1], cells[3], cells[4]])
    })
}

pub(super) fn definitions(program: Program) -> Vec<Definition> {
    let mut all = Vec::new();
    for [options, treatment, note] in rows(program) {
        let treatment = match treatment {
            "Honoured" => Treatment::Honoured,
            "Kept" => Treatment::Kept,
            "Always so" => Treatment::AlwaysSo,
            "Refused" => Treatment::Refused,
            other => unreachable!("{other} is no treatment"),
        };
        for option in options.split('`').skip(1).step_by(2) {
            let (short, long) = option.split_once("--").expect("every option has a long name");
            let (name, value) = long.split_at(long.find(['=', '[']).unwrap_or(long.len()));
            let takes = match value.chars().next() {
                None => Takes::Nothing,
                Some('=') => Takes::Value,
                Some(_) => Takes::OptionalValue,
            };
            all.push(Definition { short: short.chars().nth(1), name, takes, treatment, note });
        }
    }
    all
}

pub(super) fn help(program: Program) -> String {
    let mut text =
        format!("Usage: {} [OPTIONS...]{}\n\nSlurm's command, for gpufence.\n", program.name(), program.usage());
    for [options, treatment, note] in rows(program) {
        text += "\n";
        for option in options.split('`').skip(1).step_by(2) {
            text += &format!("  {}\n", option.replacen(" --", ", --", 1));
        }
        text += format!("        {treatment}. {note}").trim_end();
        text += "\n";
    }
    text
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn no_command_has_a_name_twice_and_each_refusal_has_a_reason() {
        for program in Program::ALL {
            let (mut names, mut letters) = (BTreeSet::new(), BTreeSet::new());
            for option in definitions(program) {
                assert!(names.insert(option.name), "{program:?} {option:?}");
                assert!(option.short.is_none_or(|letter| letters.insert(letter)), "{program:?} {option:?}");
                assert!(option.treatment != Treatment::Refused || !option.note.is_empty(), "{option:?}");
            }
            assert!(names.contains("help"), "{program:?}");
        }
    }

    /// The other way round, `Options` asserts that the code asks only for what the table calls honoured or kept.
    #[test]
    fn the_code_reads_every_option_that_the_table_calls_honoured() {
        let files = walkdir::WalkDir::new(concat!(env!("CARGO_MANIFEST_DIR"), "/src/slurm_commands")).into_iter();
        let texts = files.filter_map(|file| std::fs::read_to_string(file.unwrap().path()).ok());
        let code: String = texts.map(|text| text.split("#[cfg(test)]").next().unwrap().to_owned()).collect();
        for option in Program::ALL.into_iter().flat_map(definitions) {
            assert!(
                option.treatment != Treatment::Honoured || code.contains(&format!("{:?}", option.name)),
                "{option:?}"
            );
        }
    }
}
