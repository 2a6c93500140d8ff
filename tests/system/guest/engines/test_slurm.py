"""Slurm under systemd, set up as docs/admins/slurm.md says. The guest is its controller and its one node."""

import re
from pathlib import Path

import pytest
from host import PROBE, Job, fresh_id, login, only
from machine import wait_for

SETTINGS = ""
MANUAL = (Path(__file__).parents[4] / "docs/admins/slurm.md").read_text()
HOOK, LINKS = re.findall(r"```sh\n(.*?)```", MANUAL, re.S)[:2]
(NEEDED,) = re.findall(r"```ini\n(.*?)```", MANUAL, re.S)
# Debian builds Slurm for several slurmd on a host. GPU 0 is not Slurm's.
FLAGS = '--gpu 1,2,3 --cgroup "/system.slice/${SLURMD_NODENAME}_slurmstepd.scope"'
CLUSTER = """ClusterName=test
SlurmctldHost=guest
SlurmUser=slurm
MessageTimeout=100
BatchStartTimeout=200
MpiDefault=none
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
StateSaveLocation=/var/lib/slurm/slurmctld
SlurmdSpoolDir=/var/lib/slurm/slurmd
NodeName=guest CPUs=8 Gres=gpu:3
PartitionName=all Nodes=guest Default=YES
"""
# Slurm needs an address that is not loopback.
NETWORK = """ip link add dummy0 type dummy; ip address add 192.0.2.1/24 dev dummy0; ip link set dummy0 up
echo 192.0.2.1 guest >>/etc/hosts"""
TASK = f"sh -c 'echo cuda=$CUDA_VISIBLE_DEVICES $({PROBE})'"

pytestmark = pytest.mark.only_on("v2")


@pytest.fixture(scope="module")
def cluster(guest):
    guest.prepare(SETTINGS)
    guest.write("/etc/slurm/gpufence/hook", f"{HOOK.strip()} {FLAGS}\n")
    guest.write("/etc/slurm/slurm.conf", NEEDED + CLUSTER)
    guest.write("/etc/slurm/cgroup.conf", "ConstrainDevices=no\n")
    guest.run(f"{NETWORK}\n{LINKS}\nsystemctl restart munge slurmctld slurmd")
    wait_for("the node", lambda: state(guest) == "idle none")
    yield
    guest.run("systemctl stop slurmd slurmctld")


@pytest.fixture
def node(cluster, host):
    yield host
    host.run("scancel --partition=all")
    wait_for("the jobs to end", lambda: not host.run("squeue --noheader"))


def state(host):
    return host.attempt("sinfo --noheader --format='%T %E'").out


def as_bob(host, command):
    """Bob is not in the group gpufence, and need not be."""
    return host.run(f"cd /tmp; setpriv --reuid=bob --regid=bob --init-groups {command}")


def allocations(host):
    return host.api("GET", "/v1/allocations")["allocations"]


def test_a_job_opens_only_its_gpus_and_gives_them_back(node):
    assert as_bob(node, f"srun --quiet --gres=gpu:2 {TASK}") == f"cuda=0,1 {only(1, 2)}"
    wait_for("the Epilog", lambda: not allocations(node))
    # The Epilog removes them after the release.
    wait_for("its cgroups to go", lambda: not node.run("find /sys/fs/cgroup/system.slice/*slurmstepd.scope -name 'job_*'"))


def test_a_job_without_gpus_opens_none(node):
    assert as_bob(node, f"srun --quiet {TASK}") == f"cuda= {only()}"


def test_a_batch_job_stays_fenced_beside_a_run_while_the_daemons_restart(node):
    batch = Job(node, fresh_id("batch"), gpu=1)
    as_bob(node, f"sbatch --gres=gpu:1 --wrap '{PROBE} {batch.name}'")
    beside = node.start_job(0, starter=login)
    batch.wait_for_rounds()
    labels = [one["request"].get("labels", {}) for one in allocations(node)]
    assert [one["slurm_user"] for one in labels if one] == ["bob"]

    node.run("systemctl daemon-reload; systemctl kill --signal=KILL gpufence; systemctl restart gpufence slurmd")
    assert not node.succeeds("gpufence allocate --gpu 1")
    assert as_bob(node, f"srun --quiet --gres=gpu:2 {PROBE}") == only(2, 3)
    batch.assert_undisturbed()
    beside.assert_undisturbed()


def test_a_cordon_drains_the_node_until_it_is_lifted(node):
    check = "/etc/slurm/gpufence/health-check"
    node.run(f"gpufence cordon 2 --reason fan; {check}")
    assert state(node) == "drained gpufence: GPU 2 is cordoned (fan)"
    node.run(f"gpufence uncordon 2; {check}")
    wait_for("the drain to be lifted", lambda: state(node) == "idle none")
