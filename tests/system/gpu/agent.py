"""An agent of the test's own. Its settings, state and cgroups are apart from an installed one's, and go with it."""

from __future__ import annotations

import contextlib
import http.client
import json
import os
import signal
import socket
import stat
import subprocess
import time
from pathlib import Path
from typing import Any, Callable

from host import Host
from program import Program
from results import Failed, expect, wait_for

IDLE_SECONDS = 2


def cgroup_mounts() -> dict[str, tuple[Path, Path]]:
    """For each version that can fence here: its mount, and this process's cgroup in it."""
    own = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    found = {}
    for line in reversed(Path("/proc/self/mountinfo").read_text(errors="replace").splitlines()):
        mount, _, file_system = (part.split() for part in line.partition(" - "))
        if file_system[0] == "cgroup2":
            version, cgroup = "v2", own[""]
        elif file_system[0] == "cgroup" and "devices" in file_system[-1].split(","):
            version, cgroup = "v1", next(path for names, path in own.items() if "devices" in names.split(","))
        else:
            continue
        root, point = mount[3], Path(mount[4])
        found[version] = (point, point / os.path.relpath(cgroup, root))
    return dict(sorted(found.items()))


class Agent:
    def __init__(self, host: Host, version: str, name: str, guard: bool = False) -> None:
        self.host = host
        self.version = version
        self.folder = host.scratch / name
        self.settings = self.folder / "config.toml"
        self._mount, own = cgroup_mounts()[version]
        self._cgroup = own / f"{host.scratch.name}-{name}"
        # Guarded if `guard` says so.
        self.logins = self._cgroup / "logins"
        self._guard = guard
        self._socket = self.folder / "api.sock"
        self._log = host.output / f"agent-{name}.log"
        self._process: subprocess.Popen[bytes] | None = None
        self._programs: list[Program] = []
        # The NVIDIA GPUs that were free at the start. No check uses another.
        self.free: list[Any] = []

    def __enter__(self) -> Agent:
        return self

    def __exit__(self, *_: object) -> None:
        for program in self._programs:
            program.kill()
        self.kill()
        deadline = time.monotonic() + 5
        while self._cgroup.exists() and time.monotonic() < deadline:
            for procs in sorted(self._cgroup.rglob("cgroup.procs"), key=lambda file: -len(file.parts)):
                with contextlib.suppress(OSError):
                    for pid in filter(None, map(int, procs.read_text().split())):
                        os.kill(pid, signal.SIGKILL)
                    procs.parent.rmdir()
            time.sleep(0.02)
        if self._cgroup.exists():
            print(f"A process does not end, so the cgroup {self._cgroup} stays")

    def start(self) -> str:
        self._write_settings()
        self.restart()
        nvidia = [gpu for gpu in self.gpus() if gpu["vendor"] == "nvidia"]
        expect(nvidia, f"it finds no NVIDIA GPU. Its warnings: {self.get('/v1/node')['warnings']}")
        with contextlib.suppress(Failed):
            self.free = wait_for(
                "a free GPU", lambda: [gpu for gpu in self.gpus() if gpu["available"] and gpu["vendor"] == "nvidia"]
            )
        return f"on cgroup {self.version}, with {len(self.free)} of {len(nvidia)} GPUs free"

    def restart(self) -> None:
        self.kill()
        with self._log.open("ab") as log:
            serve = [self.host.binary, "serve", "--config", str(self.settings)]
            process = self._process = subprocess.Popen(serve, stdin=subprocess.DEVNULL, stdout=log, stderr=log)

        def is_ready() -> bool:
            expect(process.poll() is None, f"the agent has ended: {self._log.read_text()[-400:]}")
            with contextlib.suppress(OSError):
                return self._call("GET", "/readyz")[0] == 200
            return False

        wait_for("the agent to be ready", is_ready, seconds=90)

    def kill(self) -> None:
        if self._process:
            self._process.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(5)
            self._process = None

    def run_alone(self, check: Callable[[Agent], str]) -> str:
        """Runs a check once all that an earlier one left behind has gone."""
        while self._programs:
            self._programs.pop().kill()
        if not self._process:
            self.restart()
        for job in self.get("/v1/allocations")["allocations"]:
            self._call("DELETE", f"/v1/allocations/{job['id']}?kill=true")
        # A GPU that has failed meanwhile fails only the checks that need it.
        with contextlib.suppress(Failed):
            wait_for("the GPUs", lambda: all(self.gpu(gpu)["available"] for gpu in self.free), seconds=10)
        return check(self)

    def open_devices(self) -> set[str]:
        """The character devices that the agent has open, as `major:minor`."""
        assert self._process
        devices = set()
        for descriptor in Path(f"/proc/{self._process.pid}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                file = descriptor.stat()
                if stat.S_ISCHR(file.st_mode):
                    devices.add(f"{os.major(file.st_rdev)}:{os.minor(file.st_rdev)}")
        return devices

    def mapped_files(self) -> str:
        assert self._process
        return Path(f"/proc/{self._process.pid}/maps").read_text(errors="replace")

    def first_gpu(self) -> Any:
        expect(self.free, f"no GPU is free: {[gpu['withheld'] for gpu in self.gpus()]}")
        return self.free[0]

    def get(self, path: str) -> Any:
        status, body = self._call("GET", path)
        expect(status == 200, f"GET {path} gives {status}: {body}")
        return json.loads(body)

    def gpus(self) -> Any:
        return self.get("/v1/gpus")["gpus"]

    def gpu(self, gpu: Any) -> Any:
        """As it is now."""
        return self.get(f"/v1/gpus/{gpu['id']}")

    def job(self, name: str) -> Any:
        return self.get(f"/v1/allocations/{name}")

    def ended(self, name: str, seconds: float = 30) -> Any:
        wait_for(f"the job {name} to end", lambda: self.job(name)["state"] == "released", seconds)
        return self.job(name)

    def wait_until_free(self, gpu: Any) -> None:
        wait_for(f"GPU {gpu['index']} to be free again", lambda: self.gpu(gpu)["available"])

    def command(self, *words: str) -> list[str]:
        return [self.host.binary, "--agent", str(self._socket), *words]

    def cli(self, *words: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run(self.command(*words), stdin=subprocess.DEVNULL, capture_output=True, text=True)

    def in_job(self, name: str, gpus: list[Any], *flags: str) -> list[str]:
        """What to put before a command, so that it runs as a job with these GPUs."""
        wanted = [f"--gpu={gpu['id']}" for gpu in gpus] or ["--gpus=0"]
        return self.command("run", "--no-wait", f"--id={name}", *wanted, *flags, "--")

    def start_program(self, *prefix: str) -> Program:
        """Starts a CUDA program by way of this command. It lasts until the next check at most."""
        program = Program(prefix, self.host.cuda_library)
        self._programs.append(program)
        program.wait_for_cuda()
        return program

    def _write_settings(self) -> None:
        self.folder.mkdir()
        self.logins.mkdir(parents=True)
        kind = "cgroup rw,devices" if self.version == "v1" else "cgroup2 rw"
        (self.folder / "mtab").write_text(f"cgroup {self._mount} {kind} 0 0\n")
        settings = {
            "state_dir": str(self.folder / "state"),
            "grace_seconds": 2,
            "api.socket": str(self._socket),
            "cdi.spec_dir": str(self.folder / "cdi"),
            "cgroups.mtab": str(self.folder / "mtab"),
            "cgroups.hierarchy": str((self._cgroup / "jobs").relative_to(self._mount)),
            "cgroups.guard": [str(self.logins.relative_to(self._mount))] if self._guard else [],
            "cgroups.reconcile_interval_ms": 250,
            "idle.after_seconds": IDLE_SECONDS,
            "launch.enabled": True,
            **{f"gpus.{key}": value for key, value in self.host.gpu_settings.items()},
        }
        self.settings.write_text("".join(f"{key} = {json.dumps(value)}\n" for key, value in settings.items()))

    def _call(self, method: str, path: str) -> tuple[int, str]:
        connection = http.client.HTTPConnection("localhost")
        with socket.socket(socket.AF_UNIX) as connection.sock:
            connection.sock.connect(str(self._socket))
            connection.request(method, path)
            response = connection.getresponse()
            return response.status, response.read().decode()
