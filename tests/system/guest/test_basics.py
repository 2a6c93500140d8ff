"""What a fresh installation gives, with the packaged settings."""

import pytest
from host import PROBE, fresh_id, login, only
from machine import wait_for

SETTINGS = ""


def test_the_guest_has_the_layout_that_was_asked_for(guest):
    mounted = set(guest.run("findmnt --noheadings --list --types cgroup,cgroup2 --output FSTYPE").split())
    assert mounted == {"v2": {"cgroup2"}, "v1": {"cgroup"}, "hybrid": {"cgroup", "cgroup2"}}[guest.layout]


def test_installing_starts_an_enforcing_agent(guest):
    guest.install()
    assert guest.agent_pid()
    assert guest.unit("gpufence", "UnitFileState") == "enabled"
    node = guest.api("GET", "/v1/node")
    assert node["enforcing"]
    assert node["cgroup_version"] == ("v2" if guest.layout == "v2" else "v1")
    assert guest.run("stat --format=%a /var/lib/gpufence") == "711"


def test_the_package_has_settings_manuals_and_completions(host):
    assert host.run("cat /var/lib/dpkg/info/gpufence.conffiles") == "/etc/gpufence/config.toml"
    assert set(host.run("dpkg --listfiles gpufence").split()) >= {
        "/usr/share/man/man1/gpufence.1",
        "/usr/share/man/man1/gpufence-run.1",
        "/usr/share/bash-completion/completions/gpufence",
        "/usr/share/zsh/vendor-completions/_gpufence",
        "/usr/share/fish/vendor_completions.d/gpufence.fish",
    }


def test_a_member_of_the_group_opens_the_granted_gpus_and_no_other(host):
    assert host.run(login(PROBE)) == only(0, 1, 2, 3)
    assert host.run(login(f"gpufence run --gpu 1 --gpu 3 -- {PROBE}")) == only(1, 3)
    assert host.run(login(f"gpufence run --gpus 0 -- {PROBE}")) == only()


def test_other_users_may_look_but_not_allocate(host):
    host.run(login("gpufence status", user="bob"))
    assert host.attempt(login("gpufence run -- true", user="bob")).status == 125


def test_grants_are_logged_in_the_journal(host):
    name = fresh_id("logged")
    host.run(f"gpufence allocate --id {name}")
    wait_for("a journal entry", lambda: name in host.run("journalctl --unit=gpufence --output=cat"))


def test_bad_settings_fail_the_start_and_the_journal_says_where(host):
    try:
        with pytest.raises(AssertionError, match="gpufence.service"):
            host.configure('[users]\nmax_gpus = "many"\n')
        wait_for("the cause", lambda: "config.toml, line 2" in host.run("journalctl --unit=gpufence --output=cat"))
    finally:
        host.configure(SETTINGS)


@pytest.mark.only_on("v2")
def test_the_cpu_controller_is_turned_on_only_for_a_job_that_asks_for_cpus(host):
    handed_down = "cat /sys/fs/cgroup/gpufence/cgroup.subtree_control"
    host.run("systemctl stop gpufence; gpufence teardown; systemctl start gpufence")
    assert "cpu" not in host.run(f"gpufence run --gpu 0 -- {handed_down}").split()
    assert "cpu" in host.run(f"gpufence run --gpu 1 --cpus 0.5 -- {handed_down}").split()
