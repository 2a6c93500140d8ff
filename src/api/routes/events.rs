//! Server-sent events.

use std::convert::Infallible;
use std::sync::Arc;

use axum::http::HeaderMap;
use axum::response::IntoResponse;
use axum::response::sse::{self, KeepAlive, Sse};
use futures_util::{StreamExt, stream};
use tokio::sync::watch;

use crate::agent::{Agent, Change, Snapshot};
use crate::api::extract::Call;
use crate::api::view;
use crate::wire::{Drift, Event, Reset};

/// The most that one reader holds in memory.
const BATCH: usize = 16;

/// Follow changes
///
/// The events are `allocation`, `gpu`, `node` and `drift`, with the changed object as data (see the
/// schema `Event`). An event's id is a revision, so a reader can list first and go on from the list's
/// `revision`. `reset` means that events were missed, after a gap or a restart: list everything again.
#[utoipa::path(get, path = "/v1/events", tag = "events",
    params(("Last-Event-ID" = Option<String>, Header, description = "Go on after this revision. Without it, from now.")),
    responses((status = 200, description = "A stream without end", body = String, content_type = "text/event-stream")))]
pub(super) async fn events(call: Call, headers: HeaderMap) -> impl IntoResponse {
    let snapshots = call.agent.subscribe();
    let resumed =
        headers.get("last-event-id").map(|id| id.to_str().ok().and_then(|id| id.parse().ok()).unwrap_or(u64::MAX));
    let seen = resumed.unwrap_or_else(|| snapshots.borrow().revision);
    let batches = stream::unfold(Reader { agent: call.agent, snapshots, seen }, Reader::next);
    let events = Sse::new(batches.flat_map(stream::iter).map(Ok::<_, Infallible>)).keep_alive(KeepAlive::default());
    // nginx would otherwise keep the events back until its buffer is full.
    ([("x-accel-buffering", "no")], events)
}

struct Reader {
    agent: Agent,
    snapshots: watch::Receiver<Arc<Snapshot>>,
    seen: u64,
}

impl Reader {
    async fn next(mut self) -> Option<(Vec<sse::Event>, Self)> {
        let seen = self.seen;
        let snapshot = self.snapshots.wait_for(|snapshot| snapshot.revision != seen).await.ok()?.clone();
        let Some(events) = self.agent.events_after(seen, &snapshot, BATCH) else {
            self.seen = snapshot.revision;
            return Some((vec![encode(self.seen, &Event::Reset(Reset { revision: self.seen }))], self));
        };
        self.seen += events.len() as u64;
        let encoded = events.iter().map(|event| encode(event.revision, &self.describe(&event.change, &snapshot)));
        Some((encoded.collect(), self))
    }

    fn describe(&self, change: &Change, snapshot: &Snapshot) -> Event {
        let node = || Event::Node(view::node(&self.agent, snapshot).into());
        match change {
            Change::Allocation(record) => Event::Allocation(view::allocation(snapshot, record).into()),
            Change::Gpu(id) => {
                // One that has gone since shows in the node's capacity.
                let found = snapshot.node.inventory().gpus.iter().enumerate().find(|(_, known)| known.gpu.id == *id);
                found.map_or_else(node, |(index, known)| Event::Gpu(view::gpu(snapshot, index, known).into()))
            }
            Change::Node => node(),
            Change::Repair(repair) => Event::Drift(Drift {
                kind: repair.kind.into(),
                allocation: repair.allocation.clone(),
                cgroup: repair.cgroup.to_string_lossy().into_owned(),
            }),
        }
    }
}

fn encode(revision: u64, event: &Event) -> sse::Event {
    let tagged = serde_json::to_value(event).expect("the wire types serialise");
    sse::Event::default()
        .id(revision.to_string())
        .event(tagged["event"].as_str().unwrap_or_default())
        .data(tagged["data"].to_string())
}
