//! `status --all-hosts`: a line about each host, and the GPUs of all in one table.

use std::iter;
use std::process::ExitCode;
use std::time::Duration;

use anstyle::Style;
use anyhow::Result;
use jiff::Timestamp;
use serde::Serialize;
use serde_json::json;

use super::screen::{Screen, plain, styled};
use super::{COLUMNS, Report, Status, fetch, view};
use crate::cli::hosts::{self, Answer, Hosts};
use crate::cli::output::{self, BAD, NOTABLE};

/// Beside those of one host's table.
const HOST_COLUMNS: usize = 20;

#[derive(Serialize)]
struct OfHost<'a> {
    host: &'a str,
    address: &'a str,
    #[serde(flatten)]
    report: &'a Report,
}

pub(super) fn execute(status: &Status, mut hosts: Hosts, json: bool) -> Result<ExitCode> {
    loop {
        let (answers, missing) = hosts.ask(|client| fetch(client, json));
        if json {
            let of_hosts =
                answers.iter().map(|Answer { host, address, value, .. }| OfHost { host, address, report: value });
            output::json(&json!({"hosts": Vec::from_iter(of_hosts), "missing": missing}))?;
        } else {
            status.show(COLUMNS + HOST_COLUMNS, |screen| {
                // The next picture would wipe out what went to standard error.
                for host in missing.iter().filter(|_| status.watch) {
                    screen.paragraph(&styled(BAD, host.describe()));
                }
                draw(screen, &answers, Timestamp::now());
            })?;
        }
        if !status.watch {
            return Ok(hosts::report(&missing, answers.is_empty()));
        }
        std::thread::sleep(Duration::from_secs(1));
    }
}

fn draw(screen: &mut Screen, answers: &[Answer<Report>], now: Timestamp) {
    let mut rows = Vec::new();
    for Answer { host, value: report, .. } in answers {
        let waiting = format!("{}, {} waiting", view::headline(report), report.queue.waiting);
        screen.paragraph(&styled(Style::new().bold(), waiting));
        rows.extend(view::gpu_table(report, now).into_iter().map(|row| after(plain(host), row)));
    }
    screen.table::<{ view::GPU_HEADER.len() + 1 }>(after("HOST", view::GPU_HEADER), rows);
    if answers.iter().any(|answer| !answer.node.warnings.is_empty()) {
        screen.text.push('\n');
    }
    for Answer { host, node, .. } in answers {
        for warning in &node.warnings {
            screen.paragraph(&styled(NOTABLE, format_args!("warning from {host}: {}", warning.detail)));
        }
    }
}

fn after<T: Default, const N: usize>(first: T, rest: impl IntoIterator<Item = T>) -> [T; N] {
    let mut cells = iter::once(first).chain(rest);
    std::array::from_fn(|_| cells.next().unwrap_or_default())
}
