"""Runs cases.txt under real Slurm and under gpufence, each on a private host, and compares what they print."""

import difflib
import json
import re
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
GUIDE = HERE.parents[2] / "docs/users/slurm-commands.md"


def read_cases(wanted):
    """The text before the first case, and by name each one's script and the subject under which it may differ."""
    prelude, *parts = re.split(r"^## (.*?)(?: \(differs: (.*)\))?\n", (HERE / "cases.txt").read_text(), flags=re.M)
    cases = {name: (script, subject) for name, subject, script in zip(*[iter(parts)] * 3, strict=True)}
    return prelude, {name: case for name, case in cases.items() if not wanted or any(word in name for word in wanted)}


def run_inside(side, wanted):
    import clusters

    # A cluster has a /tmp of its own, which may hide this checkout.
    prelude, cases = read_cases(wanted)
    if side == "Slurm":
        clusters.start_real_slurm("SchedulerParameters=batch_sched_delay=0,sched_interval=1,bf_interval=1\n")
    else:
        clusters.start_gpufence()
    printed = {}
    for name, (script, _) in cases.items():
        home = clusters.new_home()
        printed[name] = clusters.shell(f"{prelude}{script}", home).stdout.replace(str(home), "HOME")
        clusters.shell(f"{prelude}scancel --me; drained", home)
    print(json.dumps(printed))


def printed_under(side, wanted):
    command = [HERE.parent / "engines/isolate", "v1", sys.executable, __file__, "--inside", side, *wanted]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def compare(wanted):
    ours, real = printed_under("gpufence", wanted), printed_under("Slurm", wanted)
    cases, failed = read_cases(wanted)[1], 0
    for name, (_, subject) in cases.items():
        is_same = real[name] == ours[name]
        if not real[name].strip() or re.search("gave up on|not found", real[name] + ours[name]):
            verdict = "FAILED: it printed nothing, or did not run to its end"
        elif subject and f"\n| {subject} |" not in GUIDE.read_text():
            verdict = f"FAILED: {GUIDE.name} lists no difference under {subject}"
        elif subject:
            verdict = "FAILED: it no longer differs" if is_same else f"differs, as listed under {subject}"
        else:
            verdict = "same" if is_same else "FAILED: it differs"
        print(f"{name}: {verdict}")
        failed += verdict.startswith("FAILED")
        lines = [text.splitlines() for text in (real[name], ours[name])]
        for line in difflib.unified_diff(*lines, "Slurm", "gpufence", n=1, lineterm=""):
            print(f"    {line}")
    print(f"{len(cases) - failed} passed, {failed} failed")
    sys.exit(failed > 0 or not cases)


if sys.argv[1:2] == ["--inside"]:
    run_inside(sys.argv[2], sys.argv[3:])
else:
    compare(sys.argv[1:])
