from pathlib import Path

import pytest
from host import DETACHED, GUARD, PROBE, fresh_id, login, only
from machine import wait_for

SETTINGS = f"grace_seconds = 60\n{GUARD}"
SAVED = "/var/tmp/saved"
NEEDED = ["/run/link", "/srv/share/data", "/srv/optional/data"]
SCHEDULED = ["/var/tmp/cron", "/var/tmp/atd"]


def start_a_job_that_saves_its_work(host):
    """Returns what it needs for that: paths that go with the network, a remote file system and its login."""
    host.run(
        "systemd-run --unit=link --property=Before=network.target --property=Wants=network.target"
        " --property=RuntimeDirectory=link sleep infinity\n"
        "systemd-mount --type=tmpfs --options=_netdev --property=Before=remote-fs.target share /srv/share\n"
        "echo 'optional /srv/optional tmpfs _netdev,nofail' >>/etc/fstab\n"
        "systemctl daemon-reload; systemctl start srv-optional.mount; sed -i /optional/d /etc/fstab\n"
        "touch /srv/{share,optional}/data"
    )
    job = f"gpufence run --id saving --gpu 2 -- /mnt/bin/save-on-sigterm {SAVED} {' '.join(NEEDED)} /proc/$!/cwd"
    terminal = host.run(login(f"sleep infinity {DETACHED} & echo $!; setsid -f {job} {DETACHED}"))
    wait_for("the job", lambda: host.succeeds(f"test -e {SAVED}"))
    return [*NEEDED, f"/proc/{terminal}/cwd"]


def schedule_probes_for_the_boot(host):
    """Each runs as soon as its service starts."""
    by_cron, by_at = (f"cat /proc/self/cgroup >{file}.cgroup; {PROBE} >{file}\n" for file in SCHEDULED)
    host.run(f"rm -f {' '.join(SCHEDULED)}; systemctl stop atd; crontab -u alice -", f"@reboot {by_cron}")
    host.run("runuser -u alice -- at now", by_at)


def scheduled_probes(host):
    found = []
    for file in SCHEDULED:
        found.append(wait_for(file, lambda: host.attempt(f"cat {file}").out))
        assert f"/system.slice/{Path(file).name}.service" in host.run(f"cat {file}.cgroup"), "it is no login"
    host.run("crontab -u alice -r")
    return found


def test_a_reboot_gives_jobs_their_grace_releases_everything_and_keeps_cordons_and_the_guard(host):
    job = host.start_job(0)
    empty = host.run("gpufence allocate --gpu 1")
    host.api("POST", "/v1/gpus/3/cordon", {"reason": "fan"})
    needed = start_a_job_that_saves_its_work(host)
    schedule_probes_for_the_boot(host)

    host.reboot()

    assert scheduled_probes(host) == [only(), only()]
    assert host.run(f"cat {SAVED}").splitlines() == needed
    assert [host.allocation(name)["release_reason"] for name in (job.name, empty, "saving")] == ["reboot"] * 3
    assert host.unit("gpufence-shutdown", "ActiveState") == "active"
    gpus = host.gpus()
    assert [gpu["available"] for gpu in gpus] == [True, True, True, False]
    assert gpus[3]["withheld"] == [{"reason": "cordoned", "detail": "fan"}]

    ready = int(host.unit("gpufence", "ActiveEnterTimestampMonotonic"))
    assert ready < int(host.unit("systemd-user-sessions", "ExecMainStartTimestampMonotonic"))
    assert host.run(login(PROBE)) == only()

    host.run("gpufence uncordon 3")
    assert host.run(login(f"gpufence run --gpu 0 --gpu 3 -- {PROBE}")) == only(0, 3)


@pytest.mark.only_on("v2")
def test_a_reboot_with_a_bad_settings_file_keeps_the_guard(host):
    schedule_probes_for_the_boot(host)
    host.run("sed -i s/guard/gaurd/ /etc/gpufence/config.toml")
    try:
        host.reboot()
        assert host.agent_pid() == 0
        assert scheduled_probes(host) == [only(), only()]
        assert host.run(login(PROBE)) == only()
        assert "the guard of the last good settings" in host.run("journalctl --boot --unit=gpufence")
    finally:
        host.run("sed -i s/gaurd/guard/ /etc/gpufence/config.toml; systemctl restart gpufence")
    assert host.run(login(f"gpufence run --gpu 1 -- {PROBE}")) == only(1)


@pytest.mark.only_on("hybrid")
def test_jobs_whose_folder_comes_late_after_a_reboot_wait_for_it_and_then_run_once(host):
    mount = "mount --bind /var/export /srv/homes"
    host.run(f"install -d -o alice /var/export/alice; mkdir -p /srv/homes; {mount}; gpufence allocate --gpus 4")
    late, local = [fresh_id("late") for _ in range(3)], fresh_id("local")
    submit = "gpufence submit --id {} -g 2 -- sh -c 'echo $GPUFENCE_ALLOCATION >>runs'"
    host.run(login("; ".join(["set -e; cd /srv/homes/alice", *map(submit.format, late), "cd", submit.format(local)])))

    host.reboot()

    def waits_for_its_folder(name):
        job = host.allocation(name)
        assert job["state"] != "released", job
        return job["waiting"] and job["waiting"]["reason"] == "host" and "/srv/homes/alice" in job["waiting"]["detail"]

    assert host.released(local)["outcome"] == "succeeded", "they hold up nobody"
    for name in late:
        wait_for(f"{name} to wait for the host", lambda: waits_for_its_folder(name))

    host.run(mount)
    assert [host.released(name)["outcome"] for name in late] == ["succeeded"] * 3
    assert sorted(host.run("cat /srv/homes/alice/runs").split()) == sorted(late)
    host.run("umount /srv/homes")
