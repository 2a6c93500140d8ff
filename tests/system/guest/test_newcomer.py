"""A newcomer follows the README to its guide, and does all of that word for word. The built package is given."""

import re

import pytest
from guide import PROJECT, blocks, follow
from host import PROBE, login, only

SETTINGS = ""
pytestmark = pytest.mark.only_on("v2")


def test_the_readmes_guide_leads_to_a_guarded_fair_host_and_explains_a_sweep(host):
    page = re.search(r"To set this up.*?\]\((.*?)\)", (PROJECT / "README.md").read_text())[1]
    host.run("dpkg --purge gpufence; groupdel gpufence; useradd --create-home --shell /bin/bash --groups render,video ada")
    host.run("install -D /dev/stdin /home/ada/packaging/build-deb", "#!/bin/sh\necho /mnt/gpufence.deb\n")

    def shell(user, script):
        # The guest has no network, and needs no compiler.
        script = re.sub(r"sudo apt-get install build-essential .*\n", "", script)
        result = host.attempt(login(f"cd /home/ada\n{script}", user))
        return result.status, result.out

    try:
        for block in blocks(page):
            follow(block, shell, "ada")
        assert host.run(login(PROBE, "ada")) == only()
        assert host.run(login(f"gpufence run --gpu 2 -- {PROBE}", "ada")) == only(2)
    finally:
        host.attempt("gpufence cancel --user ada --grace 0; dpkg --purge gpufence")
