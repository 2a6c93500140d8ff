"""The private host that `isolate` gives: its files, its daemons, and waiting for them."""

import io
import json
import os
import stat
import tarfile
from hashlib import sha256

import testhost
from testhost import ENGINES, SCRATCH, output

GPUS = range(4)
SIMULATED_MAJOR = 4000
SHARED_MINOR = 255
IMAGE = "busybox:1.37"

daemons = {}


def until(what, condition):
    """The first true value of `condition`. A failed command or request, or a missing field, counts as not yet."""
    errors = []

    def holds():
        try:
            return condition()
        except (AssertionError, OSError, LookupError) as error:
            errors[:] = [error]

    try:
        return testhost.eventually(f"this: {what}", holds)
    except AssertionError as timeout:
        raise timeout from next(iter(errors), None)


def write(name, content):
    testhost.write(SCRATCH / name, content if isinstance(content, str) else json.dumps(content))
    return SCRATCH / name


def log(name):
    return SCRATCH / f"{name}.log"


def start(name, *command):
    """Starts a daemon with an empty log. Without a command, as it was started before."""
    log(name).unlink(missing_ok=True)
    daemons[name] = testhost.daemon(name, *(command or daemons[name].args))


def kill(name):
    daemons[name].kill()
    daemons[name].wait()


def until_logged(name, text):
    until(f"{name} says {text!r}", lambda: text in log(name).read_text())


def prepare(programs):
    """Puts private folders wherever Kubernetes insists on writing, and makes the GPUs' files."""
    testhost.install("kubernetes", gpus=0)
    os.environ["PATH"] += f":{programs}"
    output("mount", "-t", "tmpfs", "tmpfs", "/var/log")
    # The kubelet wants a kernel log, and gets an empty one.
    os.symlink("null", "/dev/kmsg")
    for name, minor in {"nvidia-uvm": SHARED_MINOR, **{f"nvidia{n}": n for n in GPUS}}.items():
        os.mknod(f"/dev/{name}", stat.S_IFCHR, os.makedev(SIMULATED_MAJOR, minor))
        os.chmod(f"/dev/{name}", 0o666)
    testhost.write("/usr/bin/probe", "#!/bin/sh\n" + testhost.PROBE, 0o755)
    output("groupadd", "gpufence")
    for user in ("alice", "bob"):
        output("useradd", "--no-log-init", "--user-group", "--groups=gpufence", user)
    output("install", "--directory", "--mode=777", SCRATCH / "jobs")

    # The kubelet sets these unless it finds them so.
    for name, value in {
        "vm/overcommit_memory": 1,
        "vm/panic_on_oom": 0,
        "kernel/panic": 10,
        "kernel/panic_on_oops": 1,
        "kernel/keys/root_maxkeys": 1_000_000,
        "kernel/keys/root_maxbytes": 25_000_000,
    }.items():
        output("mount", "--bind", write(f"sysctl/{name}", f"{value}\n"), f"/proc/sys/{name}")
    # As systemd leaves a host. The mounts are private by now, so nothing reaches the real one.
    output("mount", "--make-rshared", "/")


def pack_image():
    """An archive as `docker save` writes it, with busybox for its one layer."""

    def add(archive, name, content=b"", **fields):
        entry = tarfile.TarInfo(name)
        for field, value in {"size": len(content), "mode": 0o755, **fields}.items():
            setattr(entry, field, value)
        archive.addfile(entry, io.BytesIO(content))

    layer = io.BytesIO()
    with tarfile.open(fileobj=layer, mode="w") as archive:
        add(archive, "bin/busybox", (ENGINES / "kubernetes/usr/bin/busybox").read_bytes())
        for applet in ["sh", "sleep", "chroot", "mknod", "cat", "rm"]:
            add(archive, f"bin/{applet}", type=tarfile.SYMTYPE, linkname="busybox")
    config = {
        "os": "linux",
        "architecture": output("dpkg", "--print-architecture"),
        "config": {"Cmd": ["sleep", "86400"], "Env": ["PATH=/usr/bin:/bin"]},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{sha256(layer.getvalue()).hexdigest()}"]},
    }
    manifest = [{"Config": "config.json", "RepoTags": [IMAGE], "Layers": ["layer.tar"]}]
    with tarfile.open(SCRATCH / "image.tar", "w") as archive:
        add(archive, "layer.tar", layer.getvalue())
        add(archive, "config.json", json.dumps(config).encode())
        add(archive, "manifest.json", json.dumps(manifest).encode())
    return SCRATCH / "image.tar"
