"""What the checks need to know of the host under test."""

from __future__ import annotations

import csv
import platform
import shutil
import subprocess
from dataclasses import dataclass, field
from pathlib import Path
from typing import Callable

from results import NotShown, expect

SMI_FIELDS = [
    "uuid",
    "name",
    "pci.bus_id",
    "memory.total",
    "memory.used",
    "temperature.gpu",
    "utilization.gpu",
    "ecc.errors.uncorrected.volatile.total",
]


@dataclass
class Host:
    description: str
    binary: str
    # One that may have PyTorch.
    python: str
    scratch: Path
    output: Path
    # Gives a line of CSV with SMI_FIELDS for each card.
    ask_nvidia_smi: Callable[[], str]
    cuda_library: str = "libcuda.so.1"
    torch_device: str = "cuda"
    # The agent's [gpus].
    gpu_settings: dict[str, str] = field(default_factory=dict)
    # Rows that no check can fill on this host, and why.
    cannot_show: dict[str, str] = field(default_factory=dict)

    def nvidia_smi(self) -> dict[str, dict[str, str]]:
        """The cards by UUID. A field that a card lacks is left out; nvidia-smi puts its excuse in brackets."""
        rows = csv.reader(self.ask_nvidia_smi().splitlines(), skipinitialspace=True)
        cards = [
            {name: value for name, value in zip(SMI_FIELDS, row) if value.strip("[]") == value != "N/A"} for row in rows
        ]
        return {card["uuid"]: card for card in cards if "uuid" in card}


def ask_nvidia_smi() -> str:
    if not shutil.which("nvidia-smi"):
        raise NotShown("there is no nvidia-smi to compare with")
    command = ["nvidia-smi", f"--query-gpu={','.join(SMI_FIELDS)}", "--format=csv,noheader,nounits"]
    done = subprocess.run(command, capture_output=True, text=True)
    expect(done.returncode == 0, f"nvidia-smi fails: {done.stdout} {done.stderr}")
    return done.stdout


def real_host(binary: str, python: str, scratch: Path, output: Path) -> Host:
    version = subprocess.run([binary, "--version"], capture_output=True, text=True, check=True).stdout.strip()
    return Host(
        f"{version} on Linux {platform.release()}, {platform.machine()}",
        binary,
        python,
        scratch,
        output,
        ask_nvidia_smi,
    )
