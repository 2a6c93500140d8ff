//! The threads that look at the host, and send the ledger what they saw. They change nothing.

pub(super) mod cgroups;
pub(super) mod gpus;
