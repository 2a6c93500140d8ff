//! A driver for Kubernetes' Dynamic Resource Allocation, which puts the pods' claims into the ledger.
//!
//! ```text
//! each second             publishes the GPUs that no other job has, as the node's ResourceSlice
//! NodePrepareResources    allocates the GPUs that the scheduler chose, and attaches the pod's cgroup
//! the containers' hook    makes sure of both again, before each container starts
//! NodeUnprepareResources  releases
//! ```

mod api_server;
mod authority;
mod claim;
mod grant;
mod preparer;
mod protocol;
mod publisher;
mod service;
mod slice;
#[cfg(test)]
mod tests;

use std::convert::Infallible;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use anyhow::{Context, Result};
use tokio::runtime::Handle;
use tokio_stream::StreamExt;
use tonic::transport::Server;

use super::kubernetes::{PATIENCE, in_rounds, listen};
use crate::client::Client;
pub(crate) use api_server::ApiServer;
pub(crate) use grant::{Grant, POD_LABEL};
use preparer::Preparer;
use protocol::dra_plugin_server::DraPluginServer;
use protocol::registration_server::RegistrationServer;
use publisher::Publisher;
use service::Service;
use slice::Host;

const DRIVER: &str = "gpufence.local";

/// Serves the kubelet whose `--root-dir` is `root`, through restarts of that, the API server and the agent.
pub(crate) fn run(agent: Client, server: ApiServer, node: String, root: &Path, cdi_dir: PathBuf) -> Result<Infallible> {
    let root = std::path::absolute(root)?;
    let (registry, own) = (root.join("plugins_registry"), root.join("plugins").join(DRIVER));
    registry.metadata().with_context(|| format!("cannot open the kubelet's folder {}", registry.display()))?;
    let lock = fs::create_dir_all(&own).and_then(|()| File::open(&own));
    let lock = lock.with_context(|| format!("cannot make {}", own.display()))?;
    lock.try_lock().with_context(|| format!("another gpufence dra-driver is using {}", own.display()))?;

    let program = std::env::current_exe().context("cannot find this program's own path")?;
    let mut publisher = Publisher::new(server.clone(), node.clone());
    let service = Arc::new(Service {
        preparer: Mutex::new(Preparer { agent: agent.clone(), server, node, cdi_dir, program }),
        socket: own.join("dra.sock").to_string_lossy().into_owned(),
        has_registered: false.into(),
    });
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
    serve(&service, &registry.join(format!("{DRIVER}-reg.sock")), runtime.handle())?;

    let mut agent_seen = Instant::now();
    in_rounds(|| {
        if service.has_registered.swap(false, Ordering::Relaxed) {
            publisher.forget();
        }
        match read_host(&agent) {
            Ok(host) => {
                agent_seen = Instant::now();
                let published = publisher.publish(host.devices());
                service.preparer().release_unprepared().and(published)
            }
            // A claim that is prepared meanwhile waits out a restart of the agent.
            Err(error) if agent_seen.elapsed() < PATIENCE => Err(error),
            Err(error) => publisher.publish(Vec::new()).and(Err(error)),
        }
    })
}

/// The kubelet calls as soon as it sees the socket `registration`, also after each of its own restarts.
fn serve(service: &Arc<Service>, registration: &Path, runtime: &Handle) -> Result<()> {
    let (claims, greetings) = (listen(service.socket.as_ref(), runtime)?, listen(registration, runtime)?);
    let greetings = greetings.map(|connection| connection.map(authority::with_valid_authority));
    let claims = Server::builder().serve_with_incoming(DraPluginServer::from_arc(service.clone()), claims);
    let greetings = Server::builder().serve_with_incoming(RegistrationServer::from_arc(service.clone()), greetings);
    runtime.spawn(async {
        if let Err(error) = tokio::try_join!(claims, greetings) {
            tracing::error!(%error, "cannot serve the kubelet");
            std::process::exit(1);
        }
    });
    Ok(())
}

fn read_host(agent: &Client) -> Result<Host> {
    Ok(Host {
        gpus: agent.gpus()?.gpus,
        links: agent.links()?.links,
        allocations: agent.allocations(&Default::default())?.allocations,
        reservations: agent.reservations()?.reservations,
    })
}
