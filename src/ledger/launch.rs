//! Launching a command inside an allocation, once: make its folder, store the launch, and then start it.

use std::path::PathBuf;
use std::sync::Arc;

use super::calls::check_active;
use super::storage::AfterStoring;
use super::{Caller, Command, LaunchOutcome, Ledger, Task};
use crate::model::{AllocationId, Code, Launch, Launched, Phase, Record, Refusal};

impl Ledger {
    pub(super) fn launch(
        &mut self,
        record: Arc<Record>,
        caller: &Caller,
        launch: Arc<Launch>,
        digest: &str,
        uid: u32,
    ) -> Result<(), Refusal> {
        self.node.may_launch(caller)?;
        self.node.may_act_as(caller, &[uid])?;
        let task = match record.launch() {
            Some(launched) if launched.digest != digest => {
                return Err(Code::WrongState.because(format!("a different command has been launched in {}", record.id)));
            }
            // The agent may have died between storing it and starting it.
            Some(_) => Task::Launch { launch, may_start: record.phase() == Phase::Active },
            None => check_active(&record, "launched in").map(|()| Task::MakeLaunchFolder)?,
        };
        self.start_task(&record.id, task);
        Ok(())
    }

    pub(super) fn record_launch(&mut self, id: &AllocationId, folder: Result<PathBuf, Refusal>) {
        let Some(Command::Launch { launch, digest, .. }) = self.call_on(id).map(|call| call.command.clone()) else {
            return self.finish(id);
        };
        match folder {
            Ok(folder) => {
                self.set_launch(id, Some(Launched { digest, folder }));
                self.store_then(id, AfterStoring::StartCommand(launch));
            }
            Err(refusal) => self.refuse(id, refusal),
        }
    }

    pub(super) fn start_command(&mut self, id: &AllocationId, launch: Arc<Launch>, stored: Result<(), Refusal>) {
        let may_start = self.node.record(id).is_some_and(|record| record.phase() == Phase::Active);
        match stored {
            Ok(()) => self.start_task(id, Task::Launch { launch, may_start }),
            Err(refusal) => self.finish_launch(id, LaunchOutcome::Failed { refusal, has_started: false }),
        }
    }

    /// A command that could not be started leaves the allocation as it was.
    pub(super) fn finish_launch(&mut self, id: &AllocationId, outcome: LaunchOutcome) {
        match outcome {
            LaunchOutcome::Started => {
                self.inform(id, "launched".into());
                self.watches.soon(id, self.now);
                self.answer(id, true);
            }
            LaunchOutcome::StartedBefore => self.answer(id, false),
            LaunchOutcome::Failed { refusal, has_started } => {
                if !has_started {
                    self.set_launch(id, None);
                }
                self.refuse(id, refusal);
            }
        }
    }

    fn set_launch(&mut self, id: &AllocationId, launch: Option<Launched>) {
        self.node.records.update_resources(id, |resources| resources.launch = launch);
    }
}
