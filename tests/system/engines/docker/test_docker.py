"""Docker with containerd and runc, as root."""

import unittest
from pathlib import Path

import cdi
from testhost import daemon, eventually, install, main, run

HERE = Path(__file__).resolve().parent


def setUpModule():
    install("docker", gpus=6)
    dockerd = daemon("dockerd", "dockerd", "--config-file", HERE / "daemon.json")
    eventually("dockerd", lambda: dockerd.poll() is not None or run("docker", "info", check=False).returncode == 0)
    cdi.set_up("docker")


class Docker(cdi.Containers, unittest.TestCase):
    pass


if __name__ == "__main__":
    main()
