//! Launching, and logs.

use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use axum::extract::rejection::PathRejection;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde::Deserialize;
use utoipa::IntoParams;

use super::allocations::{Answer, answer};
use crate::agent::{Agent, blocking};
use crate::api::extract::{Body, Call, Query, Segment, invalid};
use crate::model::{Code, Refusal};
use crate::process::launch::log;
use crate::wire::{Allocation, AllocationId, Launch, Stream};

const CHUNK_BYTES: usize = 64 << 10;
const FOLLOW_PAUSE: Duration = Duration::from_millis(100);

/// Start one command inside
///
/// It outlives the agent, and never runs twice. The allocation is released when it and its children have ended.
/// A command that cannot be started is `invalid_request`, and leaves the allocation as it was.
#[utoipa::path(put, path = "/v1/allocations/{id}/launch", tag = "launching", params(("id" = AllocationId, Path)), request_body = Launch, responses(
    (status = 201, description = "Started", body = Allocation),
    (status = 200, description = "The same launch again", body = Allocation),
))]
pub(super) async fn launch(call: Call, Segment(id): Segment<AllocationId>, Body(launch): Body<Launch>) -> Answer {
    let made = call.agent.launch(call.caller.clone(), id, launch).await?;
    answer(&call, if made.is_new { StatusCode::CREATED } else { StatusCode::OK }, &made.record)
}

/// The launch as it was sent
///
/// Only its owner and admins may read it.
#[utoipa::path(get, path = "/v1/allocations/{id}/launch", tag = "launching", params(("id" = AllocationId, Path)), responses((status = 200, description = "With its environment", body = Launch)))]
pub(super) async fn sent_launch(call: Call, Segment(id): Segment<AllocationId>) -> Result<axum::Json<Launch>, Refusal> {
    Ok(axum::Json(call.agent.sent_launch(&call.caller, &id).await?))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(super) struct Reading {
    /// The first byte to send.
    #[serde(default)]
    offset: u64,
    /// Keeps sending until the allocation is released.
    #[serde(default)]
    follow: bool,
}

/// A launched command's output
#[utoipa::path(get, path = "/v1/allocations/{id}/logs/{stream}", tag = "launching", params(("id" = AllocationId, Path), ("stream" = Stream, Path), Reading), responses((status = 200, description = "The bytes as they were written", body = String)))]
pub(super) async fn logs(
    call: Call,
    path: Result<axum::extract::Path<(AllocationId, String)>, PathRejection>,
    Query(reading): Query<Reading>,
) -> Result<Response, Refusal> {
    let (id, stream) = path.map_err(invalid)?.0;
    let stream =
        serde_json::from_value(stream.into()).map_err(|_| Code::NotFound.because("the logs are stdout and stderr"))?;
    let file = log(&call.agent.launch_folder(&call.caller, &id).await?, stream);
    let tail = Tail { agent: call.agent, id, file, reading };
    let body = axum::body::Body::from_stream(futures_util::stream::try_unfold(tail, Tail::next));
    Ok(([(header::CONTENT_TYPE, "text/plain; charset=utf-8"), (header::X_CONTENT_TYPE_OPTIONS, "nosniff")], body)
        .into_response())
}

struct Tail {
    agent: Agent,
    id: AllocationId,
    file: PathBuf,
    reading: Reading,
}

impl Tail {
    async fn next(mut self) -> io::Result<Option<(Vec<u8>, Self)>> {
        loop {
            // Asked before reading, so that the last read comes after the last write.
            let may_grow =
                self.reading.follow && self.agent.snapshot().node.record(&self.id).is_some_and(|record| record.holds());
            let (file, offset) = (self.file.clone(), self.reading.offset);
            let chunk = blocking(move || read_chunk(&file, offset)).await?;
            if !chunk.is_empty() {
                self.reading.offset += chunk.len() as u64;
                return Ok(Some((chunk, self)));
            }
            if !may_grow {
                return Ok(None);
            }
            tokio::time::sleep(FOLLOW_PAUSE).await;
        }
    }
}

fn read_chunk(path: &Path, offset: u64) -> io::Result<Vec<u8>> {
    let file = match std::fs::File::open(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        opened => opened?,
    };
    let mut chunk = vec![0; file.metadata()?.len().saturating_sub(offset).min(CHUNK_BYTES as u64) as usize];
    file.read_exact_at(&mut chunk, offset)?;
    Ok(chunk)
}
