//! Usage by owner, group, GPU or label, and by day or month.

use axum::Json;
use jiff::tz::TimeZone;

use crate::agent::blocking;
use crate::api::extract::{Call, Query, invalid};
use crate::model::{Calendar, Refusal, UsageBy, UsageSplit};
use crate::wire::{Usage, UsageQuery};

/// GPU time, idle time, energy and waiting times
///
/// It counts running allocations, and those whose records have been dropped.
#[utoipa::path(get, path = "/v1/usage", tag = "allocations", params(UsageQuery), responses(
    (status = 200, description = "Those who held a GPU in the period", body = Usage),
))]
pub(super) async fn usage(
    call: Call,
    Query(UsageQuery { since, until, by, then_by, per, time_zone }): Query<UsageQuery>,
) -> Result<Json<Usage>, Refusal> {
    if let Some((since, until)) = since.zip(until).filter(|(since, until)| since > until) {
        return Err(invalid(format!("since ({since}) is after until ({until})")));
    }
    let by = by.map_or(Ok(UsageBy::Owner), |text| text.parse()).map_err(invalid)?;
    let then_by = then_by.map(|text| text.parse()).transpose().map_err(invalid)?;
    if then_by.as_ref() == Some(&by) {
        return Err(invalid("by and then_by are the same"));
    }
    let unit = per.map(|text| text.parse()).transpose().map_err(invalid)?;
    let sums = blocking(move || {
        let zone = time_zone.map_or(Ok(TimeZone::UTC), |name| zone_named(&name))?;
        call.agent.usage(&[UsageSplit { per: unit.map(|unit| Calendar { unit, zone }), by, then_by }], since, until)
    });
    Ok(Json(Usage::of(sums.await?.remove(0))))
}

/// It may read the host's time zone database.
fn zone_named(name: &str) -> Result<TimeZone, Refusal> {
    TimeZone::get(name).or_else(|_| TimeZone::posix(name)).map_err(|_| {
        invalid(format!(
            "this host knows no time zone {name:?}; write one as in Europe/Berlin, or install tzdata there"
        ))
    })
}
