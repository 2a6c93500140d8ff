//! The far end, which ssh starts as the user. The agent takes it for any other process of that user's.

use std::io::{self, BufRead, BufReader, ErrorKind, Write};
use std::os::unix::net::UnixStream;

use super::channels::{Channels, Service};

/// The start of the relay's one line of text. [`READY`] follows, or else why it gives up.
pub(super) const GREETING: &str = "gpufence relay: ";
pub(super) const READY: &str = "ready";

/// Joins standard input and output to the agent's socket, until the input ends. In place of the socket it may be given
/// the reason why there is none, which the near end then reports.
pub(crate) fn serve(socket: Result<String, String>, answer: fn(&str) -> String) -> io::Result<()> {
    // The shell's startup files may have left a line unfinished.
    writeln!(io::stdout(), "\n{GREETING}{}", socket.as_ref().err().map_or(READY, String::as_str))?;
    let Ok(socket) = socket else { return Ok(()) };
    let connect = |service| match service {
        Service::Agent => UnixStream::connect(&socket),
        Service::Question => {
            let (ours, theirs) = UnixStream::pair()?;
            std::thread::spawn(move || {
                let mut question = String::new();
                BufReader::new(&theirs).read_line(&mut question)?;
                (&theirs).write_all(answer(&question).as_bytes())
            });
            Ok(ours)
        }
    };
    match Channels::new(io::stdout()).receive(io::stdin(), connect) {
        end if end.kind() == ErrorKind::UnexpectedEof => Ok(()),
        error => Err(error),
    }
}
