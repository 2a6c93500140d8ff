//! `jobs --csv`: attempts as a trace for `replay`.

use anyhow::Result;
use jiff::Timestamp;

use super::describe::{command_line, user};
use crate::cli::output;
use crate::client;
use crate::wire::{Allocation, word};

pub(super) const HEADER: [&str; 10] = [
    "submit_seconds",
    "user",
    "gpus",
    "run_seconds",
    "limit_seconds",
    "id",
    "name",
    "release_reason",
    "exit_code",
    "command",
];

/// Writes those that have started. Times of submission count from `origin`.
pub(super) fn write(
    attempts: impl Iterator<Item = Result<Allocation, client::Error>>,
    origin: Timestamp,
) -> Result<()> {
    let now = Timestamp::now();
    output::csv(HEADER, attempts.filter_map(|attempt| attempt.map(|attempt| row(&attempt, origin, now)).transpose()))
}

/// `None` unless it has started.
pub(super) fn row(attempt: &Allocation, origin: Timestamp, now: Timestamp) -> Option<[String; 10]> {
    // The clock may have been set back in between.
    let seconds = |from: Timestamp, to: Timestamp| format!("{:.3}", to.duration_since(from).as_secs_f64().max(0.0));
    Some([
        seconds(origin, attempt.created_at),
        output::as_cell_text(user(attempt.owner.as_deref())),
        attempt.request.count().to_string(),
        seconds(attempt.granted_at?, attempt.released_at.unwrap_or(now)),
        attempt.time_limit_seconds.map(|seconds| seconds.to_string()).unwrap_or_default(),
        attempt.id.to_string(),
        output::as_cell_text(attempt.request.name.as_deref().unwrap_or_default()),
        word(attempt.release_reason),
        attempt.exit_code.map(|code| code.to_string()).unwrap_or_default(),
        output::as_cell_text(&command_line(attempt.command.as_deref().unwrap_or_default())),
    ])
}
