"""A host whose driver is a stand-in: tests/hardware/nvml.c for NVML, and cuda.c for CUDA.

A thread joins the two. It reads what the users of the CUDA library do, and writes the script that NVML answers from.
The cgroups, the device nodes and the fences are real.
"""

from __future__ import annotations

import dataclasses
import fcntl
import os
import stat
import subprocess
import threading
import time
from contextlib import contextmanager
from pathlib import Path
from typing import Iterator

from host import Host

HERE = Path(__file__).resolve().parent
VERSION = "570.86.15"
MODEL = "NVIDIA Stand-in"
TOTAL_MIB = 81559
IDLE_WATTS, BUSY_WATTS = 70, 400
# As long as a kernel counts towards the utilisation.
SAMPLE_SECONDS = 0.5
CANNOT_SHOW = {
    "a real driver": "that NVIDIA's libcuda counts only the GPUs that it can open, and runs the kernel",
    "real readings": "that NVIDIA's NVML agrees with nvidia-smi: here both answer from one script",
    "hard limits": "that a driver refuses a share more memory; `cargo test --test hardware` has a stand-in for that",
}


class Card:
    def __init__(self, root: Path, index: int, minor: int) -> None:
        self.address = f"0000:{0x1A + 0x10 * index:02x}:00.0"
        self.uuid = f"GPU-{index:08x}-0000-4000-8000-00000000cafe"
        self.contexts = root / "contexts"
        self.mib_by_pid: dict[str, int] = {}
        self.use = 0
        self.joules = 0.0
        information = f"Model: {MODEL}\nGPU UUID: {self.uuid}\nBus Location: {self.address}\nDevice Minor: {minor}\n"
        write(root / f"proc/driver/nvidia/gpus/{self.address}/information", information)

    def update(self, seconds: float) -> None:
        mib_by_pid, use = {}, 0
        for path in self.contexts.glob(f"{self.address}.*"):
            with path.open() as file:
                try:
                    # Its process has let go of the lock by ending, in whatever way.
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                except BlockingIOError:
                    mib, last_kernel = file.read().split() or ("0", "0")
                    mib_by_pid[path.suffix[1:]] = int(mib)
                    use = 100 if time.monotonic() - float(last_kernel) < SAMPLE_SECONDS else use
        self.mib_by_pid, self.use = mib_by_pid, use
        self.joules += seconds * (BUSY_WATTS if use else IDLE_WATTS)

    def script(self) -> str:
        facts = [f"uuid {self.uuid}", f"name {MODEL}", f"memory {TOTAL_MIB} {self.used_mib()}", f"use {self.use}"]
        facts += ["temperature 40 92 89", "ecc 0", f"energy {self.joules:.0f}"]
        facts += [f"compute {pid} {mib}" for pid, mib in self.mib_by_pid.items()]
        return "".join(f"{self.address} {fact}\n" for fact in facts)

    def smi_line(self) -> str:
        return (
            f"{self.uuid}, {MODEL}, 0000{self.address.upper()}, {TOTAL_MIB}, {self.used_mib()}, 40, {self.use}, [N/A]\n"
        )

    def used_mib(self) -> int:
        return sum(self.mib_by_pid.values())


def write(file: Path, text: str) -> None:
    """In one step, since the agent may be reading."""
    file.parent.mkdir(parents=True, exist_ok=True)
    file.with_suffix(".draft").write_text(text)
    file.with_suffix(".draft").replace(file)


def install_driver(root: Path, count: int) -> None:
    write(
        root / "proc/devices",
        "Character devices:\n  1 mem\n195 nvidia\n195 nvidiactl\n471 nvidia-uvm\n\nBlock devices:\n",
    )
    write(
        root / "proc/driver/nvidia/version", f"NVRM version: NVIDIA UNIX Open Kernel Module  {VERSION}  Release Build\n"
    )
    (root / "contexts").mkdir()
    (root / "dev").mkdir()
    for minor in [*range(count), 255]:
        os.mknod(root / f"dev/nvidia{minor}", stat.S_IFCHR, os.makedev(195, minor))
        (root / f"dev/nvidia{minor}").chmod(0o666)
    for library, source, macros in [
        ("libnvidia-ml.so.1", HERE.parents[1] / "hardware/nvml.c", {"SCRIPT": str(root / "script"), "VERSION": VERSION}),
        ("libcuda.so.1", HERE / "cuda.c", {"ROOT": str(root)}),
    ]:
        defines = [f'-D{name}="{value}"' for name, value in macros.items()]
        subprocess.run(["cc", "-shared", "-fPIC", *defines, "-o", str(root / library), str(source)], check=True)


@contextmanager
def stand_in_host(host: Host, count: int) -> Iterator[Host]:
    root = host.scratch / "driver"
    install_driver(root, count)
    # On real hosts too, the minors need not follow the PCI order.
    cards = [Card(root, index, minor=(index + 1) % count) for index in range(count)]
    stop = threading.Event()

    def publish(seconds: float) -> None:
        for card in cards:
            card.update(seconds)
        write(root / "script", f"driver version {VERSION}\n" + "".join(card.script() for card in cards))

    def keep_publishing() -> None:
        last = time.monotonic()
        while not stop.wait(0.05):
            now = time.monotonic()
            publish(now - last)
            last = now

    publish(0)
    thread = threading.Thread(target=keep_publishing)
    thread.start()
    try:
        yield dataclasses.replace(
            host,
            description=f"{host.description}, with a STAND-IN for the driver and no real GPU",
            ask_nvidia_smi=lambda: "".join(card.smi_line() for card in cards),
            cuda_library=str(root / "libcuda.so.1"),
            torch_device="cpu",
            gpu_settings={"host_root": str(root), "nvml_library": str(root / "libnvidia-ml.so.1")},
            cannot_show=CANNOT_SHOW,
        )
    finally:
        stop.set()
        thread.join()
