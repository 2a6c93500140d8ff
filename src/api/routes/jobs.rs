//! Jobs. Wherever a route takes an id, a job's number does too.

use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::{AppendHeaders, IntoResponse, Response};
use serde::Deserialize;
use utoipa::IntoParams;

use crate::agent::{Caller, Found, RequeueScope, SearchWords, Selection, Snapshot, blocking};
use crate::api::extract::{
    Body, Call, MAX_JOB_BYTES, Named, Query, Segment, checked_labels, checked_limit, checked_reason, checked_wait,
};
use crate::api::view;
use crate::model::{self, Phase, Refusal, check_priority, check_seconds};
use crate::wire::{
    AllocationId, Cancel, Job, JobChange, JobFilter, JobRequest, JobSignal, Jobs, Launch, NEXT_PAGE, Requeue, State,
};

const DEFAULT_LIMIT: usize = 100;

/// Submit a job or an array
///
/// All of it is queued, or nothing. Once this is answered, it runs or is cancelled, whatever happens to the host.
#[utoipa::path(put, path = "/v1/jobs/{id}", tag = "jobs", params(("id" = AllocationId, Path)), request_body = JobRequest, responses(
    (status = 201, description = "Queued, or started", body = Job),
    (status = 200, description = "The same request again: the job as it stands, also after its end", body = Job),
))]
pub(super) async fn submit(
    call: Call,
    Segment(id): Segment<AllocationId>,
    Body(body): Body<JobRequest, MAX_JOB_BYTES>,
) -> Result<(StatusCode, Json<Job>), Refusal> {
    let (request, indexes) = (body.for_each_attempt(&id), body.array.map(|array| array.indexes));
    let launch = Launch { notice: body.notice, ..body.launch };
    let is_new = call.agent.submit(call.caller.clone(), id.clone(), request, launch, indexes).await?;
    let (snapshot, found) = call.agent.job(&id).await?;
    Ok((
        if is_new { StatusCode::CREATED } else { StatusCode::OK },
        Json(view::job_for(&call.caller, &snapshot, &found)),
    ))
}

/// List jobs
///
/// An array is one entry. An allocation that is no attempt of a job, such as that of `gpufence run`, counts as a job.
#[utoipa::path(get, path = "/v1/jobs", tag = "jobs", params(JobFilter), responses((status = 200, description = "One page of those that fit", body = Jobs, headers(("Gpufence-Next" = u64, description = "The `next` of the body, unless that is null")))))]
pub(super) async fn list_jobs(call: Call, Query(filter): Query<JobFilter>) -> Result<Response, Refusal> {
    let is_brief = filter.brief;
    let page = call.agent.jobs(selection(filter, &call.caller)?).await?;
    Ok(describe(call.caller, page, is_brief).await)
}

/// List an array's members
#[utoipa::path(get, path = "/v1/jobs/{id}/members", tag = "jobs", params(("id" = AllocationId, Path), JobFilter), responses((status = 200, description = "One page of those that fit", body = Jobs, headers(("Gpufence-Next" = u64, description = "The `next` of the body, unless that is null")))))]
pub(super) async fn list_members(
    call: Call,
    Named(id): Named,
    Query(filter): Query<JobFilter>,
) -> Result<Response, Refusal> {
    let is_brief = filter.brief;
    let page = call.agent.members(&id, selection(filter, &call.caller)?).await?;
    Ok(describe(call.caller, page, is_brief).await)
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(super) struct WaitForEnd {
    /// Holds the answer until the job has ended for good, or for this long.
    #[param(minimum = 0, maximum = 3600)]
    wait_seconds: Option<f64>,
}

/// One job, array or member, now or once it has ended
#[utoipa::path(get, path = "/v1/jobs/{id}", tag = "jobs", params(("id" = AllocationId, Path), WaitForEnd), responses((status = 200, description = "As it stands", body = Job)))]
pub(super) async fn job(call: Call, Named(id): Named, Query(wait): Query<WaitForEnd>) -> Result<Json<Job>, Refusal> {
    let (snapshot, found) = call.agent.wait_for_job(&id, checked_wait(wait.wait_seconds.unwrap_or(0.0))?).await?;
    let mut job = view::job_for(&call.caller, &snapshot, &found);
    if let Some((attempt, record)) = job.attempts.last_mut().zip(found.attempts.last()) {
        attempt.exit_code = attempt.exit_code.or(call.agent.exit_code_so_far(record.clone()).await);
    }
    Ok(Json(job))
}

/// Cancel a job, an array or a member
///
/// No further attempt follows. It answers once that is stored, and does not wait for the processes to end.
#[utoipa::path(delete, path = "/v1/jobs/{id}", tag = "jobs", params(("id" = AllocationId, Path), Cancel), responses(
    (status = 200, description = "It has ended, now or earlier", body = Job),
    (status = 202, description = "It is ending", body = Job),
))]
pub(super) async fn cancel(
    call: Call,
    Named(id): Named,
    Query(how): Query<Cancel>,
) -> Result<(StatusCode, Json<Job>), Refusal> {
    let own = call.agent.job(&id).await.ok().and_then(|(_, it)| it.entry.request_record().request.terms.grace_seconds);
    let grace = Duration::from_secs(how.grace_seconds.or(own).unwrap_or(call.agent.settings.grace_seconds).into());
    call.agent.cancel(call.caller.clone(), id.clone(), grace, checked_reason(how.reason)?).await?;
    let (snapshot, found) = call.agent.job(&id).await?;
    let status = if found.entry.end().is_some() { StatusCode::OK } else { StatusCode::ACCEPTED };
    Ok((status, Json(view::job_for(&call.caller, &snapshot, &found))))
}

/// Change, hold or unhold a job, an array or a member
///
/// The caller's limits apply.
#[utoipa::path(patch, path = "/v1/jobs/{id}", tag = "jobs", params(("id" = AllocationId, Path)), request_body = JobChange, responses((status = 200, description = "Changed", body = Job)))]
pub(super) async fn update(call: Call, Named(id): Named, Body(body): Body<JobChange>) -> Result<Json<Job>, Refusal> {
    check_seconds("time_limit_seconds", body.time_limit_seconds).and(check_priority(body.priority))?;
    let change = model::JobChange {
        time_limit: body.time_limit_seconds.map(Duration::from_secs),
        priority: body.priority,
        may_raise_priority: true,
        max_running: body.max_running.map(|most| (most > 0).then_some(most)),
        is_held: body.held,
        not_before: body.begin,
    };
    call.agent.update_job(call.caller.clone(), &id, change).await?;
    as_it_stands(&call, &id).await
}

/// Queue a running or ended job again
///
/// It keeps its id and its number. What never started because of it waits again. What waits already is left alone, and
/// a job that was cancelled is refused.
#[utoipa::path(post, path = "/v1/jobs/{id}/requeue", tag = "jobs", params(("id" = AllocationId, Path)), request_body = Requeue, responses((status = 200, description = "Queued, or ending so as to be queued", body = Job)))]
pub(super) async fn requeue(call: Call, Named(id): Named, Body(how): Body<Requeue>) -> Result<Json<Job>, Refusal> {
    let scope = if how.failed { RequeueScope::Failed } else { RequeueScope::All };
    call.agent.requeue(call.caller.clone(), &id, scope, how.hold).await?;
    as_it_stands(&call, &id).await
}

/// Signal a running job, or each running member of an array
///
/// A repeat sends the signal again.
#[utoipa::path(post, path = "/v1/jobs/{id}/signal", tag = "jobs", params(("id" = AllocationId, Path)), request_body = JobSignal, responses((status = 200, description = "Sent", body = Job)))]
pub(super) async fn signal_job(
    call: Call,
    Named(id): Named,
    Body(body): Body<JobSignal>,
) -> Result<Json<Job>, Refusal> {
    call.agent.signal_job(call.caller.clone(), &id, body.signal, body.to).await?;
    as_it_stands(&call, &id).await
}

async fn as_it_stands(call: &Call, id: &AllocationId) -> Result<Json<Job>, Refusal> {
    let (snapshot, found) = call.agent.job(id).await?;
    Ok(Json(view::job_for(&call.caller, &snapshot, &found)))
}

/// A job's launch as it was sent
///
/// Only its owner and admins may read it.
#[utoipa::path(get, path = "/v1/jobs/{id}/launch", tag = "jobs", params(("id" = AllocationId, Path)), responses((status = 200, description = "With its environment", body = Launch)))]
pub(super) async fn job_launch(call: Call, Named(id): Named) -> Result<Json<Launch>, Refusal> {
    Ok(Json(call.agent.job_launch(&call.caller, &id).await?))
}

fn selection(filter: JobFilter, caller: &Caller) -> Result<Selection, Refusal> {
    let JobFilter {
        state,
        ended,
        failed,
        owner,
        mine,
        name,
        id_prefix,
        search,
        label,
        since,
        newest_first,
        limit,
        after,
        brief: _,
    } = filter;
    let phase = state.map(|state| match state {
        State::Queued => Phase::Queued,
        State::Active => Phase::Active,
        State::Releasing => Phase::Releasing,
        State::Released => Phase::Released,
    });
    let (own, labels) = (mine.then(|| caller.owner.key()), checked_labels(&label)?);
    let limit = checked_limit(limit)?.unwrap_or(DEFAULT_LIMIT);
    let search = SearchWords::new(&search.unwrap_or_default());
    Ok(Selection {
        phase,
        ended,
        failed,
        owner,
        own,
        name,
        id_prefix,
        search,
        labels,
        since,
        newest_first,
        limit,
        after,
    })
}

/// A long page takes milliseconds, which the thread that speaks HTTP does not have. `Json` would write it more slowly.
async fn describe(
    caller: Caller,
    (snapshot, (found, next)): (Arc<Snapshot>, (Vec<Found>, Option<u64>)),
    is_brief: bool,
) -> Response {
    blocking(move || {
        if found.len() > DEFAULT_LIMIT && found.iter().any(|one| one.entry.end().is_none()) {
            snapshot.forecast().prepare_for_list(&snapshot.node);
        }
        let json = if is_brief {
            let jobs = found.iter().map(|one| view::brief_job_for(&caller, &snapshot, one)).collect();
            serde_json::to_vec(&view::BriefJobs { jobs, next })
        } else {
            let jobs = found.iter().map(|one| view::job_for(&caller, &snapshot, one)).collect();
            serde_json::to_vec(&Jobs { jobs, next })
        };
        let next = AppendHeaders(next.map(|number| (NEXT_PAGE, number)));
        ([(CONTENT_TYPE, "application/json")], next, json.expect("a page serialises")).into_response()
    })
    .await
}
