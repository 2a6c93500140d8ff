//! `logs`: a launched command's output.

mod printable;

use std::collections::VecDeque;
use std::io::{self, IsTerminal, Read, Write};
use std::time::Duration;

use anyhow::Result;
use clap::Args;

use printable::Printable;

use super::connect::{Connection, through_restarts, when_ready};
use super::{jobs, output};
use crate::client::Client;
use crate::wire::{AllocationId, Outcome, State, Stream};

#[derive(Args)]
pub(super) struct Logs {
    /// A submitted or launched job: its name, id or number, or the first letters of its id
    job: String,
    /// Its standard error, in place of its standard output
    #[arg(long)]
    stderr: bool,
    /// Only the last attempt that has started
    #[arg(long)]
    last: bool,
    /// Start at this byte of one attempt's log: the one with this id, or else the last
    #[arg(long, value_name = "N", conflicts_with = "last")]
    offset: Option<u64>,
    /// Wait for the job, and keep printing until its last attempt has ended
    #[arg(short, long)]
    follow: bool,
}

impl Logs {
    pub(super) fn execute(self, connection: &Connection) -> Result<()> {
        let stream = if self.stderr { Stream::Stderr } else { Stream::Stdout };
        let client = connection.client()?;
        let mut attempts = jobs::find_attempts(&client, &self.job)?;
        if self.offset.is_some() {
            // An offset is one into a single log.
            let named = attempts.iter().position(|attempt| attempt.id.as_str() == self.job);
            attempts = vec![attempts.swap_remove(named.unwrap_or(attempts.len() - 1))];
        } else if self.last {
            let last_started = attempts.iter().rposition(|attempt| attempt.granted_at.is_some());
            attempts.drain(..last_started.unwrap_or(0));
        }
        let (mut attempts, mut offset, mut is_first) = (VecDeque::from(attempts), self.offset.unwrap_or(0), true);
        while let Some(mut attempt) = attempts.pop_front() {
            while self.follow && attempt.state == State::Queued {
                attempt = through_restarts(|| client.wait(&attempt.id, State::Active, Duration::from_secs(60)))?;
            }
            let never_started = attempt.granted_at.is_none() || attempt.outcome == Some(Outcome::NotStarted);
            if never_started && !attempts.is_empty() {
                continue;
            }
            if is_first {
                let files = client.sent_launch(&attempt.id).ok().map(|launch| (launch.output, launch.error));
                if let Some(file) = files.and_then(|(output, error)| error.filter(|_| self.stderr).or(output)) {
                    output::note(format_args!("the output of {} goes to {file}", attempt.id));
                }
            }
            if is_first || !never_started {
                print(&client, &attempt.id, stream, offset, self.follow, io::stdout())?;
            }
            if self.follow && attempts.is_empty() {
                attempt = through_restarts(|| client.allocation(&attempt.id))?;
                if let Some(retry) = &attempt.retried_as {
                    attempts.push_back(through_restarts(|| client.allocation(retry))?);
                }
            }
            if let Some(retry) = &attempt.retried_as {
                output::note(format_args!("{} runs again as {retry}", attempt.id));
            }
            (offset, is_first) = (0, false);
        }
        Ok(())
    }
}

/// A file or a pipe gets the bytes as they are; a terminal gets them as harmless text, with its colours.
pub(super) fn print(
    client: &Client,
    id: &AllocationId,
    stream: Stream,
    mut offset: u64,
    follow: bool,
    mut out: impl Write + IsTerminal,
) -> Result<()> {
    let open = || client.logs(id, stream, offset, follow);
    let mut log = if follow { through_restarts(open) } else { when_ready(open) }?;
    let (mut buffer, mut printable) = (vec![0; 1 << 16], Printable::default());
    let mut asked_from = offset;
    loop {
        let bytes = match log.read(&mut buffer) {
            Ok(0) => return Ok(out.write_all(printable.finish().as_bytes())?),
            Ok(count) => &buffer[..count],
            Err(_) if follow => {
                // Through ssh, a stream that nobody reads would hold up the new one.
                drop(log);
                std::thread::sleep(Duration::from_millis(200));
                log = through_restarts(|| client.logs(id, stream, offset, follow))?;
                continue;
            }
            // The agent drops a reader that has stopped, as this one does while a pager waits for a key.
            Err(_) if offset > asked_from => {
                asked_from = offset;
                log = when_ready(|| client.logs(id, stream, offset, follow))?;
                continue;
            }
            Err(cause) => return Err(client.cut_off(cause).into()),
        };
        offset += bytes.len() as u64;
        if out.is_terminal() {
            out.write_all(printable.convert(bytes).as_bytes())?;
        } else {
            out.write_all(bytes)?;
        }
        out.flush()?;
    }
}
