//! Options as Slurm takes them: from a script's `#SBATCH` lines, then from variables, then from the command line.

mod directives;
mod table;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fmt;

use anyhow::{Context, Result, anyhow, bail, ensure};

use super::Program;
use table::{Definition, Takes, Treatment};

/// The variables that stand for options, without the prefix that each of sbatch, srun and salloc has for them.
const JOB_VARIABLES: [(&str, &str); 28] = [
    ("ACCOUNT", "account"),
    ("ARRAY_INX", "array"),
    ("CLUSTERS", "clusters"),
    ("CONSTRAINT", "constraint"),
    ("CPUS_PER_GPU", "cpus-per-gpu"),
    ("ERROR", "error"),
    ("EXCLUSIVE", "exclusive"),
    ("EXPORT", "export"),
    ("GPUS", "gpus"),
    ("GPUS_PER_NODE", "gpus-per-node"),
    ("GPUS_PER_TASK", "gpus-per-task"),
    ("GPU_BIND", "gpu-bind"),
    ("GRES", "gres"),
    ("INPUT", "input"),
    ("JOB_NAME", "job-name"),
    ("MEM_PER_CPU", "mem-per-cpu"),
    ("MEM_PER_GPU", "mem-per-gpu"),
    ("MEM_PER_NODE", "mem"),
    ("NO_REQUEUE", "no-requeue"),
    ("OPEN_MODE", "open-mode"),
    ("OUTPUT", "output"),
    ("PARTITION", "partition"),
    ("QOS", "qos"),
    ("REQUEUE", "requeue"),
    ("RESERVATION", "reservation"),
    ("SIGNAL", "signal"),
    ("TIMELIMIT", "time"),
    ("WCKEY", "wckey"),
];
const SRUN_VARIABLES: [(&str, &str); 12] = [
    ("SLURM_NTASKS", "ntasks"),
    ("SLURM_NTASKS_PER_NODE", "ntasks-per-node"),
    ("SLURM_NTASKS_PER_GPU", "ntasks-per-gpu"),
    ("SLURM_CPUS_PER_TASK", "cpus-per-task"),
    ("SRUN_CPUS_PER_TASK", "cpus-per-task"),
    ("SLURM_EXPORT_ENV", "export"),
    ("SRUN_EXPORT_ENV", "export"),
    ("SLURM_LABELIO", "label"),
    ("SLURM_UNBUFFEREDIO", "unbuffered"),
    ("SLURM_KILL_BAD_EXIT", "kill-on-bad-exit"),
    ("SLURM_EXACT", "exact"),
    ("SLURM_OVERLAP", "overlap"),
];
const SQUEUE_VARIABLES: [(&str, &str); 10] = [
    ("SQUEUE_FORMAT2", "Format"),
    ("SQUEUE_FORMAT", "format"),
    ("SQUEUE_SORT", "sort"),
    ("SQUEUE_STATES", "states"),
    ("SQUEUE_USERS", "user"),
    ("SQUEUE_NAMES", "name"),
    ("SQUEUE_PARTITION", "partition"),
    ("SQUEUE_ACCOUNT", "account"),
    ("SQUEUE_QOS", "qos"),
    ("SQUEUE_ARRAY", "array"),
];
const SCANCEL_VARIABLES: [(&str, &str); 6] = [
    ("SCANCEL_USER", "user"),
    ("SCANCEL_NAME", "name"),
    ("SCANCEL_STATE", "state"),
    ("SCANCEL_PARTITION", "partition"),
    ("SCANCEL_ACCOUNT", "account"),
    ("SCANCEL_QOS", "qos"),
];

/// Where an option was given.
#[derive(Clone, Debug, PartialEq)]
enum Source {
    ScriptLine(usize),
    Variable(String),
    CommandLine,
}

/// An option that was given.
#[derive(Clone, Debug)]
pub(super) struct Given {
    pub name: &'static str,
    /// Empty if it has none.
    pub value: String,
    source: Source,
}

impl Given {
    /// Its value as `read` makes it. An error names the option, and where it was given.
    pub(super) fn parse<T>(&self, read: impl FnOnce(&str) -> Result<T>) -> Result<T> {
        read(&self.value).with_context(|| self.to_string())
    }

    pub(super) fn is_from_variable(&self) -> bool {
        matches!(self.source, Source::Variable(_))
    }
}

impl fmt::Display for Given {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.source {
            Source::ScriptLine(number) => write!(f, "line {number} of the script: ")?,
            Source::Variable(name) => write!(f, "the variable {name}: ")?,
            Source::CommandLine => {}
        }
        write!(f, "--{}", self.name)?;
        if self.value.is_empty() { Ok(()) } else { write!(f, "={:.200}", self.value) }
    }
}

/// All that a command was given.
pub(super) struct Options {
    program: Program,
    definitions: Vec<Definition>,
    /// A later one wins.
    given: Vec<Given>,
    /// The words that are no options.
    pub arguments: Vec<OsString>,
}

impl Options {
    pub(super) fn read(
        program: Program,
        words: Vec<OsString>,
        variable: impl Fn(&str) -> Option<String>,
    ) -> Result<Self> {
        let definitions = table::definitions(program);
        let mut options = Self { program, definitions, given: Vec::new(), arguments: Vec::new() };
        for (name, option) in variables_of(program) {
            let definition = options.definitions.iter().find(|it| it.name == option);
            if let Some(definition) = definition.filter(|it| it.treatment != Treatment::Refused)
                && let Some(value) = variable(&name).filter(|value| !value.is_empty())
                && (definition.takes == Takes::Value || !["0", "no"].contains(&value.as_str()))
            {
                let value = if definition.takes == Takes::Value { value } else { String::new() };
                options.given.push(Given { name: option, value, source: Source::Variable(name) });
            }
        }
        let (given, arguments) = options.split(words, &Source::CommandLine)?;
        options.given.extend(given);
        options.arguments = arguments;
        Ok(options)
    }

    /// Adds a script's `#SBATCH` lines, which yield to all else.
    pub(super) fn read_directives(&mut self, script: &[u8]) -> Result<()> {
        let mut all = Vec::new();
        for (number, line) in directives::lines(script, "#SBATCH") {
            let read = || {
                let (given, rest) = self.split(directives::words(line)?, &Source::ScriptLine(number))?;
                ensure!(
                    rest.is_empty(),
                    "{:.80?} is no option; a value with spaces needs quotes",
                    rest[0].to_string_lossy()
                );
                Ok(given)
            };
            all.extend(read().with_context(|| format!("line {number} of the script"))?);
        }
        let has_directives = !all.is_empty();
        self.given.splice(..0, all);
        let foreign =
            ["#PBS", "#BSUB"].into_iter().find_map(|mark| Some((mark, directives::lines(script, mark).next()?.0)));
        if let Some((mark, number)) = foreign.filter(|_| !self.has("ignore-pbs")) {
            let what = format!("line {number} of the script: {mark} lines are not read");
            ensure!(has_directives, "{what}; write them as #SBATCH lines, or give --ignore-pbs");
            self.program.say(format_args!("warning: {what}"));
        }
        Ok(())
    }

    /// The options among the words, and the other words.
    fn split(&self, words: Vec<OsString>, source: &Source) -> Result<(Vec<Given>, Vec<OsString>)> {
        let (mut given, mut others, mut words) = (Vec::new(), Vec::new(), words.into_iter());
        while let Some(word) = words.next() {
            if word == "--" {
                break;
            }
            if word.len() < 2 || !word.as_encoded_bytes().starts_with(b"-") {
                others.push(word);
                if self.program.runs_a_command() {
                    break;
                }
                continue;
            }
            for (definition, attached) in self.options_in(&utf8(word)?)? {
                let name = definition.name;
                ensure!(
                    definition.treatment != Treatment::Refused,
                    "--{name} is not supported here. {}",
                    definition.note
                );
                let value = match (definition.takes, attached) {
                    (Takes::Nothing, Some(_)) => bail!("option '--{name}' takes no value"),
                    (Takes::Value, None) => {
                        utf8(words.next().with_context(|| format!("option '--{name}' needs a value"))?)?
                    }
                    (_, value) => value.unwrap_or_default(),
                };
                given.push(Given { name, value, source: source.clone() });
            }
        }
        others.extend(words);
        Ok((given, others))
    }

    /// One long option or several short ones, with the value that is in the same word.
    fn options_in(&self, word: &str) -> Result<Vec<(Definition, Option<String>)>> {
        if let Some(long) = word.strip_prefix("--") {
            let (start, value) =
                long.split_once('=').map_or((long, None), |(start, value)| (start, Some(value.into())));
            return Ok(vec![(self.long_option(start)?, value)]);
        }
        let (mut found, mut letters) = (Vec::new(), word[1..].chars());
        while let Some(letter) = letters.next() {
            let definition = self.definitions.iter().find(|it| it.short == Some(letter));
            let definition = *definition.with_context(|| format!("unrecognized option '-{letter}'"))?;
            if definition.takes != Takes::Nothing && !letters.as_str().is_empty() {
                found.push((definition, Some(letters.as_str().to_owned())));
                break;
            }
            found.push((definition, None));
        }
        Ok(found)
    }

    /// Any start of a name will do that no other name has.
    fn long_option(&self, start: &str) -> Result<Definition> {
        let fitting = Vec::from_iter(self.definitions.iter().filter(|it| it.name.starts_with(start)));
        match (fitting.iter().find(|it| it.name == start), &fitting[..]) {
            (Some(only), _) | (None, [only]) => Ok(**only),
            (None, []) => bail!("unrecognized option '--{start:.80}'"),
            (None, several) => {
                let names = Vec::from_iter(several.iter().map(|it| format!("--{}", it.name)));
                bail!("option '--{start}' is ambiguous; it could be {}", names.join(", "))
            }
        }
    }

    /// The one that wins among options that exclude one another.
    pub(super) fn last_of(&self, names: &[&str]) -> Option<&Given> {
        debug_assert!(names.iter().all(|name| is_usable_anywhere(name)), "the table does not honour all of {names:?}");
        self.given.iter().rfind(|given| names.contains(&given.name))
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.last_of(&[name]).is_some()
    }

    pub(super) fn text(&self, name: &str) -> Option<&str> {
        self.last_of(&[name]).map(|given| given.value.as_str())
    }

    /// For a name or a path. A template leaves an empty one where it was given none.
    pub(super) fn non_empty(&self, name: &str) -> Option<&str> {
        self.text(name).filter(|text| !text.is_empty())
    }

    pub(super) fn parse<T>(&self, name: &str, read: impl FnOnce(&str) -> Result<T>) -> Result<Option<T>> {
        self.last_of(&[name]).map(|given| given.parse(read)).transpose()
    }

    /// The items between the commas of the last such option. For `sacct`, those of each such option add up.
    pub(super) fn list(&self, names: &[&str]) -> Vec<&str> {
        let Some(last) = self.last_of(names) else { return Vec::new() };
        let adds =
            |given: &Given| self.program == Program::Sacct && names.contains(&given.name) && !given.is_from_variable();
        let counted = self.given.iter().filter(|given| std::ptr::eq(*given, last) || adds(given));
        counted.flat_map(|given| super::hostlist::split_outside_brackets(&given.value)).collect()
    }

    /// Leaves out what variables have said of these options.
    pub(super) fn ignore_variables_for(&mut self, names: &[&str]) {
        self.given.retain(|given| !(given.is_from_variable() && names.contains(&given.name)));
    }

    /// The values of those that have no meaning on one host.
    pub(super) fn kept(&self) -> BTreeMap<&'static str, &str> {
        let is_kept = |name: &str| self.definitions.iter().any(|it| it.name == name && it.treatment == Treatment::Kept);
        self.given.iter().filter(|given| is_kept(given.name)).map(|given| (given.name, given.value.as_str())).collect()
    }

    pub(super) fn text_arguments(&self) -> Result<Vec<String>> {
        self.arguments.iter().cloned().map(utf8).collect()
    }

    pub(super) fn help(&self) -> String {
        table::help(self.program)
    }
}

fn is_usable_anywhere(name: &str) -> bool {
    static NAMES: std::sync::LazyLock<Vec<&str>> = std::sync::LazyLock::new(|| {
        let all = Program::ALL.into_iter().flat_map(table::definitions);
        all.filter(|it| matches!(it.treatment, Treatment::Honoured | Treatment::Kept)).map(|it| it.name).collect()
    });
    NAMES.contains(&name)
}

/// Each variable that a command reads, with the option that it stands for.
fn variables_of(program: Program) -> Vec<(String, &'static str)> {
    let prefixed = |prefix: &str, list: &[(&str, &'static str)]| {
        Vec::from_iter(list.iter().map(|(name, option)| (format!("{prefix}{name}"), *option)))
    };
    match program {
        Program::Sbatch => prefixed("SBATCH_", &JOB_VARIABLES),
        Program::Salloc => prefixed("SALLOC_", &JOB_VARIABLES),
        Program::Srun => [prefixed("SLURM_", &JOB_VARIABLES), prefixed("", &SRUN_VARIABLES)].concat(),
        Program::Squeue => prefixed("", &SQUEUE_VARIABLES),
        Program::Scancel => prefixed("", &SCANCEL_VARIABLES),
        Program::Sacct => prefixed("SACCT_", &[("FORMAT", "format")]),
        Program::Sinfo => prefixed("SINFO_", &[("FORMAT", "format"), ("PARTITION", "partition")]),
        Program::Scontrol | Program::Sacctmgr | Program::Sshare => Vec::new(),
    }
}

pub(super) fn utf8(word: OsString) -> Result<String> {
    word.into_string().map_err(|word| anyhow!("{word:?} is not UTF-8"))
}

#[cfg(test)]
impl Options {
    pub(super) fn of(program: Program, line: &str) -> Result<Self> {
        Self::read(program, line.split_whitespace().map(OsString::from).collect(), |_| None)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn options_are_read_as_getopt_reads_them() {
        let options = Options::of(Program::Sacct, "-nPXj7 --job 8,9_[1,3] --start=now -o State").unwrap();
        assert!(options.has("noheader") && options.has("parsable2") && options.has("allocations"));
        assert_eq!((options.list(&["jobs"]), options.text("starttime")), (vec!["7", "8", "9_[1,3]"], Some("now")));
        let options = Options::of(Program::Srun, "-K --nice -n 2 echo -n 3").unwrap();
        assert_eq!((options.text("ntasks"), options.text("nice")), (Some("2"), Some("")));
        assert_eq!(options.arguments, ["echo", "-n", "3"]);
    }

    #[test]
    fn the_command_line_wins_over_variables_and_those_over_the_script() {
        let variable = |name: &str| ["SBATCH_PARTITION", "SBATCH_QOS"].contains(&name).then(|| "variable".to_owned());
        let mut options = Options::read(Program::Sbatch, vec!["--qos=line".into()], variable).unwrap();
        options.read_directives(b"#!/bin/sh\n#SBATCH -p a -q a -A 'b c' # -A d\n\ntrue\n#SBATCH -A e\n").unwrap();
        assert_eq!(options.kept(), [("account", "b c"), ("partition", "variable"), ("qos", "line")].into());
    }

    #[test]
    fn a_bad_option_is_named_with_its_line() {
        for (line, cause) in [
            ("--colour", "unrecognized option '--colour'"),
            ("--gpu=1", "ambiguous"),
            ("--deadline=noon", "--deadline is not supported here. The queue has no deadlines."),
            ("--time", "needs a value"),
            ("--hold=1", "takes no value"),
            ("-J my job", "\"job\" is no option"),
            ("-J 'my job", "quote"),
        ] {
            let script = format!("#!/bin/sh\n\n#SBATCH {line}\n");
            let error = Options::of(Program::Sbatch, "").unwrap().read_directives(script.as_bytes()).unwrap_err();
            let said = format!("{error:#}");
            assert!(said.starts_with("line 3 of the script: ") && said.contains(cause), "{said}");
        }
    }
}
