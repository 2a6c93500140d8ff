//! The commands that list jobs and the node: `squeue`, `sacct` and `sinfo`.

mod columns;
mod find;
mod node;
mod row;
mod sacct;
mod sacct_fields;
mod select;
mod sinfo;
mod squeue;
mod squeue_fields;
mod state;

pub(super) use find::{JobName, RECENT, Rows};
pub(super) use node::Node;
pub(super) use row::Row;
pub(super) use sacct::sacct;
pub(super) use select::Selection;
pub(super) use sinfo::sinfo;
pub(super) use squeue::squeue;
pub(super) use state::JobState;
