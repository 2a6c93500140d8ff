"""What the agent and doctor make of the GPUs, beside what nvidia-smi says."""

from __future__ import annotations

from typing import Any

from agent import Agent
from results import Checks, Failed, NotShown, expect, wait_for

TAKEN_MIB = 1024
# How far two readings may differ. They are not taken at one instant, and drivers count their own memory differently.
TOLERANCES = [
    ("memory_used_mib", "memory.used", TAKEN_MIB // 2),
    ("temperature_celsius", "temperature.gpu", 5),
    ("utilization_percent", "utilization.gpu", 25),
]


def card_of(gpu: Any) -> str:
    return str(gpu["parent"] or gpu["id"])


def nvidia_gpus(agent: Agent) -> list[Any]:
    return [gpu for gpu in agent.gpus() if gpu["vendor"] == "nvidia"]


def discovery(agent: Agent) -> str:
    gpus, cards = nvidia_gpus(agent), agent.host.nvidia_smi()
    found = {card_of(gpu) for gpu in gpus}
    expect(found == set(cards), f"the agent finds {sorted(found)}, and nvidia-smi {sorted(cards)}")
    for gpu in gpus:
        card = cards[card_of(gpu)]
        both = f"GPU {gpu['index']} is {gpu['model']} with {gpu['memory_mib']} MiB at {gpu['pci_address']}; nvidia-smi has {card}"
        # nvidia-smi writes the PCI domain with eight digits.
        expect(card["pci.bus_id"].lower().endswith(gpu["pci_address"]) and card["name"] in gpu["model"], both)
        if "memory.total" in card and not gpu["parent"]:
            expect(0.9 <= (gpu["memory_mib"] or 0) / int(card["memory.total"]) <= 1.001, both)
    models = ", ".join(sorted({f"{gpu['model']} ({gpu['memory_mib']} MiB)" for gpu in gpus}))
    return f"{len(gpus)} × {models}, as nvidia-smi has them"


def health(agent: Agent) -> str:
    warnings = [warning for warning in agent.get("/v1/node")["warnings"] if warning["code"].startswith(("nvml", "uvm"))]
    expect(not warnings, f"the agent warns: {warnings}")
    cards = agent.host.nvidia_smi()
    for gpu in nvidia_gpus(agent):
        faults = [why["detail"] for why in gpu["withheld"] if why["reason"] == "unhealthy"]
        errors = int(cards[card_of(gpu)].get("ecc.errors.uncorrected.volatile.total", 0))
        expect(not faults, f"GPU {gpu['index']} is withheld: {faults}. If it is in fact well, please say so")
        expect(errors == 0, f"GPU {gpu['index']} counts as well, but nvidia-smi has {errors} uncorrected errors")
    return "no GPU is withheld as unhealthy, and nvidia-smi has no uncorrected error"


def readings(agent: Agent) -> str:
    gpu = agent.first_gpu()
    program = agent.start_program(*agent.in_job("readings", [gpu]))
    program.expect_gpus([gpu])
    expect(program.ask("take", TAKEN_MIB), f"CUDA does not give {TAKEN_MIB} MiB")
    program.ask("spin", True)

    def is_listed() -> bool:
        mine = [
            one for one in agent.gpu(gpu)["processes"] if (one["pid"], one["allocation"]) == (program.pid, "readings")
        ]
        return any(one["memory_mib"] is None or one["memory_mib"] >= TAKEN_MIB for one in mine)

    wait_for("the job's process and its memory to be listed (in a container, the driver's pids may differ)", is_listed)
    if gpu["parent"]:
        raise NotShown("the job's process is listed, but nvidia-smi has no readings of a MIG slice to compare")
    seen: list[str] = []

    def agree() -> bool:
        ours, theirs = agent.gpu(gpu), agent.host.nvidia_smi()[gpu["id"]]
        pairs = [(name, ours[name], int(theirs[field]), most) for name, field, most in TOLERANCES if field in theirs]
        seen[:] = [f"{name} {one} and {other}" for name, one, other, _ in pairs]
        is_working = int(theirs.get("utilization.gpu", 100)) >= 50
        return is_working and all(one is not None and abs(one - other) <= most for _, one, other, most in pairs)

    try:
        wait_for("the agent and nvidia-smi to agree on a GPU under load", agree, seconds=15)
    except Failed as cause:
        raise Failed(f"{cause}: {', '.join(seen)}") from None
    return f"under load, the agent and nvidia-smi have {', '.join(seen)}"


def doctor(agent: Agent) -> str:
    said = agent.cli("doctor", "--cuda", "--config", str(agent.settings))
    (agent.host.output / "doctor.txt").write_text(said.stdout + said.stderr)
    lines = [line.split() for line in said.stdout.splitlines()]
    failures = [" ".join(words[1:]) for words in lines if words[:1] == ["fail"]]
    expect(said.returncode == 0, f"{'; '.join(failures[:3])} {said.stderr} (see doctor.txt)")
    proved = sum(words[:3] == ["ok", "cuda", "GPU"] for words in lines)
    expect(proved == len(agent.free) > 0, f"it has proved {proved} of the {len(agent.free)} free GPUs (see doctor.txt)")
    return "no check fails, and a kernel runs on each free GPU, inside a fence and outside one"


def report(agent: Agent) -> str:
    file = agent.host.output / "host.tar.gz"
    file.unlink(missing_ok=True)
    said = agent.cli("doctor", "--report", str(file), "--config", str(agent.settings))
    expect(said.returncode == 0 and f"GPUs found: {len(agent.gpus())}." in said.stdout, said.stdout + said.stderr)
    return f"written to {file.name}"


CHECKS: Checks = {
    "doctor's report": report,
    "discovery": discovery,
    "health": health,
    "readings": readings,
    "doctor --cuda": doctor,
}
