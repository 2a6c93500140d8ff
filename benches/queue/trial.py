"""usage: trial.py QUEUE ENGINE handover|drain JOBS PATIENCE

Runs inside `isolate`, which ends whatever is left. Queues jobs behind a blocker, lets go, and prints as JSON
when each job began and ended, in seconds since then. After PATIENCE seconds it makes do with those that ran.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path

from testhost import DEADLINE, SCRATCH, Agent, daemon, eventually, install, run, start_slurm, write

GPUS = 8
MOST_PROCESSES = 4096
MOST_BYTES = 4 << 30
# Lets a queue finish with one job's start before it hears of that job's exit.
HANDOVER_JOB_MICROSECONDS = 20_000

JOB = r"""
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

static double now(void) {
    struct timespec at;
    clock_gettime(CLOCK_MONOTONIC, &at);
    return at.tv_sec + at.tv_nsec / 1e9;
}

int main(int count, char **words) {
    double began = now();
    int file = open(words[1], O_WRONLY | O_APPEND), pause = atoi(words[2]);
    if (pause) usleep(pause);
    return dprintf(file, "%.6f %.6f\n", began, now()) < 0;
}
"""
# gflow learns of GPUs only from NVML, and by index, which the tests' stand-in does not offer.
IDLE_NVML = r"""
#include <stdio.h>

int nvmlInit_v2(void) { return 0; }
int nvmlShutdown(void) { return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = GPUS; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *card) { *card = index + 1; return 0; }
int nvmlDeviceGetUUID(long card, char *uuid, unsigned bytes) { snprintf(uuid, bytes, "GPU-%ld", card); return 0; }
int nvmlDeviceGetMemoryInfo(long card, long *sizes) { sizes[0] = sizes[1] = 80L << 30; sizes[2] = 0; return 0; }
int nvmlDeviceGetMemoryInfo_v2(long card, long *sizes) { return 3; }
int nvmlDeviceGetComputeRunningProcesses_v3(long card, unsigned *count, void *list) { *count = 0; return 0; }
"""
SLURM_CONF = f"""ClusterName=bench
SlurmctldHost=testhost
SlurmUser=root
MpiDefault=none
GresTypes=gpu
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
ProctrackType=proctrack/cgroup
TaskPlugin=task/cgroup
SlurmdParameters=config_overrides
StateSaveLocation=/var/lib/slurmctld
SlurmdSpoolDir=/var/lib/slurmd
NodeName=a NodeHostname=testhost CPUs={GPUS} Gres=gpu:{GPUS}
PartitionName=all Nodes=a Default=YES
"""

# Queues a number of jobs, each with a number of GPUs and this command.
Submit = Callable[[int, int, list[str]], None]


def gpufence() -> Submit:
    Agent(range(GPUS), settings="[launch]\nenabled = true\n")

    def submit(jobs: int, gpus: int, command: list[str]) -> None:
        run("gpufence", "submit", f"--gpus={gpus}", f"--array=1-{jobs}", "--", *command)

    return submit


def task_spooler() -> Submit:
    os.environ["TMPDIR"] = str(SCRATCH)
    daemon("tsp", "tsp", "-S", GPUS).wait()

    def submit(jobs: int, gpus: int, command: list[str]) -> None:
        for _ in range(jobs):
            if daemon("tsp", "tsp", "-N", gpus, *command).wait(DEADLINE) != 0:
                raise AssertionError("tsp refused a job")

    return submit


def pueue() -> Submit:
    daemon("pueued", "pueued")
    eventually("pueued", lambda: run("pueue", "status", check=False).returncode == 0)
    blocked = False

    def submit(jobs: int, gpus: int, command: list[str]) -> None:
        """A job takes one slot, so the number of slots changes, and it takes a blocker for each."""
        nonlocal blocked
        slots = GPUS // gpus
        if not blocked:
            blocked = True
            jobs = slots = GPUS
        run("pueue", "parallel", slots)
        for _ in range(jobs):
            run("pueue", "add", "--", *command)

    return submit


def gflow() -> Submit:
    os.environ.update(LD_LIBRARY_PATH=str(SCRATCH), SHELL="/bin/bash")
    os.mkdir("/dev/pts")
    run("mount", "-t", "devpts", "-o", "newinstance", "devpts", "/dev/pts")
    os.symlink("pts/ptmx", "/dev/ptmx")
    # It frees GPUs only at a poll, every 10 s by default, and stalls after a job that fits between two polls.
    write(SCRATCH / ".config/gflow/gflow.toml", "[daemon]\ngpu_poll_interval_secs = 1\n")
    daemon("gflowd", "gflowd")
    eventually("gflowd", lambda: run("gqueue", check=False).returncode == 0)

    def submit(jobs: int, gpus: int, command: list[str]) -> None:
        run("gbatch", "--auto-close", f"--gpus={gpus}", f"--array=1-{jobs}", *command)

    return submit


def slurm() -> Submit:
    write("/etc/slurm/slurm.conf", SLURM_CONF)
    write("/etc/slurm/gres.conf", f"Name=gpu File=/dev/nvidia[0-{GPUS - 1}]\n")
    start_slurm(["a"])

    def submit(jobs: int, gpus: int, command: list[str]) -> None:
        run("sbatch", f"--gres=gpu:{gpus}", f"--array=1-{jobs}", "--wrap", " ".join(command))

    return submit


QUEUES: dict[str, Callable[[], Submit]] = {
    "gpufence": gpufence,
    "task-spooler": task_spooler,
    "pueue": pueue,
    "gflow": gflow,
    "Slurm": slurm,
}


def cap_host() -> None:
    """Limits the cgroups that `isolate` made, which are the roots of this cgroup namespace."""
    own = Path("/proc/self/cgroup").read_text()
    caps = [("pids", "pids.max", MOST_PROCESSES), ("memory", "memory.limit_in_bytes", MOST_BYTES)]
    for controller, v1_file, most in caps:
        if f":{controller}:" in own:
            # A private v2 host is in the v1 hierarchies too, but has them unmounted.
            folder = Path("/run", controller)
            folder.mkdir()
            run("mount", "-t", "cgroup", "-o", controller, "cgroup", folder)
            (folder / v1_file).write_text(str(most))
            run("umount", folder)
        elif (v2_file := Path(f"/sys/fs/cgroup/{controller}.max")).exists():
            v2_file.write_text(str(most))
        else:
            raise AssertionError(f"cannot cap the trial: the caller's cgroup hands down no {controller} controller")


def open_for_writing(pipe: Path) -> int | None:
    try:
        return os.open(pipe, os.O_WRONLY | os.O_NONBLOCK)
    except OSError:
        return None


def trial(queue: str, engine: str, kind: str, jobs: int, patience: float) -> list[list[float]]:
    job, stamps, gate = SCRATCH / "job", SCRATCH / "stamps", SCRATCH / "gate"
    cap_host()
    run("cc", "-O2", "-xc", "-o", job, "-", stdin=None, input=JOB)
    if queue.startswith("gflow"):
        library = SCRATCH / "libnvidia-ml.so.1"
        run("cc", "-shared", "-fPIC", f"-DGPUS={GPUS}", "-xc", "-o", library, "-", stdin=None, input=IDLE_NVML)
        (SCRATCH / "libnvidia-ml.so").symlink_to(library)
    install(engine, gpus=GPUS)
    # `install` puts this in memory. Every queue is to keep its state on the same disk.
    (SCRATCH / "state").mkdir()
    run("mount", "--bind", SCRATCH / "state", "/var/lib")
    stamps.touch()
    os.mkfifo(gate)

    submit = QUEUES[queue]()
    submit(1, GPUS, ["/usr/bin/cat", str(gate)])
    holding = eventually("the blocker", lambda: open_for_writing(gate))
    # A scaled drain needs two full rounds, to tell the time between them.
    gpus, pause, fewest = (GPUS, HANDOVER_JOB_MICROSECONDS, 10) if kind == "handover" else (1, 0, 2 * GPUS)
    submit(jobs, gpus, [str(job), str(stamps), str(pause)])
    time.sleep(0.5)
    if stamps.read_text():
        raise AssertionError("a job got past the blocker")

    began = time.monotonic()
    os.close(holding)

    def is_over() -> bool:
        ended = stamps.read_text().count("\n")
        return ended >= jobs or (ended >= fewest and time.monotonic() - began > patience)

    eventually("the jobs", is_over)
    return [[float(stamp) - began for stamp in line.split()] for line in stamps.read_text().split("\n")[:-1]]


def main() -> None:
    queue, engine, kind, jobs, patience = sys.argv[1:]
    try:
        print(json.dumps(trial(queue, engine, kind, int(jobs), float(patience))))
    except AssertionError as error:
        logs = [line for log in SCRATCH.glob("*.log") for line in log.read_text(errors="replace").splitlines()[-5:]]
        sys.exit("\n".join([str(error), *logs]))


if __name__ == "__main__":
    main()
