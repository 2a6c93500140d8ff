//! An allocation's way from preparing to released.

use std::time::Duration;

use super::Ledger;
use crate::model::{
    AllocationId, Cgroup, Code, Kill, Launched, Member, Now, Phase, Pinned, Record, Refusal, ReleaseReason,
};

impl Ledger {
    pub(crate) fn tie(&mut self, id: &AllocationId, process: Pinned) {
        self.book.update(id, |record| record.tie = Some(process));
    }

    /// Names the cgroup that is about to be made, and the processes that are about to join it.
    pub(crate) fn intend(&mut self, id: &AllocationId, cgroup: Cgroup, members: Vec<Member>) {
        self.book.update(id, |record| (record.cgroup, record.members) = (Some(cgroup), members));
    }

    /// Its fence is in the kernel and its processes are inside.
    pub(crate) fn activate(&mut self, id: &AllocationId, now: Now) {
        self.book.update(id, |record| {
            record.phase = Phase::Active;
            record.granted_at = Some(now);
            record.had_processes = !record.members.is_empty();
        });
    }

    /// Takes back a grant of which nothing is left in the kernel. One that waited keeps its place.
    pub(crate) fn undo(&mut self, id: &AllocationId) {
        if self.record(id).is_some_and(|record| record.waited) {
            self.book.update(id, |record| {
                (record.phase, record.cgroup, record.granted_at) = (Phase::Queued, None, None);
                record.had_processes = false;
                record.gpus.clear();
            });
        } else {
            self.withdraw(id);
        }
    }

    /// Takes back a request that no caller has been told of. Its id stays unused.
    pub(crate) fn withdraw(&mut self, id: &AllocationId) {
        self.book.remove(id);
        self.book.note_change(id);
    }

    pub(crate) fn note_processes(&mut self, id: &AllocationId) {
        self.book.update(id, |record| record.had_processes = true);
    }

    /// Remembers a process that has joined, in case it leaves with a GPU open.
    pub(crate) fn note_join(&mut self, id: &AllocationId, process: Pinned) {
        /// Beyond this many, the oldest is forgotten.
        const MOST: usize = 1024;
        self.book.update(id, |record| {
            record.had_processes = true;
            if record.members.iter().all(|member| member.process != process) {
                if record.members.len() >= MOST {
                    record.members.remove(0);
                }
                record.members.push(Member { process, homes: Vec::new() });
            }
        });
    }

    pub(crate) fn set_cgroup(&mut self, id: &AllocationId, cgroup: Cgroup) {
        self.book.update(id, |record| record.cgroup = Some(cgroup));
    }

    pub(crate) fn set_launch(&mut self, id: &AllocationId, launch: Option<Launched>) {
        self.book.update(id, |record| record.launch = launch);
    }

    /// Starts a release, which keeps the GPUs taken until [`Self::finish_release`]. With a `grace`,
    /// the processes are ended. A later call can only bring that moment forward.
    pub(crate) fn release(&mut self, id: &AllocationId, reason: ReleaseReason, grace: Option<Duration>, now: Now) {
        self.book.update(id, |record| match record.phase {
            Phase::Queued => {
                (record.phase, record.released_at) = (Phase::Released, Some(now.wall));
                record.release_reason = Some(reason);
            }
            Phase::Preparing | Phase::Active | Phase::Releasing => {
                if record.phase != Phase::Releasing || (record.kill.is_none() && grace.is_some()) {
                    record.release_reason = Some(reason);
                }
                record.phase = Phase::Releasing;
                let moments =
                    grace.map(|grace| now.plus(grace).uptime).into_iter().chain(record.kill.map(|kill| kill.at));
                record.kill = moments.min().map(|at| Kill { at });
            }
            Phase::Released => {}
        });
    }

    /// Its processes and its cgroup are gone.
    pub(crate) fn finish_release(&mut self, id: &AllocationId, exit_code: Option<i32>, now: Now) {
        self.follow_clock(now);
        self.book.update(id, |record| {
            (record.phase, record.released_at, record.exit_code) = (Phase::Released, Some(now.wall), exit_code)
        });
        self.drop_users_of_released();
    }

    pub(crate) fn renew(&mut self, id: &AllocationId, now: Now) -> Result<(), Refusal> {
        if self.record(id).is_none_or(|record| record.phase > Phase::Active) {
            return Err(Code::WrongState.because(format!("the allocation {id} has ended, and cannot be renewed")));
        }
        self.book.update(id, |record| restart_lease(record, now));
        Ok(())
    }

    /// Nobody could renew while the agent did not answer.
    pub(crate) fn restart_leases(&mut self, now: Now) {
        for (_, id) in self.book.deadlines.clone() {
            self.book.update(&id, |record| restart_lease(record, now));
        }
    }

    /// Dates the live grants anew once the wall clock has been set, so that their usage is the time that passed.
    pub(crate) fn follow_clock(&mut self, now: Now) {
        let Some(jump) = self.clock.replace(now).and_then(|last| now.jump_since(last)) else { return };
        for (id, _) in self.book.records.clone().into_iter().filter(|(_, record)| record.holds()) {
            self.book.update(&id, |record| {
                if let Some(at) = record.granted_at.as_mut().filter(|at| now.jump_since(**at).is_some()) {
                    at.wall = at.wall.checked_add(jump).unwrap_or(now.wall);
                }
            });
        }
    }

    /// The uptime at which [`Self::expire`] next has work.
    pub(crate) fn next_deadline(&self) -> Option<Duration> {
        self.book.deadlines.get_min().map(|(at, _)| *at)
    }

    /// Ends the allocations whose lease or time is up.
    pub(crate) fn expire(&mut self, now: Now) {
        while let Some((_, id)) = self.book.deadlines.get_min().filter(|(at, _)| *at <= now.uptime).cloned() {
            let (_, reason) = self.book.records[&id].expiry().expect("a deadline belongs to a record that expires");
            self.release(&id, reason, Some(self.terms.grace), now);
        }
    }
}

pub(super) fn restart_lease(record: &mut Record, now: Now) {
    record.lease_ends = record.request.lease_seconds.map(|seconds| now.plus(Duration::from_secs(seconds)));
}
