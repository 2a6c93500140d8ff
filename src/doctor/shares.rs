//! Whether shares have hard limits on GPU memory, and a proof of them on a free GPU.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, ensure};
use nix::unistd::geteuid;

use super::{Findings, Running, listed};
use crate::config::Config;
use crate::gpu::cuda;
use crate::model::{Discovery, words};
use crate::wire::{AllocationId, Code, Gpu, Release, Request, State, Vendor};

const CHECK: &str = "shares";
const CUDA_LIBRARY: &str = "libcuda.so.1";
/// With room for a CUDA context.
const SHARE_MIB: u64 = 2048;
/// The first fits into the share. The second, on top of it, does not.
const SIZES_MIB: [u64; 2] = [256, SHARE_MIB];
const FIX: &str = "report it with `gpufence doctor --report`, and set gpus.hard_memory_limits = false meanwhile";

pub(super) fn check(findings: &mut Findings, settings: &Config, discovery: &Discovery, agent: Option<&Running>) {
    let needs: Vec<Option<&str>> = match agent {
        Some(agent) => agent.gpus.iter().map(|gpu| gpu.hard_memory_limits_need.as_deref()).collect(),
        None => discovery.gpus.iter().map(|gpu| discovery.hard_limits.get(&gpu.id)?.err()).collect(),
    };
    let mut policed: BTreeMap<&str, Vec<usize>> = BTreeMap::new();
    needs
        .iter()
        .enumerate()
        .for_each(|(index, need)| need.iter().for_each(|need| policed.entry(need).or_default().push(index)));
    for (need, indexes) in &policed {
        let gpus = listed(indexes);
        findings.ok(
            CHECK,
            format_args!("no hard limit on GPU {gpus}, so a job that takes more than its share is ended. A hard limit needs {need}"),
        );
    }
    if !needs.contains(&None) {
        return;
    }
    let is_free = |gpu: &&Gpu| gpu.hard_memory_limits && gpu.available && gpu.memory_mib >= Some(2 * SHARE_MIB);
    match agent.filter(|_| geteuid().is_root()).and_then(|agent| Some((agent, agent.gpus.iter().find(is_free)?))) {
        Some((agent, gpu)) => prove(findings, settings, agent, gpu),
        None => findings.skip(CHECK, "this host has hard limits; it takes root, the agent and a free GPU to prove one"),
    }
}

/// It asks the agent for a share like any caller, so no job is disturbed.
fn prove(findings: &mut Findings, settings: &Config, agent: &Running, gpu: &Gpu) {
    let library = settings
        .gpus
        .nvml_library
        .as_ref()
        .map_or(PathBuf::from(CUDA_LIBRARY), |nvml| nvml.with_file_name(CUDA_LIBRARY));
    let id: AllocationId = format!("doctor-{:08x}", fastrand::u32(..)).parse().expect("made of an id's characters");
    let mut child = match start_child(&library) {
        Ok(child) => child,
        Err(error) => return findings.skip(CHECK, error),
    };
    let request = Request {
        gpu_ids: Some(vec![gpu.id.to_string()]),
        share_mib: Some(SHARE_MIB),
        pids: vec![child.id()],
        release_when_empty: true,
        time_limit_seconds: Some(120),
        ..Request::default()
    };
    let (granted, index, share) = (agent.client.allocate(&id, &request), gpu.index, words::size(SHARE_MIB));
    let set = format!("a hard limit of {share} on GPU {index} was set and read back");
    match &granted {
        Err(error) if error.code() == Some(Code::EnforcementFailed) => findings.fail(CHECK, error, FIX),
        Err(error) => {
            findings.skip(CHECK, format_args!("cannot take a share of GPU {index} to prove its hard limit: {error}"))
        }
        Ok(one) if one.state != State::Active || !one.enforced.gpu_memory => {
            findings.fail(CHECK, format_args!("a share of GPU {index} got no hard limit"), FIX)
        }
        Ok(_) if gpu.vendor != Vendor::Nvidia => {
            findings.ok(CHECK, format_args!("{set}; no program was run against it"))
        }
        Ok(_) => match answer_of(&mut child) {
            Ok([true, false]) => {
                findings.ok(CHECK, format_args!("proved: {set}, and CUDA got memory within it and none beyond"))
            }
            Ok([_, true]) => findings.fail(CHECK, format_args!("{set}, but CUDA got memory beyond it"), FIX),
            Ok([false, _]) => findings.fail(CHECK, format_args!("{set}, but CUDA got no memory within it"), FIX),
            Err(error) => findings.warn(
                CHECK,
                format_args!("{set}, but not tried: {error:#}"),
                "see that a CUDA program runs here",
            ),
        },
    }
    let _ = child.kill().and_then(|()| child.wait());
    let _ = granted.and_then(|_| agent.client.release(&id, Release::default()));
}

fn start_child(library: &Path) -> Result<Child> {
    let mut command = Command::new("/proc/self/exe");
    command.args(["doctor", "--try-gpu-memory"]).arg(library).env_remove("CUDA_VISIBLE_DEVICES");
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().context("cannot start a process to try a hard limit")
}

/// Lets the child begin. If it hangs, its time limit ends it.
fn answer_of(child: &mut Child) -> Result<[bool; 2]> {
    drop(child.stdin.take());
    let text = std::io::read_to_string(child.stdout.take().context("it has no output")?)?;
    ensure!(!text.is_empty(), "the process that allocates memory has ended without an answer");
    serde_json::from_str::<Result<[bool; 2], String>>(&text)?.map_err(anyhow::Error::msg)
}

/// The child's side. It begins once its standard input ends, by when it is inside the share.
pub(crate) fn try_gpu_memory(library: &Path) -> Result<()> {
    std::io::stdin().read_to_end(&mut Vec::new())?;
    let answer = cuda::try_allocations(library, &SIZES_MIB).map_err(|error| format!("{error:#}"));
    Ok(serde_json::to_writer(std::io::stdout(), &answer)?)
}
