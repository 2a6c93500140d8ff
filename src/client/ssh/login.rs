//! Running `ssh` until the relay has greeted, and saying why that has failed.

use std::io::{self, BufRead, BufReader, ErrorKind, IsTerminal, Read};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::Destination;
use super::relay::{GREETING, READY};
use crate::model::words;

/// The far shell reads this, and never a word of the user's.
const REMOTE_COMMAND: &str = "gpufence relay";
/// They undo what a user's settings ask of an interactive login, and end a connection to a host that has frozen.
const OPTIONS: [&str; 5] =
    ["-T", "-x", "-oClearAllForwardings=yes", "-oRemoteCommand=none", "-oServerAliveInterval=15"];
/// Enough to type a password and a second factor.
const PATIENCE_AT_A_TERMINAL: Duration = Duration::from_secs(60);
const PATIENCE_ELSEWHERE: Duration = Duration::from_secs(15);
/// For ssh to exit and finish its message, once it has closed its output.
const LAST_WORDS: Duration = Duration::from_secs(1);
const MAX_LINE_BYTES: u64 = 4096;
const SHOWN_LINES: usize = 2;

/// An `ssh` that has been started.
pub(super) struct Login {
    child: Child,
    /// The lines of its standard error, unless that is the terminal.
    complaints: Receiver<String>,
}

impl Login {
    /// It comes with the stream to the relay. Unless it `may_ask` for a password, it waits for as long as `timeout`.
    pub(super) fn start(
        destination: &Destination,
        timeout: Duration,
        may_ask: bool,
    ) -> Result<(Self, BufReader<UnixStream>), String> {
        let is_watched = may_ask && io::stderr().is_terminal();
        let (login, stream) = Self::spawn(destination, may_ask, is_watched).map_err(|cause| match cause.kind() {
            ErrorKind::NotFound => "there is no program ssh in PATH; install OpenSSH's client".into(),
            _ => format!("cannot run ssh: {cause}"),
        })?;
        let patience = match (may_ask, is_watched) {
            (false, _) => timeout,
            (true, false) => timeout.min(PATIENCE_ELSEWHERE),
            (true, true) => timeout.min(PATIENCE_AT_A_TERMINAL),
        };
        let mut stream = BufReader::new(stream);
        match read_greeting(&mut stream, patience) {
            Ok(greeting) if greeting == READY => Ok((login, stream)),
            Ok(refusal) => {
                login.stop();
                Err(refusal)
            }
            Err(cause) if matches!(cause.kind(), ErrorKind::WouldBlock | ErrorKind::TimedOut) => {
                login.stop();
                Err(format!("no answer within {}", words::duration(patience)))
            }
            Err(_) => Err(login.explain_failure(destination)),
        }
    }

    fn spawn(destination: &Destination, may_ask: bool, is_watched: bool) -> io::Result<(Self, UnixStream)> {
        let ((ours, theirs), (options, host)) = (UnixStream::pair()?, destination.arguments());
        let mut child = Command::new("ssh")
            .args(OPTIONS)
            .args((!may_ask).then_some("-oBatchMode=yes"))
            .args(options)
            .args(["--", &host, REMOTE_COMMAND])
            .stdin(OwnedFd::from(theirs.try_clone()?))
            .stdout(OwnedFd::from(theirs))
            .stderr(if is_watched { Stdio::inherit() } else { Stdio::piped() })
            .spawn()?;
        let (sender, complaints) = mpsc::channel();
        if let Some(mut errors) = child.stderr.take().map(BufReader::new) {
            std::thread::spawn(move || {
                while let Ok(line) = read_line(&mut errors) {
                    let _ = sender.send(line);
                }
            });
        }
        Ok((Self { child, complaints }, ours))
    }

    fn explain_failure(self, destination: &Destination) -> String {
        let (status, said) = self.finish();
        let what = match status {
            Some(255) => format!("`ssh {destination}` fails"),
            // As a shell exits that cannot find or run a command.
            Some(126 | 127) => "that host has no gpufence in the PATH that ssh gives to a command".into(),
            // As clap exits for a command that it does not know.
            Some(2) => return "the gpufence on that host is too old for ssh://; upgrade it".into(),
            _ => format!("`ssh {destination} {REMOTE_COMMAND}` has ended without an answer"),
        };
        said.map_or(what.clone(), |said| format!("{what}: {said}"))
    }

    /// For one that has closed its output: its exit code, and the end of what it has said.
    pub(super) fn finish(mut self) -> (Option<i32>, Option<String>) {
        let deadline = Instant::now() + LAST_WORDS;
        // A `ProxyCommand` or a shared connection can keep standard error open.
        let next = || self.complaints.recv_timeout(deadline.checked_duration_since(Instant::now())?).ok();
        let lines = Vec::from_iter(std::iter::from_fn(next).filter(|line| !line.is_empty()));
        while matches!(self.child.try_wait(), Ok(None)) && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(5));
        }
        let status = self.child.try_wait().ok().flatten().and_then(|status| status.code());
        self.stop();
        (status, (!lines.is_empty()).then(|| lines[lines.len().saturating_sub(SHOWN_LINES)..].join(" ")))
    }

    /// SIGTERM lets ssh restore a terminal at which it was asking for a password.
    fn stop(mut self) {
        if matches!(self.child.try_wait(), Ok(None)) {
            let _ = kill(Pid::from_raw(self.child.id() as i32), Signal::SIGTERM);
            std::thread::spawn(move || self.child.wait());
        }
    }
}

/// What follows the relay's greeting. It passes over whatever the far shell's startup files have printed.
fn read_greeting(stream: &mut BufReader<UnixStream>, patience: Duration) -> io::Result<String> {
    let began = Instant::now();
    loop {
        let left = patience.checked_sub(began.elapsed()).filter(|left| !left.is_zero()).ok_or(ErrorKind::TimedOut)?;
        stream.get_ref().set_read_timeout(Some(left))?;
        if let Some(rest) = read_line(stream)?.strip_prefix(GREETING) {
            return stream.get_ref().set_read_timeout(None).map(|()| rest.into());
        }
    }
}

/// A long one comes in parts.
fn read_line(input: &mut impl BufRead) -> io::Result<String> {
    let mut line = Vec::new();
    match input.take(MAX_LINE_BYTES).read_until(b'\n', &mut line)? {
        0 => Err(ErrorKind::UnexpectedEof.into()),
        _ => Ok(String::from_utf8_lossy(&line).trim().into()),
    }
}
