"""A job that asks systemd for a new scope gains no GPU, and the one that it has open stays taken."""

from host import DETACHED, GUARD, fresh_id, login, only
from machine import wait_for

# Without rounds, no scan for strays can withhold the GPU in the release's place.
SETTINGS = f"{GUARD}reconcile_interval_ms = 3600000\n"


def test_a_job_in_a_new_scope_gains_no_gpu_and_keeps_its_own_until_it_is_ended(host):
    name, waiting = fresh_id("scoped"), fresh_id("waiting")
    run = f"gpufence run --id {name} --gpu 1 -- /mnt/bin/leave-for-a-scope {name}"
    # This keeps the login open, and so its user's systemd running.
    session = f"setsid -f sleep 1003h {DETACHED}"
    host.run(login(f"{session}; setsid -f {run} {DETACHED}"))
    try:
        gpus = wait_for("the job's probe", lambda: host.attempt(f"cat /tmp/{name}.gpus").out)
        pid = host.run(f"cat /tmp/{name}.pid")
        host.api("PUT", f"/v1/allocations/{waiting}", {"gpu_ids": ["1"], "queue": True})
        assert gpus == (only(1) if host.layout == "v1" else only()), "only on pure v1 does it stay in its fence"
        # On hybrid it is still in the job's freezer cgroup, and so still counts as inside.
        if host.layout == "v2":
            assert "/user@1000.service/" in host.run(f"cat /proc/{pid}/cgroup")
            assert_kept(host, name, waiting, pid)
            host.run("systemctl restart gpufence")
            assert_kept(host, name, waiting, pid)
        assert host.allocation(waiting)["state"] == "queued"

        host.run(f"gpufence release {name} --kill --wait")
        assert not host.succeeds(f"test -e /proc/{pid}/fd/3")
        # The restarted agent has also listed it as a stray, and takes a round to see it gone.
        host.configure(GUARD)
        assert host.allocation(waiting)["state"] == "active"
    finally:
        host.run("loginctl terminate-user alice")


def assert_kept(host, name, waiting, pid):
    def warnings():
        assert host.allocation(waiting)["state"] == "queued"
        return [one["detail"] for one in host.api("GET", "/v1/node")["warnings"] if one["code"] == "process_escaped"]

    (detail,) = wait_for("the warning", warnings)
    assert f"pid {pid} has /dev/dri/renderD" in detail
    assert host.allocation(name)["state"] == "releasing"
