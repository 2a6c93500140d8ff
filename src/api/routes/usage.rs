//! GPU time by owner.

use axum::Json;

use crate::api::extract::{Call, Query, invalid};
use crate::model::Refusal;
use crate::wire::{OwnerUsage, Period, Usage};

/// GPU time by owner
///
/// It counts running allocations, and those whose records have been dropped.
#[utoipa::path(get, path = "/v1/usage", tag = "allocations", params(Period), responses(
    (status = 200, description = "Those who held a GPU in the period", body = Usage),
))]
pub(super) async fn usage(call: Call, Query(period): Query<Period>) -> Result<Json<Usage>, Refusal> {
    if let Some((since, until)) = period.since.zip(period.until).filter(|(since, until)| since > until) {
        return Err(invalid(format!("since ({since}) is after until ({until})")));
    }
    let sums = call.agent.usage(period.since, period.until).await?.into_iter();
    let mut usage: Vec<OwnerUsage> = sums.map(|(owner, gpu_seconds)| OwnerUsage { owner, gpu_seconds }).collect();
    usage.sort_by(|a, b| b.gpu_seconds.total_cmp(&a.gpu_seconds));
    Ok(Json(Usage { usage }))
}
