//! A bound on open connections, under which nobody can crowd out anybody else.
//!
//! Each caller has a pool, and all who have not shown credentials share one. When a pool is full its
//! own oldest connection is closed, so a newcomer always gets in.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use tokio::sync::Notify;

use crate::model::{Owner, OwnerKey};

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) enum Pool {
    Anonymous,
    Local(u32),
    Client(OwnerKey),
}

pub(super) struct Connections {
    pools: Mutex<HashMap<Pool, BTreeMap<u64, Arc<Notify>>>>,
    serial: AtomicU64,
    /// The process's limit on descriptors.
    descriptors: usize,
}

impl Connections {
    pub(super) fn new(descriptors: usize) -> Arc<Self> {
        Arc::new(Self { pools: Mutex::default(), serial: AtomicU64::new(0), descriptors })
    }

    pub(super) fn admit(self: &Arc<Self>, pool: Pool) -> Arc<Slot> {
        let slot = Slot {
            all: self.clone(),
            pool: Mutex::new(pool.clone()),
            serial: self.serial.fetch_add(1, Ordering::Relaxed),
            closed: Arc::default(),
        };
        self.enter(pool, &slot);
        Arc::new(slot)
    }

    fn enter(&self, pool: Pool, slot: &Slot) {
        let most = match pool {
            // Enough to wait on each allocation that the caller can have.
            Pool::Local(0) | Pool::Client(_) => 4608,
            Pool::Local(_) | Pool::Anonymous => 512,
        };
        let mut pools = self.pools.lock().expect("no panic is survived");
        let slots = pools.entry(pool).or_default();
        if slots.len() >= most.min(self.descriptors / 4)
            && let Some((_, oldest)) = slots.pop_first()
        {
            oldest.notify_one();
        }
        slots.insert(slot.serial, slot.closed.clone());
    }

    fn leave(&self, pool: &Pool, serial: u64) {
        let mut pools = self.pools.lock().expect("no panic is survived");
        if pools.get_mut(pool).is_some_and(|slots| slots.remove(&serial).is_some() && slots.is_empty()) {
            pools.remove(pool);
        }
    }
}

/// One connection's place in a pool.
pub(super) struct Slot {
    all: Arc<Connections>,
    pool: Mutex<Pool>,
    serial: u64,
    closed: Arc<Notify>,
}

impl Slot {
    /// Moves a connection out of the shared pool once it has shown who it is.
    pub(super) fn claim(&self, owner: &Owner) {
        let mut pool = self.pool.lock().expect("no panic is survived");
        if *pool == Pool::Anonymous && *owner != Owner::Anonymous {
            self.all.leave(&pool, self.serial);
            *pool = Pool::Client(owner.key());
            self.all.enter(pool.clone(), self);
        }
    }

    pub(super) async fn evicted(&self) {
        self.closed.notified().await;
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.all.leave(&self.pool.lock().expect("no panic is survived"), self.serial);
    }
}
