//! The `DevicePlugin` service, which the kubelet calls.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use anyhow::Result;
use tokio::net::UnixListener;
use tokio::sync::watch;
use tokio_stream::StreamExt;
use tokio_stream::wrappers::{UnixListenerStream, WatchStream};
use tonic::codegen::BoxStream;
use tonic::{Request, Response, Status};

use super::pod_gpus::PodGpus;
use super::prefer::prefer;
use super::protocol::device_plugin_server::{DevicePlugin, DevicePluginServer};
use super::protocol::{
    self, AllocateRequest, AllocateResponse, Names, Offer, Options, PreferenceRequest, PreferenceResponse,
};
use crate::client::{self, Client};
use crate::wire::{Gpu, Link};

/// How long a call waits for the agent or for a GPU. The kubelet gives `PreStartContainer` 30 seconds.
pub(super) const PATIENCE: Duration = Duration::from_secs(20);
const PAUSE: Duration = Duration::from_millis(250);

type Answer<T> = Result<Response<T>, Status>;

pub(super) struct Service {
    pub agent: Client,
    pub pod_gpus: Mutex<PodGpus>,
    /// It has a receiver for as long as a kubelet is watching.
    pub offer: watch::Sender<Offer>,
}

impl Service {
    pub(super) fn pod_gpus(&self) -> MutexGuard<'_, PodGpus> {
        self.pod_gpus.lock().expect("no panic is survived")
    }

    pub(super) async fn serve(self: Arc<Self>, listener: UnixListener) {
        let (server, routes) = (tonic::transport::Server::builder(), DevicePluginServer::from_arc(self));
        if let Err(error) = server.serve_with_incoming(routes, UnixListenerStream::new(listener)).await {
            tracing::error!(%error, "cannot serve the kubelet");
        }
    }
}

#[tonic::async_trait]
impl DevicePlugin for Service {
    type ListAndWatchStream = BoxStream<Offer>;

    async fn get_device_plugin_options(self: Arc<Self>, _: Request<()>) -> Answer<Options> {
        Ok(Response::new(protocol::OPTIONS))
    }

    async fn list_and_watch(self: Arc<Self>, _: Request<()>) -> Answer<BoxStream<Offer>> {
        Ok(Response::new(Box::pin(WatchStream::new(self.offer.subscribe()).map(Ok))))
    }

    async fn get_preferred_allocation(
        self: Arc<Self>,
        request: Request<PreferenceRequest>,
    ) -> Answer<PreferenceResponse> {
        blocking(move || {
            let (gpus, links) = with_retries(is_restart, || Ok((self.agent.gpus()?.gpus, self.agent.links()?.links)))?;
            let both_ways = links.iter().flat_map(|Link { a, b, score }| [((a, b), *score), ((b, a), *score)]);
            let scores: BTreeMap<_, _> = both_ways.collect();
            let score = |a: &Gpu, b: &Gpu| scores.get(&(&a.id, &b.id)).copied().unwrap_or(0);
            let choices = request.get_ref().containers.iter();
            let preferred = choices.map(|choice| Names { devices: prefer(choice, &gpus, score) });
            Ok(PreferenceResponse { containers: preferred.collect() })
        })
        .await
    }

    /// A refusal here ends the pod, and the kubelet admits no other pod while it waits.
    async fn allocate(self: Arc<Self>, request: Request<AllocateRequest>) -> Answer<AllocateResponse> {
        blocking(move || {
            let equip = |names: &Names| with_retries(is_restart, || self.pod_gpus().allocate(&names.devices));
            Ok(AllocateResponse { containers: request.get_ref().containers.iter().map(equip).collect::<Result<_>>()? })
        })
        .await
    }

    /// After a refusal here, the kubelet tries again later.
    async fn pre_start_container(self: Arc<Self>, request: Request<Names>) -> Answer<()> {
        blocking(move || with_retries(|_| true, || self.pod_gpus().allow_start(&request.get_ref().devices))).await
    }
}

/// Answers on a thread that may block.
async fn blocking<T: Send + 'static>(answer: impl FnOnce() -> Result<T> + Send + 'static) -> Answer<T> {
    let outcome = tokio::task::spawn_blocking(answer).await;
    outcome.unwrap_or_else(|panic| Err(panic.into())).map(Response::new).map_err(|error| {
        tracing::warn!(error = ?format!("{error:#}"), "refused the kubelet");
        Status::failed_precondition(format!("{error:#}"))
    })
}

fn is_restart(error: &anyhow::Error) -> bool {
    error.downcast_ref().is_some_and(client::Error::is_restart)
}

fn with_retries<T>(passes: fn(&anyhow::Error) -> bool, call: impl Fn() -> Result<T>) -> Result<T> {
    let deadline = Instant::now() + PATIENCE;
    loop {
        match call() {
            Err(error) if passes(&error) && Instant::now() < deadline => std::thread::sleep(PAUSE),
            outcome => return outcome,
        }
    }
}
