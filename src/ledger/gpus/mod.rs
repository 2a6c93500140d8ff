//! The node's GPUs: which there are, which are fit and on offer, and which a request gets.

mod cordon;
mod explain;
mod fit;
mod health;
mod inventory;
mod offer;
mod place;
mod polling;
mod users;

pub(super) use fit::Among;
pub(super) use health::Drawback;
pub(crate) use offer::GpuSettings;
pub(super) use polling::Polling;
