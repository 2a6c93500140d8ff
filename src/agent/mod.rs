//! The one owner of state, and the handle that others reach it by.
//!
//! One thread, the [`Core`], feeds events to the ledger and carries out the effects. Readers get a
//! [`Snapshot`] and never wait for it. Whatever can be slow runs on another thread, which hands its
//! result back as one more job.

mod attach;
mod core;
mod escaped;
mod events;
mod grant;
mod inspect;
mod join;
mod launch;
mod mirror;
mod monitor;
mod persist;
mod reconcile;
mod release;
mod shutdown;
mod start;
mod usage;
mod watches;

use std::sync::{Arc, mpsc};
use std::time::Duration;

use tokio::sync::{oneshot, watch};

use self::core::{Core, Job, Reply};
use crate::config::{Config, Users};
use crate::fence::{self, Fence};
use crate::gpu::{self, Hardware};
pub(crate) use crate::ledger::Caller;
use crate::ledger::Ledger;
use crate::model::{
    AllocationId, Card, Code, Cordon, DeviceNumber, Inventory, Now, Phase, Readings, Record, Refusal, Warning,
};
use crate::store::Archive;
pub(crate) use events::{Change, Drift};
pub(crate) use mirror::Mirror;
pub(crate) use start::{Starting, make_state_folder, teardown};

/// The state at one moment.
#[derive(Clone)]
pub(crate) struct Snapshot {
    pub ledger: Ledger,
    pub inventory: Arc<Inventory>,
    pub readings: Arc<Readings>,
    pub warnings: Vec<Warning>,
    /// Since the start.
    pub repairs: u64,
    /// That of the last event.
    pub revision: u64,
}

/// What all of the agent's threads have in common.
pub(crate) struct Shared {
    /// As they were at the start.
    pub settings: Config,
    pub node_name: String,
    pub fence: Fence,
    hardware: Hardware,
    archive: Archive,
    events: events::Log,
    snapshots: watch::Sender<Arc<Snapshot>>,
    jobs: mpsc::Sender<Job>,
    runtime: tokio::runtime::Handle,
}

/// The outcome of a request that is safe to repeat.
pub(crate) struct Made {
    pub record: Arc<Record>,
    pub is_new: bool,
}

#[derive(Clone)]
pub(crate) struct Agent(Arc<Shared>);

impl std::ops::Deref for Agent {
    type Target = Shared;

    fn deref(&self) -> &Shared {
        &self.0
    }
}

impl Agent {
    pub(crate) fn snapshot(&self) -> Arc<Snapshot> {
        self.snapshots.borrow().clone()
    }

    pub(crate) fn subscribe(&self) -> watch::Receiver<Arc<Snapshot>> {
        self.snapshots.subscribe()
    }

    /// A record as callers may see it, live or released.
    pub(crate) async fn record(&self, id: &AllocationId) -> Result<Arc<Record>, Refusal> {
        match self.snapshot().ledger.record(id) {
            Some(record) if record.is_public() => Ok(record.clone()),
            Some(_) => Err(unknown(id)),
            // The ledger forgets a record only after the store has it.
            None => {
                let (agent, wanted) = (self.clone(), id.clone());
                blocking(move || agent.archive.record(&wanted))
                    .await
                    .map_err(unavailable)?
                    .map(Arc::new)
                    .ok_or_else(|| unknown(id))
            }
        }
    }

    /// The newest released records that `wanted` accepts.
    pub(crate) async fn released(
        &self,
        wanted: impl Fn(&Record) -> bool + Send + 'static,
        most: usize,
    ) -> Result<Vec<Record>, Refusal> {
        let agent = self.clone();
        blocking(move || agent.archive.newest(wanted, most)).await.map_err(unavailable)
    }

    /// The record once it has got as far as `phase`, or as it stands after `patience`.
    pub(crate) async fn wait(
        &self,
        id: &AllocationId,
        phase: Phase,
        patience: Duration,
    ) -> Result<Arc<Record>, Refusal> {
        let mut snapshots = self.subscribe();
        let reached =
            snapshots.wait_for(|snapshot| snapshot.ledger.record(id).is_none_or(|record| record.phase >= phase));
        drop(tokio::time::timeout(patience, reached).await);
        self.record(id).await
    }

    pub(crate) async fn renew(&self, caller: Caller, id: AllocationId) -> Result<Arc<Record>, Refusal> {
        self.ask_about(id, move |core, id, reply| {
            let renewed =
                core.managed(&caller, id).and_then(|_| core.ledger.renew(id, now())).and_then(|()| core.record(id));
            core.answer(reply, renewed);
        })
        .await
    }

    /// Cordons a GPU, or with `None` clears it. Returns it with its index, even if that has made it go.
    pub(crate) async fn cordon(
        &self,
        caller: &Caller,
        gpu: &str,
        cordon: Option<Cordon>,
    ) -> Result<(usize, Card), Refusal> {
        caller.may_administer("cordon or uncordon")?;
        let name = gpu_name(gpu);
        self.ask(move |core, reply| {
            let outcome = core.ledger.resolve(&name).map(|index| {
                let before = core.ledger.stock().cards[index].clone();
                tracing::info!(gpu = %before.gpu.id, ?cordon, "cordon changed");
                match cordon {
                    Some(cordon) => core.ledger.cordon(index, cordon),
                    None => core.ledger.uncordon(index),
                }
                let after = core.ledger.stock().cards.iter().find(|card| card.gpu.id == before.gpu.id);
                (index, after.cloned().unwrap_or(before))
            });
            core.answer(reply, outcome);
        })
        .await
    }

    pub(crate) async fn cordon_node(&self, caller: &Caller, cordon: Option<Cordon>) -> Result<(), Refusal> {
        caller.may_administer("cordon or uncordon")?;
        self.ask(move |core, reply| {
            tracing::info!(?cordon, "the node's cordon changed");
            core.ledger.cordon_node(cordon);
            core.answer(reply, Ok(()));
        })
        .await
    }

    /// For each GPU node and shared device: whether it should open, and whether that is so.
    pub(crate) async fn verify(
        &self,
        caller: &Caller,
        id: &AllocationId,
    ) -> Result<Vec<(DeviceNumber, bool, bool)>, Refusal> {
        let (record, inventory) = (self.record(id).await?, self.snapshot().inventory.clone());
        caller.may_manage(&record)?;
        let fenced = matches!(record.phase, Phase::Active | Phase::Releasing);
        let cgroup = record.cgroup.clone().filter(|_| fenced).ok_or_else(|| wrong_state(&record, "verified"))?;
        blocking(move || {
            let policy = record.policy(&inventory.classes);
            let devices = Vec::from_iter(&(&inventory.classes.gpu_nodes | &inventory.shared_devices) | &policy.granted);
            let as_expected = fence::verify(&cgroup, &policy, &devices).map_err(|error| {
                match error.downcast_ref::<fence::NoDeviceNode>() {
                    Some(cause) => Code::Unsatisfiable.because(cause.to_string()),
                    None => failed(error),
                }
            })?;
            Ok(devices.iter().zip(as_expected).map(|(device, fine)| (*device, policy.allows(*device), fine)).collect())
        })
        .await
    }

    pub(crate) fn set_users(&self, users: &Users) {
        let quota = start::quota(users);
        self.tell(move |core| core.ledger.set_quota(quota));
    }

    /// Returns once the owner has shown that it still takes jobs.
    pub(crate) async fn ping(&self) {
        let _ = self.ask(|core, reply| core.answer(reply, Ok(()))).await;
    }

    fn tell(&self, job: impl FnOnce(&mut Core) + Send + 'static) {
        self.jobs.send(Box::new(job)).expect("the owner runs as long as the process");
    }

    async fn ask<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut Core, Reply<T>) + Send + 'static,
    ) -> Result<T, Refusal> {
        let (reply, answer) = oneshot::channel();
        self.tell(move |core| job(core, reply));
        answer.await.unwrap_or_else(|_| Err(Code::Internal.because("the agent dropped the request")))
    }

    /// Like `ask`, but only once no slow step on that allocation is under way.
    async fn ask_about<T: Send + 'static>(
        &self,
        id: AllocationId,
        job: impl FnOnce(&mut Core, &AllocationId, Reply<T>) + Send + 'static,
    ) -> Result<T, Refusal> {
        self.ask(move |core, reply| core.when_idle(&id.clone(), Box::new(move |core| job(core, &id, reply)))).await
    }
}

/// A GPU's name with a `/dev` path turned into its number, which the ledger can resolve.
pub(crate) fn gpu_name(name: &str) -> String {
    let device = name.starts_with("/dev/").then(|| gpu::device_at(name.as_ref())).flatten();
    device.map_or_else(|| name.to_owned(), |device| device.to_string())
}

fn now() -> Now {
    let uptime = nix::time::clock_gettime(nix::time::ClockId::CLOCK_BOOTTIME).expect("Linux has this clock");
    Now { wall: jiff::Timestamp::now(), uptime: uptime.into() }
}

pub(crate) async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(work).await {
        Ok(value) => value,
        // A panic has ended the process already, so the runtime is shutting down.
        Err(_) => std::future::pending().await,
    }
}

fn unknown(id: &AllocationId) -> Refusal {
    Code::NotFound.because(format!("there is no allocation {id}"))
}

fn wrong_state(record: &Record, what: &str) -> Refusal {
    let phase = format!("{:?}", record.phase).to_lowercase();
    Code::WrongState.because(format!("the allocation {} is {phase}, and cannot be {what}", record.id))
}

fn failed(error: anyhow::Error) -> Refusal {
    Code::EnforcementFailed.because(format!("{error:#}"))
}

fn unavailable(error: anyhow::Error) -> Refusal {
    Code::StoreUnavailable.because(format!("the store is unavailable: {error:#}"))
}
