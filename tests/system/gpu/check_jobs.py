"""What the agent sees of running jobs, and what it does about them."""

from __future__ import annotations

import subprocess
from pathlib import Path

from agent import IDLE_SECONDS, Agent
from program import digits, only
from results import Checks, NotShown, expect, wait_for

PYTORCH = "PyTorch"
TRAINER = Path(__file__).resolve().with_name("train.py")
# With room for a CUDA context.
SHARE_MIB = 2048
TAKEN_MIB = 512
# No GPU draws less or more on average.
LEAST_WATTS, MOST_WATTS = 1, 2500


def stray(agent: Agent) -> str:
    gpu = agent.first_gpu()
    program = agent.start_program(*only(gpu))
    program.expect_gpus([gpu])
    wait_for("the GPU to be busy", lambda: any(why["reason"] == "busy" for why in agent.gpu(gpu)["withheld"]))
    listed = [process["pid"] for process in agent.gpu(gpu)["processes"]]
    expect(program.pid in listed, f"the GPU is busy, but with the pids {listed} and not {program.pid}")
    refused = subprocess.run([*agent.in_job("refused", [gpu]), "true"], capture_output=True, text=True)
    expect(refused.returncode != 0, "a job got the GPU although it is busy")
    program.finish()
    agent.wait_until_free(gpu)
    return "its GPU is withheld as busy, and is free again when it ends"


def shares(agent: Agent) -> str:
    gpu = agent.first_gpu()
    if (gpu["memory_mib"] or 0) < 3 * SHARE_MIB:
        raise NotShown(f"it takes a GPU with {3 * SHARE_MIB} MiB")
    modest, greedy = (
        agent.start_program(*agent.in_job(name, [gpu], f"--share={SHARE_MIB}")) for name in ("modest", "greedy")
    )
    for program in (modest, greedy):
        program.expect_gpus([gpu])
        expect(program.ask("take", TAKEN_MIB), f"CUDA does not give {TAKEN_MIB} MiB of a share of {SHARE_MIB}")
    got_more = greedy.ask("take", SHARE_MIB)
    if agent.job("greedy")["enforced"]["gpu_memory"]:
        expect(not got_more, "a share has a hard limit, but CUDA gives it more")
        fate = "is refused the memory by a hard limit"
    else:
        expect(got_more, "CUDA refuses memory to a share that has no hard limit")
        reason = agent.ended("greedy")["release_reason"]
        expect(reason == "over_share", f"the share that took too much has ended as {reason}")
        fate = "is ended, as this host has no hard limits"
    modest.ask("compute", 0)
    expect(agent.job("modest")["state"] == "active", "the share that kept to its size was ended too")
    return f"the one that takes too much {fate}; the other goes on"


def figures(agent: Agent) -> str:
    gpu = agent.first_gpu()
    program = agent.start_program(*agent.in_job("figures", [gpu]))
    program.expect_gpus([gpu])
    expect(program.ask("take", TAKEN_MIB), f"CUDA does not give {TAKEN_MIB} MiB")
    wait_for("its memory to count", lambda: (agent.job("figures")["stats"]["peak_gpu_memory_mib"] or 0) >= TAKEN_MIB)
    if agent.gpu(gpu)["utilization_percent"] is None:
        raise NotShown("its peak memory is counted, but the driver has no utilisation of this GPU")
    program.ask("spin", True)
    wait_for("the job to count as working", lambda: agent.gpu(gpu)["utilization_percent"] >= 50)
    wait_for("the job not to be idle", lambda: agent.job("figures")["idle_seconds"] is None)
    program.ask("spin", False)
    wait_for(f"the job to be idle after {IDLE_SECONDS} s", lambda: agent.job("figures")["idle_seconds"])
    program.finish()

    stats = agent.ended("figures")["stats"]
    seconds, idle, peak = stats["gpu_seconds"], stats["idle_gpu_seconds"], stats["peak_gpu_memory_mib"]
    expect(
        0 < idle < seconds and stats["mean_utilization_percent"] > 0 and peak >= TAKEN_MIB, f"its figures are {stats}"
    )
    seen = f"idle for {idle:.1f} of {seconds:.1f} s, a peak of {peak} MiB after taking {TAKEN_MIB}"
    if stats["energy_joules"] is None:
        raise NotShown(f"{seen}, but the driver does not count this GPU's energy")
    watts = stats["energy_joules"] / seconds
    expect(LEAST_WATTS < watts < MOST_WATTS, f"its figures are {stats}, which makes {watts:.1f} W")
    return f"{seen}, and {watts:.0f} W on average"


def pytorch(agent: Agent) -> str:
    host, folder = agent.host, agent.folder
    asked = subprocess.run(
        [host.python, "-c", "import torch; print(torch.__version__, torch.version.cuda)"],
        capture_output=True,
        text=True,
    )
    if asked.returncode != 0:
        raise NotShown(f"{host.python} has no PyTorch; name a Python that has it with --python")
    version, cuda = asked.stdout.split()[-2:]
    if host.torch_device == "cuda" and cuda == "None":
        raise NotShown(f"PyTorch {version} is built without CUDA")
    gpu, log = agent.first_gpu(), host.output / "pytorch.log"
    trainer = [host.python, "-B", str(TRAINER), host.torch_device, str(folder)]
    submitted = agent.cli("submit", "--id=train", f"--gpu={gpu['id']}", f"--output={log}", "--", *trainer)
    expect(submitted.returncode == 0, submitted.stderr)

    def is_training() -> bool:
        expect(agent.job("train")["state"] != "released", f"the job has ended before it trained (see {log.name})")
        return (folder / "training").exists()

    wait_for("the first epoch", is_training, seconds=60)
    cancelled = agent.cli("cancel", "train", "--grace=20s")
    expect(cancelled.returncode == 0, cancelled.stderr)
    job = agent.ended("train")
    expect((folder / "checkpoint.pt").exists(), f"it has not saved, and ended with {job['exit_code']} (see {log.name})")
    expect(
        (job["outcome"], job["exit_code"]) == ("cancelled", 0),
        f"it is {job['outcome']}, with the exit code {job['exit_code']}",
    )
    agent.wait_until_free(gpu)
    return (
        f"{version} on the device {host.torch_device}: a cancelled job with two data loaders saves, and frees its GPU"
    )


def killed_agent(agent: Agent) -> str:
    gpu = agent.first_gpu()
    program = agent.start_program(*agent.in_job("survivor", [gpu]))
    program.expect_gpus([gpu])
    program.ask("spin", True)
    agent.kill()
    program.ask("compute", 0)
    found = program.ask("count")
    expect(found == [digits(gpu)], f"with the agent dead, a new process in the job finds {found}")
    agent.restart()
    expect(agent.job("survivor")["state"] == "active", "the new agent has not kept the job")
    expect(agent.gpu(gpu)["allocations"] == ["survivor"], "the new agent does not count the job's GPU as taken")
    program.ask("compute", 0)
    program.finish()
    agent.wait_until_free(gpu)
    return "the job computes throughout and stays fenced; a new agent keeps it, and frees its GPU at its end"


CHECKS: Checks = {
    "a stray process": stray,
    "two shares": shares,
    "idleness, energy, peak": figures,
    "kill -9 of the agent": killed_agent,
    PYTORCH: pytorch,
}
