//! The processes on the GPUs: strays, and shares that are overrun.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::Ledger;
use crate::model::{AllocationId, Card, GpuId, GpuUser, Now, ReleaseReason};

/// A short peak is forgiven.
const READINGS_OVER_SHARE: u32 = 3;

impl Ledger {
    pub(crate) fn users(&self, card: &Card) -> &[GpuUser] {
        self.users.get(&card.gpu.id).map_or(&[], Vec::as_slice)
    }

    /// A process that computes on the card, and is in none of the card's allocations.
    pub(super) fn stray(&self, card: &Card) -> Option<&GpuUser> {
        let holds = |user: &GpuUser| self.holders(card).any(|(id, _)| user.allocation.as_ref() == Some(id));
        self.users(card).iter().find(|user| !user.only_draws && !holds(user))
    }

    /// Replaces what is known of these GPUs' processes.
    pub(crate) fn observe_users(&mut self, mut seen: BTreeMap<GpuId, Vec<GpuUser>>) {
        // Those are there for logins to use.
        for card in self.desktop_adapters() {
            seen.entry(card.gpu.id.clone()).and_modify(|users| users.retain(|user| user.allocation.is_some()));
        }
        Arc::make_mut(&mut self.users).extend(seen);
        self.drop_users_of_released();
    }

    /// A reading can be older than a release, which has proved those processes gone.
    pub(super) fn drop_users_of_released(&mut self) {
        let records = &self.book.records;
        let live = |user: &GpuUser| {
            user.allocation.as_ref().is_none_or(|id| records.get(id).is_some_and(|record| record.holds()))
        };
        Arc::make_mut(&mut self.users).retain(|_, users| {
            users.retain(live);
            !users.is_empty()
        });
    }

    /// Ends the allocations that stay over their share. Call it once for each round of readings.
    pub(crate) fn police_shares(&mut self, now: Now) {
        let mut over = BTreeMap::new();
        for card in &self.stock.cards {
            let mut used: BTreeMap<&AllocationId, u64> = BTreeMap::new();
            for (id, mib) in self.users(card).iter().filter_map(|user| user.allocation.as_ref().zip(user.memory_mib)) {
                *used.entry(id).or_default() += mib;
            }
            for (id, mib) in used {
                if self.record(id).and_then(|record| record.request.share_mib).is_some_and(|share| mib > share) {
                    over.insert(id.clone(), self.over_share.get(id).map_or(1, |readings| readings + 1));
                }
            }
        }
        for (id, _) in over.iter().filter(|(_, readings)| **readings >= READINGS_OVER_SHARE) {
            self.release(id, ReleaseReason::OverShare, Some(self.terms.grace), now);
        }
        self.over_share = Arc::new(over);
    }
}
