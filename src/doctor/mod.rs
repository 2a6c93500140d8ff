//! Checks of a host.
