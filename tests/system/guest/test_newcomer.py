"""A newcomer follows the README to its guide, and does all of that word for word. The built package is given.

The guest has no browser, so curl makes the requests that the status page makes.
"""

import json
import re

import pytest
from guide import PROJECT, blocks, follow
from host import PROBE, login, only

SETTINGS = ""
pytestmark = pytest.mark.only_on("v2")

GUIDE = re.search(r"To set this up.*?\]\((.*?)\)", (PROJECT / "README.md").read_text())[1]
ADDRESS, SEARCH, FAILED_INDEX = re.search(
    r"Open `(http.*?)`.*?`(\w+)` into the search.*?Failures: member (\d+)", (PROJECT / GUIDE).read_text(), re.S
).groups()


def fetch(host, path):
    return host.run(f"curl --silent --show-error --fail '{ADDRESS}{path}'")


def search_on_the_page(host):
    """The one row that the search gives, and the failed members that it names."""
    (array,) = json.loads(fetch(host, f"v1/jobs?search={SEARCH}&newest_first=true&limit=15"))["jobs"]
    return array, json.loads(fetch(host, f"v1/jobs/{array['id']}/members?failed=true&limit=5"))["jobs"]


def test_the_readmes_guide_leads_to_a_guarded_host_an_array_its_failed_member_and_a_rerun(host):
    host.run("dpkg --purge gpufence; groupdel gpufence; useradd --create-home --shell /bin/bash --groups render,video ada")
    host.run("install -D /dev/stdin /home/ada/packaging/build-deb", "#!/bin/sh\necho /mnt/gpufence.deb\n")

    def shell(user, script):
        # The guest has no network, and needs no compiler.
        script = re.sub(r"sudo apt-get install build-essential .*\n", "", script)
        result = host.attempt(login(f"cd /home/ada\n{script}", user))
        return result.status, result.out

    *until_the_failure, rerun = blocks(GUIDE)
    try:
        for block in until_the_failure:
            follow(block, shell, "ada")
        assert 'id="search"' in fetch(host, "")
        _, (failed,) = search_on_the_page(host)
        assert (failed["member_of"]["index"], failed["outcome"], failed["exit_code"]) == (int(FAILED_INDEX), "failed", 1)

        follow(rerun, shell, "ada")
        array, failures = search_on_the_page(host)
        assert (array["outcome"], failures) == ("succeeded", [])
        members = json.loads(fetch(host, f"v1/jobs/{array['id']}/members"))["jobs"]
        runs = {member["id"]: [attempt["outcome"] for attempt in member["attempts"]] for member in members}
        assert runs.pop(failed["id"]) == ["failed", "succeeded"]
        assert list(runs.values()) == [["succeeded"]] * 7

        assert host.run(login(PROBE, "ada")) == only()
        assert host.run(login(f"gpufence run --gpu 2 -- {PROBE}", "ada")) == only(2)
    finally:
        host.attempt("gpufence cancel --user ada --grace 0; dpkg --purge gpufence; rm -f /etc/profile.d/gpufence.sh")
