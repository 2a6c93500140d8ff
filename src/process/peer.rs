//! Which process serves a Unix socket.

use std::io;
use std::os::unix::net::UnixStream;
use std::path::Path;

use nix::sys::socket::{getsockopt, sockopt};

/// Fails if none does. `None` means that it is in a pid namespace that cannot be seen from here.
pub(crate) fn serving(socket: &Path) -> io::Result<Option<u32>> {
    let peer = getsockopt(&UnixStream::connect(socket)?, sockopt::PeerCredentials)?;
    Ok(u32::try_from(peer.pid()).ok().filter(|pid| *pid != 0))
}
