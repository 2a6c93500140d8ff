"""A Ray head and a worker, started with the commands in docs/admins/jupyterhub-and-ray.md."""

import json
import os
import re
import unittest
from pathlib import Path

from testhost import PROBE, SCRATCH, Agent, daemon, eventually, install, main, output, run, write

MANUAL = Path(__file__).resolve().parents[4] / "docs/admins/jupyterhub-and-ray.md"
# It runs one task for each GPU on offer, all at the same time.
DRIVER = """
import json, os, subprocess, time, ray
ray.init(address="auto", log_to_driver=False)
while len(ray.nodes()) < 2:
    time.sleep(0.2)

@ray.remote(num_gpus=1)
class Holder:
    def look(self):
        return [os.environ["CUDA_VISIBLE_DEVICES"], subprocess.getoutput("probe")]

offers = sorted(int(node["Resources"].get("GPU", 0)) for node in ray.nodes())
holders = [Holder.remote() for _ in range(sum(offers))]
print(json.dumps([offers, sorted(ray.get([holder.look.remote() for holder in holders]))]))
"""


def setUpModule():
    install("ray", gpus=4)
    # Ray finds its own address by a route to an outside one. With loopback alone, there is none.
    run("ip", "link", "delete", "eth0")
    write("/etc/hosts", "127.0.0.1 localhost testhost\n")
    write("/usr/bin/probe", "#!/bin/sh\n" + PROBE, 0o755)
    os.environ["PATH"] += ":/usr/local/bin"
    os.environ.update(HEAD="127.0.0.1", RAY_TMPDIR="/run", RAY_USAGE_STATS_ENABLED="0", LC_ALL="C.UTF-8")


class Ray(unittest.TestCase):
    def test_a_worker_offers_exactly_its_gpus_and_gives_them_back(self):
        agent = Agent(range(4))
        agent.cli("allocate", "--id", "other", "--gpu", "0,2")
        small = "--num-cpus=2 --object-store-memory=100000000"
        head, worker = re.findall(r"^gpufence run .* ray start .*", MANUAL.read_text(), re.M)
        daemon("head", "sh", "-c", f"{head} {small}")
        eventually("the head", lambda: "Ray runtime started" in (SCRATCH / "head.log").read_text())
        daemon("worker", "sh", "-c", f"{worker} {small}")

        offers, tasks = json.loads(output("python3", "-c", DRIVER).splitlines()[-1])
        self.assertEqual(offers, [0, 2])
        self.assertEqual(tasks, [["0", "opens=13"], ["1", "opens=13"]])

        agent.cli("cancel", "ray-worker")
        eventually("the release", lambda: [len(one["gpus"]) for one in agent.allocations()] in ([2, 0], [0, 2]))
        self.assertEqual(agent.cli("run", "--no-wait", "-g", "2", "--", "probe").stdout, "opens=13\n")


if __name__ == "__main__":
    main()
