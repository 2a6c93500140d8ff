"""A guest with the package installed, as its administrator and its users see it."""

import json
import shlex
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from machine import GPUS, Machine, wait_for

PROBE = "/mnt/bin/probe-gpus"
DETACHED = "</dev/null >>/var/log/jobs 2>&1"
GUARD = '[cgroups]\nguard = ["user.slice"]\n'


def only(*gpus: int) -> str:
    """What the probe prints where just these GPUs open."""
    return " ".join("open" if gpu in gpus else "denied" for gpu in range(GPUS))


def fresh_id(name: str) -> str:
    return f"{name}-{uuid.uuid4().hex[:8]}"


def login(script: str, user: str = "alice") -> str:
    """A command that runs `script` in a new logind session."""
    return f"runuser --login {user} --command {shlex.quote(script)}"


class Host(Machine):
    _settings: str | None = None

    def install(self) -> None:
        self.run("dpkg --install /mnt/gpufence.deb; gpasswd --add alice gpufence")
        self._settings = ""

    def prepare(self, settings: str) -> None:
        """Leaves the package installed, and the agent running with these settings and no allocation."""
        if not self.succeeds("command -v gpufence"):
            self.install()
        self.run("systemctl start gpufence")
        for allocation in self.api("GET", "/v1/allocations")["allocations"]:
            self.run(f"gpufence release {allocation['id']} --kill --wait")
        self.configure(settings)

    def configure(self, settings: str) -> None:
        if settings != self._settings:
            self._settings = settings
            self.run("cat >/etc/gpufence/config.toml; systemctl restart gpufence", settings)

    def request(self, method: str, path: str, body: object = None) -> str:
        curl = "curl --silent --show-error --fail --unix-socket /run/gpufence/api.sock"
        data = "" if body is None else f"--data {shlex.quote(json.dumps(body))}"
        return self.run(f"{curl} --request {method} {data} {shlex.quote('http://localhost' + path)}")

    def api(self, method: str, path: str, body: object = None) -> Any:
        return json.loads(self.request(method, path, body))

    def allocation(self, name: str) -> Any:
        return self.api("GET", f"/v1/allocations/{name}")

    def released(self, name: str) -> Any:
        allocation = self.api("GET", f"/v1/allocations/{name}?until=released&wait_seconds=60")
        assert allocation["state"] == "released"
        return allocation

    def gpus(self) -> Any:
        return self.api("GET", "/v1/gpus")["gpus"]

    def doctor(self) -> Any:
        """Its findings, by check."""
        findings: dict[str, list[Any]] = {}
        for finding in json.loads(self.attempt("gpufence doctor --json").out)["checks"]:
            findings.setdefault(finding["check"], []).append(finding)
        return findings

    def unit(self, name: str, field: str) -> str:
        return self.run(f"systemctl show --value --property={field} {name}")

    def agent_pid(self) -> int:
        """0 unless it is up and ready."""
        state = self.run("systemctl show --property=MainPID,ActiveState gpufence")
        fields = dict(line.split("=") for line in state.splitlines())
        return int(fields["MainPID"]) if fields["ActiveState"] == "active" else 0

    def controller(self, name: str) -> str:
        """Where a controller is mounted."""
        return "/sys/fs/cgroup" if self.layout == "v2" else f"/sys/fs/cgroup/{name}"

    def start_job(self, gpu: int, request: str = "", starter: Callable[[str], str] = str) -> "Job":
        """Starts a job in the background, by way of the command that `starter` wraps around it."""
        job = Job(self, fresh_id("job"), gpu)
        run = f"gpufence run --id {job.name} --gpu {gpu} {request} -- {PROBE} {job.name}"
        self.run(starter(f"setsid -f {run} {DETACHED}"))
        job.wait_for_rounds()
        return job


@dataclass
class Job:
    """A process that holds one GPU and keeps trying them all."""

    host: Host
    name: str
    gpu: int

    def wait_for_rounds(self) -> None:
        """Returns once it has made a whole round that began after this call."""
        rounds = f"/tmp/{self.name}.rounds"
        wait_for(f"{self.name} to start", lambda: self.host.succeeds(f"test -s {rounds}"))
        self.host.run(
            f"read -r pid </tmp/{self.name}.pid; first=$(<{rounds})\n"
            f'until [[ $(<{rounds}) == "$first"..* ]]; do kill -0 "$pid"; sleep 0.1; done'
        )

    def history(self) -> list[str]:
        self.wait_for_rounds()
        return self.host.run(f"cat /tmp/{self.name}.history").splitlines()

    def assert_undisturbed(self) -> None:
        """It is alive, its GPU has always opened, and no other ever has."""
        assert self.history() == [only(self.gpu)]
