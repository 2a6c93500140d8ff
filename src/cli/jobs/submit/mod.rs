//! `submit`: queue a command, to run later without a terminal.

mod paths;
mod remote;
mod surprises;
mod terms;

use std::collections::BTreeMap;
use std::iter;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use serde::{Deserialize, Serialize};

use super::expand;
use crate::cli::connect::{Connection, through_restarts};
use crate::cli::output;
use crate::cli::request::RequestFlags;
use crate::client::{DEFAULT_SOCKET, Error};
use crate::model::{Patterns, member_id};
use crate::process::{short_host_name, surroundings, user_name};
use crate::slurm_commands::is_of_own_slurm_job;
use crate::wire::{AllocationId, ArrayRequest, JobRequest, Launch, Request, State};
pub(in crate::cli) use remote::check_for_another_host;

#[derive(Args)]
pub(in crate::cli) struct Submit {
    /// One job for each index, as in 0-79, 1,3,9 or 0-79:2. With %4 at the end, four run at a time
    #[arg(long, value_name = "INDEXES", value_parser = array)]
    array: Option<ArrayRequest>,
    /// Append its output to this file, in place of its log. %j is its id, %J its number, %A its array's, %a its index,
    /// %x its name, %u the user, %N the host and %% a percent sign. %4a pads with zeros
    #[arg(short, long, value_name = "FILE", value_parser = pattern)]
    output: Option<String>,
    /// Append its standard error to this file, apart from --output. It takes the same patterns
    #[arg(short, long, value_name = "FILE", value_parser = pattern)]
    error: Option<String>,
    /// The command, and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
    command: Vec<String>,
    #[command(flatten)]
    request: RequestFlags,
    #[command(flatten)]
    terms: terms::TermsFlags,
}

/// What a look at the job's own host has found.
#[derive(Serialize, Deserialize)]
struct Checked {
    /// As it is to be sent.
    launch: Launch,
    /// `None` if an earlier job has yet to make it.
    program: Option<PathBuf>,
    notes: Vec<String>,
    note_if_it_waits: Option<String>,
}

impl Submit {
    pub(in crate::cli) fn execute(self, connection: &Connection) -> Result<()> {
        let client = connection.patient_client()?;
        ensure!(
            client.is_through_ssh() || !client.address().contains("://"),
            "submit needs the agent's Unix socket, or --agent ssh://HOST; with a token, use allocate and launch"
        );
        let (id, needs) = self.request.into_request("job")?;
        let members = ids_and_indexes(&id, self.array.as_ref())?;
        surprises::check_input(&self.command)?;
        let (workdir, output, error) = (Some(paths::working_folder()?), self.output, self.error);
        let mut launch = Launch { env: environment(), workdir, output, error, ..Launch::new(self.command, "") };
        surroundings::capture(&mut launch);
        // The job's own commands are to reach this agent, also if a flag has named it.
        if !client.is_through_ssh() && client.address() != DEFAULT_SOCKET {
            launch.env.insert("GPUFENCE_AGENT".into(), std::path::absolute(client.address())?.display().to_string());
        }
        let names_itself = self.terms.names(&id);
        let mut request =
            match self.terms.add_to(JobRequest { array: self.array, ..job_request(launch, needs) }, &client) {
                Err(_) if names_itself => bail!("{id} cannot run after itself, which would be a cycle"),
                request => request?,
            };
        let checked =
            if client.is_through_ssh() { remote::check_there(&client, &id, &request) } else { check(&id, &request) }?;
        request.launch = checked.launch;
        // The agent may have stored it before it went away. Then the repeat finds it, and changes nothing.
        let job = through_restarts(|| client.submit(&id, &request)).map_err(|error| match error {
            Error::Refused(_) => error.into(),
            _ => output::hint(error, format!("the job may have been queued; look for {id} before you submit it again")),
        })?;
        let is_waiting = job.state == State::Queued && job.waiting.is_some();
        for note in checked.notes.into_iter().chain(checked.note_if_it_waits.filter(|_| is_waiting)) {
            output::note(format_args!("gpufence: {note}"));
        }
        if connection.json {
            return output::json_list("allocations", expand::last_attempts(&client, vec![job]));
        }
        members.iter().try_for_each(|(id, _)| output::line(id))
    }
}

fn job_request(launch: Launch, needs: Request) -> JobRequest {
    JobRequest {
        gpu_count: needs.gpu_count,
        gpu_ids: needs.gpu_ids,
        model: needs.model,
        min_gpu_memory_mib: needs.min_gpu_memory_mib,
        share_mib: needs.share_mib,
        cpus: needs.cpus,
        memory_mib: needs.memory_mib,
        time_limit_seconds: needs.time_limit_seconds,
        labels: needs.labels,
        name: needs.name,
        priority: needs.priority,
        preemptible: needs.preemptible,
        ..JobRequest::new(launch, 0)
    }
}

/// Those of an array's members, or else the job's own id.
fn ids_and_indexes(id: &AllocationId, array: Option<&ArrayRequest>) -> Result<Vec<(AllocationId, Option<u32>)>> {
    let Some(array) = array else { return Ok(vec![(id.clone(), None)]) };
    array.indexes.as_slice().iter().map(|index| Ok((member_id(id, *index)?, Some(*index)))).collect()
}

/// Whether the job could start from this process's working folder.
fn check(id: &AllocationId, request: &JobRequest) -> Result<Checked> {
    let (launch, mut notes) = (&request.launch, Vec::new());
    let search_path = launch.env.get("PATH").map(String::as_str);
    let program = paths::check_program(&launch.command[0], search_path);
    let found = program.as_ref().ok().cloned();
    let members = ids_and_indexes(id, request.array.as_ref())?;
    let [program_is_to_come, output_is_to_come] = check_paths(request, &members, program.map(drop), &mut notes)?;
    if request.notice.as_ref().is_some_and(|notice| notice.mail.is_some()) {
        let folders = format!("{}:/usr/sbin:/usr/lib", search_path.unwrap_or_default());
        if paths::check_program("sendmail", Some(&folders)).is_err() {
            notes.push("the job's host has no sendmail, so --mail will fail. --on-end can post to a chat".into());
        }
    }
    let (note, note_if_it_waits) = surprises::about_script(&launch.command);
    notes.extend(note);
    let launch = Launch { paths_checked: true, program_is_to_come, output_is_to_come, ..launch.clone() };
    Ok(Checked { launch, program: found, notes, note_if_it_waits })
}

/// Whether the program is missing, and whether an output's folder is. That is an error, unless an earlier job may make it.
fn check_paths(
    request: &JobRequest,
    members: &[(AllocationId, Option<u32>)],
    program: Result<(), paths::Unusable>,
    notes: &mut Vec<String>,
) -> Result<[bool; 2]> {
    let launch = &request.launch;
    let (user, host) = (&user_name(nix::unistd::getuid().as_raw()), &short_host_name());
    let name = request.name.as_deref().unwrap_or_else(|| launch.command[0].rsplit('/').next().unwrap_or_default());
    // Its number is not known yet. That matters only in the name of a folder, which cannot be there for it.
    let expand = |pattern: &String, (id, index): &(AllocationId, Option<u32>)| {
        Patterns { id, number: 0, member_of: index.map(|index| (0, index)), name, user, host }.expand(pattern).ok()
    };
    let files = launch.output.iter().chain(&launch.error);
    let outputs = files.flat_map(|pattern| members.iter().filter_map(|member| expand(pattern, member)));
    let runs_after = [&request.after, &request.after_any, &request.after_failed, &request.after_each];
    let (mut first_missing, mut is_missing) = (None, [false; 2]);
    let outputs = outputs.map(|file| (1, paths::check_output(&file)));
    for (kind, checked) in iter::once((0, program)).chain(outputs) {
        let Err(unusable) = checked else { continue };
        if runs_after.iter().all(|ids| ids.is_empty()) || !unusable.is_missing {
            return Err(unusable.error);
        }
        is_missing[kind] = true;
        first_missing.get_or_insert(unusable.error);
    }
    if let Some(error) = &first_missing {
        notes.push(format!("{error:#}. The job fails unless one that it runs after changes that."));
    }
    Ok(is_missing)
}

fn environment() -> BTreeMap<String, String> {
    surroundings::variables(|name| !is_of_own_slurm_job(name), output::note)
}

fn pattern(text: &str) -> Result<String, String> {
    Patterns::check(text).map(|()| text.to_owned())
}

/// Indexes, and after a `%` how many may run at once.
fn array(text: &str) -> Result<ArrayRequest> {
    let Some((indexes, most)) = text.split_once('%') else { return Ok(ArrayRequest::new(text.parse()?)) };
    let most = most.trim().parse().ok().with_context(|| format!("{most:?} is no number; write it as in 0-79%4"))?;
    ensure!(most > 0, "with %0 no job would ever run");
    Ok(ArrayRequest { max_running: Some(most), ..ArrayRequest::new(indexes.parse()?) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_array_is_its_indexes_and_a_limit_on_those_that_run() {
        let read = array("9,0-4:2,2%3").unwrap();
        assert_eq!((read.indexes.as_slice(), read.max_running), (&[0, 2, 4, 9][..], Some(3)));
        for (text, cause) in [("5-1%2", "no index"), ("0-3%0", "%0"), ("0-3%", "no number"), ("a", "no number")] {
            assert!(array(text).unwrap_err().to_string().contains(cause), "{text}");
        }
    }
}
