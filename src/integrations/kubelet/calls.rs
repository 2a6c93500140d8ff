//! Blocking calls to the kubelet.

use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::sys::socket::{getsockopt, sockopt};
use prost::Message;
use tokio::runtime::Handle;
use tonic::transport::Endpoint;
use tonic_prost::ProstCodec;

use super::protocol::{self, Assigned, Pods, Registration};

const PATIENCE: Duration = Duration::from_secs(15);
const SOCKET: &str = "gpufence.sock";

#[derive(Clone)]
pub(super) struct Kubelet {
    pub root: PathBuf,
    pub runtime: Handle,
}

impl Kubelet {
    pub(super) fn plugin_folder(&self) -> PathBuf {
        self.root.join("device-plugins")
    }

    pub(super) fn plugin_socket(&self) -> PathBuf {
        self.plugin_folder().join(SOCKET)
    }

    fn own_socket(&self) -> PathBuf {
        self.plugin_folder().join("kubelet.sock")
    }

    /// Whether this process's pid namespace has the kubelet in it, and so its pods.
    pub(super) fn is_in_sight(&self) -> Result<bool> {
        let socket = self.own_socket();
        let stream = UnixStream::connect(&socket).with_context(|| format!("no kubelet is at {}", socket.display()))?;
        Ok(getsockopt(&stream, sockopt::PeerCredentials)?.pid() != 0)
    }

    pub(super) fn register(&self, resource: &str) -> Result<()> {
        let request = Registration {
            version: protocol::VERSION.into(),
            socket: SOCKET.into(),
            resource: resource.into(),
            options: Some(protocol::OPTIONS),
        };
        self.call(self.own_socket(), protocol::REGISTER, request).context("cannot register")
    }

    /// The devices of the pods that have not ended, of every plugin.
    pub(super) fn assigned(&self) -> Result<Vec<Assigned>> {
        let socket = self.root.join("pod-resources/kubelet.sock");
        let Pods { pods } = self.call(socket, protocol::LIST_PODS, ()).context("cannot list the pods")?;
        Ok(pods.into_iter().flat_map(|pod| pod.containers).flat_map(|container| container.assigned).collect())
    }

    fn call<Q, A>(&self, socket: PathBuf, method: &'static str, request: Q) -> Result<A>
    where
        Q: Message + 'static,
        A: Message + Default + 'static,
    {
        let exchange = async {
            let channel = Endpoint::from_shared(format!("unix:{}", socket.display()))?.connect().await?;
            let mut client = tonic::client::Grpc::new(channel);
            client.ready().await?;
            let answer = client.unary(tonic::Request::new(request), method.parse()?, ProstCodec::default()).await;
            answer.map(tonic::Response::into_inner).map_err(|status| anyhow::anyhow!("{}", status.message()))
        };
        let answer = self.runtime.block_on(async { tokio::time::timeout(PATIENCE, exchange).await? });
        answer.with_context(|| format!("the kubelet at {}", socket.display()))
    }
}
