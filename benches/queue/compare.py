"""Fetches the peers, runs each trial on a private host of its own, and prints the figures."""

import argparse
import json
import os
import shutil
import signal
import statistics
import subprocess
import sys
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from subprocess import PIPE

HERE = Path(__file__).resolve().parent
TOOLS = HERE.parents[1] / "tests/system/engines"
ENGINES = Path(os.environ["GPUFENCE_ENGINES"])
HANDOVERS = 100
# A trial of the quick queues takes seconds, and varies by a third. So they take turns, and the median counts.
TURNS = 5
# Seconds after which a peer's trial is cut short.
PATIENCE = {"handover": 8, "drain": 15}


@dataclass(frozen=True)
class Peer:
    # Its folder below ENGINES, which a trial lays over /usr and /etc.
    engine: str
    # The target: the gap between two of our jobs is at most this part of the peer's.
    most: float | None = 0.1
    most_jobs: int = 1000
    turns: int = 1


PEERS = {
    # It fences and stores nothing. Each waiting job holds a connection, and the server takes fewer than 1,000.
    "task-spooler": Peer("task-spooler-1.0.1", most=None, most_jobs=960, turns=TURNS),
    # It has no arrays, and writes its whole state for each job added.
    "pueue": Peer("pueue-4.0.3", most_jobs=200),
    "gflow": Peer("gflow-0.4.18"),
    "Slurm": Peer("slurm-22.05"),
}


class Failure(Exception):
    pass


def call(*command: str | Path, **variables: str) -> str:
    try:
        child = subprocess.Popen(command, env=os.environ | variables, stdout=PIPE, stderr=PIPE, text=True)
    except OSError as error:
        raise Failure(error) from error
    try:
        output, errors = child.communicate()
    except KeyboardInterrupt:
        # `isolate` cleans up only if it is not killed, and its pipes stay open.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        child.terminate()
        child.communicate()
        sys.exit(130)
    if child.returncode != 0:
        raise Failure(errors.strip() or f"{command[0]} gave {child.returncode}")
    return output


def fetch(engine: str) -> None:
    folder = ENGINES / engine
    if (folder / ".complete").exists():
        return
    shutil.rmtree(folder, ignore_errors=True)
    name, _, version = engine.rpartition("-")
    if name == "task-spooler":
        call(TOOLS / "unpack", folder, f"task-spooler={version}*")
    elif name == "slurm":
        call(TOOLS / "unpack", folder, "munge", *(f"slurm{part}={version}*" for part in ("ctld", "d", "-client")))
    elif name == "pueue":
        places = [f"--root-prefix={folder}/mamba", f"--prefix={folder}/conda"]
        call("micromamba", "create", "--yes", *places, "--override-channels", "-c", "conda-forge", f"pueue={version}")
        shutil.copytree(folder / "conda/bin", folder / "usr/bin")
    elif name == "gflow":
        call(TOOLS / "unpack", folder, "tmux")
        # On PyPI, `gflow` is another program.
        wheel = ["--no-deps", "--only-binary=:all:", f"--target={folder}/wheel", f"runqd=={version}"]
        call(sys.executable, "-m", "pip", "install", *wheel)
        shutil.copytree(folder / "wheel/bin", folder / "usr/bin", dirs_exist_ok=True)
    for top in ("usr", "etc"):
        (folder / top).mkdir(parents=True, exist_ok=True)
    (folder / ".complete").touch()


def duration(seconds: float) -> str:
    return f"{seconds:.2f}s" if seconds >= 1 else f"{seconds * 1000:.2f}ms"


@dataclass(frozen=True, order=True)
class Figure:
    seconds: float
    remark: str

    def __str__(self) -> str:
        return duration(self.seconds)


def handover(spans: list[list[float]]) -> Figure:
    gaps = [following[0] - previous[1] for previous, following in pairwise(sorted(spans))]
    if min(gaps) < 0:
        raise Failure("two jobs that each wanted all the GPUs ran at once")
    return Figure(statistics.median(gaps), f"median of {len(gaps)}, {duration(min(gaps))} to {duration(max(gaps))}")


def drain(spans: list[list[float]], jobs: int) -> Figure:
    """The wait for the first job counts once: only the rest is scaled."""
    first, *_, last = sorted(end for _, end in spans)
    seconds = first + (last - first) * (jobs - 1) / (len(spans) - 1)
    return Figure(seconds, "" if len(spans) == jobs else f"SCALED from {len(spans)} jobs in {last:.2f}s")


def measure(name: str, cgroups: str, jobs: int) -> dict[str, Figure]:
    peer = PEERS.get(name)
    engine = peer.engine if peer else "bare"
    fetch(engine)

    def trial(kind: str, count: int) -> list[list[float]]:
        # Our own figures are never cut short.
        patience = PATIENCE[kind] if peer else "inf"
        command = [sys.executable, "-B", str(HERE / "trial.py"), name, engine, kind, str(count), str(patience)]
        return json.loads(call(TOOLS / "isolate", cgroups, *command, PYTHONPATH=str(TOOLS)))

    return {
        "handover": handover(trial("handover", min(jobs, HANDOVERS + 1))),
        "drain": drain(trial("drain", min(jobs, peer.most_jobs) if peer else jobs), jobs),
    }


def main() -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    parser = argparse.ArgumentParser(prog="run-queue")
    parser.add_argument("words", nargs="*", metavar="v1|v2|PEER", help=", ".join(PEERS))
    parser.add_argument("--smoke", action="store_true", help="a hundredth of the work, and no verdicts")
    parser.add_argument("--jobs", type=int, help="how many jobs to drain (default: 1000)")
    options = parser.parse_intermixed_args()
    jobs = (10 if options.smoke else 1000) if options.jobs is None else options.jobs
    if unknown := set(options.words) - {"v1", "v2", *PEERS}:
        parser.error(f"no such peer: {', '.join(sorted(unknown))}")
    if not 10 <= jobs <= 1000:
        parser.error("--jobs goes from 10 to 1000")
    # Slurm refuses v2 on a kernel that has v1 hierarchies too, so the peers get v1 where there is one.
    available = ["v1"] if ":devices:" in Path("/proc/self/cgroup").read_text() else []
    available += ["v2"] if " cgroup2 " in Path("/proc/self/mounts").read_text() or not available else []
    versions = [word for word in options.words if word in ("v1", "v2")] or available
    names = [word for word in options.words if word in PEERS] or ([] if options.smoke else list(PEERS))

    titles = {"handover": "exit to next start", "drain": f"drain {jobs} jobs"}
    trials: dict[str, list[dict[str, Figure]]] = {}
    failed = False

    def note(what: str, figure: str) -> None:
        print(f"{what:58} {figure}".rstrip(), flush=True)

    def take(label: str, name: str, cgroups: str, turn: int) -> None:
        nonlocal failed
        if turn < (PEERS[name].turns if name in PEERS else TURNS):
            try:
                trials.setdefault(label, []).append(measure(name, cgroups, jobs))
            except Failure as failure:
                note(label, f"NOT MEASURED: {failure}")
                failed = True

    def medians(label: str) -> dict[str, Figure]:
        if label not in trials:
            return {}
        figures = {kind: statistics.median_high(trial[kind] for trial in trials[label]) for kind in titles}
        for kind, figure in figures.items():
            note(f"{titles[kind]}: {label}", f"{figure!s:32} {figure.remark}")
        return figures

    for turn in range(1 if options.smoke else TURNS):
        for version in versions:
            take(f"gpufence, cgroup {version}", "gpufence", version, turn)
        for name in names:
            take(name, name, available[0], turn)
    ours = {version: medians(f"gpufence, cgroup {version}") for version in versions}
    theirs = {name: medians(name) for name in names}
    for version, figures in ours.items():
        if figures and any(theirs.values()):
            print(f"== cgroup {version}")
        for kind, figure in figures.items():
            for name in filter(theirs.get, theirs):
                beside, most = theirs[name][kind], PEERS[name].most
                ratio = figure.seconds / beside.seconds
                text = f"{figure} / {beside} = {ratio:.2f}"
                if most is not None and kind == "handover" and not options.smoke:
                    failed |= ratio > most
                    text = f"{text:32} {'MISSED:' if ratio > most else 'ok:'} at most {most}"
                scaled = " (scaled)" if kind == "drain" and beside.remark else ""
                note(f"{titles[kind]} / {name}{scaled}", text)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
