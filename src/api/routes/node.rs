//! Health, the node and its GPUs.

use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::State;
use serde_json::Value;

use crate::agent::gpu_name;
use crate::api::extract::{Body, Call, Segment, checked_reason};
use crate::api::{Api, openapi, view};
use crate::model::{self, Refusal};
use crate::wire::{Cordon, Gpu, Gpus, Node};

/// Whether the agent is alive
#[utoipa::path(get, path = "/healthz", tag = "node", responses((status = 200, description = "Alive", body = String)))]
pub(super) async fn health() -> &'static str {
    "ok\n"
}

/// Whether the agent has recovered, and serves
#[utoipa::path(get, path = "/readyz", tag = "node", responses((status = 200, description = "Ready", body = String)))]
pub(super) async fn readiness(State(api): State<Arc<Api>>) -> Result<&'static str, Refusal> {
    api.agent().map(|_| "ok\n")
}

/// This document
#[utoipa::path(get, path = "/openapi.json", tag = "node", responses((status = 200, description = "OpenAPI 3.1", body = Object, content_type = "application/json")))]
pub(super) async fn description(_: Call) -> Json<Value> {
    Json(openapi::document())
}

/// The node report
#[utoipa::path(get, path = "/v1/node", tag = "node", responses((status = 200, description = "The node", body = Node)))]
pub(super) async fn node(call: Call) -> Json<Node> {
    Json(view::node(&call.agent, &call.agent.snapshot()))
}

/// Withhold all GPUs
///
/// Running jobs are left alone. Once the last has ended, the agent lets go of the driver.
#[utoipa::path(post, path = "/v1/node/cordon", tag = "node", request_body = Option<Cordon>, responses((status = 200, description = "Cordoned", body = Node)))]
pub(super) async fn cordon_node(call: Call, Body(body): Body<Cordon>) -> Result<Json<Node>, Refusal> {
    call.agent.cordon_node(&call.caller, Some(checked(&call, body)?)).await?;
    Ok(node(call).await)
}

/// Lift the node's cordon
///
/// The cordons and faults of single GPUs stay.
#[utoipa::path(post, path = "/v1/node/uncordon", tag = "node", responses((status = 200, description = "Not cordoned", body = Node)))]
pub(super) async fn uncordon_node(call: Call) -> Result<Json<Node>, Refusal> {
    call.agent.cordon_node(&call.caller, None).await?;
    Ok(node(call).await)
}

/// The inventory, by index
#[utoipa::path(get, path = "/v1/gpus", tag = "gpus", responses((status = 200, description = "Every known GPU", body = Gpus)))]
pub(super) async fn list_gpus(call: Call) -> Json<Gpus> {
    let snapshot = call.agent.snapshot();
    Json(Gpus { gpus: view::gpus(&snapshot), revision: snapshot.revision })
}

/// One GPU
#[utoipa::path(get, path = "/v1/gpus/{gpu}", tag = "gpus", params(GpuName), responses((status = 200, description = "The GPU", body = Gpu)))]
pub(super) async fn gpu(call: Call, Segment(name): Segment<String>) -> Result<Json<Gpu>, Refusal> {
    let snapshot = call.agent.snapshot();
    let index = snapshot.node.resolve(&gpu_name(&name))?;
    Ok(Json(view::gpu(&snapshot, index, &snapshot.node.inventory().gpus[index])))
}

/// Withhold a GPU
#[utoipa::path(post, path = "/v1/gpus/{gpu}/cordon", tag = "gpus", params(GpuName), request_body = Option<Cordon>, responses((status = 200, description = "Cordoned", body = Gpu)))]
pub(super) async fn cordon_gpu(
    call: Call,
    Segment(name): Segment<String>,
    Body(body): Body<Cordon>,
) -> Result<Json<Gpu>, Refusal> {
    let (index, card) = call.agent.cordon(&call.caller, &name, Some(checked(&call, body)?)).await?;
    Ok(Json(view::gpu(&call.agent.snapshot(), index, &card)))
}

/// Clear a cordon, a recorded fault or a missing card
#[utoipa::path(post, path = "/v1/gpus/{gpu}/uncordon", tag = "gpus", params(GpuName), responses((status = 200, description = "The GPU; a missing one as it last was", body = Gpu)))]
pub(super) async fn uncordon_gpu(call: Call, Segment(name): Segment<String>) -> Result<Json<Gpu>, Refusal> {
    let (index, card) = call.agent.cordon(&call.caller, &name, None).await?;
    Ok(Json(view::gpu(&call.agent.snapshot(), index, &card)))
}

#[derive(utoipa::IntoParams)]
#[into_params(names("gpu"), parameter_in = Path)]
#[allow(dead_code, reason = "it only describes a parameter")]
pub(super) struct GpuName(
    /// Its id or index, or the start of an id, a PCI address, `major:minor` or `/dev` path that fits only one.
    #[param(example = "0")]
    String,
);

fn checked(call: &Call, body: Cordon) -> Result<model::Cordon, Refusal> {
    let seconds = |seconds: u32| Duration::from_secs(seconds.into());
    let drain = body.kill_after_seconds.map(|after| model::Drain {
        at: jiff::Timestamp::now() + seconds(after),
        grace: body.grace_seconds.map(seconds),
        by: call.caller.owner.in_words(),
    });
    Ok(model::Cordon { reason: checked_reason(body.reason)?, drain })
}
