"""Times sbatch, squeue and a submitit sweep under real Slurm and under gpufence, each on a private host."""

import argparse
import json
import os
import statistics
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

HERE = Path(__file__).resolve().parent
# The most that gpufence may take, as a part of Slurm's time.
TARGETS = {"submitit sweep": 0.2, "sbatch": 1, "squeue, one array": 1, "squeue, single jobs": 1}
# Runs a command so many times, and prints when each began and ended.
TIMED = 'timed() { for _ in $(seq "$1"); do start=$EPOCHREALTIME; "${@:2}" >/dev/null; echo $start $EPOCHREALTIME; done; }'
SWEEP = """
import submitit, sys
executor = submitit.AutoExecutor("logs")
executor.update_parameters(timeout_min=10)
assert executor.cluster == "slurm"
numbers = range(int(sys.argv[1]))
assert [job.result() for job in executor.map_array(abs, numbers)] == list(numbers)
"""


def scripts(waiting: int, sweep: int) -> list[tuple[str, str]]:
    """Each with the measure that it times, if any. The two sides take turns at them, so that both meet the same noise."""
    # One job has all GPUs, and the others wait for one.
    fill = "sbatch -Q --gres=gpu:4 --wrap 'touch ready; sleep 7200'; until [ -e ready ]; do sleep 0.1; done"
    submit = "sbatch -Q --gres=gpu:1 --wrap true"
    return [
        ("submitit sweep", f"timed 1 python3 sweep.py {sweep}"),
        ("", fill),
        *([("sbatch", f"timed 10 {submit}")] * 10 + [("", "scancel --me --state=pending")]) * 3,
        ("", f"{submit} --array=1-{waiting}"),
        *[("squeue, one array", "timed 3 squeue")] * 7,
        ("", f"scancel --me; rm ready; {fill}"),
        ("", f"seq {waiting} | xargs -P4 -I_ {submit}; [ $(squeue -h -t PD | wc -l) = {waiting} ]"),
        *[("squeue, single jobs", "timed 3 squeue")] * 7,
    ]


def serve(side: str, waiting: int, cpus: int) -> None:
    """Runs each line of its input as a script, and answers with the times that that has taken."""
    import clusters
    from testhost import ENGINES, SCRATCH, run, write

    if side == "Slurm":
        clusters.start_real_slurm(f"MaxArraySize={waiting + 1}\n", cpus)
    else:
        clusters.start_gpufence(cpus=cpus)
    packages, home = SCRATCH / "packages", clusters.new_home()
    packages.mkdir()
    run("mount", "--bind", next(ENGINES.glob("submitit/usr/local/lib/python3*/dist-packages")), packages)
    write(home / "sweep.py", SWEEP)
    for script in sys.stdin:
        done = clusters.shell(f"set -e\n{TIMED}\n{script}", home, timeout=7200, PYTHONPATH=str(packages))
        assert done.returncode == 0, done.stdout
        print(json.dumps([float(end) - float(start) for start, end in map(str.split, done.stdout.splitlines())]), flush=True)


def medians(waiting: int, sweep: int) -> list[dict[str, float]]:
    """Those of gpufence, and those of Slurm."""
    with ExitStack() as stack:
        hosts = []
        for side in ("gpufence", "Slurm"):
            command = [str(HERE.parent / "engines/isolate"), "v1", sys.executable, __file__, "--inside", side, *sys.argv[1:]]
            hosts.append(stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)))
        times: list[dict[str, list[float]]] = [{name: [] for name in TARGETS} for _ in hosts]
        # The first turn lasts until both have started.
        for name, script in [("", "true"), *scripts(waiting, sweep)]:
            for host, own in zip(hosts, times, strict=True):
                assert host.stdin and host.stdout
                print(script, file=host.stdin, flush=True)
                own.get(name, []).extend(json.loads(host.stdout.readline()))
    return [{name: statistics.median(taken) for name, taken in own.items()} for own in times]


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--waiting", type=int, default=10_000, help="how many jobs squeue lists")
parser.add_argument("--sweep", type=int, default=100, help="how many jobs the sweep has")
parser.add_argument("--cpus", type=int, default=os.cpu_count(), help="how many the node has; by default this machine's")
parser.add_argument("--inside", help=argparse.SUPPRESS)
arguments = parser.parse_args()
if arguments.inside:
    serve(arguments.inside, arguments.waiting, arguments.cpus)
    sys.exit()

ours, real = medians(arguments.waiting, arguments.sweep)
print(f"{arguments.waiting} waiting, {arguments.sweep} in the sweep, {arguments.cpus} CPUs")
print(f"{'':20} {'gpufence':>10} {'Slurm':>10} {'ratio':>6} {'target':>6}")
for name, target in TARGETS.items():
    ratio = ours[name] / real[name]
    print(f"{name:20} {ours[name]:9.4f}s {real[name]:9.4f}s {ratio:6.2f} {target:6} {'MISSED' * (ratio > target)}")
sys.exit(any(ours[name] > real[name] * target for name, target in TARGETS.items()))
