"""slurmctld with two slurmd, each with an agent of its own, on cgroup v1.

Slurm refuses v2 on a kernel that has v1 hierarchies too, whatever is mounted.
"""

import os
import re
import shutil
import subprocess
import unittest
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from testhost import PROBE, SCRATCH, Agent, eventually, install, main, output, run, slurm_state, start_slurm, write

HERE = Path(__file__).resolve().parent
HOOKS = Path("/etc/slurm/gpufence")
WORK = SCRATCH / "work"
AS_USER = {"user": 65534, "group": 65534, "extra_groups": [], "cwd": WORK}
# Node a has /dev/nvidia0 to 3, and keeps 0 from Slurm. Node b has 4 and 5, in the other order.
HOOK = """#!/bin/sh
export PATH=/usr/bin:/bin
[ "$SLURMD_NODENAME" = a ] && set -- --gpu 1,2,3
[ -e /run/skip-"${0##*/}" ] && exit
[ -e /run/extra-flags ] && set -- "$@" $(cat /run/extra-flags) || set -- "$@" --cgroup "/slurm_$SLURMD_NODENAME"
exec gpufence slurm "${0##*/}" --agent "/run/gpufence/$SLURMD_NODENAME.sock" --patience 2s "$@"
"""


def setUpModule():
    global agents
    install("slurm", gpus=6)
    write("/usr/bin/probe", f'#!/bin/sh\nprintf "%s " "$SLURMD_NODENAME cuda=$CUDA_VISIBLE_DEVICES"\n{PROBE}', 0o755)
    write(HOOKS / "hook", HOOK, 0o755)
    for name in ("prolog", "task-prolog", "epilog", "health-check", "gres-conf"):
        (HOOKS / name).symlink_to("hook")
    WORK.mkdir()
    WORK.chmod(0o777)
    agents = {"a": Agent(range(4), "a"), "b": Agent([5, 4], "b")}
    shutil.copy(HERE / "slurm.conf", "/etc/slurm")
    # As on many clusters. It must not apply to these nodes.
    write("/etc/slurm/gres.conf", "AutoDetect=nvml\n" + "".join(hook("gres-conf", node).stdout for node in agents))
    start_slurm(agents)


def hook(name, node, **variables):
    return run(HOOKS / name, env={"SLURMD_NODENAME": node, **variables})


def srun(*arguments, **options):
    return run("srun", "--quiet", *arguments, **AS_USER, **options)


def sbatch(script, *flags):
    return output("sbatch", "--parsable", "--open-mode=append", *flags, "--wrap", script, **AS_USER)


def printed(job, count):
    file = WORK / f"slurm-{job}.out"

    def lines():
        found = re.findall(r".*opens=.*(?=\n)", file.read_text()) if file.exists() else []
        return found if len(found) >= count else None

    return eventually(f"the output of job {job}", lines)


def held(node):
    return [[gpu["index"] for gpu in allocation["gpus"]] for allocation in agents[node].allocations()]


class Slurm(unittest.TestCase):
    def tearDown(self):
        run("scancel", "--partition=all")
        eventually("the jobs to end", lambda: not output("squeue", "--noheader"))
        for agent in agents.values():
            agent.release_all()
        eventually("both nodes to be idle", lambda: all(slurm_state(node) == "idle none" for node in agents))

    def switch_on(self, name, text=""):
        """Changes what the hooks do, until the test ends."""
        write(f"/run/{name}", text)
        self.addCleanup(Path("/run", name).unlink, missing_ok=True)

    def test_a_job_on_two_nodes_opens_only_its_gpus(self):
        lines = srun("-N2", "--gres=gpu:1", "probe").stdout.splitlines()
        self.assertEqual(sorted(lines), ["a cuda=0 opens=1", "b cuda=0 opens=5"])
        eventually("the Epilogs", lambda: not held("a") and not held("b"))
        eventually("the cgroups to go", lambda: not list(Path("/sys/fs/cgroup/devices").glob("slurm_?/*/job_*")))

    def test_each_part_of_a_heterogeneous_job_opens_its_own_gpus(self):
        lines = srun("-wa", "--gres=gpu:1", "probe", ":", "-wb", "--gres=gpu:2", "probe").stdout.splitlines()
        self.assertEqual(sorted(lines), ["a cuda=0 opens=1", "b cuda=0,1 opens=45"])

    def test_a_health_check_by_hand_releases_no_running_job(self):
        printed(sbatch("probe; sleep 600", "-wa", "--gres=gpu:1"), 1)
        self.assertEqual(hook("health-check", "a", SQUEUE_USERS="root", SLURM_CLUSTERS="other").stdout, "")
        self.assertEqual([allocation["state"] for allocation in agents["a"].allocations()], ["active"])

    def test_a_job_without_gpus_opens_none(self):
        self.assertEqual(srun("-wa", "probe").stdout, "a cuda= opens=\n")

    def test_batch_jobs_are_in_the_ledger_while_they_run(self):
        first = sbatch("probe; sleep 600", "-wa", "--gres=gpu:1")
        self.assertEqual(printed(first, 1), ["a cuda=0 opens=1"])
        second = sbatch("probe; srun probe; sleep 600", "-wa", "--gres=gpu:2")
        self.assertEqual(printed(second, 2), ["a cuda=0,1 opens=23"] * 2)
        self.assertEqual(held("a"), [[1], [2, 3]])
        labels = agents["a"].allocations()[0]["request"]["labels"]
        self.assertEqual(labels, {"slurm_job": first, "slurm_node": "a", "slurm_user": "nobody"})
        self.assertNotEqual(agents["a"].cli("allocate", "--gpu", "1", check=False).returncode, 0)
        self.assertEqual(agents["a"].cli("run", "--no-wait", "--", "probe").stdout.split()[-1], "opens=0")
        run("scancel", first)
        eventually("the Epilog", lambda: held("a") == [[2, 3]])

    def test_each_task_is_told_the_gpu_that_slurm_bound_it_to(self):
        lines = srun("-wa", "-n2", "--gpus-per-task=1", "probe").stdout.splitlines()
        self.assertEqual(sorted(lines), ["a cuda=0 opens=1", "a cuda=0 opens=2"])

    def test_the_fence_does_not_rest_on_the_task_prolog(self):
        self.switch_on("skip-task-prolog")
        self.assertEqual(srun("-wa", "--gres=gpu:1", "probe").stdout.split()[-1], "opens=1")

    def test_a_task_outside_the_fence_does_not_start(self):
        self.switch_on("extra-flags", "--cgroup /elsewhere")
        done = srun("-wa", "--gres=gpu:1", "probe", check=False)
        self.assertNotEqual(done.returncode, 0)
        self.assertNotIn("opens", done.stdout)
        self.assertIn("Slurm put this task in /slurm_a/", done.stdout)

    def test_a_requeued_job_gets_a_new_allocation(self):
        job = sbatch("probe; sleep 600", "-wb", "--gres=gpu:2", "--requeue")
        printed(job, 1)
        [before] = agents["b"].allocations()
        run("scontrol", "requeue", job)
        self.assertEqual(printed(job, 2), ["b cuda=0,1 opens=45"] * 2)
        [after] = agents["b"].allocations()
        self.assertNotEqual(before["id"], after["id"])

    def test_a_missed_epilog_leaks_nothing(self):
        self.switch_on("skip-epilog")
        self.switch_on("skip-health-check")
        for _ in range(2):
            self.assertEqual(srun("-wb", "--gres=gpu:2", "probe").stdout, "b cuda=0,1 opens=45\n")
        os.unlink("/run/skip-health-check")
        eventually("the health check", lambda: not held("b") and not os.listdir("/run/gpufence-slurm"))

    def test_the_epilog_removes_a_cgroup_that_a_process_lingered_in(self):
        self.switch_on("skip-health-check")
        job = {"SLURM_JOB_ID": "99999", "SLURM_JOB_UID": "65534", "SLURM_JOB_GPUS": "0"}
        hook("prolog", "a", **job)
        cgroup = Path("/sys/fs/cgroup/devices/slurm_a/uid_65534/job_99999")
        with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as lingering, ThreadPoolExecutor() as pool:
            (cgroup / "cgroup.procs").write_text(str(lingering.pid))
            epilog = pool.submit(hook, "epilog", "a", **job)
            eventually("the release", lambda: [one["state"] for one in agents["a"].allocations()] == ["releasing"])
            lingering.communicate()
            epilog.result()
        self.assertEqual((held("a"), cgroup.exists()), ([], False))

    def test_a_withheld_gpu_drains_the_node_until_it_is_back(self):
        agents["a"].cli("cordon", "0")
        self.addCleanup(agents["a"].cli, "uncordon", "0")
        agents["a"].cli("cordon", "2", "--reason", 'fan [2] "loud" State=DOWN')
        drained = "drained gpufence: GPU 2 is cordoned (fan [2]  loud  State=DOWN)"
        eventually("the drain", lambda: slurm_state("a") == drained)
        eventually("the other node to be idle", lambda: slurm_state("b") == "idle none")
        agents["a"].cli("uncordon", "2")
        eventually("the drain to be lifted", lambda: slurm_state("a") == "idle none")

    def test_an_administrators_drain_is_neither_replaced_nor_lifted(self):
        run("scontrol", "update", "NodeName=b", "State=DRAIN", "Reason=new disk")
        agents["b"].cli("cordon", "0")
        self.assertIn("GPU 0 is cordoned", hook("health-check", "b").stdout)
        self.assertEqual(slurm_state("b"), "drained new disk")
        agents["b"].cli("uncordon", "0")
        self.assertEqual(hook("health-check", "b").stdout, "")
        self.assertEqual(slurm_state("b"), "drained new disk")
        run("scontrol", "update", "NodeName=b", "State=RESUME")

    def test_a_job_waits_while_another_user_holds_its_gpu(self):
        self.switch_on("skip-health-check")
        agents["b"].cli("allocate", "--id", "outsider", "--gpu", "0")
        job = sbatch("probe", "-wb", "--gres=gpu:2", "--requeue")
        eventually("the Prolog to refuse", lambda: slurm_state("b").startswith("drained gpufence: "))
        os.unlink("/run/skip-health-check")
        eventually("the health check", lambda: slurm_state("b") == "drained gpufence: GPU 0 is held by outsider")
        self.assertEqual(held("b"), [[0]])
        agents["b"].cli("release", "outsider")
        self.assertEqual(printed(job, 1), ["b cuda=0,1 opens=45"])

    def test_a_job_starts_steps_while_its_agent_is_down(self):
        script = "probe; until [ -e go ]; do sleep 0.1; done; srun probe; sleep 600"
        job = sbatch(script, "-wa", "--gres=gpu:1")
        printed(job, 1)
        agents["a"].crash()
        try:
            (WORK / "go").touch()
            self.assertEqual(printed(job, 2), ["a cuda=0 opens=1"] * 2)
            eventually("the drain", lambda: slurm_state("a").startswith("draining gpufence: no agent is running"))
        finally:
            agents["a"].start()
        eventually("the drain to be lifted", lambda: slurm_state("a") == "mixed none")
        self.assertEqual(held("a"), [[1]])


if __name__ == "__main__":
    main()
