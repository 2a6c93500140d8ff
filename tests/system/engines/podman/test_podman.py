"""Podman with runc, as root."""

import shutil
import unittest
from pathlib import Path

import cdi
from testhost import install, main, write

HERE = Path(__file__).resolve().parent


def setUpModule():
    install("podman", gpus=6)
    shutil.copy(HERE / "containers.conf", "/etc/containers/containers.conf")
    storage = 'driver = "vfs"\nrunroot = "/run/containers/storage"\ngraphroot = "/var/lib/containers/storage"\n'
    write("/etc/containers/storage.conf", "[storage]\n" + storage)
    cdi.set_up("podman")


class Podman(cdi.Containers, unittest.TestCase):
    pass


if __name__ == "__main__":
    main()
