"""What the tests under other programs have in common. All of it runs inside `isolate`."""

import json
import os
import re
import stat
import subprocess
import sys
import time
import unittest
from pathlib import Path

if os.uname().nodename != "testhost" or "SCRATCH" not in os.environ:
    sys.exit("these tests mount over /usr and /etc: start them with tests/system/engines/run")

SCRATCH = Path(os.environ["SCRATCH"])
ENGINES = Path(os.environ["GPUFENCE_ENGINES"])
V1 = Path("/sys/fs/cgroup/devices").exists()
DEADLINE = 120
# Prints the numbers of the GPUs that really open. With no driver, a node that the fence lets pass gives ENXIO.
PROBE = """opened=
for node in /dev/nvidia[0-9]; do
    [ -e $node ] || continue
    case $( (: <>$node) 2>&1 ) in
    "" | *"No such device"*) opened=$opened${node#/dev/nvidia} ;;
    *"not permitted"*) ;;
    *) opened="$opened(cannot probe $node)" ;;
    esac
done
echo "opens=$opened"
"""


def run(*command, check=True, **options):
    options = {"stdin": subprocess.DEVNULL, "timeout": DEADLINE, **options}
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True, check=False, **options)
    if check and done.returncode != 0:
        raise AssertionError(f"{command} gave {done.returncode}:\n{done.stdout}{done.stderr}")
    return done


def output(*command, **options):
    return run(*command, **options).stdout.strip()


def daemon(name, *command):
    with open(SCRATCH / f"{name}.log", "a") as log:
        return subprocess.Popen([str(word) for word in command], stdin=subprocess.DEVNULL, stdout=log, stderr=log)


def eventually(what, holds):
    deadline = time.monotonic() + DEADLINE
    while not (value := holds()):
        if time.monotonic() > deadline:
            raise AssertionError(f"gave up waiting for {what}")
        time.sleep(0.1)
    return value


def write(path, text, mode=0o644):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(mode)


def install(engine, gpus):
    """Makes an engine, gpufence and some GPU nodes look installed, in this mount namespace only."""
    os.umask(0o022)
    layers = SCRATCH / "layers"
    layers.mkdir()
    run("mount", "-t", "tmpfs", "-o", "mode=755", "tmpfs", layers)
    hosts = Path("/etc/hosts").read_text()
    for top in ("usr", "etc"):
        for part in ("upper", "work"):
            (layers / top / part).mkdir(parents=True)
        options = f"lowerdir={ENGINES / engine / top}:/{top},upperdir={layers}/{top}/upper,workdir={layers}/{top}/work"
        run("mount", "-t", "overlay", "-o", options, "overlay", f"/{top}")
    write("/etc/hosts", hosts)
    Path("/usr/bin/gpufence").touch()
    run("mount", "--bind", os.environ["GPUFENCE_BIN"], "/usr/bin/gpufence")
    run("mount", "-t", "tmpfs", "-o", "mode=755", "tmpfs", "/var/lib")

    run("mount", "-t", "tmpfs", "-o", "mode=755", "tmpfs", "/dev")
    nodes = {"null": (1, 3), "zero": (1, 5), "full": (1, 7), "random": (1, 8), "urandom": (1, 9), "tty": (5, 0)}
    nodes |= {f"nvidia{minor}": (195, minor) for minor in range(gpus)} | {"nvidiactl": (195, 255)}
    for name, number in nodes.items():
        os.mknod(f"/dev/{name}", stat.S_IFCHR, os.makedev(*number))
        os.chmod(f"/dev/{name}", 0o666)
    os.mkdir("/dev/shm")
    os.symlink("/proc/self/fd", "/dev/fd")
    os.environ.clear()
    os.environ.update(PATH="/usr/sbin:/usr/bin", LC_ALL="C", HOME=str(SCRATCH))
    os.chdir(SCRATCH)


def start_slurm(nodes, start_accounting=lambda: None):
    """Starts the cluster of /etc/slurm/slurm.conf, with Slurm's own device rules on, and waits for its nodes."""
    for program in ("slurmctld", "slurmd", "slurmstepd"):
        Path("/usr/sbin", program).unlink(missing_ok=True)
        Path("/usr/sbin", program).symlink_to(f"{program}-wlm")
    write("/etc/slurm/cgroup.conf", "ConstrainDevices=yes\n")
    write("/etc/munge/munge.key", os.urandom(32).hex(), 0o600)
    for folder in ("/run/munge", "/var/lib/munge", "/var/lib/slurmctld"):
        os.mkdir(folder)
    daemon("munged", "munged", "--foreground", "--force")
    eventually("munged", lambda: run("munge", "--no-input", check=False).returncode == 0)
    start_accounting()
    daemon("slurmctld", "slurmctld", "-D")
    eventually("slurmctld", lambda: run("scontrol", "ping", check=False).returncode == 0)
    for node in nodes:
        daemon(f"slurmd-{node}", "slurmd", "-D", "-N", node)
    eventually("the nodes", lambda: all(slurm_state(node) == "idle none" for node in nodes))


def slurm_state(node):
    """Slurm 24.11 keeps showing the reason of a drain that has been lifted."""
    state = output("sinfo", "--noheader", "--nodes", node, "--format=%T %E")
    return re.sub(r"^(idle|mixed) .*", r"\1 none", state)


class Agent:
    """An agent with declared GPUs. The one without a name has the default socket, state and hierarchy."""

    def __init__(self, minors, name=None, settings=""):
        self.name = f"agent-{name or 'default'}"
        self.socket = f"/run/gpufence/{name or 'api'}.sock"
        self.config = SCRATCH / f"{self.name}.toml"
        own = (
            f'state_dir = "/var/lib/{self.name}"\napi.socket = "{self.socket}"\ncgroups.hierarchy = "{self.name}"\n'
            if name
            else ""
        )
        devices = json.dumps([f"195:{minor}" for minor in minors])
        gpus = f'[gpus]\ndevices = {devices}\nshared_devices = ["195:255"]\nhost_root = "{SCRATCH}/no-host"\n'
        write(self.config, own + gpus + settings)
        self.start()

    def start(self):
        self.process = daemon(self.name, "gpufence", "serve", "--config", self.config)
        eventually(
            "the agent", lambda: self.process.poll() is not None or self.cli("status", check=False).returncode == 0
        )
        assert self.process.poll() is None, self.log()

    def crash(self):
        self.process.kill()
        self.process.wait()

    def log(self):
        return (SCRATCH / f"{self.name}.log").read_text()

    def cli(self, *arguments, **options):
        return run("gpufence", "--agent", self.socket, *arguments, **options)

    def json(self, *arguments):
        return json.loads(self.cli("--json", *arguments).stdout)

    def allocations(self):
        return self.json("status")["allocations"]

    def release_all(self):
        for allocation in self.allocations():
            self.cli("release", "--kill", "--wait", allocation["id"])


def main():
    """Runs the tests, or those named, and ends as `run` expects."""
    runner = unittest.TextTestRunner(stream=sys.stdout, verbosity=2)
    result = unittest.main(testRunner=runner, exit=False).result
    failed = len(result.failures) + len(result.errors)
    for log in sorted(SCRATCH.glob("*.log")) if failed else []:
        print(f"-- the end of {log.name}", *log.read_text(errors="replace").splitlines()[-25:], sep="\n")
    print(f"{max(result.testsRun - failed, 0)} passed, {failed} failed")
    sys.exit(failed > 0)
