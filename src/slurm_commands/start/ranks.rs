//! Running a step's ranks: their input and output, and how each one ends.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::PathBuf;
use std::process::{ChildStdin, Command, ExitCode, Stdio};
use std::sync::Mutex;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::sys::signal::Signal;

use super::children::{Children, Event, Status};
use super::files::{self, FileNames, open_input, open_output};
use crate::slurm_commands::options::Options;
use crate::slurm_commands::{Program, node_name, values};

/// A longer line is passed on in pieces.
const MAX_LINE_BYTES: u64 = 64 << 10;
/// From SIGTERM to SIGKILL, at a step's own time limit.
const KILL_WAIT: Duration = Duration::from_secs(30);

/// What an option says of one of the three standard streams.
#[derive(Clone, Debug, PartialEq)]
enum Route {
    /// Every rank has srun's own.
    All,
    /// Only this rank has it.
    Rank(u32),
    Pattern(String),
}

/// How ranks are run.
pub(super) struct Ranks {
    input: Route,
    output: Route,
    error: Route,
    appends: bool,
    labels: bool,
    is_unbuffered: bool,
    kills_on_failure: bool,
    /// How long the others may go on once one has ended.
    patience: Option<Duration>,
}

impl Ranks {
    pub(super) fn read(options: &Options) -> Result<Self> {
        let route = |name: &str| {
            options.non_empty(name).map(|text| match text.parse() {
                Ok(rank) => Route::Rank(rank),
                Err(_) if text.eq_ignore_ascii_case("all") => Route::All,
                Err(_) => Route::Pattern(text.to_owned()),
            })
        };
        let default = if options.has("pty") { Route::Rank(0) } else { Route::All };
        let output = route("output").unwrap_or(default.clone());
        let patience = options.parse("wait", values::number)?.filter(|seconds| *seconds > 0);
        Ok(Self {
            input: route("input").unwrap_or(default),
            error: route("error").unwrap_or(output.clone()),
            output,
            appends: files::appends(options)?,
            labels: options.has("label") && !options.has("pty"),
            is_unbuffered: options.has("unbuffered") || options.has("pty"),
            kills_on_failure: options.text("kill-on-bad-exit").is_some_and(|value| value != "0"),
            patience: patience.map(|seconds| Duration::from_secs(seconds.into())),
        })
    }

    /// Gives the highest of the ranks' exit codes.
    pub(super) fn run(
        &self,
        commands: Vec<Command>,
        names: &FileNames,
        time_limit: Option<u64>,
        socket: String,
    ) -> Result<ExitCode> {
        let count = commands.len();
        // Ranks that share a file would mix their lines.
        let copies_lines = self.labels || (count > 1 && !self.is_unbuffered);
        let mut children = Children::new(socket)?;
        let (mut opened, mut copiers, mut inputs, mut worst) = (BTreeMap::new(), Vec::new(), Vec::new(), 0);
        for (rank, mut command) in (0..).zip(commands) {
            let names = FileNames { task: rank, ..names.clone() };
            let output = self.destination(&self.output, io::stdout().as_fd(), &names, &mut opened)?;
            let error = self.destination(&self.error, io::stderr().as_fd(), &names, &mut opened)?;
            command.stdin(match &self.input {
                Route::All if count > 1 => Stdio::piped(),
                Route::Rank(only) if *only != rank => Stdio::null(),
                Route::All | Route::Rank(_) => Stdio::inherit(),
                Route::Pattern(pattern) => open_input(&names.expand(pattern))?.into(),
            });
            let label = if self.labels {
                format!("{rank:width$}: ", width = (count - 1).to_string().len())
            } else {
                String::new()
            };
            let mut connect = |file: File| -> Result<Stdio> {
                if !copies_lines {
                    return Ok(file.into());
                }
                let (reader, writer) = io::pipe()?;
                copiers.push(copy_lines(reader, file, label.clone()));
                Ok(writer.into())
            };
            command.stdout(connect(output)?).stderr(connect(error)?);
            match children.spawn(rank, &mut command) {
                Ok(child) => inputs.extend(child.stdin),
                Err(error) => {
                    Program::Srun.say(format_args!("error: execve(): {}: {error}", command.get_program().display()));
                    // Slurm's task exits with the number of the error.
                    worst = error.raw_os_error().map_or(1, |number| number as u8);
                    report(rank, Status::Exited(worst));
                }
            }
        }
        if !inputs.is_empty() {
            thread::spawn(move || copy_input(inputs));
        }
        worst = worst.max(self.supervise(&mut children, time_limit)?);
        drop(children);
        for copier in copiers {
            let _ = copier.join();
        }
        Ok(worst.into())
    }

    /// A file that several ranks name is emptied only once.
    fn destination(
        &self,
        route: &Route,
        own: BorrowedFd<'_>,
        names: &FileNames,
        opened: &mut BTreeMap<PathBuf, File>,
    ) -> Result<File> {
        let path = match route {
            Route::Rank(only) if *only != names.task => "/dev/null".into(),
            Route::All | Route::Rank(_) => return Ok(own.try_clone_to_owned()?.into()),
            Route::Pattern(pattern) => names.expand(pattern),
        };
        Ok(match opened.entry(path) {
            Entry::Occupied(known) => known.get().try_clone()?,
            Entry::Vacant(new) => {
                let file = open_output(new.key(), self.appends)?;
                new.insert(file).try_clone()?
            }
        })
    }

    fn supervise(&self, children: &mut Children, time_limit: Option<u64>) -> Result<u8> {
        let mut term_at = time_limit.map(|seconds| Instant::now() + Duration::from_secs(seconds));
        let (mut kill_at, mut worst) = (None::<Instant>, 0);
        loop {
            match children.next(term_at.into_iter().chain(kill_at).min())? {
                Event::AllEnded => return Ok(worst),
                Event::Ended(rank, status) => {
                    report(rank, status);
                    worst = worst.max(status.code());
                    if status.code() != 0 && self.kills_on_failure {
                        term_at = Some(Instant::now());
                    }
                    kill_at = kill_at.or(self.patience.map(|patience| Instant::now() + patience));
                }
                Event::Deadline if term_at.is_some_and(|at| at <= Instant::now()) => {
                    children.signal(Signal::SIGTERM);
                    (term_at, kill_at) = (None, kill_at.or(Some(Instant::now() + KILL_WAIT)));
                }
                Event::Deadline => {
                    children.signal(Signal::SIGKILL);
                    kill_at = None;
                }
            }
        }
    }
}

fn report(rank: u32, status: Status) {
    let how = match status {
        Status::Exited(0) => return,
        Status::Exited(code) => format!("Exited with exit code {code}"),
        Status::Killed(Signal::SIGKILL) => "Killed".into(),
        Status::Killed(Signal::SIGTERM) => "Terminated".into(),
        Status::Killed(signal) => format!("Killed by {signal}"),
    };
    Program::Srun.say(format_args!("error: {}: task {rank}: {how}", node_name()));
}

fn copy_lines(from: io::PipeReader, mut to: File, label: String) -> JoinHandle<()> {
    /// A long write to a pipe is not atomic.
    static WRITING: Mutex<()> = Mutex::new(());
    thread::spawn(move || {
        let mut from = BufReader::new(from);
        loop {
            let mut line = label.clone().into_bytes();
            if !from.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line).is_ok_and(|count| count > 0) {
                return;
            }
            if !label.is_empty() && !line.ends_with(b"\n") {
                line.push(b'\n');
            }
            let _turn = WRITING.lock();
            if to.write_all(&line).is_err() {
                return;
            }
        }
    })
}

/// Every rank gets all of srun's input.
fn copy_input(mut ranks: Vec<ChildStdin>) {
    let mut buffer = [0; 8192];
    while !ranks.is_empty()
        && let Ok(count @ 1..) = io::stdin().read(&mut buffer)
    {
        ranks.retain_mut(|rank| rank.write_all(&buffer[..count]).is_ok());
    }
}
