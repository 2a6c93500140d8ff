//! Launching, logs and events.
