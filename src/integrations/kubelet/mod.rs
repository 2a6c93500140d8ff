//! A Kubernetes device plugin, which puts the pods' GPUs into the ledger and fences the pods.

mod calls;
mod checkpoint;
mod containers;
mod last_use;
mod pod_gpus;
mod prefer;
mod protocol;
mod service;
#[cfg(test)]
mod tests;
mod view;

use std::convert::Infallible;
use std::fs::File;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use tokio::sync::watch;
use tokio::task::JoinHandle;

use super::kubernetes::{PATIENCE, ROUND, in_rounds, listen};
use crate::client::Client;
use calls::{Kubelet, PLUGIN_FOLDER};
pub(crate) use last_use::Waits;
use pod_gpus::PodGpus;
use service::Service;

struct Plugin {
    service: Arc<Service>,
    kubelet: Kubelet,
    resource: String,
    server: Option<JoinHandle<()>>,
    agent_seen: Instant,
}

/// Serves the kubelet whose `--root-dir` is `root`, through restarts of that and of the agent.
pub(crate) fn run(agent: Client, root: &Path, resource: String, waits: Waits) -> Result<Infallible> {
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
    let kubelet = Kubelet::new(root, runtime.handle().clone())?;
    let lock = File::open(PLUGIN_FOLDER).with_context(|| format!("cannot open {PLUGIN_FOLDER}"))?;
    lock.try_lock().with_context(|| format!("another gpufence kubelet-plugin is using {PLUGIN_FOLDER}"))?;

    let pod_gpus = Mutex::new(PodGpus::new(agent.clone(), kubelet.clone(), resource.clone(), waits));
    let service = Arc::new(Service { agent, pod_gpus, offer: watch::Sender::default() });
    let mut plugin = Plugin { service, kubelet, resource, server: None, agent_seen: Instant::now() };
    in_rounds(|| plugin.round())
}

impl Plugin {
    fn round(&mut self) -> Result<()> {
        // A kubelet that starts removes every socket in its folder.
        if self.service.offer.is_closed() || !calls::plugin_socket().exists() {
            // Until it knows the plugin, a kubelet restarts containers without asking: free nothing.
            self.publish()?;
            return self.register();
        }
        let reconciled = self.service.pod_gpus().reconcile();
        self.publish().and(reconciled)
    }

    fn publish(&mut self) -> Result<()> {
        let mut offer = self.service.offer.borrow().clone();
        let outcome = self.service.pod_gpus().offer().map(|fresh| (offer, self.agent_seen) = (fresh, Instant::now()));
        // A short absence of the agent is waited out, since a pod that finds no healthy GPU fails.
        if self.agent_seen.elapsed() > PATIENCE {
            offer.devices.iter_mut().for_each(|device| device.health = view::UNHEALTHY.into());
        }
        if offer != *self.service.offer.borrow() {
            let healthy = offer.devices.iter().filter(|device| device.health != view::UNHEALTHY).count();
            tracing::info!(healthy, all = offer.devices.len(), "offering GPUs");
            self.service.offer.send_replace(offer);
        }
        outcome
    }

    fn register(&mut self) -> Result<()> {
        ensure!(calls::is_in_sight()?, "the plugin must see the host's processes: give its pod hostPID");
        let listener = listen(&calls::plugin_socket(), &self.kubelet.runtime)?;
        if let Some(old) = self.server.replace(self.kubelet.runtime.spawn(self.service.clone().serve(listener))) {
            old.abort();
        }
        self.kubelet.register(&self.resource)?;
        let deadline = Instant::now() + PATIENCE;
        while self.service.offer.is_closed() {
            ensure!(Instant::now() < deadline, "the kubelet took the registration, and does not ask for the GPUs");
            std::thread::sleep(ROUND / 20);
        }
        tracing::info!(resource = self.resource, "registered with the kubelet");
        Ok(())
    }
}
