//! `dra-driver`: the Kubernetes DRA driver. `dra-hook`: what a container runtime runs for its claims.

use std::env;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Args;

use super::connect::Connection;
use super::logging;
use crate::client::DEFAULT_SOCKET;
use crate::integrations::cdi::Container;
use crate::integrations::dra::{self, ApiServer, Grant};

#[derive(Args)]
pub(super) struct DraDriver {
    /// This node's name in the cluster [default: the host name]
    #[arg(long, env = "NODE_NAME", value_name = "NAME")]
    node: Option<String>,
    /// The kubelet's own --root-dir
    #[arg(long, value_name = "FOLDER", default_value = "/var/lib/kubelet")]
    kubelet_dir: PathBuf,
    /// A folder from which the container runtime reads CDI specs
    #[arg(long, value_name = "FOLDER", default_value = "/var/run/cdi")]
    cdi_dir: PathBuf,
    /// The Kubernetes API server [default: the one that a pod's environment names]
    #[arg(long, value_name = "URL")]
    api_server: Option<String>,
    /// A file with the token for it
    #[arg(long, value_name = "FILE", default_value = "/var/run/secrets/kubernetes.io/serviceaccount/token")]
    api_token_file: PathBuf,
    /// The certificates that its own is signed by
    #[arg(long, value_name = "FILE", default_value = "/var/run/secrets/kubernetes.io/serviceaccount/ca.crt")]
    api_ca: PathBuf,
}

impl DraDriver {
    pub(super) fn execute(self, connection: &Connection) -> Result<()> {
        ensure!(nix::unistd::geteuid().is_root(), "dra-driver must run as root");
        let client = connection.client()?;
        ensure!(!client.address().contains("://"), "dra-driver needs the agent's Unix socket");
        let url = self.api_server.or_else(server_of_pod).context("outside a pod, give --api-server")?;
        let server = ApiServer::new(&url, self.api_token_file, self.api_ca)?;
        let node = match self.node {
            Some(name) => name,
            None => nix::unistd::gethostname()?.to_string_lossy().to_lowercase(),
        };
        logging::start()?;
        match dra::run(client, server, node, &self.kubelet_dir, self.cdi_dir)? {}
    }
}

fn server_of_pod() -> Option<String> {
    let (host, port) = (env::var("KUBERNETES_SERVICE_HOST").ok()?, env::var("KUBERNETES_SERVICE_PORT").ok()?);
    Some(if host.contains(':') { format!("https://[{host}]:{port}") } else { format!("https://{host}:{port}") })
}

#[derive(Args)]
pub(super) struct DraHook {
    /// The agent's socket
    #[arg(long, default_value = DEFAULT_SOCKET)]
    socket: String,
    #[command(flatten)]
    grant: Grant,
}

impl DraHook {
    pub(super) fn execute(self, connection: &Connection) -> Result<()> {
        let container: Container =
            serde_json::from_reader(std::io::stdin()).context("cannot read a container's state from standard input")?;
        // Unlike `Connection::client`, this takes an agent that is restarting.
        self.grant.fence_pod_of(&connection.builder(&self.socket)?.build()?, container.pid)
    }
}
