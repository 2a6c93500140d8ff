//! When to look again at each allocation that ends with its processes.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::{Allocations, Stage};
use crate::ledger::{HostEffect, Task};
use crate::model::{AllocationId, Now};

const SHORTEST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(200);

#[derive(Default)]
struct Watch {
    /// An uptime.
    due: Option<Duration>,
    pause: Duration,
    /// It came due while other work was under way.
    is_postponed: bool,
    /// One of its processes, and whether that has ended. Until it has, the cgroup need not be read.
    watched: Option<(u32, bool)>,
    has_had_sigterm: bool,
    is_told: bool,
    /// This run of the agent has seen a process of it.
    was_running: bool,
    /// It has seen one after it had begun to end them.
    was_interrupted: bool,
}

#[derive(Default)]
pub(super) struct Watches {
    all: BTreeMap<AllocationId, Watch>,
    schedule: BTreeSet<(Duration, AllocationId)>,
}

impl Watches {
    pub(super) fn next_due(&self) -> Option<Duration> {
        self.schedule.first().map(|(due, _)| *due)
    }

    /// Something has changed, so it is looked at now, and the pauses start short again.
    pub(super) fn soon(&mut self, id: &AllocationId, now: Now) {
        self.of(id).pause = Duration::ZERO;
        self.set_due(id, Some(now.uptime));
    }

    /// The work on it has ended.
    pub(super) fn resume(&mut self, id: &AllocationId, now: Now) {
        if self.all.get_mut(id).is_some_and(|watch| std::mem::take(&mut watch.is_postponed)) {
            self.set_due(id, Some(now.uptime));
        }
    }

    fn on_exit(&mut self, id: &AllocationId, pid: u32, now: Now) {
        if let Some(watch) = self.all.get_mut(id).filter(|watch| watch.watched == Some((pid, false))) {
            watch.watched = Some((pid, true));
            self.soon(id, now);
        }
    }

    /// True the first time.
    pub(super) fn note_sigterm(&mut self, id: &AllocationId) -> bool {
        !std::mem::replace(&mut self.of(id).has_had_sigterm, true)
    }

    /// True the first time.
    pub(super) fn note_told(&mut self, id: &AllocationId) -> bool {
        !std::mem::replace(&mut self.of(id).is_told, true)
    }

    pub(super) fn note_running(&mut self, id: &AllocationId, is_being_ended: bool) {
        let watch = self.of(id);
        watch.was_running = true;
        watch.was_interrupted |= is_being_ended;
    }

    pub(super) fn was_running(&self, id: &AllocationId) -> bool {
        self.all.get(id).is_some_and(|watch| watch.was_running)
    }

    pub(super) fn was_interrupted(&self, id: &AllocationId) -> bool {
        self.all.get(id).is_some_and(|watch| watch.was_interrupted)
    }

    fn of(&mut self, id: &AllocationId) -> &mut Watch {
        self.all.entry(id.clone()).or_default()
    }

    fn set_due(&mut self, id: &AllocationId, due: Option<Duration>) {
        if let Some(old) = std::mem::replace(&mut self.of(id).due, due) {
            self.schedule.remove(&(old, id.clone()));
        }
        if let Some(due) = due {
            self.schedule.insert((due, id.clone()));
        }
    }
}

impl Allocations<'_> {
    pub(in crate::ledger) fn on_process_ended(&mut self, id: &AllocationId, pid: u32) {
        self.work.watches.on_exit(id, pid, self.now);
    }

    /// Starts or ends the watch on a record that has changed.
    pub(in crate::ledger) fn update_watch(&mut self, id: &AllocationId) {
        if self.records.get(id).is_some_and(|record| record.ends_with_processes()) {
            return self.work.watches.soon(id, self.now);
        }
        self.work.watches.set_due(id, None);
        if self.work.watches.all.remove(id).is_some_and(|watch| watch.watched.is_some()) {
            self.out.on_host(HostEffect::WatchProcess(id.clone(), None));
        }
    }

    pub(in crate::ledger) fn observe_due(&mut self) {
        let due = self.work.watches.schedule.iter().take_while(|(due, _)| *due <= self.now.uptime);
        for id in due.map(|(_, id)| id.clone()).collect::<Vec<_>>() {
            self.observe(&id);
        }
    }

    /// Has an allocation looked at now, or else as soon as the work on it has ended.
    pub(super) fn observe(&mut self, id: &AllocationId) {
        if !self.records.get(id).is_some_and(|record| record.ends_with_processes()) {
            return self.update_watch(id);
        }
        self.work.watches.set_due(id, None);
        if self.work.is_busy(id) {
            self.work.watches.of(id).is_postponed = true;
        } else {
            self.start_task(id, Stage::Observing, Task::Observe);
        }
    }

    /// Ends the work, and looks again after twice the last pause. However many allocations there are, that
    /// comes to a thousand looks a second at most.
    pub(super) fn observe_later(&mut self, id: &AllocationId) {
        let longest = LONGEST_PAUSE.max(SHORTEST_PAUSE * self.work.watches.schedule.len() as u32);
        let watch = self.work.watches.of(id);
        watch.pause = (watch.pause * 2).clamp(SHORTEST_PAUSE, longest);
        let pause = watch.pause;
        self.observe_after(id, pause);
    }

    /// Ends the work, and looks again after this pause at the latest.
    pub(super) fn observe_after(&mut self, id: &AllocationId, pause: Duration) {
        let due = self.now.uptime + pause;
        let due = self.work.watches.of(id).due.map_or(due, |sooner| sooner.min(due));
        self.work.watches.set_due(id, Some(due));
        self.finish(id);
    }

    /// Ends the work, and looks again once this process has ended.
    pub(super) fn observe_after_exit(&mut self, id: &AllocationId, pid: Option<u32>) {
        let watch = self.work.watches.of(id);
        // The kernel lists a process for a moment after its end.
        let Some(pid) = pid.filter(|pid| watch.watched != Some((*pid, true))) else { return self.observe_later(id) };
        if watch.watched.replace((pid, false)) != Some((pid, false)) {
            self.out.on_host(HostEffect::WatchProcess(id.clone(), Some(pid)));
        }
        self.finish(id);
    }
}
