"""A job has left its login session, so logind takes its user's last logout for the end of their work."""

import pytest
from host import DETACHED, fresh_id, login
from machine import wait_for

SETTINGS = ""
SITE_SETTINGS = "/etc/systemd/logind.conf.d"
REREAD = "systemctl kill --signal=HUP systemd-logind"

pytestmark = pytest.mark.only_on("v2")


def shared_memory_after_logout(host):
    """Whether a running job still has its POSIX and its System V shared memory."""
    name = fresh_id("shared")
    job = f"ipcmk --shmem 4096 | tr -cd 0-9 >/tmp/{name}; touch /dev/shm/{name}; exec sleep infinity"
    host.run(login(f"setsid -f gpufence run --id {name} -- sh -c '{job}' {DETACHED}"))
    wait_for("the job", lambda: host.succeeds(f"test -e /dev/shm/{name}"))

    # logind would otherwise wait for another login for ten seconds. Its file for the user goes last.
    host.run("loginctl terminate-user alice || test ! -e /run/systemd/users/1000")
    wait_for("the logout", lambda: host.succeeds("test ! -e /run/systemd/users/1000"))
    assert host.allocation(name)["state"] == "active"
    system_v = f"ipcs --shmems --id $(</tmp/{name}) | grep cuid=1000"
    return host.succeeds(f"test -e /dev/shm/{name}"), host.succeeds(system_v)


def test_a_job_keeps_its_shared_memory_at_its_users_last_logout(host):
    assert shared_memory_after_logout(host) == (True, True)


def test_a_site_that_turns_remove_ipc_on_loses_it_and_doctors_fix_works(host):
    try:
        host.write(f"{SITE_SETTINGS}/90-site.conf", "[Login]\nRemoveIPC=yes\n")
        host.run(REREAD)
        assert shared_memory_after_logout(host) == (False, False)
        (finding,) = host.doctor()["logout"]
        assert finding["verdict"] == "warn"
        assert f"RemoveIPC=no under [Login] in {SITE_SETTINGS}/zz-gpufence.conf, then: {REREAD}" in finding["fix"]

        host.write(f"{SITE_SETTINGS}/zz-gpufence.conf", "[Login]\nRemoveIPC=no\n")
        host.run(REREAD)
        assert [finding["verdict"] for finding in host.doctor()["logout"]] == ["ok"]
    finally:
        host.run(f"rm -r {SITE_SETTINGS}; {REREAD}")
