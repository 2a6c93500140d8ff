//! The files that `--output`, `--error` and `--input` name.

use std::convert::Infallible;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use crate::model::replace_patterns;
use crate::slurm_commands::node_name;
use crate::slurm_commands::options::Options;

/// What Slurm has for the index of a job that is in no array.
const NO_INDEX: u32 = u32::MAX - 1;

/// What the patterns in a file's name stand for.
#[derive(Clone, Default)]
pub(in crate::slurm_commands) struct FileNames {
    pub job: u64,
    /// The array's number and the member's index.
    pub member_of: Option<(u64, u32)>,
    pub name: String,
    pub user: String,
    /// `None` for the batch script.
    pub step: Option<u64>,
    pub task: u32,
}

impl FileNames {
    pub(in crate::slurm_commands) fn expand(&self, pattern: &str) -> PathBuf {
        read_as_slurm_does(pattern, str::to_owned, |letter, width| self.value(letter, width)).into()
    }

    /// The name in the agent's patterns, for a batch job whose numbers are not known yet.
    pub(super) fn for_agent(&self, pattern: &str, is_array: bool) -> String {
        read_as_slurm_does(pattern, escape, |letter, width| match letter {
            'j' | 'J' => Some(format!("%{width}J")),
            'A' => Some(format!("%{width}A")),
            'a' if is_array => Some(format!("%{width}a")),
            _ => self.value(letter, width).as_deref().map(escape),
        })
    }

    fn value(&self, letter: char, width: usize) -> Option<String> {
        let (array, index) = self.member_of.unwrap_or((self.job, NO_INDEX));
        let padded = |number: u64| format!("{number:0width$}");
        Some(match (letter, self.step) {
            ('%', _) => "%".to_owned(),
            ('A', _) => padded(array),
            ('a', _) => padded(index.into()),
            ('J', Some(step)) => format!("{}.{step}", padded(self.job)),
            ('j' | 'J', _) => padded(self.job),
            ('s', step) => step.map_or("batch".into(), padded),
            ('t', _) => padded(self.task.into()),
            ('n', _) => padded(0),
            ('N', _) => node_name(),
            ('u', _) => self.user.clone(),
            ('x', _) => self.name.clone(),
            _ => return None,
        })
    }
}

/// So that the agent reads no pattern into it.
fn escape(text: &str) -> String {
    text.replace('%', "%%")
}

/// `value` gets each pattern's letter and width. What it does not know is text, which `literal` gets.
fn read_as_slurm_does(
    name: &str,
    literal: fn(&str) -> String,
    value: impl Fn(char, usize) -> Option<String>,
) -> String {
    if name.eq_ignore_ascii_case("none") {
        return "/dev/null".into();
    }
    if name.contains('\\') {
        return literal(&name.replace('\\', ""));
    }
    let Ok(replaced) = replace_patterns(name, |found| {
        let known = found.letter.and_then(|letter| value(letter, found.width()));
        Ok::<_, Infallible>(known.unwrap_or_else(|| literal(&found.as_written())))
    });
    replaced
}

pub(super) fn appends(options: &Options) -> Result<bool> {
    let read = |mode: &str| match mode.to_lowercase().as_str() {
        mode if !mode.is_empty() && "append".starts_with(mode) => Ok(true),
        mode if !mode.is_empty() && "truncate".starts_with(mode) => Ok(false),
        _ => bail!("it must be append or truncate"),
    };
    Ok(options.parse("open-mode", read)?.unwrap_or(false))
}

/// Makes its folder too. Every write goes to the file's end, so that several processes can share it.
pub(super) fn open_output(path: &Path, appends: bool) -> Result<File> {
    let open = || {
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        let file = File::options().append(true).create(true).open(path)?;
        if !appends && file.metadata()?.is_file() {
            file.set_len(0)?;
        }
        std::io::Result::Ok(file)
    };
    open().with_context(|| format!("cannot write to {}", path.display()))
}

pub(super) fn open_input(path: &Path) -> Result<File> {
    File::open(path).with_context(|| format!("cannot read {}", path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Patterns;

    #[test]
    fn patterns_are_replaced_unless_the_name_has_a_backslash() {
        let script = FileNames { job: 45, name: "%j".into(), user: "ada".into(), ..FileNames::default() };
        assert_eq!(
            script.expand("%x-%u-%4j-%J-%s-%A_%a-%%-%q%"),
            Path::new("%j-ada-0045-45-batch-45_4294967294-%-%q%")
        );
        let rank = FileNames { member_of: Some((41, 3)), step: Some(2), task: 7, ..script };
        assert_eq!(rank.expand("%A_%3a/%J-%s-%2t-%n"), Path::new("41_003/45.2-2-07-0"));
        assert_eq!(rank.expand("\\%j"), Path::new("%j"));
    }

    #[test]
    fn the_agent_makes_the_same_name_of_a_batch_jobs_pattern() {
        let id = "sbatch-1".parse().unwrap();
        for member_of in [None, Some((41, 3))] {
            let at_submit = FileNames { name: "a/%j".into(), user: "ada".into(), ..FileNames::default() };
            let known = FileNames { job: 45, member_of, ..at_submit.clone() };
            let agent = Patterns { id: &id, number: 45, member_of, name: "", user: "", host: "" };
            for pattern in ["%x-%u-%N-%j-%4j-%J-%s-%t-%n", "%A_%a/%3A_%99a", "%%j-%q-%7-50%", "\\%j", "None"] {
                let made = agent.expand(&at_submit.for_agent(pattern, member_of.is_some())).unwrap();
                assert_eq!(Path::new(&made), known.expand(pattern), "{pattern}");
            }
        }
    }
}
