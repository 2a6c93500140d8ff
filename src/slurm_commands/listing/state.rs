//! The states that Slurm has for a job.

use anyhow::{Context, Result};

/// One of Slurm's states: its name, and its short code.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::slurm_commands) struct JobState(pub &'static str, pub &'static str);

impl JobState {
    pub(in crate::slurm_commands) const PENDING: Self = Self("PENDING", "PD");
    pub(in crate::slurm_commands) const RUNNING: Self = Self("RUNNING", "R");
    pub(in crate::slurm_commands) const COMPLETING: Self = Self("COMPLETING", "CG");
    pub(super) const COMPLETED: Self = Self("COMPLETED", "CD");
    pub(super) const FAILED: Self = Self("FAILED", "F");
    pub(super) const CANCELLED: Self = Self("CANCELLED", "CA");
    pub(super) const TIMEOUT: Self = Self("TIMEOUT", "TO");
    pub(super) const OUT_OF_MEMORY: Self = Self("OUT_OF_MEMORY", "OOM");
    pub(super) const PREEMPTED: Self = Self("PREEMPTED", "PR");
    pub(super) const NODE_FAIL: Self = Self("NODE_FAIL", "NF");
    /// Slurm has no such state.
    pub(super) const UNKNOWN: Self = Self("UNKNOWN", "?");
    /// With those that no job here is ever in.
    pub(super) const ALL: [Self; 24] = [
        Self::UNKNOWN,
        Self::PENDING,
        Self::RUNNING,
        Self::COMPLETING,
        Self::COMPLETED,
        Self::FAILED,
        Self::CANCELLED,
        Self::TIMEOUT,
        Self::OUT_OF_MEMORY,
        Self::PREEMPTED,
        Self::NODE_FAIL,
        Self("BOOT_FAIL", "BF"),
        Self("CONFIGURING", "CF"),
        Self("DEADLINE", "DL"),
        Self("REQUEUED", "RQ"),
        Self("REQUEUE_FED", "RF"),
        Self("REQUEUE_HOLD", "RH"),
        Self("RESIZING", "RS"),
        Self("RESV_DEL_HOLD", "RD"),
        Self("REVOKED", "RV"),
        Self("SIGNALING", "SI"),
        Self("SPECIAL_EXIT", "SE"),
        Self("STOPPED", "ST"),
        Self("SUSPENDED", "S"),
    ];

    pub(super) fn named(text: &str) -> Result<Self> {
        let found = Self::ALL.into_iter().find(|it| it.0.eq_ignore_ascii_case(text) || it.1.eq_ignore_ascii_case(text));
        found.with_context(|| format!("Invalid job state specified: {text:.40}"))
    }
}
