"""CPU and memory limits bind. The guest has one CPU."""

import json
import shlex

from host import DETACHED, fresh_id
from machine import wait_for

SETTINGS = ""
KILLED = 137


def spin(host, request):
    """Starts a busy loop in an allocation of its own, and returns its pid."""
    pid_file = f"/tmp/{fresh_id('spin')}"
    loop = shlex.quote(f"echo $$ >{pid_file}; while true; do true; done")
    host.run(f"setsid -f gpufence run --gpus 0 {request} -- sh -c {loop} {DETACHED}")
    return wait_for("the loop to start", lambda: host.attempt(f"cat {pid_file}").out)


def assert_percentages(host, pids, expected):
    """Other work in the guest can spoil one measurement, but no unlimited loop comes near these bounds."""
    seen = []
    for _ in range(5):
        seen.append([int(percent) for percent in host.run(f"/mnt/bin/cpu-shares {' '.join(pids)}").split()])
        if expected(*seen[-1]):
            return
    raise AssertionError(f"the loops took these percentages of the CPU: {seen}")


def test_a_job_over_its_memory_limit_is_killed(host):
    fill = "gpufence run --gpus 0 --memory 64m -- dd if=/dev/zero of=/dev/null count=1"
    assert host.attempt(f"{fill} bs=16M").status == 0
    assert host.attempt(f"{fill} bs=128M").status == KILLED


def test_cpus_is_a_weight_and_no_ceiling(host):
    light = spin(host, "--cpus 0.2")
    assert_percentages(host, [light], lambda alone: alone > 50)
    heavy = spin(host, "--cpus 0.6")
    assert_percentages(host, [light, heavy], lambda light, heavy: 2.3 * light < heavy < 4 * light)


def test_an_ended_job_has_its_cpu_time(host):
    name = fresh_id("busy")
    host.attempt(f"gpufence run --id {name} --gpus 0 --cpus 0.5 -- prlimit --cpu=2 sh -c 'while :; do :; done'")
    stats = json.loads(host.attempt(f"gpufence --json wait {name}").out)["allocations"][0]["stats"]
    assert 1.5 < stats["user_cpu_seconds"] + stats["system_cpu_seconds"] < 4


def test_a_fork_bomb_is_killed_whole(host):
    name = fresh_id("bomb")
    # Its processes keep replacing themselves, so any list of them is out of date at once.
    bomb = shlex.quote("$SIG{CHLD} = 'IGNORE'; $first = $$; while (1) { fork; exit if $$ != $first && rand() < 0.002 }")
    as_bob = "prlimit --nproc=32 setpriv --reuid=bob"
    host.run("systemctl stop user-1001.slice")
    host.run(f"setsid -f gpufence run --id {name} --gpu 0 --cpus 0.5 -- {as_bob} perl -e {bomb} {DETACHED}")
    members = f"cat {host.controller('devices')}/gpufence/{name}/cgroup.procs"
    wait_for("the bomb to grow", lambda: len(host.attempt(members).out.split()) > 10)

    host.run(f"gpufence release {name} --kill --wait")
    assert host.run(f"find /sys/fs/cgroup -name {name}") == ""
    assert host.gpus()[0]["available"]
    wait_for("the dead to be reaped", lambda: not host.succeeds("pgrep --uid bob"))


def test_strict_cpu_makes_cpus_a_ceiling(host):
    host.configure("[cgroups]\nstrict_cpu = true\n")
    assert_percentages(host, [spin(host, "--cpus 0.2")], lambda alone: 14 <= alone <= 24)


def test_cpu_percent_caps_all_allocations_together_until_it_is_removed(host):
    host.configure("[cgroups]\ncpu_percent = 30\n")
    loops = [spin(host, ""), spin(host, "--cpus 0.9")]
    assert_percentages(host, loops, lambda first, second: 22 <= first + second <= 35)
    host.configure("")
    assert_percentages(host, loops, lambda first, second: first + second > 50)
