//! `ssh://`: another host's agent, through the user's own `ssh`.
//!
//! ```text
//! Client ──HTTP──► a socket of this process ─► ssh ═══► gpufence relay ──HTTP──► the agent's socket
//! ```
//!
//! ssh's own forwarding of sockets would need no relay. But many hosts turn it off, and `submit` needs a process there to
//! look at the job's folder and program.

mod channels;
mod destination;
mod login;
pub(crate) mod relay;

use std::io::{self, ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::fd::AsRawFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::{Arc, OnceLock};
use std::time::Duration;
use std::{fmt, thread};

use nix::sys::socket::{self, getsockopt, sockopt};

use super::Cause;
use channels::{Channels, Service};
pub(crate) use destination::Destination;
use login::Login;

/// One login, which ends when this is dropped. It is never made again, since that could ask for a password again.
pub(super) struct Tunnel {
    /// An abstract one, so that nothing is left behind however the process ends.
    socket_name: String,
    listener: Arc<UnixListener>,
    stream: UnixStream,
    channels: Arc<Channels>,
    /// Set before any channel is closed for that reason.
    why_lost: Arc<OnceLock<String>>,
    timeout: Duration,
}

impl Tunnel {
    /// Logs in. ssh asks for a password or about an unknown host only if it `may_ask`.
    pub(super) fn open(destination: &Destination, timeout: Duration, may_ask: bool) -> Result<Self, Cause> {
        let socket_name = format!("gpufence-ssh-{:016x}", getrandom::u64().map_err(|cause| cause.to_string())?);
        let listener = Arc::new(UnixListener::bind_addr(&SocketAddr::from_abstract_name(&socket_name)?)?);
        let (login, input) = Login::start(destination, timeout, may_ask)?;
        let (stream, channels) = (input.get_ref().try_clone()?, Channels::new(input.get_ref().try_clone()?));
        let tunnel = Self { socket_name, listener, stream, channels, why_lost: Arc::default(), timeout };

        let (channels, why_lost) = (tunnel.channels.clone(), tunnel.why_lost.clone());
        thread::spawn(move || {
            let end = channels.receive(input, |_| Err(ErrorKind::Unsupported.into()));
            let (_, said) = login.finish();
            why_lost.get_or_init(|| match end.kind() {
                ErrorKind::InvalidData => "another program of the login writes to its standard output".into(),
                _ => said.unwrap_or_else(|| "ssh has ended".into()),
            });
            channels.end();
        });
        let (channels, listener) = (tunnel.channels.clone(), tunnel.listener.clone());
        thread::spawn(move || {
            for socket in listener.incoming().map_while(Result::ok).filter(is_from_this_process) {
                channels.open(Service::Agent, socket);
            }
        });
        Ok(tunnel)
    }

    /// As reqwest takes it.
    pub(super) fn socket_path(&self) -> String {
        format!("\0{}", self.socket_name)
    }

    /// `None` while the login lasts.
    pub(super) fn why_lost(&self) -> Option<&str> {
        self.why_lost.get().map(String::as_str)
    }

    /// The relay's own answer to one line.
    pub(super) fn ask(&self, question: &str) -> io::Result<Vec<u8>> {
        let ((mut ours, theirs), mut answer) = (UnixStream::pair()?, Vec::new());
        ours.set_read_timeout(Some(self.timeout)).and(ours.set_write_timeout(Some(self.timeout)))?;
        self.channels.open(Service::Question, theirs);
        match writeln!(ours, "{question}").and_then(|()| ours.read_to_end(&mut answer)) {
            Ok(0) => Err(ErrorKind::UnexpectedEof.into()),
            Ok(_) => Ok(answer),
            Err(cause) if cause.kind() == ErrorKind::WouldBlock => Err(ErrorKind::TimedOut.into()),
            Err(cause) => Err(cause),
        }
    }
}

/// An abstract socket has no permissions, and whoever got through would act as the user.
fn is_from_this_process(socket: &UnixStream) -> bool {
    getsockopt(socket, sockopt::PeerCredentials).is_ok_and(|peer| peer.pid() as u32 == std::process::id())
}

impl Drop for Tunnel {
    fn drop(&mut self) {
        // That ends the relay, and with it ssh and both threads.
        let _ = self.stream.shutdown(Shutdown::Write);
        let _ = socket::shutdown(self.listener.as_raw_fd(), socket::Shutdown::Both);
    }
}

impl fmt::Debug for Tunnel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tunnel").field("why_lost", &self.why_lost).finish_non_exhaustive()
    }
}
