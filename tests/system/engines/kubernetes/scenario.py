"""Pods and other jobs on one host with four simulated GPUs, in bridged pairs. `run` starts this."""

import subprocess
import sys
import time
import traceback

import device_plugin
import dra
import host
from cluster import NODE, start_control_plane, start_node
from host import GPUS, SHARED_MINOR, SIMULATED_MAJOR, start, until, write
from jobs import ledger
from testhost import output

PARTS = {"device-plugin": device_plugin.scenario, "dra": dra.scenario}


def scenario(programs, *parts):
    """Yields what it has just shown."""
    host.prepare(programs)
    settings = f"""state_dir = "/var/lib/gpufence"
api.socket = "/run/gpufence/api.sock"
gpus.shared_devices = ["{SIMULATED_MAJOR}:{SHARED_MINOR}"]
"""
    start("agent", "gpufence", "serve", f"--simulate={len(GPUS)}", f"--config={write('gpufence.toml', settings)}")
    start_control_plane()
    start_node()
    output("kubectl", "label", "node", NODE, "gpufence=true")
    until("the agent is ready", lambda: ledger() == {})
    for part in parts or PARTS:
        yield from PARTS[part]()


def main():
    passed, failed, began = 0, 0, time.monotonic()
    try:
        for shown in scenario(*sys.argv[1:]):
            passed += 1
            print(f"ok {time.monotonic() - began:4.0f}s  {shown}")
    except Exception:  # noqa: BLE001 - every failure gets the logs and the count
        failed = 1
        for name in host.daemons:
            print(f"--- {name}", *host.log(name).read_text().splitlines()[-15:], sep="\n")
        for question in ("get events --all-namespaces", "logs --namespace=kube-system -l app.kubernetes.io/name"):
            subprocess.run(["kubectl", *question.split(), "--request-timeout=20s"], check=False)
        subprocess.run(["gpufence", "status", "--wide"], check=False)
        traceback.print_exc(file=sys.stdout)
    print(f"{passed} passed, {failed} failed")
    return failed


sys.exit(main())
