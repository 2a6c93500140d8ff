"""Tests gpufence on this host's NVIDIA GPUs, prints a table, and writes doctor's report.

It needs root, a built binary, the driver and Python 3.8 or later, and for one row PyTorch. Stop an installed agent
first. It fetches nothing, changes no setting of a GPU, uses no managed memory, leaves busy GPUs alone, and ends
within five minutes. It exits with 1 if a row has failed, and with 2 if it could not begin.
"""

from __future__ import annotations

import argparse
import os
import shutil
import signal
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import NoReturn

import check_draining
import check_fences
import check_hardware
import check_jobs
from agent import Agent, cgroup_mounts
from host import Host, real_host
from results import Table
from stand_in import stand_in_host

PROJECT = Path(__file__).resolve().parents[3]
# The rest of the five minutes is for cleaning up.
SECONDS = 270
LEFT_THE_GUARD = "GPUFENCE_TEST_UNGUARDED"


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="tests/gpu/run", description=__doc__)
    add = parser.add_argument
    add("--binary", metavar="FILE", help="default: $GPUFENCE_BIN, the newest below target/, or the installed one")
    add("--python", metavar="FILE", default=sys.executable, help="a Python that has PyTorch (default: this one)")
    add("--output", metavar="DIR", type=Path, help="where the results go (default: a new folder in /var/tmp)")
    add("--stand-in", metavar="N", type=int, nargs="?", const=3, choices=range(1, 9),
        help="use N stand-in GPUs (default 3) in place of real ones; this needs a C compiler")  # fmt: skip
    return parser.parse_args()


def give_up(cause: str) -> NoReturn:
    print(f"tests/gpu/run: {cause}", file=sys.stderr)
    sys.exit(2)


def find_binary(named: str | None) -> str:
    built = sorted(PROJECT.glob("target/*/gpufence"), key=lambda file: file.stat().st_mtime, reverse=True)
    wanted = named or os.environ.get("GPUFENCE_BIN") or str(next(filter(Path.is_file, built), "gpufence"))
    return os.path.abspath(shutil.which(wanted) or give_up(f"there is no program {wanted}: run `cargo build`"))


def prepare_real_host(binary: str) -> None:
    if not Path("/proc/driver/nvidia/version").exists():
        give_up("NVIDIA's driver is not loaded. Without a GPU, try --stand-in")
    if Path("/run/gpufence/api.sock").exists():
        give_up("an agent has this host's GPUs. Once its jobs have ended: systemctl stop gpufence")
    for hierarchy in ("/sys/fs/cgroup/gpufence", "/sys/fs/cgroup/devices/gpufence"):
        if jobs := [file.parent.name for file in Path(hierarchy).glob("*/cgroup.procs")]:
            give_up(f"these jobs still have their GPUs: {', '.join(jobs)}. Start the agent, and let them end")
    is_guarded = not any(os.access(node, os.R_OK) for node in Path("/dev").glob("nvidia[0-9]*"))
    if is_guarded and LEFT_THE_GUARD not in os.environ:
        again = [binary, "unguarded", "--", sys.executable, "-B", *sys.argv]
        os.execve(binary, again, {**os.environ, LEFT_THE_GUARD: "1"})


def run_checks(table: Table, host: Host) -> None:
    mounts = cgroup_mounts()
    if not mounts:
        give_up("neither cgroup2 nor the devices controller of cgroup v1 is mounted")
    # The first version is the one that an installed agent would take.
    with Agent(host, next(iter(mounts)), "main") as agent:
        table.run("", agent, {**check_hardware.CHECKS, **check_jobs.CHECKS, **check_draining.CHECKS})
    for version in ("v1", "v2"):
        if version not in mounts:
            table.not_shown(f"{version}: fences", "this cgroup version is not mounted")
            continue
        with Agent(host, version, version, guard=True) as agent:
            table.run(f"{version}: ", agent, check_fences.CHECKS)


def main() -> int:
    options = parse_options()
    if os.geteuid() != 0:
        give_up("only root can make fences: use sudo")
    binary = find_binary(options.binary)
    if not options.stand_in:
        prepare_real_host(binary)
    output = (options.output or Path(tempfile.mkdtemp(prefix="gpufence-results-", dir="/var/tmp"))).resolve()
    output.mkdir(parents=True, exist_ok=True)
    if not options.output:
        output.chmod(0o755)

    table = Table(SECONDS)
    # As Ctrl-C does, so that the agent and the cgroups go.
    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, signal.default_int_handler)
    with ExitStack() as stack:
        # Not in /tmp, which may be mounted `nodev`.
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="gpufence-gpu-", dir="/var/tmp")))
        host = real_host(binary, options.python, scratch, output)
        if options.stand_in:
            host = stack.enter_context(stand_in_host(host, options.stand_in))
        table.say(host.description)
        run_checks(table, host)
    for name, why in host.cannot_show.items():
        table.not_shown(name, why)
    table.sum_up()
    (output / "results.txt").write_text(table.text)
    print(f"The table, doctor's report and the agent's logs are in {output}")

    # In CI, a row that cannot run is a failure, unless a stand-in could never show it.
    unexpected = table.skipped - {*host.cannot_show, check_jobs.PYTORCH} if os.environ.get("CI") == "true" else set()
    return 1 if table.failed or unexpected else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        give_up("interrupted")
