from host import GUARD, PROBE, login, only

SETTINGS = GUARD


def test_purging_spares_a_running_job_and_a_new_installation_finds_it(host):
    job = host.start_job(0)
    assert "jobs keep running" in host.run("dpkg --purge gpufence 2>&1")
    assert not host.succeeds("command -v gpufence || pgrep --exact gpufence")
    assert host.run("ls /var/lib/gpufence")
    job.assert_undisturbed()

    host.install()
    assert host.gpus()[0]["allocations"] == [job.name]
    job.assert_undisturbed()


def test_removing_lifts_the_guard_and_purging_leaves_nothing(host):
    assert host.run(login(PROBE)) == only()
    host.run("dpkg --remove gpufence")
    assert host.run(login(PROBE)) == only(0, 1, 2, 3)
    assert host.run("ls /etc/gpufence") == "config.toml"
    assert host.run("ls /var/lib/gpufence")

    host.run("dpkg --purge gpufence")
    assert host.run("find /etc /run /var/lib /sys/fs/cgroup -name 'gpufence*' -not -path '/run/systemd/*'") == ""
