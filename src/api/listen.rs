//! The Unix socket and the TCP port, and the life of one connection.

use std::fs::{self, DirBuilder, Permissions};
use std::io;
use std::net::SocketAddr;
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, PermissionsExt};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use axum::Router;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::socket::{setsockopt, sockopt};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream, UnixListener};
use tokio_io_timeout::TimeoutWriter;

use super::access::{self, Peer};
use super::connections::{Connections, Pool, Slot};
use super::{Api, routes};

/// For a handshake, for the next request's headers, and for its body.
pub(super) const PATIENCE: Duration = Duration::from_secs(10);
/// For the reader of an answer to make room for more.
const READER_TIMEOUT: Duration = Duration::from_secs(30);
/// A writer is woken only when much of its send buffer is free again: three quarters on a Unix socket, a third on
/// TCP. With the default sizes, up to megabytes, a slow reader looks like one that has stopped. Linux doubles these.
const UNIX_SEND_BUFFER: usize = 32 << 10;
const TCP_SEND_BUFFER: usize = 128 << 10;

pub(crate) struct Listeners {
    socket: UnixListener,
    tcp: Option<TcpListener>,
}

impl Listeners {
    pub(crate) async fn bind(socket: &Path, address: Option<SocketAddr>) -> Result<Self> {
        let tcp = match address {
            Some(address) => {
                Some(TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address}"))?)
            }
            None => None,
        };
        Ok(Self { socket: bind_socket(socket).with_context(|| format!("cannot listen on {}", socket.display()))?, tcp })
    }

    /// Serves in the background for as long as the process runs.
    pub(crate) fn serve(self, api: &Arc<Api>) -> Result<()> {
        let (_, descriptors) = getrlimit(Resource::RLIMIT_NOFILE)?;
        setrlimit(Resource::RLIMIT_NOFILE, descriptors, descriptors)?;
        let server = Server {
            router: routes::router(api.clone()),
            connections: Connections::new(descriptors as usize),
            api: api.clone(),
        };
        if let Some(tcp) = self.tcp {
            tokio::spawn(server.clone().accept_tcp(tcp));
        }
        tokio::spawn(server.accept_local(self.socket));
        Ok(())
    }
}

fn bind_socket(path: &Path) -> Result<UnixListener> {
    if let Ok(metadata) = fs::symlink_metadata(path) {
        ensure!(metadata.file_type().is_socket(), "it is there, and is not a socket");
        ensure!(std::os::unix::net::UnixStream::connect(path).is_err(), "another agent is listening there");
        fs::remove_file(path)?;
    }
    path.parent().map_or(Ok(()), |folder| DirBuilder::new().recursive(true).mode(0o755).create(folder))?;
    let listener = UnixListener::bind(path)?;
    // Anyone may connect. The kernel says who they are, and that decides what they may do.
    fs::set_permissions(path, Permissions::from_mode(0o666))?;
    Ok(listener)
}

#[derive(Clone)]
struct Server {
    api: Arc<Api>,
    router: Router,
    connections: Arc<Connections>,
}

impl Server {
    async fn accept_local(self, listener: UnixListener) {
        loop {
            let Some((stream, _)) = accepted(listener.accept().await).await else { continue };
            let Ok(peer) = stream.peer_cred() else { continue };
            let _ = setsockopt(&stream, sockopt::SndBuf, &UNIX_SEND_BUFFER);
            let slot = self.connections.admit(Pool::Local(peer.uid()));
            spawn_until_evicted(slot.clone(), self.clone().serve_http(stream, Peer::Local(peer), slot));
        }
    }

    async fn accept_tcp(self, listener: TcpListener) {
        loop {
            let Some((stream, _)) = accepted(listener.accept().await).await else { continue };
            let slot = self.connections.admit(Pool::Anonymous);
            spawn_until_evicted(slot.clone(), self.clone().handshake(stream, slot));
        }
    }

    async fn handshake(self, stream: TcpStream, slot: Arc<Slot>) {
        let _ = stream.set_nodelay(true);
        let _ = setsockopt(&stream, sockopt::SndBuf, &TCP_SEND_BUFFER);
        let access = self.api.access();
        let peer = |names: Vec<String>| Peer::Remote { names: names.into(), verified_by: access.client_cas.clone() };
        let Some(tls) = &access.tls else { return self.serve_http(stream, peer(Vec::new()), slot).await };
        let Ok(Ok(stream)) = tokio::time::timeout(PATIENCE, tls.accept(stream)).await else { return };
        let names = stream.get_ref().1.peer_certificates().and_then(<[_]>::first).map(access::names);
        self.serve_http(stream, peer(names.unwrap_or_default()), slot).await;
    }

    async fn serve_http(self, stream: impl AsyncRead + AsyncWrite + Send + 'static, peer: Peer, slot: Arc<Slot>) {
        let mut stream = TimeoutWriter::new(stream);
        stream.set_timeout(Some(READER_TIMEOUT));
        let service = service_fn(move |mut request: hyper::Request<hyper::body::Incoming>| {
            request.extensions_mut().insert((peer.clone(), slot.clone()));
            routes::counted(self.api.clone(), self.router.clone(), request)
        });
        let mut http = http1::Builder::new();
        http.timer(TokioTimer::new()).header_read_timeout(PATIENCE).max_buf_size(64 << 10);
        // How a connection ends is its peer's business.
        let _ = http.serve_connection(TokioIo::new(Box::pin(stream)), service).await;
    }
}

fn spawn_until_evicted(slot: Arc<Slot>, connection: impl Future<Output = ()> + Send + 'static) {
    tokio::spawn(async move {
        tokio::select! {
            () = connection => {}
            () = slot.evicted() => {}
        }
    });
}

async fn accepted<T>(outcome: io::Result<T>) -> Option<T> {
    match &outcome {
        // Lets a connection whose seat was just taken close before the next one opens.
        Ok(_) => tokio::task::yield_now().await,
        Err(error) => {
            tracing::warn!(%error, "cannot accept a connection");
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }
    outcome.ok()
}
