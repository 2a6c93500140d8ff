//! Every decision, as pure functions.

mod placement;
