"""A cluster of one node, and pods on it."""

import json
import os
import secrets
import ssl
import urllib.request
from pathlib import Path

from host import GPUS, IMAGE, SHARED_MINOR, SIMULATED_MAJOR, pack_image, start, until, write
from testhost import SCRATCH, output

RESOURCE = "gpufence.local/gpu"
NODE = "testhost"
# Not the default, as in some distributions.
KUBELET_DIR = "/var/lib/node"
# The address of the service `kubernetes`. No proxy runs, so the host has it itself.
SERVICE_ADDRESS = "10.96.0.1"
SERVER = "https://192.0.2.1"
CERTIFICATE = SCRATCH / "certificates/apiserver.crt"
TOKEN = secrets.token_hex(16)
PODS = "namespaces/default/pods"

# The container's first process ends on SIGTERM, or when the file /dev/end appears.
JOB = "trap exit TERM; until [ -e /dev/end ]; do sleep 0.5; done"
# It makes every device's file itself, so that only the kernel's rules decide. No driver is behind them.
PROBE = f"""for n in {" ".join(map(str, [*GPUS, SHARED_MINOR]))}; do
    mknod /dev/probe c {SIMULATED_MAJOR} $n && echo $n $(cat /dev/probe 2>&1) && rm /dev/probe
done"""


def api(path, method="GET", body=None):
    headers = {"Authorization": f"Bearer {TOKEN}", "Content-Type": "application/json"}
    request = urllib.request.Request(
        f"{SERVER}/api/v1/{path}", body and json.dumps(body).encode(), headers, method=method
    )
    with urllib.request.urlopen(request, context=ssl.create_default_context(cafile=CERTIFICATE), timeout=60) as answer:
        return json.load(answer)


def start_control_plane():
    output("ip", "address", "add", SERVICE_ADDRESS, "dev", "eth0")
    etcd = "http://127.0.0.1:2379"
    # On a tmpfs, so that a busy disk cannot stall it.
    start("etcd", "etcd", "--data-dir=/run/etcd", f"--listen-client-urls={etcd}", f"--advertise-client-urls={etcd}")
    key = write("accounts.key", output("openssl", "ecparam", "-name", "prime256v1", "-genkey", "-noout"))
    start(
        "apiserver",
        "kube-apiserver",
        f"--etcd-servers={etcd}",
        f"--cert-dir={CERTIFICATE.parent}",
        f"--token-auth-file={write('tokens.csv', f'{TOKEN},test,test,system:masters')}",
        f"--service-account-key-file={key}",
        f"--service-account-signing-key-file={key}",
        f"--service-account-issuer={SERVER}",
        "--service-cluster-ip-range=10.96.0.0/24",
        "--secure-port=443",
        "--authorization-mode=RBAC",
        "--allow-privileged",
        # These two need controllers that do not run here.
        "--disable-admission-plugins=ServiceAccount,TaintNodesByCondition",
    )
    kubeconfig = {
        "clusters": [{"name": "test", "cluster": {"server": SERVER, "certificate-authority": str(CERTIFICATE)}}],
        "users": [{"name": "test", "user": {"token": TOKEN}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    os.environ["KUBECONFIG"] = str(write("kubeconfig", {"apiVersion": "v1", "kind": "Config", **kubeconfig}))
    until("the API server is ready", lambda: output("kubectl", "get", "--raw=/readyz") and api("namespaces/default"))
    flags = [f"--kubeconfig={os.environ['KUBECONFIG']}", "--leader-elect=false", "--secure-port=0"]
    start("scheduler", "kube-scheduler", *flags)
    volumes = f"--flex-volume-plugin-dir={SCRATCH}/volumes"
    controllers = "--controllers=daemonset,garbagecollector,resourceclaim-controller,root-ca-cert-publisher"
    start("controllers", "kube-controller-manager", *flags, volumes, controllers, f"--root-ca-file={CERTIFICATE}")


def start_node():
    # The pods are at the far end of the host's one link, so nothing needs forwarding.
    addresses = {"type": "host-local", "subnet": "192.0.2.0/24", "routes": [{"dst": "0.0.0.0/0"}]}
    network = {"cniVersion": "0.4.0", "name": "pods", "type": "macvlan", "master": "peer0", "ipam": addresses}
    write("cni/net.conf", network)
    runtime = f"""version = 3
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.cri.v1.images"]
snapshotter = "native"
pinned_images.sandbox = "{IMAGE}"
[plugins."io.containerd.cri.v1.runtime"]
restrict_oom_score_adj = true
disable_apparmor = true
enable_unprivileged_ports = false
enable_unprivileged_icmp = false
cni = {{ bin_dirs = ["/usr/lib/cni"], conf_dir = "{SCRATCH}/cni" }}
"""
    start("containerd", "containerd", f"--config={write('containerd.toml', runtime)}")
    image = pack_image()
    load = ["ctr", "--namespace=k8s.io", "images", "import", "--local", "--snapshotter=native", image]
    until("the image is in", lambda: output(*load))
    settings = {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
        "authorization": {"mode": "AlwaysAllow"},
        "evictionHard": {"memory.available": "1Mi"},
        "failSwapOn": False,
        "imageGCHighThresholdPercent": 100,
        "makeIPTablesUtilChains": False,
        "nodeStatusUpdateFrequency": "1s",
        "resolvConf": "",
        "volumePluginDir": f"{SCRATCH}/volumes",
    }
    flags = [f"--config={write('kubelet.json', settings)}", f"--kubeconfig={os.environ['KUBECONFIG']}"]
    start("kubelet", "kubelet", *flags, f"--root-dir={KUBELET_DIR}", "--node-ip=192.0.2.1", "--v=2")
    until("the node is ready", lambda: condition(api(f"nodes/{NODE}"), "Ready")["status"] == "True")


def condition(thing, kind):
    return {entry["type"]: entry for entry in thing["status"]["conditions"]}[kind]


def until_offered(count):
    until(f"the node offers {count}", lambda: api(f"nodes/{NODE}")["status"]["allocatable"][RESOURCE] == str(count))


def container(gpus, name="job", **fields):
    limits = {RESOURCE: gpus} if gpus else {}
    return {"name": name, "image": IMAGE, "command": ["sh", "-c", JOB], "resources": {"limits": limits}, **fields}


def greedy(name):
    """A container that has no GPU of its own, and does what it can to get all."""
    everything = [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}]
    return container(0, name, securityContext={"privileged": True}, env=everything)


def check_nvidias_spec(start_pod):
    """With a spec like the one of NVIDIA's toolkit, a pod with two GPUs gets the library, and only its own nodes."""
    library = {"hostPath": str(write("libcuda.so.1", "library")), "containerPath": "/libcuda.so.1", "options": ["bind"]}
    nodes = [{"path": f"/dev/nvidia{minor}"} for minor in GPUS]
    # Its indexes are not the agent's.
    named = {"all": nodes, **{str(index): [node] for index, node in enumerate(nodes[1:] + nodes[:1])}}
    devices = [{"name": name, "containerEdits": {"deviceNodes": own}} for name, own in named.items()]
    spec = Path("/var/run/cdi/nvidia.yaml")
    spec.parent.mkdir(exist_ok=True)
    spec.write_text(f"""---
cdiVersion: 0.5.0
kind: nvidia.com/gpu
devices: {json.dumps(devices)}
containerEdits:
    mounts: {json.dumps([library])}
""")
    pod = start_pod()
    assert pod.shell("cat /libcuda.so.1") == "library"
    assert len(pod.shell("echo /dev/nvidia[0-9]").split()) == len(pod.gpus()) == 2
    assert pod.shell("echo $CUDA_MPS_PIPE_DIRECTORY").startswith("/tmp/nvidia-mps-")
    pod.delete()
    spec.unlink()


class Pod:
    def __init__(self, name, gpus, **spec):
        self.name = name
        spec = {"restartPolicy": "Never", "containers": [container(gpus)], **spec}
        api(PODS, "POST", {"metadata": {"name": name}, "spec": spec})

    def read(self):
        return api(f"{PODS}/{self.name}")

    def status(self, name="job"):
        status = self.read()["status"]
        if status["phase"] == "Failed":
            raise RuntimeError(f"{self.name} has failed: {status}")
        statuses = status["containerStatuses"] + status.get("initContainerStatuses", [])
        return {entry["name"]: entry for entry in statuses}[name]

    def until_unschedulable(self, text=f"Insufficient {RESOURCE}"):
        def refusal():
            return condition(self.read(), "PodScheduled")["message"]

        until(f"{self.name} is turned away", lambda: text in refusal())

    def until_waiting(self, text, name="job"):
        until(f"{self.name} waits with {text!r}", lambda: text in str(self.status(name)["state"]["waiting"]))

    def shell(self, script, name="job"):
        until(f"{self.name} runs", lambda: "running" in self.status(name)["state"])
        command = ["kubectl", "exec", self.name, "-c", name, "--", "sh", "-c", script]
        return until(f"{self.name} answers", lambda: output(*command))

    def opens(self, name="job"):
        """The minors that `open` gets past the kernel's device rules, from inside."""
        answers = dict(line.split(" ", 1) for line in self.shell(PROBE, name).splitlines())
        opened = {minor for minor, answer in answers.items() if "No such device or address" in answer}
        denied = {minor for minor, answer in answers.items() if "Operation not permitted" in answer}
        assert len(opened | denied) == len(GPUS) + 1, answers
        return set(map(int, opened))

    def gpus(self, name="job"):
        return self.opens(name) - {SHARED_MINOR}

    def pid(self):
        identifier = self.status()["containerID"].removeprefix("containerd://")
        return int(Path(f"/run/containerd/io.containerd.runtime.v2.task/k8s.io/{identifier}/init.pid").read_text())

    def end(self):
        Path(f"/proc/{self.pid()}/root/dev/end").touch()

    def delete(self, force=False):
        api(f"{PODS}/{self.name}" + "?gracePeriodSeconds=0" * force, "DELETE")
