//! Blocking calls to the kubelet.

use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use nix::sys::socket::{getsockopt, sockopt};
use tokio::runtime::Handle;
use tonic::transport::{Channel, Endpoint};
use tonic::{Response, Status};

use super::protocol::pod_resources_lister_client::PodResourcesListerClient;
use super::protocol::registration_client::RegistrationClient;
use super::protocol::{self, Assigned, Pods, RegisterRequest};

const PATIENCE: Duration = Duration::from_secs(15);
/// The kubelet's `--root-dir` does not move it.
pub(super) const PLUGIN_FOLDER: &str = "/var/lib/kubelet/device-plugins";
const PLUGIN_SOCKET: &str = "gpufence.sock";
const KUBELET_SOCKET: &str = "kubelet.sock";

pub(super) fn plugin_socket() -> PathBuf {
    Path::new(PLUGIN_FOLDER).join(PLUGIN_SOCKET)
}

fn registration_socket() -> PathBuf {
    Path::new(PLUGIN_FOLDER).join(KUBELET_SOCKET)
}

/// Whether this process's pid namespace has the kubelet in it, and so its pods.
pub(super) fn is_in_sight() -> Result<bool> {
    let socket = registration_socket();
    let stream = UnixStream::connect(&socket).with_context(|| format!("no kubelet is at {}", socket.display()))?;
    Ok(getsockopt(&stream, sockopt::PeerCredentials)?.pid() != 0)
}

#[derive(Clone)]
pub(super) struct Kubelet {
    pod_resources: PathBuf,
    pub runtime: Handle,
}

impl Kubelet {
    pub(super) fn new(root: &Path, runtime: Handle) -> Result<Self> {
        let folder = root.join("pod-resources");
        folder.metadata().with_context(|| format!("cannot open the kubelet's folder {}", folder.display()))?;
        Ok(Self { pod_resources: folder.join(KUBELET_SOCKET), runtime })
    }

    pub(super) fn register(&self, resource: &str) -> Result<()> {
        let request = RegisterRequest {
            version: protocol::VERSION.into(),
            socket: PLUGIN_SOCKET.into(),
            resource: resource.into(),
            options: Some(protocol::OPTIONS),
        };
        let register = async |channel| RegistrationClient::new(channel).register(request).await;
        self.call(&registration_socket(), register).context("cannot register")
    }

    /// The devices of the pods that have not ended, of every plugin.
    pub(super) fn assigned(&self) -> Result<Vec<Assigned>> {
        let list = async |channel| PodResourcesListerClient::new(channel).list(()).await;
        let Pods { pods } = self.call(&self.pod_resources, list).context("cannot list the pods")?;
        Ok(pods.into_iter().flat_map(|pod| pod.containers).flat_map(|container| container.assigned).collect())
    }

    fn call<A>(&self, socket: &Path, method: impl AsyncFnOnce(Channel) -> Result<Response<A>, Status>) -> Result<A> {
        let exchange = async {
            let channel = Endpoint::from_shared(format!("unix:{}", socket.display()))?.connect().await?;
            method(channel).await.map(Response::into_inner).map_err(|status| anyhow::anyhow!("{}", status.message()))
        };
        let answer = self.runtime.block_on(async { tokio::time::timeout(PATIENCE, exchange).await? });
        answer.with_context(|| format!("the kubelet at {}", socket.display()))
    }
}
