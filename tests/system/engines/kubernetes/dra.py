"""The DRA driver, as its manifest starts it, beside a Slurm job and `gpufence run`."""

import json
import os
import re
import signal

from cluster import KUBELET_DIR, NODE, Pod, check_nvidias_spec, container, greedy
from host import SHARED_MINOR, kill, start, until, write
from jobs import MANIFESTS, Run, SlurmJob, ask, ledger, refusal, run_example
from testhost import output, run

DRIVER = "gpufence.local"
AS_DRIVER = "--as=system:serviceaccount:kube-system:gpufence"


def apply(thing, *flags, **options):
    return run("kubectl", "apply", "--validate=strict", *flags, "-f", write("manifest", thing), **options)


def slices():
    return json.loads(output("kubectl", "get", "resourceslices", "--output=json"))["items"]


def published():
    """Each GPU's attributes and memory, by its index."""
    found = {}
    for device in (device for one in slices() for device in one["spec"].get("devices") or []):
        values = {name: next(iter(value.values())) for name, value in device["attributes"].items()}
        found[values["index"]] = {**values, "memory": device["capacity"]["memory"]["value"]}
    return found


def until_published(*indexes):
    until(f"the slice has {indexes}", lambda: set(published()) == set(indexes))


def claim(name, *indexes):
    selector = {"cel": {"expression": f'device.attributes["{DRIVER}"].index in {list(indexes)}'}}
    request = {"name": "gpus", "exactly": {"deviceClassName": DRIVER, "count": len(indexes), "selectors": [selector]}}
    head = {"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaim", "metadata": {"name": name}}
    apply({**head, "spec": {"devices": {"requests": [request]}}})
    return name


def pod(name, *claims, before=(), **spec):
    """Its container `job` has these claims."""
    job = container(0, resources={"claims": [{"name": one} for one in claims]})
    wanted = [{"name": one, "resourceClaimName": one} for one in claims]
    return Pod(name, 0, resourceClaims=wanted, containers=[*before, job], **spec)


def driver_pid():
    return int(output("pgrep", "--full", "^gpufence dra-driver"))


def scenario():
    apply((MANIFESTS / "dra-driver.yaml").read_text().replace("/var/lib/kubelet", KUBELET_DIR))
    until_published(0, 1, 2, 3)
    gpu = ask("gpus")["gpus"][3]
    assert published()[3] == {
        **{name: gpu[name] for name in ("id", "index", "vendor", "model")},
        "numaNode": gpu["numa_node"],
        "linkGroup": 2,
        "linkedGpus": 1,
        "healthy": True,
        "memory": f"{gpu['memory_mib'] // 1024}Gi",
    }, published()
    yield "the driver's manifest works, and it publishes each GPU's model, memory, NUMA node, links and health"

    for deed in ("list resourceclaims", "delete resourceslices", "get pods", "get secrets", "update nodes"):
        assert run("kubectl", "auth", "can-i", AS_DRIVER, *deed.split(), check=False).stdout.startswith("no"), deed
    theirs = {**slices()[0], "metadata": {"name": "forged"}}
    assert "may publish only the GPUs of the node" in apply(theirs, AS_DRIVER, check=False).stderr
    yield "the driver's account can do nothing else, and publishes only from its own node"

    output("gpufence", "cordon", "1")
    until_published(0, 2, 3)
    assert run_example("linked-pair") == "2,3"
    until("the ledger is empty", lambda: ledger() == {})
    yield "a cordoned GPU leaves the slice, the example pod gets the other linked pair, and its end frees them"

    server = pod("server", claim("served", 0), restartPolicy="Always")
    assert server.gpus() == {0}
    output("gpufence", "drain", "0", "--kill-after=1s")
    until("its container is refused", lambda: "cannot take the GPUs of the pod" in str(server.status()))
    assert ledger() == {}
    server.delete()
    until("the pod has gone", lambda: "server" not in output("kubectl", "get", "pods"))
    output("gpufence", "uncordon", "0", "1")
    yield "`drain` ends a pod, and its container does not start again without the GPU"

    job, batch = Run("notebook", "--gpu=0", user="alice"), SlurmJob(3, user="bob")
    until_published(1, 2)
    yield "the GPUs of `run` and of a Slurm job leave the slice"

    train = pod("train", claim("first", 1), claim("second", 2), before=[greedy("first")], restartPolicy="Always")
    assert train.opens() == {1, 2, SHARED_MINOR}
    held = ledger()
    assert held[1] == held[2] and ask(f"allocations/{held[1]}")["request"]["name"] == "default/train"

    def check_all_three():
        assert (job.gpus(), train.gpus(), train.gpus("first"), batch.gpus()) == ({0}, {1, 2}, {1, 2}, {3})
        assert until("the agent answers", ledger) == held
        assert train.status()["restartCount"] == 0
        status = output("gpufence", "status", "--wide")
        for index, owner in enumerate(["alice", "pod default/train", "pod default/train", "bob (Slurm)"]):
            assert re.search(rf"^{index} .* {re.escape(owner)} ", status, re.MULTILINE), status

    check_all_three()
    yield "a pod, a Slurm job and `run` each open only their own GPUs, also when privileged, and `status` names all"

    late = pod("pending", claim("third", 0))
    late.until_unschedulable("cannot allocate all claims")
    for daemon in ["agent", "driver", "kubelet"]:
        if daemon == "driver":
            old = driver_pid()
            os.kill(old, signal.SIGKILL)
            until("the driver is back", lambda old=old: driver_pid() != old)
        else:
            kill(daemon)
            start(daemon)
        check_all_three()
        until_published(1, 2)
        assert "nodeName" not in late.read()["spec"]
        yield f"that still holds after killing the {daemon}"

    job.end()
    assert late.gpus() == {0}
    yield "a Pending pod starts when `run` ends"

    twin = pod("twin", "third", before=[greedy("first")])
    assert (twin.gpus(), twin.gpus("first")) == ({0}, {0})
    late.delete()
    until("only one pod has the claim", lambda: "pending" not in output("kubectl", "get", "pods"))
    assert twin.gpus() == {0} and 0 in ledger()
    yield "two pods share a claim behind one fence, and the second keeps it when the first goes"

    output("gpufence", "release", ledger()[0])
    assert " is in use" in refusal("run", "--no-wait", "--gpu=0", "--", "true")
    assert (twin.gpus(), twin.gpus("first")) == ({0}, {0})
    twin.delete()
    until("GPU 0 is free", lambda: 0 not in ledger())
    yield "releasing a running pod's allocation frees nothing until the pod has ended"

    first = train.pid()
    output("gpufence", "release", held[1], "--kill", "--wait")
    assert not os.path.exists(f"/proc/{first}/fd/0")
    until("the pod has its GPUs again", lambda: ledger()[1] != held[1] and train.pid() != first)
    assert train.gpus() == {1, 2}
    yield "`--kill` ends a pod, whose containers start again with a new allocation"

    batch.end()
    train.delete()
    until_published(0, 1, 2, 3)
    check_nvidias_spec(lambda: pod("cuda", claim("cuda", 0, 3)))
    yield "a pod gets the libraries of NVIDIA's CDI spec, and none of its other GPUs"

    until("the ledger is empty", lambda: ledger() == {})
    assert [one["spec"]["nodeName"] for one in slices()] == [NODE]
    until_published(0, 1, 2, 3)
    yield "nothing stays taken after the last pod"
