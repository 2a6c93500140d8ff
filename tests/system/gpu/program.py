"""The test's side of a running workload.py."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, Sequence

from results import Failed, expect

WORKLOAD = Path(__file__).resolve().with_name("workload.py")
# Put before a command: then only the fence decides what CUDA finds.
NO_MASK = ("env", "-u", "CUDA_VISIBLE_DEVICES")


def digits(gpu: Any) -> str:
    """Of its UUID, as the workload gives them."""
    return str(gpu["id"]).partition("-")[2].replace("-", "").lower()


def only(gpu: Any) -> tuple[str, ...]:
    """Put before a command that is in no job, so that it leaves the other GPUs alone."""
    return ("env", f"CUDA_VISIBLE_DEVICES={gpu['id']}")


class Program:
    def __init__(self, prefix: Sequence[str], library: str) -> None:
        self._errors = tempfile.TemporaryFile("w+")
        self._process = subprocess.Popen(
            [*prefix, sys.executable, "-B", str(WORKLOAD), library],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            text=True,
            env={**os.environ, "CUDA_CACHE_DISABLE": "1"},
        )
        self.pid = 0
        self._found: list[str] = []

    def wait_for_cuda(self) -> None:
        self.pid, self._found = self._answer()

    def expect_gpus(self, gpus: list[Any]) -> None:
        """CUDA has found just these, in this order, and a kernel gives the right result on each."""
        expected = [digits(gpu) for gpu in gpus]
        expect(self._found == expected, f"CUDA finds {self._found or 'no GPU'}, and should find {expected or 'none'}")
        for ordinal in range(len(gpus)):
            self.ask("compute", ordinal)

    def ask(self, *request: object) -> Any:
        """workload.py lists the requests."""
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps(request), file=self._process.stdin, flush=True)
        return self._answer()

    def finish(self) -> None:
        self._process.communicate()
        expect(self._process.returncode == 0, f"the CUDA program has ended with {self._process.returncode}")

    def kill(self) -> None:
        self._process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(2)

    def _answer(self) -> Any:
        assert self._process.stdout
        if line := self._process.stdout.readline():
            return json.loads(line)
        status = self._process.wait()
        self._errors.seek(0)
        raise Failed(f"the CUDA program has ended with {status}: {self._errors.read()[-400:]}")
