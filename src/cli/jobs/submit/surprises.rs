//! What a command will do that its user may not expect, above all one who knows Slurm.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::os::unix::fs::FileTypeExt;
use std::path::Path;

use anyhow::{Result, anyhow};

use crate::cli::output;
use crate::model::text;

const INTERPRETERS: [&str; 9] = ["sh", "bash", "dash", "zsh", "ksh", "python", "perl", "julia", "Rscript"];
/// Slurm reads its options from the comments at the top.
const HEAD_BYTES: u64 = 16 << 10;

fn is_interpreter(program: &str) -> bool {
    let name = program.rsplit('/').next().unwrap_or_default();
    INTERPRETERS.contains(&name.trim_end_matches(|c: char| c.is_ascii_digit() || c == '.'))
}

/// A job's standard input is empty, so an interpreter that would read its program from there succeeds at nothing.
pub(super) fn check_input(command: &[String]) -> Result<()> {
    let reads_input = is_interpreter(&command[0])
        && command[1..].iter().all(|word| ["-", "-s", "-e", "-l", "-u", "-x", "-eu", "-ex"].contains(&word.as_str()));
    let kind = io::stdin().as_fd().try_clone_to_owned().and_then(|input| Ok(File::from(input).metadata()?.file_type()));
    if reads_input && kind.is_ok_and(|kind| kind.is_fifo() || kind.is_file()) {
        let error = anyhow!("a job does not get the standard input of submit, so {} would do nothing", command[0]);
        return Err(output::hint(error, "put the commands into a file, or write: gpufence submit -- bash -c '…'"));
    }
    Ok(())
}

/// The script that the command is, or that it gives to an interpreter, with its first lines.
fn script_of(command: &[String]) -> Option<(&String, String)> {
    let is_given = is_interpreter(&command[0]);
    let name = if is_given { command[1..].iter().find(|word| !word.starts_with('-'))? } else { &command[0] };
    let mut head = Vec::new();
    if (is_given || name.contains('/')) && Path::new(name).is_file() {
        File::open(name).ok()?.take(HEAD_BYTES).read_to_end(&mut head).ok()?;
    }
    let head = text::decode(&head);
    (!head.is_empty() && (is_given || head.starts_with("#!"))).then_some((name, head))
}

/// What to tell of a job's script at once, and what only if the job has to wait.
pub(super) fn about_script(command: &[String]) -> (Option<String>, Option<String>) {
    let Some((name, head)) = script_of(command) else { return (None, None) };
    if head.lines().any(|line| line.starts_with("#SBATCH")) {
        let note = format!(
            "submit ignores the #SBATCH lines in {name}. To have them read, use `sbatch {name}`; \
             `gpufence slurm-commands DIR` puts sbatch into DIR"
        );
        return (Some(note), None);
    }
    let note =
        format!("{name} is read when the job starts, with any edits until then. To run it as it is now, submit a copy");
    (None, Some(note))
}
