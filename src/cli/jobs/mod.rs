//! The commands of the batch queue.

mod control;
mod find;
mod list;
mod show;
mod stats;
mod submit;

pub(super) use control::{Cancel, Exec, Extend, Wait};
pub(super) use find::{active, find_one};
pub(super) use list::Jobs;
pub(super) use show::{Show, why_it_waits};
pub(super) use submit::Submit;
