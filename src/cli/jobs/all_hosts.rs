//! `jobs --all-hosts`: the jobs of several hosts in one list, in the order of their submission.

use std::process::ExitCode;

use anyhow::Result;
use jiff::Timestamp;
use serde::Serialize;

use super::list::{self, Jobs};
use super::trace;
use crate::cli::hosts::{self, Answer, Hosts, Missing};
use crate::cli::output;
use crate::wire::Allocation;

#[derive(Serialize)]
struct Report<'a> {
    allocations: Vec<OnHost<'a>>,
    missing: &'a [Missing],
}

#[derive(Serialize)]
struct OnHost<'a> {
    host: &'a str,
    address: &'a str,
    #[serde(flatten)]
    attempt: &'a Allocation,
}

pub(super) fn list(wanted: &Jobs, hosts: Hosts, json: bool) -> Result<ExitCode> {
    if json || wanted.csv { write_attempts(wanted, hosts, json) } else { write_table(wanted, hosts) }
}

fn write_table(wanted: &Jobs, mut hosts: Hosts) -> Result<ExitCode> {
    let now = Timestamp::now();
    let (answers, missing) = hosts.ask(|client| {
        wanted.jobs(client, None).map(|job| job.map(|job| (job.created_at, list::row(&job, now)))).collect()
    });
    let rows = merged(&answers, |(created_at, _)| *created_at);
    if !rows.is_empty() {
        let with_host = |(answer, (_, cells)): (&Answer<_>, &(_, [String; 9]))| {
            Vec::from_iter([&answer.host].into_iter().chain(cells).cloned())
        };
        output::table(["HOST"].into_iter().chain(list::HEADER), rows.into_iter().map(with_host))?;
    } else if missing.is_empty() {
        output::line(wanted.when_there_are_none())?;
    } else if !answers.is_empty() {
        output::line("the hosts that have answered have no such jobs")?;
    }
    Ok(hosts::report(&missing, answers.is_empty()))
}

fn write_attempts(wanted: &Jobs, mut hosts: Hosts, json: bool) -> Result<ExitCode> {
    let (answers, missing) = hosts.ask(|client| wanted.attempts(client, None).collect());
    let attempts = merged(&answers, |attempt: &Allocation| attempt.created_at);
    if json {
        let on_hosts =
            attempts.into_iter().map(|(Answer { host, address, .. }, attempt)| OnHost { host, address, attempt });
        output::json(&Report { allocations: on_hosts.collect(), missing: &missing })?;
    } else {
        let now = Timestamp::now();
        let origin = attempts.first().map_or(now, |(_, first)| first.created_at);
        let rows = attempts.into_iter().filter_map(|(answer, attempt)| {
            Some(Ok(trace::row(attempt, origin, now)?.into_iter().chain([output::as_cell_text(&answer.host)])))
        });
        output::csv(trace::HEADER.into_iter().chain(["host"]), rows)?;
    }
    // CSV has no place to say that it lacks a host.
    Ok(hosts::report(&missing, answers.is_empty() || !json))
}

fn merged<T>(answers: &[Answer<Vec<T>>], time: impl Fn(&T) -> Timestamp) -> Vec<(&Answer<Vec<T>>, &T)> {
    let mut all = Vec::from_iter(answers.iter().flat_map(|answer| answer.value.iter().map(move |item| (answer, item))));
    all.sort_by_key(|(_, item)| time(item));
    all
}
