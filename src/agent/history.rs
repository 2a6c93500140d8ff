//! Who has had which GPU lately: what the store has summed, and what running allocations have held since.

use super::{Agent, blocking, unavailable};
use crate::model::{GpuId, History, Record, Refusal};

impl Agent {
    /// Fills in an empty history.
    pub(crate) async fn history(&self, mut history: History) -> Result<History, Refusal> {
        // The snapshot comes first: what that has released, the store has by then.
        let (agent, snapshot) = (self.clone(), self.snapshot());
        let read = move || {
            let holding = snapshot.node.holding().filter(|record| !record.gpus().is_empty());
            agent.archive.open()?.add_to_history(&mut history, holding).map(|()| history)
        };
        blocking(read).await.map_err(unavailable)
    }

    /// The last `most` released allocations that had a GPU after `since`, which is in microseconds.
    pub(crate) async fn last_holders(&self, gpu: GpuId, since: i64, most: usize) -> Result<Vec<Record>, Refusal> {
        let agent = self.clone();
        blocking(move || agent.archive.open()?.last_holders(&gpu, since, most)).await.map_err(unavailable)
    }
}
