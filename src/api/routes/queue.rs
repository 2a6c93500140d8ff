//! The queue in sum, and reservations.

use std::cmp::Reverse;

use axum::Json;
use axum::http::StatusCode;
use serde::Deserialize;
use utoipa::IntoParams;

use crate::agent::Snapshot;
use crate::api::extract::{Body, Call, Query, Segment, invalid};
use crate::api::view;
use crate::model::{self, Code, Refusal, Role};
use crate::wire::{AllocationId, Queue, QueuedArray, QueuedOwner, Reservation, ReservationRequest, Reservations};

const DEFAULT_LIMIT: usize = 20;
const MAX_LIMIT: usize = 100;

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(super) struct Part {
    /// Leaves out this many from the front of the queue.
    offset: Option<u32>,
    /// How many to list; 20 by default.
    #[param(minimum = 1, maximum = 100)]
    limit: Option<usize>,
    /// Lists only the first waiting member of each array. `offset` and `limit` then count an array as one.
    #[serde(default)]
    #[param(required = false)]
    fold: bool,
}

/// The queue in sum
#[utoipa::path(get, path = "/v1/queue", tag = "queue", params(Part), responses((status = 200, description = "Its first entries, and how many each owner has", body = Queue)))]
pub(super) async fn queue(
    call: Call,
    Query(Part { offset, limit, fold }): Query<Part>,
) -> Result<Json<Queue>, Refusal> {
    let (offset, limit) = (offset.unwrap_or(0) as usize, limit.unwrap_or(DEFAULT_LIMIT));
    if !(1..=MAX_LIMIT).contains(&limit) {
        return Err(invalid(format!("limit is {limit}, and must be from 1 to {MAX_LIMIT}")));
    }
    let snapshot = call.agent.snapshot();
    let owner = |(one, waiting, gpus): (&model::Record, usize, usize)| QueuedOwner {
        owner: one.owner.as_ref().map(ToString::to_string),
        waiting,
        gpus,
    };
    let mut owners: Vec<QueuedOwner> = snapshot.node.queue_by_owner().map(owner).collect();
    owners.sort_by_key(|owner| Reverse(owner.waiting));
    let first = match fold {
        true => snapshot.forecast().folded(&snapshot.node).skip(offset).take(limit).cloned().collect(),
        false => snapshot.forecast().part(&snapshot.node, offset, limit),
    };
    let array = |next: &model::Record| {
        let job = snapshot.node.jobs().of(next).filter(|_| fold)?;
        Some(QueuedArray { id: job.id().clone(), next: next.id.clone(), members: view::array_summary(&snapshot, job)? })
    };
    Ok(Json(Queue {
        waiting: owners.iter().map(|owner| owner.waiting).sum(),
        room: snapshot.node.room_to_wait((call.caller.role == Role::User).then_some(&call.caller.owner)),
        first: first.iter().map(|record| view::allocation_for(&call.caller, &snapshot, record)).collect(),
        arrays: first.iter().filter_map(|record| array(record)).collect(),
        owners,
    }))
}

/// Reserve GPUs
///
/// Nobody else starts a job on them that could still run at `from`. Jobs that are running already are left alone.
#[utoipa::path(put, path = "/v1/reservations/{id}", tag = "queue", params(("id" = AllocationId, Path)), request_body = ReservationRequest, responses(
    (status = 201, description = "Reserved", body = Reservation),
    (status = 200, description = "The same request again", body = Reservation),
))]
pub(super) async fn reserve(
    call: Call,
    Segment(id): Segment<AllocationId>,
    Body(request): Body<ReservationRequest>,
) -> Result<(StatusCode, Json<Reservation>), Refusal> {
    let (reservation, is_new) = call.agent.reserve(call.caller.clone(), id.clone(), Some(request)).await?;
    Ok((
        if is_new { StatusCode::CREATED } else { StatusCode::OK },
        Json(describe(&call.agent.snapshot(), &id, &reservation)),
    ))
}

/// Remove a reservation
#[utoipa::path(delete, path = "/v1/reservations/{id}", tag = "queue", params(("id" = AllocationId, Path)), responses((status = 200, description = "As it was", body = Reservation)))]
pub(super) async fn unreserve(call: Call, Segment(id): Segment<AllocationId>) -> Result<Json<Reservation>, Refusal> {
    let (reservation, _) = call.agent.reserve(call.caller.clone(), id.clone(), None).await?;
    Ok(Json(describe(&call.agent.snapshot(), &id, &reservation)))
}

/// One reservation
#[utoipa::path(get, path = "/v1/reservations/{id}", tag = "queue", params(("id" = AllocationId, Path)), responses((status = 200, description = "It has not ended", body = Reservation)))]
pub(super) async fn reservation(call: Call, Segment(id): Segment<AllocationId>) -> Result<Json<Reservation>, Refusal> {
    let snapshot = call.agent.snapshot();
    let found = snapshot
        .node
        .inventory()
        .reservations
        .get(&id)
        .filter(|it| has_not_ended(it))
        .map(|reservation| Json(describe(&snapshot, &id, reservation)));
    found.ok_or_else(|| Code::NotFound.because(format!("there is no reservation {id}")))
}

/// List reservations
#[utoipa::path(get, path = "/v1/reservations", tag = "queue", responses((status = 200, description = "Those that have not ended", body = Reservations)))]
pub(super) async fn list_reservations(call: Call) -> Json<Reservations> {
    let snapshot = call.agent.snapshot();
    let all = snapshot.node.inventory().reservations.iter().filter(|(_, it)| has_not_ended(it));
    let mut reservations: Vec<Reservation> =
        all.map(|(id, reservation)| describe(&snapshot, id, reservation)).collect();
    reservations.sort_by_key(|reservation| reservation.from);
    Json(Reservations { reservations })
}

/// The ledger keeps one past its end until it can believe the clock.
fn has_not_ended(reservation: &model::Reservation) -> bool {
    reservation.request.until > jiff::Timestamp::now()
}

fn describe(snapshot: &Snapshot, id: &AllocationId, reservation: &model::Reservation) -> Reservation {
    let model::Reservation { request, gpus, from, .. } = reservation.clone();
    let in_the_way = snapshot.node.in_the_way_of(reservation);
    let ReservationRequest { until, users, groups, reason, .. } = request;
    Reservation { id: id.clone(), gpu_count: gpus.len(), gpu_ids: gpus, from, until, users, groups, reason, in_the_way }
}
