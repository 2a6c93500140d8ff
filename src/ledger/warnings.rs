//! What an administrator should know. A warning stays up for as long as its cause does.

use std::path::PathBuf;
use std::sync::Arc;

use super::{Effect, Failure, Ledger, NodeState, Notice};
use crate::model::{AllocationId, Warning};

/// What a problem is with.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Subject {
    /// A part of the agent.
    Node(&'static str),
    Guard(PathBuf),
    /// With the part of it, such as an attached cgroup.
    Allocation(AllocationId, String),
}

impl Subject {
    pub(super) fn allocation(id: &AllocationId) -> Self {
        Self::Allocation(id.clone(), String::new())
    }
}

impl Ledger {
    /// Puts a warning up if this has failed, and takes it down if not.
    pub(super) fn report<T>(&mut self, subject: Subject, code: &'static str, outcome: Result<T, Failure>) -> Option<T> {
        let (key, warning) = ((subject, code), outcome.as_ref().err().map(|cause| Warning::new(code, cause)));
        if self.node.problems.get(&key) != warning.as_ref() {
            let problems = Arc::make_mut(&mut self.node.problems);
            problems.remove(&key);
            problems.extend(warning.clone().map(|warning| (key, warning)));
            self.effects.extend(warning.map(|warning| Effect::Publish(Notice::Warning(warning))));
        }
        outcome.ok()
    }

    pub(super) fn has_problem(&self, subject: Subject, code: &'static str) -> bool {
        self.node.problems.contains_key(&(subject, code))
    }

    pub(super) fn clear_problems_of(&mut self, id: &AllocationId) {
        let is_its = |subject: &Subject| matches!(subject, Subject::Allocation(about, _) if about == id);
        if self.node.problems.keys().any(|(subject, _)| is_its(subject)) {
            Arc::make_mut(&mut self.node.problems).retain(|(subject, _), _| !is_its(subject));
        }
    }

    /// Has something logged.
    pub(super) fn inform(&mut self, id: &AllocationId, text: String) {
        self.effects.push(Effect::Publish(Notice::Info(Some(id.clone()), text)));
    }
}

impl NodeState {
    pub(crate) fn warnings(&self) -> Vec<Warning> {
        let standing = self.discovery.warnings.iter().chain(self.problems.values()).cloned();
        standing.chain(self.unmatched_names()).chain(self.memory_warnings()).collect()
    }
}
