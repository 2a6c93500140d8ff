//! The agent's state as the public JSON types.

mod allocation;
mod node;

pub(super) use allocation::*;
pub(super) use node::*;
