"""The run of three days in docs/users/long-runs.md, with a minute for a day."""

import pytest
from guide import Block, blocks, follow
from host import login
from machine import wait_for

SETTINGS = "[users]\nmax_seconds = 60\n"
pytestmark = pytest.mark.only_on("v2")

# It stands in for Python. Each attempt that is told to save has done a day's work, and the third finishes.
PYTHON = """#!/bin/bash
[[ $1 == train.py ]] || exec test -e model
touch checkpoint
(($(wc -l <checkpoint) < 2)) || exec touch model
trap 'echo USR1 >>checkpoint; kill $!; exit' USR1
trap 'echo TERM >>checkpoint; exit' TERM
sleep 600 &
touch started-$GPUFENCE_ATTEMPT
wait
"""


def test_the_guides_run_goes_on_through_its_limit_and_a_reboot_and_is_evaluated_and_told_of(host):
    submits, result = blocks("docs/users/long-runs.md")[:2]
    host.run("install -D /dev/stdin /home/alice/three-days/bin/python; chown -R alice /home/alice/three-days", PYTHON)

    def shell(user, script):
        done = host.attempt(login(f"cd ~/three-days; PATH=$PWD/bin:$PATH\n{script}", user))
        return done.status, done.out

    def scaled(block):
        return Block(block.language, block.text.replace(" 1d", " 1m").replace("@5m", "@40s"))

    follow(scaled(submits), shell, "alice")
    wait_for("the second day", lambda: host.succeeds("test -e /home/alice/three-days/started-1"))
    host.reboot()
    wait_for("the notice", lambda: host.succeeds("test -s /home/alice/news"))

    follow(scaled(result), shell, "alice")
    assert host.run("cat /home/alice/three-days/checkpoint").split() == ["USR1", "USR1"]
    train = host.api("GET", "/v1/jobs?name=train")["jobs"][-1]
    assert [attempt["outcome"] for attempt in train["attempts"]] == ["timed_out", "interrupted", "succeeded"]
