//! The allocations that an earlier run left: in the store, on labels, or as bare cgroups.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Duration;

use sha2::{Digest, Sha256};

use super::Allocations;
use super::deadlines::{follow_clock, restart_lease};
use crate::ledger::{Traces, UnknownCgroup};
use crate::model::{
    AllocationId, Attached, Attempt, Cause, Checkpoint, CommandReport, Ending, Now, Origin, Record, Request, Resources,
    State, outcome,
};

impl Allocations<'_> {
    /// `last_up` is when the earlier run last knew the host to be up.
    pub(in crate::ledger) fn restore_stored(
        &mut self,
        records: Vec<Record>,
        traces: Vec<Traces>,
        last_up: &Checkpoint,
    ) {
        let labels = traces.iter().filter_map(|traces| traces.label.as_ref()?.cgroup());
        let attached: Vec<Attached> = labels.flat_map(|cgroup| cgroup.attached.clone()).collect();
        for (mut record, Traces { label, command }) in records.into_iter().zip(traces) {
            // While the store was failing, it may have ended, and another may have got its attached cgroup.
            if let Some(resources) = record.resources_mut().filter(|_| label.is_none()) {
                resources.cgroup.attached.retain(|own| attached.iter().all(|other| other.path != own.path));
            }
            self.records.update(&record.id, |known| take_number_of(known, &record));
            match label.filter(|label| label.created_at == record.created_at) {
                // The label is ahead if the store was failing.
                Some(mut label) if label.edition > record.edition => {
                    take_number_of(&mut label, &record);
                    record = counted_as_stored(label, &record);
                }
                None if record.boot_id != self.settings.boot_id => {
                    record.state = state_after_reboot(&mut record, &command, last_up);
                    record.boot_id = self.settings.boot_id.clone();
                }
                _ => {}
            }
            self.restore(record);
        }
    }

    /// Enters a record from the store or from a label, unless a newer edition is here.
    fn restore(&mut self, mut record: Record) {
        if self.records.get(&record.id).is_some_and(|known| known.edition > record.edition) {
            return;
        }
        if record.serial == 0 {
            record.set_number(self.records.last_number() + 1);
        }
        // How long the agent was down is not known, and nobody could renew meanwhile.
        restart_lease(&mut record, self.now);
        if record.boot_id != self.settings.boot_id {
            record.boot_id = self.settings.boot_id.clone();
            forget_last_boot(&mut record, self.now);
        } else {
            follow_clock(&mut record, self.now);
        }
        self.records.put(record);
    }

    /// `None` for a cgroup that has neither a usable label nor a process.
    pub(in crate::ledger) fn restore_or_adopt(&mut self, unknown: UnknownCgroup) -> Option<AllocationId> {
        let path = &unknown.cgroup.path;
        if let Ok(Some(record)) = unknown.label
            && self.records.get(&record.id).is_none_or(|known| !known.holds())
        {
            self.restore(record);
            if let Some(id) = self.records.overlapping(path).cloned() {
                self.warnings.note_repair(self.out, "restored", Some(&id), path);
                return Some(id);
            }
        }
        if !unknown.is_occupied {
            return None;
        }
        let id = self.id_for(path, unknown.is_name_used);
        self.warnings.note_repair(self.out, "adopted", Some(&id), path);
        let request = Request { gpu_ids: Some(Vec::new()), release_when_empty: true, ..Request::default() };
        let resources = Resources { had_processes: true, ..Resources::new(Vec::new(), unknown.cgroup) };
        self.records.put(Record {
            serial: self.records.last_number() + 1,
            origin: Origin::Adopted,
            state: State::Active { resources, granted_at: self.now },
            ..Record::new(id.clone(), request, &self.settings.boot_id, self.now)
        });
        self.widen_adopted(&id, &unknown.opens);
        Some(id)
    }

    /// The folder's name, unless that is no id or has been used.
    fn id_for(&self, folder: &Path, is_used: bool) -> AllocationId {
        let name = folder.file_name().unwrap_or_default();
        let is_free = |id: &AllocationId| !is_used && self.records.get(id).is_none() && !self.work.is_busy(id);
        if let Some(id) = name.to_str().and_then(|name| name.parse().ok()).filter(is_free) {
            return id;
        }
        let letter = |byte: &u8| if byte.is_ascii_alphanumeric() { *byte as char } else { '_' };
        let readable: String = name.as_bytes().iter().take(100).map(letter).collect();
        let unique = Sha256::digest([name.as_bytes(), &self.now.wall.as_nanosecond().to_ne_bytes()].concat());
        format!("adopted-{readable}-{}", hex::encode(&unique[..4])).parse().expect("made of an id's characters")
    }
}

/// A label may count an interval that never reached the store. The two may also be dated by different clocks.
fn counted_as_stored(mut label: Record, stored: &Record) -> Record {
    let counted = stored.measured.counted_until.zip(stored.granted_at()).map(|(to, at)| to.duration_since(at.wall));
    label.measured.counted_until =
        counted.zip(label.granted_at()).and_then(|(span, at)| at.wall.checked_add(span).ok());
    label
}

/// Only the store has the number, the owner's uid and the place in a job of a record that an earlier release labelled.
fn take_number_of(labelled: &mut Record, stored: &Record) {
    if labelled.created_at == stored.created_at && (labelled.serial, &labelled.owner) != (stored.serial, &stored.owner)
    {
        let is_last = labelled.attempt.as_ref().is_some_and(|attempt| attempt.is_last);
        (labelled.serial, labelled.owner) = (stored.serial, stored.owner.clone());
        labelled.attempt = stored.attempt.clone().map(|attempt| Attempt { is_last, ..attempt });
    }
}

/// No pid, device number or uptime of another boot means anything. Only a plain folder keeps its label through one.
fn forget_last_boot(record: &mut Record, now: Now) {
    record.members.clear();
    for grant in record.resources_mut().into_iter().flat_map(|held| &mut held.gpus) {
        grant.devices.clear();
    }
    if let Some(at) = record.granted_at_mut() {
        at.uptime = now.uptime;
    }
    if let State::Releasing { kill_at: Some(at), .. } = &mut record.state {
        *at = now.uptime;
    }
}

/// A cgroup of the same name is somebody else's by now. Those who waited go on waiting, unless it was for the sake of
/// a process. An active attempt is never started again: a power cut may have taken every sign that it had run.
fn state_after_reboot(record: &mut Record, command: &CommandReport, last_up: &Checkpoint) -> State {
    let has_not_begun = match &record.state {
        State::Queued { .. } | State::Preparing { was_queued: true, .. } => true,
        State::Preparing { .. } => record.awaits_launch(),
        State::Releasing { ending, .. } => ending.cause == Cause::HostFault && outcome::waits_again(record, ending),
        State::Active { .. } | State::Released { .. } => false,
    };
    if has_not_begun && record.waiters().next().is_none() {
        return State::queued(None);
    }
    let may_have_started = record.ending().is_none_or(|ending| ending.fault.is_none());
    if let Some(launch) = record.resources_mut().and_then(|resources| resources.launch.as_mut()) {
        launch.has_started |= may_have_started;
    }
    // It is charged until it is known to have ended, or else until the host was last known to be up.
    // The wall clock may have been set since its grant, so those times are taken from the uptime.
    let granted_at = record.granted_at();
    let since_grant = |at: Now| granted_at.map_or(at.wall, |granted_at| granted_at.wall_at(at.uptime));
    let last_up = if last_up.boot_id == record.boot_id { since_grant(last_up.at) } else { last_up.at.wall };
    let began = granted_at.map_or(record.created_at, |at| at.wall);
    let known = [Some(began), record.measured.counted_until, command.exited_at.map(since_grant)];
    let released_at = known.into_iter().flatten().fold(command.emptied_at.map_or(last_up, since_grant), Ord::max);
    // The reboot came after all else of that boot.
    let reboot = Ending::new(Cause::Reboot, Now { wall: released_at, uptime: Duration::MAX });
    let ending = match record.ending() {
        // One that was only given back ran on, until it exited or the host went down.
        Some(ending) if ending.cause != Cause::GivenBack || !record.has_launch() => ending.clone(),
        _ if command.emptied_at.is_some() && outcome::has_exited_before(&reboot, command) => {
            Ending { cause: Cause::Exited, ..reboot }
        }
        _ => reboot,
    };
    record.released(ending, command, released_at)
}
