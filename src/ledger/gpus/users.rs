//! The processes on the GPUs: strays, and shares that are overrun.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::ledger::{Ledger, NodeState};
use crate::model::{AllocationId, GpuId, GpuUser, KnownGpu, ReleaseReason};

/// A short peak is forgiven.
const ROUNDS_OVER_SHARE: u32 = 3;

impl NodeState {
    pub(crate) fn users(&self, known: &KnownGpu) -> &[GpuUser] {
        self.users.get(&known.gpu.id).map_or(&[], Vec::as_slice)
    }

    /// A process that computes on the GPU, and is in none of the GPU's allocations.
    pub(super) fn stray(&self, known: &KnownGpu) -> Option<&GpuUser> {
        let holds = |user: &GpuUser| self.holders(known).any(|(id, _)| user.allocation.as_ref() == Some(id));
        self.users(known).iter().find(|user| !user.only_draws && !holds(user))
    }

    /// Replaces what is known of these GPUs' processes.
    pub(super) fn set_users(&mut self, mut seen: BTreeMap<GpuId, Vec<GpuUser>>) {
        // Those are there for logins to use.
        for known in self.desktop_adapters() {
            seen.entry(known.gpu.id.clone()).and_modify(|users| users.retain(|user| user.allocation.is_some()));
        }
        let users = Arc::make_mut(&mut self.users);
        users.extend(seen);
        users.retain(|_, users| !users.is_empty());
    }

    /// Removing its cgroup has proved those processes gone.
    pub(super) fn forget_users_of(&mut self, id: &AllocationId) {
        for users in Arc::make_mut(&mut self.users).values_mut() {
            users.retain(|user| user.allocation.as_ref() != Some(id));
        }
    }
}

impl Ledger {
    /// Ends the allocations that stay over their share. Call it once for each round.
    pub(super) fn police_shares(&mut self) {
        let mut over = BTreeMap::new();
        for users in self.node.users.values() {
            let mut used: BTreeMap<&AllocationId, u64> = BTreeMap::new();
            for (id, mib) in users.iter().filter_map(|user| user.allocation.as_ref().zip(user.memory_mib)) {
                *used.entry(id).or_default() += mib;
            }
            for (id, mib) in used {
                let share =
                    self.node.record(id).filter(|record| record.is_fenced()).and_then(|it| it.request.share_mib);
                if share.is_some_and(|share| mib > share) {
                    over.insert(id.clone(), self.polling.over_share.get(id).map_or(1, |rounds| rounds + 1));
                }
            }
        }
        for (id, _) in over.iter().filter(|(_, rounds)| **rounds >= ROUNDS_OVER_SHARE) {
            self.begin_release(id, ReleaseReason::OverShare, Some(self.node.settings.grace));
        }
        self.polling.over_share = over;
    }
}
