from host import GUARD, PROBE, login, only

SETTINGS = GUARD


def test_a_reboot_releases_everything_and_keeps_cordons_and_the_guard(host):
    job = host.start_job(0)
    empty = host.run("gpufence allocate --gpu 1")
    host.api("POST", "/v1/gpus/3/cordon", {"reason": "fan"})

    host.reboot()

    assert [host.allocation(name)["release_reason"] for name in (job.name, empty)] == ["reboot", "reboot"]
    gpus = host.gpus()
    assert [gpu["available"] for gpu in gpus] == [True, True, True, False]
    assert gpus[3]["withheld"] == [{"reason": "cordoned", "detail": "fan"}]

    ready = int(host.unit("gpufence", "ActiveEnterTimestampMonotonic"))
    assert ready < int(host.unit("systemd-user-sessions", "ExecMainStartTimestampMonotonic"))
    assert host.run(login(PROBE)) == only()

    host.run("gpufence uncordon 3")
    assert host.run(login(f"gpufence run --gpu 0 --gpu 3 -- {PROBE}")) == only(0, 3)
