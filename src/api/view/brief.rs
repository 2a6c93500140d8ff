//! A page of jobs without the fields that are null. They are a third of a waiting job's text.

use serde::ser::SerializeStruct;
use serde::{Serialize, Serializer};

use crate::wire::Job;

/// It reads as a `wire::Jobs`.
#[derive(Serialize)]
pub(in crate::api) struct BriefJobs {
    pub jobs: Vec<BriefJob>,
    pub next: Option<u64>,
}

pub(in crate::api) struct BriefJob(pub(super) Job);

/// Names each field, so that a new one does not compile until it is here.
macro_rules! serialize {
    (always: $($always:ident),*; unless null: $($optional:ident),*) => {
        impl Serialize for BriefJob {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                let Job { $($always,)* $($optional),* } = &self.0;
                let count = [$(stringify!($always)),*].len() $(+ usize::from($optional.is_some()))*;
                let mut fields = serializer.serialize_struct("Job", count)?;
                $(fields.serialize_field(stringify!($always), $always)?;)*
                $(if let Some(value) = $optional {
                    fields.serialize_field(stringify!($optional), value)?;
                })*
                fields.end()
            }
        }
    };
}
serialize! {
    always: id, number, state, request, terms, priority, submitted, created_at, attempts;
    unless null: owner, outcome, exit_code, time_limit_seconds, notice, command, started_at, ended_at, waiting,
        queue_position, estimated_start, likely_start, cpus, memory_mib, array, member_of
}
