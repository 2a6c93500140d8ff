"""The agent's ledger, and the jobs that share the host with the pods."""

import json
import re
import subprocess
from pathlib import Path

from guide import PROJECT, blocks
from host import until
from testhost import SCRATCH, output, run, start_slurm, write

MANIFESTS = PROJECT / "integrations/kubernetes"


def ask(path):
    curl = ["curl", "--fail", "--silent", "--unix-socket", "/run/gpufence/api.sock", f"http://localhost/v1/{path}"]
    return json.loads(output(*curl))


def run_example(pod):
    """Runs the manual's commands for this pod, after the one that starts the plugin. Gives the pod's log."""
    (block,) = [block for block in blocks("docs/admins/kubernetes.md") if f"pod/{pod} " in block.text]
    return output("sh", "-ec", block.text.split("\n", 1)[1], cwd=PROJECT).splitlines()[-1]


def ledger():
    """The id of the allocation that has each GPU."""
    return {gpu["index"]: " ".join(gpu["allocations"]) for gpu in ask("gpus")["gpus"] if gpu["allocations"]}


def refusal(*arguments):
    done = run("gpufence", *arguments, check=False)
    assert done.returncode != 0, done
    return done.stderr


class Prober:
    """A job that probes the GPUs whenever its file is removed."""

    def __init__(self, name):
        self.file = SCRATCH / f"jobs/{name}"
        self.script = f"[ -e {self.file} ] || {{ probe >{self.file}.new; mv {self.file}.new {self.file}; }}"
        self.script = f"until [ -e {self.file}.end ]; do {self.script}; sleep 0.1; done"

    def gpus(self):
        self.file.unlink(missing_ok=True)
        return set(map(int, until("the job has probed", self.file.read_text).strip().removeprefix("opens=")))

    def end(self):
        Path(f"{self.file}.end").touch()


class Run(Prober):
    def __init__(self, name, *request, user="root"):
        super().__init__(name)
        self.name = name
        command = ["gpufence", "run", f"--id={name}", *request, "--", "sh", "-c", self.script]
        self.process = subprocess.Popen(command, user=user, group=user, extra_groups=["gpufence"])
        until(f"{name} has asked", lambda: name in output("gpufence", "status", "--json"))

    def gpu(self):
        return until(f"{self.name} has a GPU", lambda: [gpu for gpu, id in ledger().items() if id == self.name])[0]

    def end(self):
        super().end()
        assert self.process.wait() == 0


class SlurmJob(Prober):
    """On a cluster whose one node has the one GPU `gpu`."""

    def __init__(self, gpu, user):
        super().__init__("slurm")
        hooks = Path("/etc/slurm/gpufence")
        flags = f"--gpu {gpu} --node a --cgroup /slurm_a"
        write(hooks / "hook", f'#!/bin/sh\nexport PATH=/usr/bin\nexec gpufence slurm "${{0##*/}}" {flags}\n', 0o755)
        for name in ("prolog", "task-prolog", "epilog", "health-check", "gres-conf"):
            (hooks / name).symlink_to("hook")
        two_nodes = (PROJECT / "tests/system/engines/slurm/slurm.conf").read_text()
        write("/etc/slurm/slurm.conf", re.sub(r"NodeName=b .*\n|,b(?= )", "", two_nodes).replace("gpu:3", "gpu:1"))
        write("/etc/slurm/gres.conf", output(hooks / "gres-conf") + "\n")
        start_slurm(["a"])
        output("sbatch", "--gres=gpu:1", "--wrap", self.script, user=user, group=user, cwd=self.file.parent)
