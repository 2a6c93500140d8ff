//! The commands of the batch queue. They report a job's outcome as the agent gives it, and judge nothing themselves.

mod all_hosts;
mod cancel;
mod control;
mod describe;
mod exec;
mod expand;
mod extend;
mod find;
mod list;
mod show;
mod stats;
mod submit;
mod trace;
mod wait;

pub(super) use cancel::Cancel;
pub(super) use control::{Hold, Requeue, Signal, Update};
pub(super) use describe::{progress, why_it_waits};
pub(super) use exec::Exec;
pub(super) use extend::Extend;
pub(super) use find::find_attempts;
pub(super) use list::Jobs;
pub(super) use show::Show;
pub(super) use submit::{Submit, check_for_another_host};
pub(super) use wait::Wait;
