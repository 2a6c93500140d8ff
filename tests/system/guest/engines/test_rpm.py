"""The RPM's scripts under real systemd. The guest's rpm knows none of Debian's packages, hence --nodeps."""

import pytest
from host import GUARD, PROBE, login, only

SETTINGS = ""
RPM = "rpm --nodeps"


@pytest.fixture
def installed(host):
    assert host.succeeds("test -e /mnt/gpufence.rpm"), "set GPUFENCE_RPM beside GPUFENCE_DEB"
    host.run("dpkg --purge gpufence; groupdel gpufence")
    host.run(f"{RPM} --install /mnt/gpufence.rpm; gpasswd --add alice gpufence")
    yield host
    host.attempt(f"gpufence cancel --user alice --grace 0; {RPM} --erase gpufence")
    host.run("rm -rf /etc/gpufence")
    host.install()


def test_it_starts_an_agent_and_an_upgrade_or_a_removal_spares_jobs(installed):
    host = installed
    assert host.unit("gpufence", "UnitFileState") == "enabled"
    host.configure(GUARD)
    job = host.start_job(1, starter=login)

    agent = host.agent_pid()
    host.run(f"{RPM} --upgrade --replacepkgs /mnt/gpufence.rpm")
    assert host.agent_pid() not in (0, agent)
    assert host.run("cat /etc/gpufence/config.toml") == GUARD.strip()

    assert "jobs keep running" in host.run(f"{RPM} --erase gpufence 2>&1")
    assert not host.succeeds("command -v gpufence || pgrep --exact gpufence")
    job.assert_undisturbed()

    host.run(f"{RPM} --install /mnt/gpufence.rpm")
    assert host.gpus()[1]["allocations"] == [job.name]
    job.assert_undisturbed()


def test_removing_it_lifts_the_guard_and_keeps_only_settings_and_records(installed):
    host = installed
    host.configure(GUARD)
    assert host.run(login(PROBE)) == only()
    host.run(f"{RPM} --erase gpufence")
    assert host.run(login(PROBE)) == only(0, 1, 2, 3)
    left = host.run("find /etc /run /usr /var/lib /sys/fs/cgroup -name '*gpufence*' -not -path '/run/systemd/*'")
    of_other_tests = {"/etc/slurm/gpufence", "/var/lib/kubelet/device-plugins/gpufence.sock"}
    assert set(left.split()) - of_other_tests == {"/etc/gpufence", "/var/lib/gpufence"}
    assert host.run("ls /etc/gpufence") == "config.toml.rpmsave"
