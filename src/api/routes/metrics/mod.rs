//! Prometheus metrics. No label has an allocation's id, and the series are bounded.

mod counts;
mod gauges;
mod usage;

use std::sync::Arc;

use axum::extract::State;
use axum::http::header;
use axum::response::IntoResponse;
use prometheus_client::encoding::prometheus_text::{CONTENT_TYPE, encode};
use prometheus_client::registry::Registry;

use crate::api::Api;
use crate::api::background::Background;
use crate::api::extract::Call;
pub(in crate::api) use counts::{Counts, counted};

type Labels = Vec<(&'static str, String)>;

/// The gauges take a pass over all allocations.
static SCRAPES: Background = Background::new(1);

/// Metrics for Prometheus
#[utoipa::path(get, path = "/metrics", tag = "node", responses(
    (status = 200, description = "Prometheus's text format", body = String, content_type = "text/plain"),
))]
pub(super) async fn metrics(call: Call, State(api): State<Arc<Api>>) -> impl IntoResponse {
    SCRAPES.run(move || scrape(&call, &api)).await
}

fn scrape(call: &Call, api: &Api) -> impl IntoResponse + use<> {
    let (mut registry, snapshot) = (Registry::with_prefix("gpufence"), call.agent.snapshot());
    gauges::register(&mut registry, &call.agent, &snapshot);
    api.counts.register(&mut registry, &snapshot);
    api.counts.usage.register(&mut registry, &call.agent);
    let mut text = String::new();
    encode(&mut text, &registry).expect("a string takes any write");
    ([(header::CONTENT_TYPE, CONTENT_TYPE)], text)
}
