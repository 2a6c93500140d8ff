//! Where an owner stands, and when a request would start.

use axum::Json;
use serde::Deserialize;
use utoipa::IntoParams;

use crate::agent::{self, blocking, gpu_name};
use crate::api::extract::{Body, Call, Query};
use crate::model::{self, Owner, Refusal, rounded};
use crate::process::users;
use crate::wire::{Estimate, GroupTotal, Limits, Request};

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(super) struct Whose {
    /// A user by name or uid, or `client:NAME`; the caller by default.
    user: Option<String>,
}

/// An owner's limits, recent use and standing
#[utoipa::path(get, path = "/v1/limits", tag = "queue", params(Whose), responses((status = 200, description = "As they are now", body = Limits)))]
pub(super) async fn limits(call: Call, Query(Whose { user }): Query<Whose>) -> Result<Json<Limits>, Refusal> {
    let owner = match user {
        Some(name) => blocking(move || look_up(&name)).await?,
        None => call.caller.owner.clone(),
    };
    let snapshot = call.agent.snapshot();
    let (policy, standing) = (snapshot.node.policy(), snapshot.node.standing(&owner, agent::now()));
    let is_limited = owner.uid().is_some_and(|uid| uid != 0 && uid != nix::unistd::geteuid().as_raw());
    let group = |(group, counted_gpus, total_gpus)| GroupTotal { group, total_gpus, counted_gpus };
    let [recent_gpu_seconds, all_recent_gpu_seconds] = standing.recent_gpu_seconds.map(rounded);
    Ok(Json(Limits {
        owner: owner.to_string(),
        max_gpus: policy.max_gpus_of(&owner).filter(|_| is_limited),
        counted_gpus: standing.counted_gpus,
        max_seconds: policy.max_time_of(&owner).filter(|_| is_limited).map(|time| time.as_secs()),
        groups: standing.group_totals.into_iter().filter(|_| is_limited).map(group).collect(),
        until: standing.changes_at,
        cpus_per_gpu: policy.cpus_per_gpu,
        memory_mib_per_gpu: policy.memory_mib_per_gpu,
        short_gpus: policy.short_gpus,
        short_seconds: policy.short_time.as_secs(),
        running: standing.running,
        waiting: standing.waiting,
        fair: policy.is_fair,
        weight: policy.weight_of(&owner),
        recent_gpu_seconds,
        all_recent_gpu_seconds,
        half_life_seconds: policy.half_life.as_secs(),
        lighter_owners: standing.lighter_owners,
        heavier_owners: standing.heavier_owners,
        usual_run_seconds: standing.usual_run_time.map(|time| time.as_secs()),
    }))
}

fn look_up(name: &str) -> Result<Owner, Refusal> {
    if let Some(client) = name.strip_prefix("client:") {
        return Ok(Owner::Client(client.into()));
    }
    let user = users::find_user(name.strip_prefix("user:").unwrap_or(name))?;
    let account = users::account_with_uid(user.uid.as_raw())?;
    Ok(Owner::user(account.uid, &account.name, account.groups))
}

/// When a request would start
///
/// Nothing is queued. It is refused for the same sizes and limits as a job of the caller's would be. `after` is ignored.
#[utoipa::path(post, path = "/v1/queue/estimate", tag = "queue", request_body = Request, responses((status = 200, description = "What it would be told", body = Estimate)))]
pub(super) async fn estimate(call: Call, Body(request): Body<Request>) -> Result<Json<Estimate>, Refusal> {
    // It has no launch, and what happens after its start does not matter.
    let request = model::Request { requeue: false, ..request.into() };
    request.check(None)?;
    let (snapshot, caller) = (call.agent.snapshot(), call.caller.clone());
    let (wait, starts) = blocking(move || {
        let names = request.gpu_ids.as_ref().map(|names| Vec::from_iter(names.iter().map(|name| gpu_name(name))));
        snapshot.node.try_request(&caller, request, names.as_deref(), agent::now())
    })
    .await?;
    let (queue_position, waiting) = wait.unzip();
    Ok(Json(Estimate { queue_position, waiting, estimated_start: starts.latest, likely_start: starts.likely }))
}
