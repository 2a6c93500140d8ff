"""One node with four GPUs, under real Slurm or under gpufence. All of it runs inside `isolate`."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from testhost import ENGINES, PROBE, SCRATCH, Agent, daemon, eventually, install, run, start_slurm, write

NOBODY = 65534
LINKS = "/usr/lib/gpufence/slurm"

SLURM_CONF = """
ClusterName=gpufence
SlurmctldHost=testhost
SlurmUser=root
GresTypes=gpu
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
ProctrackType=proctrack/cgroup
TaskPlugin=task/cgroup
MessageTimeout=60
MaxJobCount=20000
MpiDefault=none
SlurmdParameters=config_overrides
StateSaveLocation=/var/lib/slurmctld
SlurmdSpoolDir=/var/lib/slurmd
AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageTRES=gres/gpu
AccountingStoreFlags=job_comment
NodeName=testhost CPUs={cpus} RealMemory=4096 Gres=gpu:4
PartitionName=main Nodes=testhost Default=YES
"""
SLURMDBD_CONF = """
DbdHost=localhost
SlurmUser=root
StorageType=accounting_storage/mysql
StorageHost=127.0.0.1
StorageUser=root
"""


def install_host(engine):
    install(engine, gpus=4)
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        os.symlink(f"/proc/self/fd/{number}", f"/dev/{name}")
    # Slurm's `srun --unbuffered` needs a pseudo-terminal.
    os.mkdir("/dev/pts")
    run("mount", "-t", "devpts", "-o", "newinstance,ptmxmode=666", "devpts", "/dev/pts")
    os.symlink("pts/ptmx", "/dev/ptmx")
    run("mount", "-t", "tmpfs", "-o", "mode=1777", "tmpfs", "/tmp")
    os.chmod("/dev/shm", 0o1777)
    write("/usr/bin/opens", f"#!/bin/sh\n{PROBE}", 0o755)


def start_real_slurm(settings="", cpus=8):
    install_host("slurm-oracle")
    write("/etc/slurm/slurm.conf", SLURM_CONF.format(cpus=cpus) + settings)
    write("/etc/slurm/gres.conf", "Name=gpu File=/dev/nvidia[0-3]\n")
    write("/etc/slurm/slurmdbd.conf", SLURMDBD_CONF, 0o600)
    database = ["--no-defaults", "--user=root", "--datadir=/var/lib/mysql"]
    run("mariadb-install-db", *database, "--skip-test-db", timeout=600)
    daemon("mariadbd", "mariadbd", *database, "--socket=/run/mysql.sock", "--bind-address=127.0.0.1", "--skip-grant-tables")
    eventually("the database", Path("/run/mysql.sock").exists)

    def start_accounting():
        daemon("slurmdbd", "slurmdbd", "-D")
        eventually("slurmdbd", lambda: run("sacctmgr", "list", "cluster", check=False).returncode == 0)

    start_slurm(["testhost"], start_accounting)


def start_gpufence(engine="nothing", cpus=8):
    for top in ("usr", "etc"):
        (ENGINES / engine / top).mkdir(parents=True, exist_ok=True)
    install_host(engine)
    run("gpufence", "slurm-commands", LINKS)
    return Agent(range(4), settings=f'[users]\ngroup = "nogroup"\n[node]\ncpus = {cpus}\nmemory_mib = 4096\n')


def new_home():
    home = tempfile.mkdtemp(dir=SCRATCH)
    shutil.chown(home, NOBODY, NOBODY)
    return Path(home)


def shell(script, home, timeout=600, **variables):
    """Runs a script as an ordinary user. Its errors are in `stdout` too."""
    env = {"PATH": f"/usr/local/bin:/usr/bin:/bin:{LINKS}", "HOME": str(home), "USER": "nobody", "LC_ALL": "C.UTF-8"}
    user = {"user": NOBODY, "group": NOBODY, "extra_groups": [], "cwd": home, "env": env | variables}
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.run(["bash", "-c", script], text=True, timeout=timeout, check=False, **user, **streams)
