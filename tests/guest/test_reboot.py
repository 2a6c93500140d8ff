from host import DETACHED, GUARD, PROBE, login, only
from machine import wait_for

SETTINGS = f"grace_seconds = 60\n{GUARD}"
SAVED = "/var/tmp/saved"


def start_a_job_that_saves_its_work(host):
    """Returns what it needs for that: paths that go with the network, a remote file system and its login."""
    host.run(
        "systemd-run --unit=link --property=Before=network.target --property=Wants=network.target"
        " --property=RuntimeDirectory=link sleep infinity\n"
        "systemd-mount --type=tmpfs --options=_netdev --property=Before=remote-fs.target share /srv/share\n"
        "touch /srv/share/data"
    )
    job = f"gpufence run --id saving --gpu 2 -- /mnt/bin/save-on-sigterm {SAVED} /run/link /srv/share/data /proc/$!/cwd"
    terminal = host.run(login(f"sleep infinity {DETACHED} & echo $!; setsid -f {job} {DETACHED}"))
    wait_for("the job", lambda: host.succeeds(f"test -e {SAVED}"))
    return ["/run/link", "/srv/share/data", f"/proc/{terminal}/cwd"]


def test_a_reboot_gives_jobs_their_grace_releases_everything_and_keeps_cordons_and_the_guard(host):
    job = host.start_job(0)
    empty = host.run("gpufence allocate --gpu 1")
    host.api("POST", "/v1/gpus/3/cordon", {"reason": "fan"})
    needed = start_a_job_that_saves_its_work(host)

    host.reboot()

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
