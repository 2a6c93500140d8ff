//! Who has had which GPU lately.

use axum::Json;
use jiff::Timestamp;
use serde::Deserialize;
use utoipa::IntoParams;

use super::node::GpuName;
use crate::agent::gpu_name;
use crate::api::extract::{Call, Query, Segment, invalid};
use crate::api::view;
use crate::model::{self, Refusal};
use crate::wire::{Allocations, GpuHistory, History, OwnerTime, Stretch};

const DAY_SECONDS: u32 = 86_400;
const LAST_HOLDERS: usize = 20;

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(super) struct Period {
    /// How far back it goes; a day by default.
    #[param(minimum = 1, maximum = 86_400)]
    seconds: Option<u32>,
}

/// Who had which GPU, over the last day at most
///
/// It counts running allocations too, and costs the same however many jobs there have been.
#[utoipa::path(get, path = "/v1/history", tag = "gpus", params(Period), responses((status = 200, description = "Sums by GPU, owner and time", body = History)))]
pub(super) async fn history(call: Call, Query(period): Query<Period>) -> Result<Json<History>, Refusal> {
    let seconds = period.seconds.unwrap_or(DAY_SECONDS);
    let empty = model::History::of_last(seconds, Timestamp::now().as_microsecond()).filter(|_| seconds > 0);
    let empty = empty.ok_or_else(|| invalid(format!("seconds is {seconds}, and must be from 1 to {DAY_SECONDS}")))?;
    let history = call.agent.history(empty).await?;
    Ok(Json(History {
        since: moment(history.since),
        until: moment(history.until),
        step_seconds: (history.scale.step / 1_000_000) as u32,
        gpus: (history.into_stretches())
            .map(|(id, stretches)| GpuHistory { id, stretches: stretches.into_iter().map(stretch).collect() })
            .collect(),
    }))
}

/// The last allocations that had a GPU
///
/// Those that were released within the last day, and 20 at most.
#[utoipa::path(get, path = "/v1/gpus/{gpu}/history", tag = "gpus", params(GpuName), responses((status = 200, description = "The last to be released comes first", body = Allocations)))]
pub(super) async fn last_holders(call: Call, Segment(name): Segment<String>) -> Result<Json<Allocations>, Refusal> {
    let snapshot = call.agent.snapshot();
    let gpu = snapshot.node.inventory().gpus[snapshot.node.resolve(&gpu_name(&name))?].gpu.id.clone();
    let since = Timestamp::now().as_microsecond() - i64::from(DAY_SECONDS) * 1_000_000;
    let records = call.agent.last_holders(gpu, since, LAST_HOLDERS).await?;
    let allocations = records.iter().map(|record| view::allocation_for(&call.caller, &snapshot, record)).collect();
    Ok(Json(Allocations { allocations, revision: snapshot.revision, next: None }))
}

fn stretch(model::Stretch { began, ended, owners }: model::Stretch) -> Stretch {
    let owners = owners.into_iter().map(|(owner, seconds)| OwnerTime { owner, gpu_seconds: model::rounded(seconds) });
    Stretch { from: moment(began), until: moment(ended), owners: owners.collect() }
}

fn moment(microseconds: i64) -> Timestamp {
    Timestamp::from_microsecond(microseconds).expect("it is within a day of now")
}
