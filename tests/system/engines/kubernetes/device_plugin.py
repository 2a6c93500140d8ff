"""The device plugin, beside `gpufence run`."""

import json
import os
import signal
from pathlib import Path

import host
from cluster import KUBELET_DIR, NODE, Pod, check_nvidias_spec, container, greedy, until_offered
from host import SHARED_MINOR, kill, start, until, until_logged, write
from jobs import MANIFESTS, Run, ledger, refusal, run_example
from testhost import SCRATCH, output

REGISTERED = "registered with the kubelet"


def scenario():
    start("plugin", "gpufence", "kubelet-plugin", f"--kubelet-dir={KUBELET_DIR}", "--handover=10s")
    until_offered(4)
    yield "the node offers the agent's GPUs"

    # From here on, the default serves too.
    Path("/var/lib/kubelet/pod-resources").symlink_to(f"{KUBELET_DIR}/pod-resources")
    assert "another gpufence kubelet-plugin" in refusal("kubelet-plugin")
    assert "a domain and a name" in refusal("kubelet-plugin", "--resource=gpu")
    assert "cannot open the kubelet's folder" in refusal("kubelet-plugin", f"--kubelet-dir={SCRATCH}")
    yield "a second plugin, a bad name and a wrong folder are refused"

    output("gpufence", "cordon", "1")
    until_offered(3)
    yield "a cordoned GPU is off the offer"

    two = Pod("two", 2, restartPolicy="Always", containers=[container(2), greedy("helper")])
    assert two.opens() == {2, 3, SHARED_MINOR}
    assert two.shell("echo $NVIDIA_VISIBLE_DEVICES /dev/nvidia*") == "2,3 /dev/nvidia-uvm /dev/nvidia2 /dev/nvidia3"
    yield "a pod with two GPUs gets a bridged pair, and opens only those and the shared device"

    assert two.gpus("helper") == {2, 3}
    yield "a privileged container beside it, which asks for all GPUs, opens only the pod's"

    kill("agent")
    one, none = Pod("one", 1), Pod("none", 0)
    until_logged("kubelet", '"SyncLoop ADD" source="api" pods=["default/one"]')
    start("agent")
    assert (one.opens(), none.opens()) == ({0, SHARED_MINOR}, set())
    none.delete()
    yield "pods that come while the agent is down open the one GPU, or none, that they asked for"

    checkpoint = json.loads(Path("/var/lib/kubelet/device-plugins/kubelet_internal_checkpoint").read_text())
    assert [list(entry["DeviceIDs"]) for entry in checkpoint["Data"]["PodDeviceEntries"]] == [["0"], ["0"]]
    yield "the kubelet knows the GPUs' NUMA node"

    pods_hold = ledger()
    assert set(pods_hold) == {0, 2, 3}
    output("gpufence", "uncordon", "1")
    until_offered(4)
    assert "GPU 2 is in use" in refusal("run", "--no-wait", "--gpu=2", "--", "true")
    yield "the pods' GPUs are in the ledger, and `run` cannot have them"

    job = Run("last")
    assert job.gpu() == 1
    until_offered(3)
    late = Pod("late", 1)
    late.until_unschedulable()
    yield "a pod stays Pending while `run` has the last GPU"

    before = ledger()
    for daemon in ["agent", "kubelet", "plugin"]:
        kill(daemon)
        start(daemon)
        registrations = 2 if daemon == "kubelet" else 1
        until(
            "the plugin has registered", lambda n=registrations: host.log("plugin").read_text().count(REGISTERED) >= n
        )
        assert until("the agent answers", ledger) == before
        assert (two.gpus(), one.gpus()) == ({2, 3}, {0})
        assert two.status()["restartCount"] == 0 and "nodeName" not in late.read()["spec"]
        yield f"killing the {daemon} changes neither the pods nor the ledger"

    job.end()
    assert late.gpus() == {1}
    assert ledger()[1].startswith("kubelet-")
    yield "the Pending pod starts when `run` ends"

    rival, heir = Run("rival"), Pod("heir", 1)
    heir.until_unschedulable()
    one.end()
    assert heir.gpus() == {0}
    assert pods_hold.items() < ledger().items() and rival.name not in ledger().values()
    yield "a GPU passes straight from pod to pod, and a waiting `run` cannot get in between"

    # With its shim stopped, the runtime cannot end the container, and the kubelet forgets the pod anyway.
    shim = int(Path(f"/proc/{heir.pid()}/stat").read_text().split()[3])
    os.kill(shim, signal.SIGSTOP)
    heir.delete(force=True)
    until_logged("kubelet", '"SyncLoop REMOVE" source="api" pods=["default/heir"]')
    late.end()
    assert rival.gpu() == 1
    assert ledger()[0] == pods_hold[0]
    yield "a finished pod's GPU goes to the waiting `run`, and that of a deleted pod that still runs stays taken"

    output("gpufence", "release", pods_hold[2])
    assert " is in use" in refusal("run", "--no-wait", "--gpu=2", "--", "true")
    assert (two.gpus(), two.gpus("helper")) == ({2, 3}, {2, 3})
    yield "releasing a running pod's allocation frees nothing, and leaves its fence"

    kill("plugin")
    first = two.pid()
    output("gpufence", "release", pods_hold[2], "--kill", "--wait")
    assert not os.path.exists(f"/proc/{first}/fd/0")
    early = Run("early", "--gpu=2")
    assert early.gpu() == 2
    start("plugin")
    until_logged("plugin", "a pod has a GPU that is not its own")
    yield "`--kill` ends the pod, and the plugin reports that the kubelet still counts on its GPU"

    # The scheduler still counts both of that pod's GPUs, so this one has to go past it.
    setup = Pod("setup", 0, initContainers=[container(1, "init")], nodeName=NODE)
    two.until_waiting("cannot take GPU 2")
    early.end()
    assert two.gpus() == {2, 3} and ledger()[2].startswith("kubelet-")
    yield "a container does not start while another job has its GPU, and starts when that ends"

    setup.until_waiting("GPU 0 is still in use", "init")
    os.kill(shim, signal.SIGCONT)
    assert setup.gpus("init") == {0}
    yield "the next pod starts only when the last one's processes are gone"

    rival.end()
    kill("plugin")
    until_offered(0)
    # With the default, a plugin that cannot see the init container would keep its GPU all the same.
    manifest = (MANIFESTS / "daemonset.yaml").read_text().replace("args: [", "args: [--start-timeout=1s, ")
    assert "--start-timeout" in manifest
    output("kubectl", "apply", "--validate=strict", "-f", write("daemonset.yaml", manifest))
    until_offered(4)
    yield "the API server takes the DaemonSet, and its plugin takes over"

    held = ledger()[0]
    two.delete()
    assert run_example("two-gpus") == "2,3"
    yield "the example pod runs"

    until("only one GPU is taken", lambda: ledger() == {0: held})
    assert setup.gpus("init") == {0}
    yield "an init container keeps its GPU, though the kubelet does not list it"

    check_nvidias_spec(lambda: Pod("cuda", 2))
    yield "a pod gets the libraries of NVIDIA's CDI spec, and none of its other GPUs"

    output("gpufence", "cordon", "0")
    until_offered(3)
    assert setup.gpus("init") == {0}
    setup.delete()
    until("the ledger is empty", lambda: ledger() == {})
    output("kubectl", "delete", "-f", SCRATCH / "daemonset.yaml")
    output("gpufence", "uncordon", "0")
    yield "a cordon leaves a pod its GPU, and nothing stays taken after the last pod"
