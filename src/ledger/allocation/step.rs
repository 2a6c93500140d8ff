//! What follows from each result, at each stage of the work on an allocation.

use super::Allocations;
use crate::ledger::TaskResult;
use crate::model::{AllocationId, Attached, Refusal};

/// The one thing that the work on an allocation waits for.
#[derive(Debug, Default)]
pub(super) enum Stage {
    /// The ledger is finding out what a call leads to.
    #[default]
    Routing,
    /// The work on these others is to end. Then the call is tried again.
    AwaitingEndings(Vec<AllocationId>),
    StoringRequest,
    SyncingRepeat,

    /// Nothing of the grant is stored yet, since its cgroup's name may be somebody else's.
    Checking,
    StoringIntent,
    MakingCgroup,
    LimitingGpuMemory,
    JoiningMembers,
    MakingLaunchFolder,
    StoringGrant,
    /// With what has gone wrong, unless that was a crash.
    Undoing(Option<Refusal>),

    Joining,
    ExaminingCgroup,
    /// With the attached cgroups to go back to.
    LabellingAttachment {
        cgroup: Attached,
        before: Vec<Attached>,
    },
    Attaching {
        before: Vec<Attached>,
    },
    StoringLaunch,
    Launching,
    Signalling,

    ListingUids,
    Observing,
    Telling,
    EndingProcesses,
    /// `is_over` if its processes have ended, and are not merely still to come.
    FindingEscaped {
        is_over: bool,
    },
    StoringEnding,
    RemovingCgroup,
    AskingDriver,
}

#[derive(Debug)]
pub(in crate::ledger) enum Input {
    Done(TaskResult),
    /// Its record has been saved, and synced if that was asked for.
    Stored(Result<(), Refusal>),
}

impl Allocations<'_> {
    pub(in crate::ledger) fn step(&mut self, id: &AllocationId, input: Input) {
        use Input::{Done, Stored};
        use TaskResult as Task;
        let (stage, labelled) = self.work.take_stage(id);
        match (stage, input) {
            (Stage::StoringRequest, Stored(stored)) => self.on_request_stored(id, stored),
            (Stage::SyncingRepeat, Stored(Ok(()))) => self.answer(id, false),
            (Stage::SyncingRepeat, Stored(Err(refusal))) => self.refuse(id, refusal),

            (Stage::Checking, Done(Task::Checked(members))) => self.on_checked(id, members),
            (Stage::StoringIntent, Stored(stored)) => self.on_intent_stored(id, stored),
            (Stage::MakingCgroup, Done(Task::Made(made))) => self.on_cgroup_made(id, made),
            (Stage::LimitingGpuMemory, Done(Task::GpuMemoryLimited(limited))) => self.on_fenced(id, limited),
            (Stage::JoiningMembers, Done(Task::MembersJoined(joined))) => self.on_members_joined(id, joined),
            (Stage::MakingLaunchFolder, Done(Task::LaunchFolderMade(folder))) => self.on_launch_folder_made(id, folder),
            (Stage::StoringGrant, Stored(stored)) => self.on_grant_stored(id, labelled.and(stored)),
            (Stage::Undoing(failure), Done(Task::Undone(is_gone))) => self.on_undone(id, failure, is_gone),

            (Stage::Joining, Done(Task::Joined(process, joined))) => self.on_joined(id, process, joined),
            (Stage::ExaminingCgroup, Done(Task::CgroupExamined(examined))) => self.on_cgroup_examined(id, examined),
            // The label is enough for this one.
            (Stage::LabellingAttachment { cgroup, before }, Stored(_)) => {
                self.on_attachment_labelled(id, cgroup, before, labelled)
            }
            (Stage::Attaching { before }, Done(Task::Attached(fenced))) => self.on_attached(id, before, fenced),
            (Stage::StoringLaunch, Stored(stored)) => self.on_launch_stored(id, labelled.and(stored)),
            (Stage::Launching, Done(Task::Launched(launched))) => self.on_launched(id, launched),
            (Stage::Signalling, Done(Task::SignalSent(sent))) => self.on_signal_sent(id, sent),

            (Stage::ListingUids, Done(Task::UidsListed(uids))) => self.on_uids_listed(id, uids),
            (Stage::Observing, Done(Task::Observed(observed))) => self.on_observed(id, observed),
            (Stage::Telling, Done(Task::Told)) => self.observe_later(id),
            (Stage::EndingProcesses, Done(Task::Signalled(sent))) => self.on_processes_signalled(id, sent),
            (Stage::FindingEscaped { is_over }, Done(Task::EscapedFound(found))) => {
                self.on_escaped_found(id, is_over, found)
            }
            (Stage::StoringEnding, Stored(stored)) => self.on_ending_stored(id, stored),
            (Stage::RemovingCgroup, Done(Task::Removed(removed))) => self.on_cgroup_removed(id, removed),
            (Stage::AskingDriver, Done(Task::DriverAsked { command, .. })) => self.finish_release(id, command),

            (stage, input) => unreachable!("{id} has one effect under way, and {stage:?} does not lead to {input:?}"),
        }
    }
}
