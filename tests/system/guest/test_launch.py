"""A launched command is the agent's child, yet no part of its service."""

from host import PROBE, fresh_id, only
from machine import wait_for

SETTINGS = "[launch]\nenabled = true\n"


def launch(host, script):
    name = fresh_id("launched")
    host.api("PUT", f"/v1/allocations/{name}", {"gpu_ids": ["1"]})
    host.api("PUT", f"/v1/allocations/{name}/launch", {"command": ["bash", "-ec", script], "user": "alice"})
    return name


def log(host, name, stream="stdout"):
    return host.request("GET", f"/v1/allocations/{name}/logs/{stream}").splitlines()


def test_a_command_its_logs_and_its_exit_code_outlive_the_agent(host):
    gate = f"/tmp/{fresh_id('gate')}"
    name = launch(
        host,
        f"{PROBE}; until [ -e {gate}.1 ]; do sleep 0.5; done\n"
        f"{PROBE} >result; cat result; until [ -e {gate}.2 ]; do sleep 0.5; done\n"
        "echo last words >&2; exit 7",
    )
    wait_for("the first line", lambda: log(host, name) == [only(1)])

    host.run(f"systemctl restart gpufence; touch {gate}.1")
    wait_for("the second line", lambda: log(host, name) == [only(1), only(1)])
    assert host.allocation(name)["state"] == "active"

    host.run(f"systemctl stop gpufence; touch {gate}.2")
    wait_for("its end", lambda: not host.succeeds("pgrep --uid alice --full 'last words'"))
    host.run("systemctl start gpufence")
    allocation = host.released(name)
    assert (allocation["release_reason"], allocation["exit_code"]) == ("exited", 7)
    assert log(host, name, "stderr") == ["last words"]


def test_a_command_has_limits_that_suit_nccl_and_nothing_else_from_the_unit(host):
    name = launch(
        host,
        "cat /proc/self/oom_score_adj; ulimit -Sn; ulimit -Sl; readlink /proc/self/ns/mnt; trap -p\n"
        "grep -E '^(NoNewPrivs|Seccomp):' /proc/self/status | tr -d '\\t'; env >&2",
    )
    assert host.released(name)["exit_code"] == 0
    mounts = host.run("readlink /proc/1/ns/mnt")
    assert log(host, name) == ["0", "65536", "unlimited", mounts, "NoNewPrivs:0", "Seccomp:0"]
    assert [finding["verdict"] for finding in host.doctor()["limits"]] == ["ok"]
    variables = {line.partition("=")[0] for line in log(host, name, "stderr")}
    assert "GPUFENCE_ALLOCATION" in variables
    assert not variables & {"NOTIFY_SOCKET", "WATCHDOG_PID", "WATCHDOG_USEC", "INVOCATION_ID", "JOURNAL_STREAM"}
