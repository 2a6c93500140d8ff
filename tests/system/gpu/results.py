"""Running checks against the clock, and the table of what they have found."""

from __future__ import annotations

import signal
import time
from typing import TYPE_CHECKING, Callable, Dict, TypeVar

if TYPE_CHECKING:
    from agent import Agent

T = TypeVar("T")
# By the names of their rows. Each returns what it has seen, or raises.
Checks = Dict[str, Callable[["Agent"], str]]

# The most for one check, so that one that hangs leaves time for the others.
CHECK_SECONDS = 100


class Failed(Exception):
    pass


class NotShown(Exception):
    """This host lacks what the check needs."""


class OutOfTime(Exception):
    """No kind of `Failed`, which a check may catch."""


def expect(holds: object, otherwise: str) -> None:
    if not holds:
        raise Failed(otherwise)


def wait_for(what: str, condition: Callable[[], T | None], seconds: float = 30) -> T:
    """Returns the first true value of `condition`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        expect(time.monotonic() < deadline, f"waited {seconds} s for {what}")
        time.sleep(0.05)
    return value


def _time_is_up(*_: object) -> None:
    raise OutOfTime("it has run out of time")


class Table:
    def __init__(self, seconds: float) -> None:
        self._began = time.monotonic()
        self._deadline = self._began + seconds
        self.text = ""
        self.passed: set[str] = set()
        self.failed: set[str] = set()
        self.skipped: set[str] = set()
        signal.signal(signal.SIGALRM, _time_is_up)

    def say(self, line: str) -> None:
        self.text += f"{line}\n"
        print(line, flush=True)

    def not_shown(self, name: str, why: str) -> None:
        self._add(self.skipped, "not shown", name, why)

    def run(self, prefix: str, agent: Agent, checks: Checks) -> None:
        if not self._try(f"{prefix}agent", agent.start):
            return
        for name, check in checks.items():
            self._try(f"{prefix}{name}", lambda: agent.run_alone(check))

    def sum_up(self) -> None:
        counts = f"{len(self.passed)} passed, {len(self.failed)} failed, {len(self.skipped)} not shown"
        self.say(f"\n{counts}, in {time.monotonic() - self._began:.0f} s")

    def _try(self, name: str, check: Callable[[], str]) -> bool:
        try:
            left = self._deadline - time.monotonic()
            expect(left > 0, "no time was left for it")
            signal.setitimer(signal.ITIMER_REAL, min(left, CHECK_SECONDS))
            try:
                seen = check()
            finally:
                signal.setitimer(signal.ITIMER_REAL, 0)
        except NotShown as why:
            self.not_shown(name, str(why))
        except (Failed, OutOfTime) as cause:
            self._add(self.failed, "FAIL", name, str(cause))
        # Whatever surprise a real host has, the other rows are still worth having.
        except Exception as error:
            self._add(self.failed, "FAIL", name, repr(error))
        else:
            self._add(self.passed, "pass", name, seen)
        return name in self.passed

    def _add(self, names: set[str], verdict: str, name: str, detail: str) -> None:
        names.add(name)
        self.say(f"{verdict:9}  {name:24}  {' '.join(detail.split())}")
