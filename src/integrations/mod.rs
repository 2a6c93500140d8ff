//! Clients of the public API that put other schedulers' jobs into the ledger.

pub(crate) mod cdi;
pub(crate) mod host;
pub(crate) mod kubelet;
pub(crate) mod slurm;
