//! The routes. Each describes itself for the OpenAPI document.

mod allocations;
mod events;
mod history;
mod jobs;
mod launch;
mod limits;
mod links;
mod metrics;
mod node;
mod page;
mod queue;
mod usage;
mod yarn;

use std::sync::Arc;

use axum::http::{Method, Uri};
use axum::{Router, routing};
use utoipa::OpenApi;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::{Api, openapi};
use crate::model::Code;
pub(super) use metrics::{Counts, counted};

pub(super) fn described() -> OpenApiRouter<Arc<Api>> {
    OpenApiRouter::with_openapi(openapi::Base::openapi())
        .routes(routes!(node::health))
        .routes(routes!(node::readiness))
        .routes(routes!(node::description))
        .routes(routes!(node::node))
        .routes(routes!(node::cordon_node))
        .routes(routes!(node::uncordon_node))
        .routes(routes!(node::list_gpus))
        .routes(routes!(node::gpu))
        .routes(routes!(node::cordon_gpu))
        .routes(routes!(node::uncordon_gpu))
        .routes(routes!(links::links))
        .routes(routes!(allocations::list_allocations))
        .routes(routes!(allocations::allocate, allocations::allocation, allocations::change, allocations::release))
        .routes(routes!(allocations::join))
        .routes(routes!(allocations::attach))
        .routes(routes!(allocations::renew))
        .routes(routes!(allocations::verify))
        .routes(routes!(allocations::signal))
        .routes(routes!(jobs::list_jobs))
        .routes(routes!(jobs::submit, jobs::job, jobs::update, jobs::cancel))
        .routes(routes!(jobs::requeue))
        .routes(routes!(jobs::signal_job))
        .routes(routes!(jobs::list_members))
        .routes(routes!(jobs::job_launch))
        .routes(routes!(queue::queue))
        .routes(routes!(limits::estimate))
        .routes(routes!(limits::limits))
        .routes(routes!(queue::list_reservations))
        .routes(routes!(queue::reserve, queue::reservation, queue::unreserve))
        .routes(routes!(launch::launch, launch::sent_launch))
        .routes(routes!(launch::logs))
        .routes(routes!(events::events))
        .routes(routes!(usage::usage))
        .routes(routes!(history::history))
        .routes(routes!(history::last_holders))
        .routes(routes!(metrics::metrics))
        .routes(routes!(page::page))
        .routes(routes!(yarn::yarn_resource))
}

pub(super) fn router(api: Arc<Api>) -> Router {
    Router::from(described())
        .route("/page/{file}", routing::get(page::part))
        .fallback(async |uri: Uri| Code::NotFound.because(format!("there is no route {}", uri.path())))
        .method_not_allowed_fallback(async |method: Method, uri: Uri| {
            Code::MethodNotAllowed.because(format!("{} does not take {method}", uri.path()))
        })
        .with_state(api)
}
