"""A QEMU guest, driven through the QEMU guest agent."""

import base64
import json
import socket
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

GPUS = 4
DEADLINE_SECONDS = 300

KERNEL_FLAGS = {
    "v2": "systemd.unified_cgroup_hierarchy=1",
    "v1": "systemd.unified_cgroup_hierarchy=0 systemd.legacy_systemd_cgroup_controller=1",
    "hybrid": "systemd.unified_cgroup_hierarchy=0",
}

T = TypeVar("T")


def wait_for(what: str, condition: Callable[[], T | None], seconds: float = 90) -> T:
    """Returns the first true value of `condition`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s for {what}"
        time.sleep(0.2)
    return value


@dataclass
class Result:
    status: int
    out: str
    err: str


class Machine:
    """One virtual host. Its disk outlives `reboot`, and it mounts the disk `payload` at /mnt."""

    def __init__(self, image: Path, payload: Path, scratch: Path, layout: str) -> None:
        self.layout = layout
        self.console = scratch / "console.log"
        self._image = image
        self._payload = payload
        self._disk = scratch / "root.ext4"
        subprocess.run(["cp", "--sparse=always", image / "root.ext4", self._disk], check=True)
        self._boot()

    def attempt(self, script: str, stdin: str = "") -> Result:
        """Runs a bash script as root."""
        started = self._call(
            "guest-exec",
            {
                "path": "/bin/bash",
                "arg": ["-euo", "pipefail", "-c", script],
                "input-data": base64.b64encode(stdin.encode()).decode(),
                "capture-output": True,
            },
        )
        began = time.monotonic()
        while not (state := self._call("guest-exec-status", started))["exited"]:
            waited = time.monotonic() - began
            assert waited < DEADLINE_SECONDS, f"no end to: {script}"
            # Each question takes CPU time from the script.
            time.sleep(min(0.05 + waited / 4, 1))
        out, err = (base64.b64decode(state.get(key, "")).decode(errors="replace") for key in ("out-data", "err-data"))
        return Result(state["exitcode"] if "exitcode" in state else 128 + state["signal"], out.strip(), err.strip())

    def run(self, script: str, stdin: str = "") -> str:
        """Returns the output of a script that has to succeed."""
        result = self.attempt(script, stdin)
        assert result.status == 0, f"status {result.status} from: {script}\n{result.out}\n{result.err}"
        return result.out

    def succeeds(self, script: str) -> bool:
        return self.attempt(script).status == 0

    def write(self, path: str, text: str) -> None:
        self.run(f"install -D -m 644 /dev/stdin {path}", text)

    def logs(self) -> str:
        """The end of the console and the journal, as far as the guest still answers."""
        console = self.console.read_text(errors="replace")[-2000:]
        try:
            journal = self.attempt("journalctl --lines=3000 | grep -v qemu-ga | tail -40; tail /var/log/jobs").out
        except (AssertionError, OSError) as error:
            journal = f"no journal: {error}"
        return f"{console}\n{journal}"

    def reboot(self) -> None:
        self._send("guest-exec", {"path": "/bin/systemctl", "arg": ["reboot"]})
        self._qemu.wait(DEADLINE_SECONDS)
        self._stop()
        self._boot()

    def close(self) -> None:
        self._stop()
        self._disk.unlink()

    def _boot(self) -> None:
        self._channel, theirs = socket.socketpair()
        self._channel.settimeout(DEADLINE_SECONDS)
        self._replies = self._channel.makefile()
        self._calls = 0
        qemu = self._image.parent / "qemu"
        libraries = qemu / "usr/lib/x86_64-linux-gnu"
        loader = qemu / "lib/x86_64-linux-gnu/ld-linux-x86-64.so.2"
        # norandmaps lets QEMU reuse the code that it has translated for a program's earlier runs.
        kernel_flags = (
            "root=/dev/vda rootfstype=ext4 rw console=ttyS0 quiet panic=-1 mitigations=off cryptomgr.notests"
            " norandmaps init_on_alloc=0 audit=0 apparmor=0 no_timer_check"
            f" drm_kms_helper.fbdev_emulation=0 {KERNEL_FLAGS[self.layout]}"
        )
        # One CPU: with more, this QEMU's emulation can crash a kernel that is patching its own code.
        # fmt: off
        command: list[str | Path] = [
            "/usr/bin/setpriv", "--pdeathsig=KILL",
            loader, "--library-path", f"{libraries}:{loader.parent}", qemu / "usr/bin/qemu-system-x86_64",
            "-L", qemu / "usr/share/qemu", "-L", qemu / "usr/share/seabios",
            "-accel", "tcg", "-smp", "1", "-m", "1024", "-nodefaults", "-display", "none", "-no-reboot",
            "-kernel", self._image / "vmlinuz", "-initrd", self._image / "initrd.img", "-append", kernel_flags,
            "-drive", f"file={self._disk},format=raw,if=virtio,cache=unsafe",
            "-drive", f"file={self._payload},format=raw,if=virtio,readonly=on",
            "-chardev", f"file,id=console,path={self.console},append=on", "-serial", "chardev:console",
            "-chardev", f"socket,id=agent,fd={theirs.fileno()}",
            "-device", "virtio-serial-pci", "-device", "virtserialport,chardev=agent,name=org.qemu.guest_agent.0",
            *["-device", "virtio-gpu-pci"] * GPUS,
        ]
        # fmt: on
        with theirs:
            self._qemu = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env={"QEMU_MODULE_DIR": str(libraries / "qemu")},
            )
        try:
            self.attempt("systemctl is-system-running --wait")
            self.run("udevadm settle")
        except BaseException as error:
            self._stop()
            error.add_note(self.console.read_text(errors="replace")[-4000:])
            raise

    def _stop(self) -> None:
        self._qemu.kill()
        self._qemu.wait()
        self._replies.close()
        self._channel.close()

    def _send(self, command: str, arguments: dict[str, Any]) -> None:
        self._calls += 1
        self._channel.sendall(json.dumps({"execute": command, "arguments": arguments, "id": self._calls}).encode())

    def _call(self, command: str, arguments: dict[str, Any]) -> Any:
        self._send(command, arguments)
        # A call that timed out may still be answered, before this one.
        for line in self._replies:
            reply = json.loads(line)
            if reply.get("id") == self._calls:
                assert "return" in reply, f"{command}: {reply}"
                return reply["return"]
        raise AssertionError("QEMU has ended")
