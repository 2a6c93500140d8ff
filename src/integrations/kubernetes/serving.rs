//! Answering the kubelet, and carrying on through the restarts of everything else.

use std::fs;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use tokio::net::UnixListener;
use tokio::runtime::Handle;
use tokio_stream::wrappers::UnixListenerStream;
use tonic::{Response, Status};

use crate::client;

pub(crate) const ROUND: Duration = Duration::from_secs(1);
/// How long a call waits for the agent or for a GPU. The kubelet gives `PreStartContainer` 30 seconds.
pub(crate) const PATIENCE: Duration = Duration::from_secs(20);
const PAUSE: Duration = Duration::from_millis(250);

pub(crate) type Answer<T> = Result<Response<T>, Status>;

/// Replaces whatever socket is there.
pub(crate) fn listen(socket: &Path, runtime: &Handle) -> Result<UnixListenerStream> {
    let _ = fs::remove_file(socket);
    let _entered = runtime.enter();
    let listener = UnixListener::bind(socket).with_context(|| format!("cannot listen at {}", socket.display()))?;
    Ok(UnixListenerStream::new(listener))
}

/// Logs a failure that repeats only once.
pub(crate) fn in_rounds(mut round: impl FnMut() -> Result<()>) -> ! {
    let mut last_complaint = None;
    loop {
        let complaint = round().err().map(|error| format!("{error:#}"));
        if complaint != last_complaint {
            match &complaint {
                Some(error) => tracing::warn!(?error, "will keep trying"),
                None => tracing::info!("it works again"),
            }
        }
        last_complaint = complaint;
        std::thread::sleep(ROUND);
    }
}

/// Answers on a thread that may block.
pub(crate) async fn blocking<T: Send + 'static>(answer: impl FnOnce() -> Result<T> + Send + 'static) -> Answer<T> {
    let outcome = tokio::task::spawn_blocking(answer).await;
    outcome.unwrap_or_else(|panic| Err(panic.into())).map(Response::new).map_err(|error| {
        tracing::warn!(error = ?format!("{error:#}"), "refused a call of the kubelet");
        Status::failed_precondition(format!("{error:#}"))
    })
}

pub(crate) fn is_restart(error: &anyhow::Error) -> bool {
    error.downcast_ref().is_some_and(client::Error::is_restart)
}

pub(crate) fn with_retries<T>(passes: fn(&anyhow::Error) -> bool, call: impl Fn() -> Result<T>) -> Result<T> {
    let deadline = Instant::now() + PATIENCE;
    loop {
        match call() {
            Err(error) if passes(&error) && Instant::now() < deadline => std::thread::sleep(PAUSE),
            outcome => return outcome,
        }
    }
}
