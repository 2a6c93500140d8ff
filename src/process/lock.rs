//! Locks that end with the agent, however it ends.

use std::fmt::Display;
use std::fs::{File, TryLockError};
use std::time::Duration;

use anyhow::{Context, Result, bail};

/// Locks `file` for as long as it stays open. `what` names the thing that it stands for.
pub(crate) fn lock(file: File, what: impl Display) -> Result<File> {
    // A child that a killed agent had just forked holds the lock until it execs.
    for _ in 0..50 {
        match file.try_lock() {
            Ok(()) => return Ok(file),
            Err(TryLockError::WouldBlock) => std::thread::sleep(Duration::from_millis(20)),
            Err(TryLockError::Error(error)) => return Err(error).with_context(|| format!("cannot lock {what}")),
        }
    }
    bail!("another agent is running, and owns {what}")
}
