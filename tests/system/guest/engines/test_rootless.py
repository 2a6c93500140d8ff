"""Rootless Podman and Apptainer inside `gpufence run`, with the commands in docs/admins/containers.md."""

import re
from pathlib import Path

import pytest
from host import GUARD, login, only
from machine import wait_for

SETTINGS = GUARD
MANUAL = (Path(__file__).parents[4] / "docs/admins/containers.md").read_text()
PODMAN, APPTAINER = re.findall(r"^gpufence run -g 2 -- (?:podman|apptainer) .*", MANUAL, re.MULTILINE)
IMAGE = "--network=none localhost/probe"


@pytest.fixture(scope="module", autouse=True)
def image(guest):
    guest.run("/mnt/bin/make-image; loginctl enable-linger alice")
    guest.run(login("podman load --input /tmp/image/probe.tar; podman system migrate"))


def probed(host, command, image):
    answer = host.run(login(command.replace("IMAGE COMMAND", f"{image} /bin/probe")))
    wait_for("the release", lambda: not host.api("GET", "/v1/allocations")["allocations"])
    return answer


def test_rootless_podman_opens_only_the_gpus_of_its_run(host):
    # The first command also starts Podman's pause process, which must not keep the GPUs.
    assert probed(host, PODMAN, IMAGE) == only(0, 1)
    assert probed(host, PODMAN, f"--privileged {IMAGE}") == only(0, 1)


@pytest.mark.only_on("v2")
def test_without_its_flag_podman_leaves_the_fence_and_the_guard_denies_it_all(host):
    assert probed(host, PODMAN.replace("--cgroups=disabled", ""), IMAGE) == only()


def test_apptainer_opens_only_the_gpus_of_its_run(host):
    assert probed(host, APPTAINER, "/tmp/image/root") == only(0, 1)
