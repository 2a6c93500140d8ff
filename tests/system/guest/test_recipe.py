"""The drop-in in docs/admins/systemd.md, word for word, pins a service to its GPUs."""

import re
from pathlib import Path

import pytest
from host import PROBE, Job, fresh_id, only
from machine import wait_for

SETTINGS = ""
MANUAL = Path(__file__).parents[3] / "docs/admins/systemd.md"
PINNED = only(1, 2)


@pytest.fixture(scope="module")
def service(guest):
    name = fresh_id("inference")
    (recipe,) = re.findall(r"```ini\n(# /etc/systemd/system/inference\.service\.d/.*?)```", MANUAL.read_text(), re.S)
    guest.write(f"/run/systemd/system/{name}.service.d/gpus.conf", recipe)
    guest.write(
        f"/run/systemd/system/{name}.service",
        f"[Service]\nUser=alice\nExecStart={PROBE} {name}\nRestart=on-failure\nStartLimitInterval=0\n",
    )
    return name


@pytest.fixture
def job(host, service):
    host.run(f"rm -f /tmp/{service}.*")
    yield Job(host, service, gpu=1)
    host.run(f"systemctl stop {service}")


def allocation_of(host, service):
    name = f"svc-{host.unit(service, 'InvocationID')}"
    assert host.allocation(name)["cgroup"]["attached"] == [f"/system.slice/{service}.service"]
    return name


def test_the_service_is_pinned_through_reloads_and_gives_its_gpus_back(host, service, job):
    host.run(f"systemctl start {service}")
    name = allocation_of(host, service)
    assert job.history() == [PINNED]

    host.run("systemctl stop gpufence; systemctl daemon-reload")
    assert job.history() == [PINNED]
    host.run("systemctl start gpufence")
    assert [gpu["allocations"] for gpu in host.gpus()] == [[], [name], [name], []]

    host.run(f"systemctl stop {service}")
    assert host.unit(service, "Result") == "success"
    host.released(name)
    assert all(gpu["available"] for gpu in host.gpus())


def test_every_restart_gets_the_same_gpus_at_the_first_try(host, service, job):
    host.run(f"systemctl start {service}")
    first = allocation_of(host, service)
    job.wait_for_rounds()

    host.run(f"systemctl restart {service}")
    second = allocation_of(host, service)
    wait_for("a second run", lambda: host.run(f"wc -l </tmp/{service}.history") == "2")

    host.run(f"kill -KILL $(</tmp/{service}.pid)")
    wait_for("a third run", lambda: host.run(f"wc -l </tmp/{service}.history") == "3")
    third = allocation_of(host, service)

    assert job.history() == [PINNED] * 3
    assert host.unit(service, "NRestarts") == "1"
    assert len({first, second, third}) == 3
    assert [allocation["id"] for allocation in host.api("GET", "/v1/allocations")["allocations"]] == [third]


def test_the_service_does_not_run_without_its_gpus(host, service, job):
    holder = host.run("gpufence allocate --gpu 2")
    assert not host.succeeds(f"systemctl start {service}")
    assert not host.succeeds(f"test -e /tmp/{service}.pid")

    host.run(f"gpufence release {holder}")
    assert job.history() == [PINNED]
