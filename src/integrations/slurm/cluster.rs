//! Talking to slurmctld, through Slurm's own commands.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

/// What the reason of a drain of ours starts with.
const MARK: &str = "gpufence: ";
const MAX_REASON_CHARS: usize = 400;

/// The jobs that have resources on a node: running, suspended or completing.
pub(super) fn jobs_on(node: &str) -> Result<BTreeSet<u32>> {
    let listing = run("squeue", &["--all", "--noheader", "--format=%A", &format!("--nodelist={node}")])?;
    listing.split_whitespace().map(|id| id.parse().with_context(|| format!("squeue gave {id:?} as a job id"))).collect()
}

/// Drains a node for a fault, or undrains it when there is none. Anybody else's reason stays as it is.
pub(super) fn set_drain(node: &str, fault: Option<&str>) -> Result<()> {
    let report = run("scontrol", &["show", "node", node])?;
    let wanted = fault.map(|fault| {
        let plain = fault.chars().map(|c| if c.is_control() || c == '"' { ' ' } else { c }).take(MAX_REASON_CHARS);
        format!("{MARK}{}", plain.collect::<String>().trim())
    });
    let update = |change: &[&str]| run("scontrol", &[&["update", &format!("NodeName={node}")], change].concat());
    match (reason_in(&report), wanted.as_deref()) {
        (now, wanted) if now == wanted => Ok(()),
        (Some(theirs), _) if !theirs.starts_with(MARK) => Ok(()),
        (_, Some(wanted)) => update(&["State=DRAIN", &format!("Reason={wanted}")]).map(drop),
        // RESUME would also bring back a node that is down.
        (_, None) => update(&["State=UNDRAIN"]).map(drop),
    }
}

/// `scontrol show node` has `Reason=TEXT [USER@TIME]` on a line of its own. Slurm 24.11 keeps that after
/// the node is back in service, so it counts only while the state says otherwise.
fn reason_in(report: &str) -> Option<&str> {
    let field = |name: &str| report.lines().find_map(|line| line.trim().strip_prefix(name));
    let state = field("State=")?.split(' ').next()?;
    let reason = field("Reason=")
        .filter(|_| ["DRAIN", "DOWN", "FAIL"].iter().any(|flag| state.split('+').any(|part| part.starts_with(flag))))?;
    Some(reason.rsplit_once(" [").map_or(reason, |(text, _)| text))
}

fn run(program: &str, arguments: &[&str]) -> Result<String> {
    let mut command = Command::new(program);
    // An administrator's SQUEUE_USERS or SLURM_CLUSTERS would make running jobs look ended.
    let misleads = |name: &OsString| name.as_encoded_bytes().starts_with(b"SQUEUE_") || name == "SLURM_CLUSTERS";
    for name in std::env::vars_os().map(|(name, _)| name).filter(misleads) {
        command.env_remove(name);
    }
    let output =
        command.args(arguments).stdin(Stdio::null()).output().with_context(|| format!("cannot run {program}"))?;
    let text = String::from_utf8_lossy(&output.stdout);
    // scontrol says some of its errors on standard output.
    ensure!(output.status.success(), "{program} failed: {}", (String::from_utf8_lossy(&output.stderr) + text).trim());
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_reason_counts_only_while_the_node_is_out_of_service() {
        for (state, counts) in
            [("IDLE+DRAIN", true), ("DOWN*", true), ("IDLE+NOT_RESPONDING", false), ("IDLE+POWERED_DOWN", false)]
        {
            let report =
                format!("NodeName=a\n   State={state} ThreadsPerCore=1\n   Reason=State=DOWN [2] [root@2026-01-01]\n");
            assert_eq!(super::reason_in(&report), counts.then_some("State=DOWN [2]"), "{state}");
        }
    }
}
