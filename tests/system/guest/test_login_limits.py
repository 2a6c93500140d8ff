"""A job has no more tasks or memory than its owner's login had, and swap counts as memory."""

import shlex

import pytest
from host import fresh_id, login

SETTINGS = "[launch]\nenabled = true\n"
KILLED = 137
FILL = "dd if=/dev/zero of=/dev/null count=1 bs="
# Prints how many children it could have, of 100.
FORK = "perl -e " + shlex.quote(
    "while (@children < 100 && defined($pid = fork)) { sleep 600, exit if !$pid; push @children, $pid }"
    "kill 9, @children; print scalar @children"
)


@pytest.fixture
def limited(host):
    """Alice's logins may have 60 tasks and 128 MiB, on a host with swap."""
    properties = "systemctl set-property --runtime user-$(id -u alice).slice"
    host.run("dd if=/dev/zero of=/swap bs=1M count=256; chmod 600 /swap; mkswap /swap; swapon /swap")
    host.run(f"{properties} TasksMax=60 MemoryMax=128M")
    yield host
    host.run(f"{properties} TasksMax=infinity MemoryMax=infinity; swapoff /swap; rm /swap")


def submitted(host, command):
    """The job's exit code and output."""
    name = fresh_id("limited")
    host.run(login(f"gpufence submit --id {name} --gpus 0 -- {command}"))
    return host.released(name)["exit_code"], host.request("GET", f"/v1/allocations/{name}/logs/stdout")


def test_a_job_has_no_more_tasks_than_its_login(limited):
    assert 10 < int(limited.run(login(f"gpufence run --gpus 0 -- {FORK}"))) < 60
    assert 10 < int(submitted(limited, FORK)[1]) < 60


def test_a_job_has_no_more_memory_than_its_login_whatever_it_asks_for(limited):
    assert limited.attempt(login(f"gpufence run --gpus 0 --memory 512m -- {FILL}200M; exit $?")).status == KILLED
    assert submitted(limited, f"{FILL}200M")[0] == KILLED
    assert submitted(limited, f"{FILL}16M")[0] == 0


def test_a_memory_limit_includes_swap(limited):
    assert limited.attempt(f"gpufence run --gpus 0 --memory 64m -- {FILL}128M").status == KILLED
