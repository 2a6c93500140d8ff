"""Whatever happens to systemd or the agent, no job dies and no fence opens.

The same jobs run through all these tests, and try every GPU ten times a second.
"""

import json
import shlex
from dataclasses import dataclass

import pytest
from host import DETACHED, GUARD, Host, Job, login
from machine import wait_for

MEMORY_MIB = 96


@dataclass
class Workload:
    host: Host
    from_login: Job
    from_service: Job
    empty: str

    def assert_running(self):
        self.from_login.assert_undisturbed()
        self.from_service.assert_undisturbed()
        limit = "memory.max" if self.host.layout == "v2" else "memory.limit_in_bytes"
        cgroup = f"{self.host.controller('memory')}/gpufence/{self.from_service.name}"
        seen = self.host.run(f"cat {cgroup}/{limit}; grep -xFf /tmp/{self.from_service.name}.pid {cgroup}/cgroup.procs")
        assert int(seen.split()[0]) == MEMORY_MIB << 20

    def assert_intact(self):
        self.assert_running()
        holders = [gpu["allocations"] for gpu in self.host.gpus()]
        assert holders == [[self.from_login.name], [self.from_service.name], [self.empty], []]
        assert json.loads(self.host.run(f"gpufence verify {self.empty} --json"))["ok"]


@pytest.fixture(scope="module")
def workload(guest):
    guest.prepare(GUARD)

    # Each starter leaves a `sleep` behind, whose end shows that systemd has killed all that it could.
    def from_login(job):
        return login(f"{job}; setsid -f sleep 1001h {DETACHED}")

    def from_service(job):
        return f"systemd-run --unit=starter sh -c {shlex.quote(job + '; exec sleep 1002h')}"

    return Workload(
        guest,
        guest.start_job(0, starter=from_login),
        guest.start_job(1, f"--cpus 0.5 --memory {MEMORY_MIB}m", starter=from_service),
        guest.run("gpufence allocate --gpu 2"),
    )


def wait_for_new_agent(host, old):
    wait_for("systemd to restart the agent", lambda: host.agent_pid() not in (0, old))


@pytest.mark.parametrize("verb", ["daemon-reload", "daemon-reexec"])
def test_jobs_survive_systemd(guest, workload, verb):
    agent = guest.agent_pid()
    guest.run(f"systemctl {verb}")
    workload.assert_intact()
    assert guest.agent_pid() == agent


def test_reload_applies_new_quotas_in_the_same_process(guest, workload):
    agent = guest.agent_pid()
    second_gpu = login("gpufence run --no-wait -- true")
    guest.run("printf '[users]\\nmax_gpus = 1\\n' >>/etc/gpufence/config.toml; systemctl reload gpufence")
    wait_for("the quota", lambda: guest.attempt(second_gpu).status == 125)
    guest.run("cat >/etc/gpufence/config.toml; systemctl reload gpufence", GUARD)
    wait_for("the quota to go", lambda: guest.succeeds(second_gpu))
    wait_for("the release", lambda: guest.gpus()[3]["available"])
    assert guest.agent_pid() == agent
    workload.assert_intact()


def test_jobs_survive_a_restart(guest, workload):
    agent = guest.agent_pid()
    guest.run("systemctl restart gpufence-shutdown; systemctl restart gpufence")
    assert guest.agent_pid() not in (0, agent)
    workload.assert_intact()


def test_fences_hold_with_no_agent_to_mend_them(guest, workload):
    guest.run("systemctl stop gpufence")
    assert guest.unit("gpufence", "Result") == "success"
    assert guest.unit("gpufence-shutdown", "ActiveState") == "active"
    guest.run("systemctl daemon-reload; systemctl daemon-reexec")
    # This makes systemd enable a controller for its own units and take it away again.
    guest.run("systemd-run --quiet --wait --property=CPUQuota=50% --property=DevicePolicy=closed true")
    workload.assert_running()
    guest.run("systemctl start gpufence")
    workload.assert_intact()


def test_a_killed_agent_is_restarted(guest, workload):
    agent = guest.agent_pid()
    guest.run(f"kill -KILL {agent}")
    wait_for_new_agent(guest, agent)
    workload.assert_intact()


def test_the_watchdog_restarts_a_hung_agent_and_spares_a_live_one(guest, workload):
    assert guest.unit("gpufence", "WatchdogUSec") == "30s"
    drop_in = "/run/systemd/system/gpufence.service.d/watchdog.conf"
    guest.write(drop_in, "[Service]\nWatchdogSec=8\n")
    guest.run("systemctl daemon-reload; systemctl restart gpufence")
    agent = guest.agent_pid()
    started = int(guest.unit("gpufence", "ActiveEnterTimestampMonotonic"))
    wait_for("a ping", lambda: int(guest.unit("gpufence", "WatchdogTimestampMonotonic")) > started + 1_000_000)
    assert guest.agent_pid() == agent

    guest.run(f"kill -STOP {agent}")
    wait_for_new_agent(guest, agent)
    assert "Watchdog timeout" in guest.run("journalctl --unit=gpufence --output=cat")
    guest.run(f"rm {drop_in}; systemctl daemon-reload; systemctl restart gpufence")
    workload.assert_intact()


def test_jobs_survive_a_package_upgrade(guest, workload):
    agent = guest.agent_pid()
    guest.run("dpkg --install /mnt/upgrade.deb")
    assert guest.run("dpkg-query --show gpufence").endswith("+upgrade")
    upgraded = guest.agent_pid()
    assert upgraded not in (0, agent)
    assert guest.run(f"readlink /proc/{upgraded}/exe") == "/usr/bin/gpufence"
    assert guest.run("cat /etc/gpufence/config.toml") == GUARD.strip()
    workload.assert_intact()


def test_jobs_outlive_the_session_and_the_service_that_started_them(guest, workload):
    count = "pgrep --count --full --exact 'sleep 100[12]h'"
    assert guest.run(count) == "2"
    guest.run("loginctl terminate-user alice; systemctl stop starter user-1000.slice")
    wait_for("the starters to end", lambda: guest.attempt(count).out == "0")
    workload.assert_intact()
