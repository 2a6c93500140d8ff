"""What `doctor` says of live logins, and of a host whose units have been changed."""

import pytest
from host import DETACHED, GUARD, PROBE, login, only

SETTINGS = GUARD
SSHD = "system.slice/sshd.service"


@pytest.fixture
def session(host):
    """The pid of a process in a live login."""
    pid = host.run(login(f"sleep infinity {DETACHED} & echo $!"))
    yield pid
    host.run(f"kill {pid}")


def failures(findings):
    return [finding for check in findings.values() for finding in check if finding["verdict"] == "fail"]


def test_the_guard_is_proved_from_a_live_login(host, session):
    findings = host.doctor()
    assert failures(findings) == []
    assert [finding["verdict"] for finding in findings["logins"]] == ["ok"] * 4
    assert "/system.slice/cron.service can open no GPU" in [finding["detail"] for finding in findings["logins"]]
    assert "the live logins in /user.slice" in findings["logins"][-1]["detail"]
    assert [finding["verdict"] for check in ("shutdown", "logout") for finding in findings[check]] == ["ok", "ok"]


@pytest.mark.only_on("v1")
def test_a_login_that_stays_in_the_cgroup_of_sshd_fails_it_until_that_is_guarded(host, session):
    # This is where systemd 239 can leave a login.
    procs = f"/sys/fs/cgroup/devices/{SSHD}/cgroup.procs"
    host.run("systemd-run --unit=sshd --property=Delegate=devices sleep infinity")
    try:
        host.run(f"echo {session} >{procs}")
        assert host.run(f"echo $$ >{procs}; {PROBE}") == only(0, 1, 2, 3)
        (failure,) = failures(host.doctor())
        assert f"the logins of alice in /{SSHD} (pid {session}) can open 226:" in failure["detail"]
        assert f'add "{SSHD}" to cgroups.guard' in failure["fix"]

        host.configure(f'[cgroups]\nguard = ["user.slice", "{SSHD}"]\n')
        assert host.run(f"echo $$ >{procs}; {PROBE}") == only()
        assert failures(host.doctor()) == []
    finally:
        host.run("systemctl stop sshd")


@pytest.mark.only_on("hybrid")
def test_a_useless_guard_low_limits_and_a_stopped_shutdown_unit_are_named(host, session):
    drop_in = "/run/systemd/system/gpufence.service.d/limits.conf"
    host.write(drop_in, "[Service]\nLimitMEMLOCK=8M\n")
    try:
        host.run("systemctl daemon-reload")
        host.configure('[cgroups]\nguard = ["machine.slice"]\n[launch]\nenabled = true\n')
        host.run("systemctl stop gpufence-shutdown")
        findings = host.doctor()
    finally:
        host.run(f"rm {drop_in}; systemctl daemon-reload")
    assert {failure["fix"] for failure in failures(findings)} == {
        'add "user.slice" to cgroups.guard, and restart the agent'
    }
    assert "LimitMEMLOCK=infinity" in findings["limits"][0]["fix"]
    assert "systemctl start gpufence-shutdown.service" in findings["shutdown"][0]["fix"]
