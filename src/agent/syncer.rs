//! Syncing the store, beside the ledger. One sync serves all who have asked for one meanwhile.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::mpsc;

use super::{Agent, blocking, cause};
use crate::ledger::{Event, Waiter};
use crate::store::{self, Numbers};

/// A disk that takes longer counts as failing.
const DEADLINE: Duration = Duration::from_secs(20);

pub(super) struct Syncer(mpsc::UnboundedSender<Vec<Waiter>>);

impl Syncer {
    pub(super) fn new(agent: &Agent, numbers: Arc<Numbers>) -> Self {
        let (sender, requests) = mpsc::unbounded_channel();
        agent.runtime.spawn(run(agent.clone(), numbers, requests));
        Self(sender)
    }

    pub(super) fn start(&self, waiters: Vec<Waiter>) {
        // It fails only while the runtime shuts down.
        let _ = self.0.send(waiters);
    }
}

async fn run(agent: Agent, numbers: Arc<Numbers>, mut requests: mpsc::UnboundedReceiver<Vec<Waiter>>) {
    let mut asked = Vec::new();
    while requests.recv_many(&mut asked, usize::MAX).await > 0 {
        let (state_dir, numbers) = (agent.settings.state_dir(), numbers.clone());
        let sync = move || numbers.sync().and_then(|()| store::sync(&state_dir));
        let result = match tokio::time::timeout(DEADLINE, blocking(sync)).await {
            Ok(synced) => synced.map_err(cause),
            Err(_) => {
                Err(format!("cannot sync the store: the disk has not answered in {} seconds", DEADLINE.as_secs()))
            }
        };
        agent.send(Event::Synced(asked.drain(..).flatten().collect(), result));
    }
}
