//! The `DevicePlugin` service, which the kubelet calls.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};

use anyhow::Result;
use tokio::sync::watch;
use tokio_stream::StreamExt;
use tokio_stream::wrappers::{UnixListenerStream, WatchStream};
use tonic::codegen::BoxStream;
use tonic::{Request, Response};

use super::pod_gpus::PodGpus;
use super::prefer::prefer;
use super::protocol::device_plugin_server::{DevicePlugin, DevicePluginServer};
use super::protocol::{
    self, AllocateRequest, AllocateResponse, Names, Offer, Options, PreferenceRequest, PreferenceResponse,
};
use crate::client::Client;
use crate::integrations::kubernetes::{Answer, blocking, is_restart, with_retries};
use crate::wire::{Gpu, Link};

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

    pub(super) async fn serve(self: Arc<Self>, calls: UnixListenerStream) {
        let (server, routes) = (tonic::transport::Server::builder(), DevicePluginServer::from_arc(self));
        if let Err(error) = server.serve_with_incoming(routes, calls).await {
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
