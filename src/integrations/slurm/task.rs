//! The TaskProlog.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use nix::errno::Errno;
use nix::unistd::{AccessFlags, access};

use super::job;
use super::note::{self, Note};
use crate::integrations::host::Nodes;
use crate::process;
use crate::wire::{CgroupVersion, DeviceNumber};

/// Slurm sets these for every vendor at once, by numbers that may be wrong behind a fence.
const BY_ORDINAL: [&str; 4] =
    ["CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "ZE_AFFINITY_MASK", "GPU_DEVICE_ORDINAL"];

/// The environment of this process's task, if it is behind its job's fence.
pub(super) fn environment(node: &str) -> Result<BTreeMap<String, String>> {
    let note = own_note(node)?;
    let mut nodes = Nodes::default();
    let mut probe =
        |device: &DeviceNumber| nodes.path(*device).map(|node| access(&node, AccessFlags::R_OK | AccessFlags::W_OK));
    for device in &note.denied_devices {
        ensure!(
            probe(device) != Some(Ok(())),
            "this task could open {device}, which is not the job's: slurm.conf needs PrologFlags=Contain"
        );
    }
    let opens = |place: &usize| note.gpus[*place].iter().all(|device| probe(device) != Some(Err(Errno::EPERM)));
    let visible: Vec<usize> = (0..note.gpus.len()).filter(opens).collect();
    // The GPUs that Slurm has given the task. One without any may carry whatever its user's shell had.
    let bound = std::env::var("CUDA_VISIBLE_DEVICES").ok().and_then(|list| job::places(&list)).unwrap_or_default();
    Ok(narrowed(note.env, &choose(&visible, &note.numbers, &bound, note.version)))
}

/// Goes by the cgroup, since in a heterogeneous step `SLURM_JOB_ID` is the first part's in every part.
fn own_note(node: &str) -> Result<Note> {
    let notes = note::all(node);
    let version = notes.first().with_context(|| format!("the Prolog has fenced no job on {node}"))?.version;
    let cgroup = process::cgroup_of(std::process::id(), version)?;
    notes.into_iter().find(|note| note.cgroups.iter().any(|fenced| cgroup.starts_with(fenced))).with_context(|| {
        format!(
            "Slurm put this task in {}, which the Prolog has not fenced: see --cgroup in `gpufence slurm --help`",
            cgroup.display()
        )
    })
}

/// The `visible` places that `bound` means, each after its ordinal. With `ConstrainDevices`, which v1
/// needs, Slurm fences steps and tasks itself, and counts from 0 behind that. Without, it uses its `numbers`.
fn choose(visible: &[usize], numbers: &[usize], bound: &[usize], version: CgroupVersion) -> Vec<(usize, usize)> {
    let is_bound = |(ordinal, place): &(usize, usize)| match version {
        _ if bound.len() == visible.len() => true,
        CgroupVersion::V1 => bound.contains(ordinal),
        CgroupVersion::V2 => numbers.get(*place).is_some_and(|number| bound.contains(number)),
    };
    visible.iter().copied().enumerate().filter(is_bound).collect()
}

/// An allocation's environment for some of its GPUs, each given by its ordinal for the task and its
/// place in the allocation.
fn narrowed(mut env: BTreeMap<String, String>, chosen: &[(usize, usize)]) -> BTreeMap<String, String> {
    for (name, value) in &mut env {
        // HIP counts among the GPUs that ROCR's variable has left.
        if name == "HIP_VISIBLE_DEVICES" && !value.is_empty() {
            *value = (0..chosen.len()).map(|ordinal| ordinal.to_string()).collect::<Vec<_>>().join(",");
        }
        let by_ordinal = BY_ORDINAL.contains(&name.as_str());
        if !by_ordinal && (name != "NVIDIA_VISIBLE_DEVICES" || value == "void") {
            continue;
        }
        let all: Vec<&str> = value.split(',').collect();
        let entry = |(ordinal, place): &(usize, usize)| match *all.get(*place)? {
            // A MIG slice goes by its UUID.
            number if by_ordinal && number.parse::<usize>().is_ok() => Some(ordinal.to_string()),
            name => Some(name.to_owned()),
        };
        *value = chosen.iter().filter_map(entry).collect::<Vec<_>>().join(",");
    }
    env
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slurms_numbers_are_understood_with_and_without_its_own_fence() {
        for version in [CgroupVersion::V1, CgroupVersion::V2] {
            assert_eq!(choose(&[1], &[2, 5], &[0], version), [(0, 1)]);
            assert_eq!(choose(&[0, 1], &[2, 5], &[], version), []);
        }
        assert_eq!(choose(&[0, 1], &[1, 2], &[1], CgroupVersion::V1), [(1, 1)]);
        assert_eq!(choose(&[0, 1], &[1, 2], &[1], CgroupVersion::V2), [(0, 0)]);
    }

    #[test]
    fn hip_counts_among_the_gpus_that_rocr_leaves_a_task() {
        let env = ["HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"].map(|name| (name.to_owned(), "0,1,2".to_owned()));
        assert_eq!(narrowed(env.into(), &[(1, 1), (2, 2)]).into_values().collect::<Vec<_>>(), ["0,1", "1,2"]);
    }

    #[test]
    fn a_task_counts_its_gpus_afresh_but_names_them_as_its_job_does() {
        let second_of_two = |cuda: &str| {
            let env = [("CUDA_VISIBLE_DEVICES", cuda), ("GPUFENCE_ALLOCATION", "a"), ("NVIDIA_VISIBLE_DEVICES", "4,7")];
            let env = env.map(|(name, value)| (name.to_owned(), value.to_owned())).into();
            narrowed(env, &[(0, 1)]).into_values().collect::<Vec<_>>()
        };
        assert_eq!(second_of_two("0,1"), ["0", "a", "7"]);
        assert_eq!(second_of_two("MIG-a,MIG-b"), ["MIG-b", "a", "7"]);
    }
}
