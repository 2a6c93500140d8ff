//! The list of allocations, written piece by piece from records that all its readers share.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::{Arc, Weak};

use axum::body::Body;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use tokio::sync::Mutex;

use super::background::Background;
use super::view;
use crate::agent::{Agent, Snapshot};
use crate::model::{AllocationId, Record, Refusal};

/// A piece ends with the record that takes it past this size.
const PIECE_BYTES: usize = 16 << 10;
/// A piece also ends after this many records, so that a filter which accepts few holds up no other reader.
const PIECE_RECORDS: usize = 4096;
const MAX_RELEASED_LISTED: usize = 1000;

static WRITERS: Background = Background::new(1);

/// Answers with the records that are not released and that `fits` accepts, in order of arrival.
pub(super) fn live(snapshot: Arc<Snapshot>, fits: impl Fn(&Record) -> bool + Send + 'static) -> Response {
    let mut last_serial = 0;
    respond(snapshot, move |snapshot, list| {
        for (count, record) in snapshot.node.records_in_order_after(last_serial).enumerate() {
            // Records that were restored from cgroups can share a serial, and must go into one piece.
            if (list.is_full() || count >= PIECE_RECORDS) && record.serial != last_serial {
                return Progress::More;
            }
            last_serial = record.serial;
            if record.is_public() && fits(record) {
                list.push(snapshot, record);
            }
        }
        Progress::Done
    })
}

/// The released records that readers hold at the moment. They come from the store, and each is kept only once.
#[derive(Default)]
pub(super) struct Released(Arc<Mutex<HashMap<AllocationId, Weak<Record>>>>);

impl Released {
    /// Answers with the newest released records that `fits` accepts, in order of release.
    pub(super) async fn list(
        &self,
        agent: Agent,
        fits: impl Fn(&Record) -> bool + Send + 'static,
    ) -> Result<Response, Refusal> {
        // One reader at a time reads the store, and keeps the lock until it has, even if it hangs up.
        let mut in_use = self.0.clone().lock_owned().await;
        in_use.retain(|_, record| record.strong_count() > 0);
        let snapshot = agent.snapshot();
        // Each record is swapped for the shared one as it is read, so that no reader has a whole list of its own.
        let select = move |record: Record| fits(&record).then(|| share(&mut in_use, record));
        let mut newest_first = agent.released(select, MAX_RELEASED_LISTED).await?;
        Ok(respond(snapshot, move |snapshot, list| {
            while !list.is_full() {
                let Some(record) = newest_first.pop() else { return Progress::Done };
                list.push(snapshot, &record);
            }
            Progress::More
        }))
    }
}

fn share(in_use: &mut HashMap<AllocationId, Weak<Record>>, record: Record) -> Arc<Record> {
    in_use.get(&record.id).and_then(Weak::upgrade).filter(|shared| **shared == record).unwrap_or_else(|| {
        let record = Arc::new(record);
        in_use.insert(record.id.clone(), Arc::downgrade(&record));
        record
    })
}

enum Progress {
    More,
    Done,
}

/// The JSON of a [`crate::wire::Allocations`] that has not been sent yet.
struct ListText {
    bytes: Vec<u8>,
    has_items: bool,
}

impl ListText {
    fn push(&mut self, snapshot: &Snapshot, record: &Record) {
        if std::mem::replace(&mut self.has_items, true) {
            self.bytes.push(b',');
        }
        serde_json::to_writer(&mut self.bytes, &view::allocation(snapshot, record)).expect("the wire types serialise");
    }

    fn is_full(&self) -> bool {
        self.bytes.len() >= PIECE_BYTES
    }

    /// A copy has no spare capacity, which counts while hundreds of pieces wait for their readers.
    fn take_piece(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.bytes).as_slice().to_vec()
    }
}

/// `fill` is called for each piece, and only when the connection has room for it.
fn respond(
    snapshot: Arc<Snapshot>,
    fill: impl FnMut(&Snapshot, &mut ListText) -> Progress + Send + 'static,
) -> Response {
    let list = ListText { bytes: br#"{"allocations":["#.to_vec(), has_items: false };
    let pieces = futures_util::stream::unfold(Some((snapshot, list, fill)), |unfinished| async {
        let (snapshot, mut list, mut fill) = unfinished?;
        let write_piece = move || match fill(&snapshot, &mut list) {
            Progress::More => (Ok::<_, Infallible>(list.take_piece()), Some((snapshot, list, fill))),
            Progress::Done => {
                list.bytes.extend(format!(r#"],"revision":{}}}"#, snapshot.revision).bytes());
                (Ok(list.take_piece()), None)
            }
        };
        Some(WRITERS.run(write_piece).await)
    });
    ([(header::CONTENT_TYPE, "application/json")], Body::from_stream(pieces)).into_response()
}
