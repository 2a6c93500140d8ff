"""With the guard on user.slice, a login gets a GPU only through the agent."""

from host import GUARD, PROBE, login, only
from machine import wait_for

SETTINGS = GUARD
EVERY_GPU = only(0, 1, 2, 3)


def test_a_login_gets_a_gpu_only_through_run(host):
    assert host.run(login(PROBE)) == only()
    assert host.run(login(f"gpufence run --gpu 2 -- {PROBE}")) == only(2)
    assert host.run(PROBE) == EVERY_GPU, "services are not guarded"


def test_root_gets_round_the_guard_with_unguarded(host):
    assert host.run(login(f"{PROBE}; gpufence unguarded -- {PROBE}", user="root")).splitlines() == [only(), EVERY_GPU]


def test_the_guard_holds_while_the_agent_is_stopped(host):
    # On v1, systemd rewrites the rules of user.slice at a reload and at a user's first login.
    host.run("systemctl stop gpufence user-1001.slice; systemctl daemon-reload")
    assert host.run(login(PROBE, user="bob")) == only()


def test_teardown_lifts_the_guard_but_not_under_a_job(host):
    job = host.start_job(1)
    host.run("systemctl stop gpufence")
    assert not host.succeeds("gpufence teardown")
    job.assert_undisturbed()
    assert host.run(login(PROBE)) == only()

    host.run(f"systemctl start gpufence; gpufence release {job.name} --kill --wait; systemctl stop gpufence")
    host.run("gpufence teardown")
    assert host.run(login(PROBE)) == EVERY_GPU
    assert host.run("find /sys/fs/cgroup -name 'gpufence*' -not -name gpufence.service") == ""


def test_removing_the_setting_lifts_the_guard(host):
    assert host.run(login(PROBE)) == only()
    host.configure("")
    assert host.run(login(PROBE)) == EVERY_GPU


def test_a_guarded_slice_is_picked_up_when_it_appears(host):
    host.configure('[cgroups]\nguard = ["late.slice"]\n')
    host.run("systemd-run --unit=late --slice=late.slice sleep infinity")
    probe = f"systemd-run --quiet --pipe --slice=late.slice {PROBE}"
    wait_for("the guard on late.slice", lambda: host.run(probe) == only())
    host.run("systemctl stop late.slice")
