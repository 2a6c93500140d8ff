"""Whether the agent lets go of the driver when it is drained, as a reset and a driver upgrade need."""

from __future__ import annotations

from typing import Any

from agent import Agent
from results import Checks, NotShown, expect, wait_for


def order(agent: Agent, *words: str) -> None:
    done = agent.cli(*words)
    expect(done.returncode == 0, done.stderr)


def expect_back_in_service(agent: Agent, gpu: Any, name: str) -> None:
    agent.wait_until_free(gpu)
    wait_for("the GPU's readings", lambda: agent.gpu(gpu)["memory_used_mib"] is not None)
    agent.start_program(*agent.in_job(name, [gpu])).expect_gpus([gpu])


def card(agent: Agent) -> str:
    gpu = agent.first_gpu()
    if gpu["parent"]:
        raise NotShown("it takes a card that is not in MIG mode")
    node = gpu["devices"][0]

    def is_warned() -> bool:
        return any(warning["code"] == "drained_gpu_open" for warning in agent.get("/v1/node")["warnings"])

    order(agent, "cordon", gpu["id"])
    try:
        wait_for("the agent to close the card, or to warn", lambda: node not in agent.open_devices() or is_warned())
        # A round without readings comes after NVML has been started again.
        wait_for("the card's readings to stop", lambda: agent.gpu(gpu)["memory_used_mib"] is None)
        expect(node not in agent.open_devices(), f"the agent keeps {node} open, so the card cannot be reset")
    finally:
        order(agent, "uncordon", gpu["id"])
    expect_back_in_service(agent, gpu, "after-card")
    return "the agent closes it; after the uncordon it has readings, and a job computes on it"


def host(agent: Agent) -> str:
    gpu = agent.first_gpu()
    expect("libnvidia-ml" in agent.mapped_files(), "the agent has not loaded NVML")
    order(agent, "cordon", "--all")
    try:
        wait_for("the driver to be closed", lambda: not any(node.startswith("195:") for node in agent.open_devices()))
        wait_for("NVML to be unloaded", lambda: "libnvidia-ml" not in agent.mapped_files(), seconds=10)
    finally:
        order(agent, "uncordon", "--all")
    expect_back_in_service(agent, gpu, "after-host")
    return "the agent closes the driver and unloads NVML; after the uncordon a job computes"


CHECKS: Checks = {"a drained card": card, "a drained host": host}
