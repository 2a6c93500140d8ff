"""What CUDA finds outside a fence, inside one, and under the guard."""

from __future__ import annotations

from agent import Agent
from program import NO_MASK, only
from results import Checks, NotShown


def from_a_login(agent: Agent) -> tuple[str, ...]:
    """Put before a command, so that it starts under the guard."""
    return ("sh", "-c", 'echo $$ >"$0/cgroup.procs" && exec "$@"', str(agent.logins))


def outside(agent: Agent) -> str:
    gpu = agent.first_gpu()
    agent.start_program(*only(gpu)).expect_gpus([gpu])
    return "a kernel gives the right result"


def inside(agent: Agent) -> str:
    agent.first_gpu()
    # With several, the last is one whose number in the job differs from that on the host.
    gpu = agent.free[-1]
    agent.start_program(*agent.in_job("inside", [gpu]), *NO_MASK).expect_gpus([gpu])
    return f"with no variable set, CUDA finds just GPU {gpu['index']}, and a kernel gives the right result"


def without_gpus(agent: Agent) -> str:
    agent.start_program(*agent.in_job("without", []), *NO_MASK).expect_gpus([])
    return "with no variable set, CUDA finds no GPU"


def neighbours(agent: Agent) -> str:
    if len(agent.free) < 2:
        raise NotShown("it takes two free GPUs")
    mine, theirs = agent.free[:2]
    neighbour = agent.start_program(*agent.in_job("neighbour", [theirs]))
    neighbour.expect_gpus([theirs])
    agent.start_program(*agent.in_job("mine", [mine])).expect_gpus([mine])
    agent.start_program(*agent.command("exec", "mine", "--"), *only(theirs)).expect_gpus([])
    neighbour.ask("compute", 0)
    return "two jobs compute side by side, and neither gets the other's GPU by naming its UUID"


def several(agent: Agent) -> str:
    cards = [gpu for gpu in agent.free if not gpu["parent"]][-2:]
    if len(cards) < 2:
        raise NotShown("it takes two free cards")
    agent.start_program(*agent.in_job("several", cards)).expect_gpus(cards)
    return "a job of two GPUs finds them in order, and computes on each"


def guard(agent: Agent) -> str:
    gpu, login = agent.first_gpu(), from_a_login(agent)
    agent.start_program(*login, *NO_MASK).expect_gpus([])
    job = agent.start_program(*login, *agent.in_job("from-login", [gpu]))
    job.expect_gpus([gpu])
    job.finish()
    agent.start_program(*login, agent.host.binary, "unguarded", "--", *only(gpu)).expect_gpus([gpu])
    return "CUDA finds no GPU in a login, and computes there through `run` and through `unguarded`"


CHECKS: Checks = {
    "outside a fence": outside,
    "inside a fence": inside,
    "a job without GPUs": without_gpus,
    "neighbours": neighbours,
    "several GPUs": several,
    "under the guard": guard,
}
