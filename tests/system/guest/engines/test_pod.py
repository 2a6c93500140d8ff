"""A privileged pod under a kubelet without a cluster, with the device plugin and the systemd cgroup driver."""

import json

import pytest
from host import GUARD, PROBE, Job, fresh_id, login
from machine import wait_for

SETTINGS = GUARD
RUNTIME = """version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/probe:latest"
containerd.runtimes.runc = { runtime_type = "io.containerd.runc.v2", options.SystemdCgroup = true }
"""
KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "authentication": {"webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "cgroupDriver": "systemd",
    "enableServer": False,
    "evictionHard": {"memory.available": "1Mi"},
    "makeIPTablesUtilChains": False,
    "resolvConf": "",
    "staticPodPath": "/etc/pods",
}

pytestmark = pytest.mark.only_on("v2")


@pytest.fixture
def node(host):
    host.write("/etc/containerd/config.toml", RUNTIME)
    host.write("/etc/kubelet.json", json.dumps(KUBELET))
    host.run("/mnt/bin/make-image; mkdir -p /etc/pods; systemctl unmask containerd; systemctl start containerd")
    host.run("ctr --namespace=k8s.io images import /tmp/image/probe.tar")
    host.run("systemd-run --unit=kubelet /mnt/bin/kubelet --config=/etc/kubelet.json --hostname-override=guest")
    wait_for("the kubelet", lambda: host.succeeds("test -S /var/lib/kubelet/device-plugins/kubelet.sock"), 300)
    host.run("systemd-run --unit=plugin --property=Restart=always gpufence kubelet-plugin --handover=1s")
    wait_for("the plugin", lambda: "registered with" in host.run("journalctl --unit=plugin"), 300)
    yield host
    host.run("systemctl stop plugin kubelet kubepods.slice containerd")


def test_a_privileged_pod_opens_only_its_gpu_beside_a_run_and_kill_ends_it(node):
    beside = node.start_job(0, starter=login)
    node.run("gpufence cordon 1 3")
    wait_for("the offer", lambda: "healthy=1" in node.run("journalctl --unit=plugin --output=cat"))
    pod = Job(node, fresh_id("pod"), gpu=2)
    container = {
        "name": "job",
        "image": "localhost/probe:latest",
        "imagePullPolicy": "Never",
        "command": ["chroot", "/host", PROBE, pod.name],
        "securityContext": {"privileged": True},
        "resources": {"limits": {"gpufence.local/gpu": 1}},
        "volumeMounts": [{"name": "host", "mountPath": "/host"}],
    }
    volumes = [{"name": "host", "hostPath": {"path": "/"}}]
    spec = {"hostNetwork": True, "hostPID": True, "restartPolicy": "Never", "containers": [container], "volumes": volumes}
    node.write("/etc/pods/pod.json", json.dumps({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "pod"}, "spec": spec}))
    wait_for("the pod", lambda: node.succeeds(f"test -s /tmp/{pod.name}.rounds"), 300)

    node.run("systemctl daemon-reload; systemctl kill --signal=KILL gpufence plugin; systemctl restart gpufence")
    pod.assert_undisturbed()
    beside.assert_undisturbed()
    (held,) = node.gpus()[2]["allocations"]
    node.run(f"gpufence release {held} --kill --wait; rm /etc/pods/pod.json; gpufence uncordon 1 3")
    assert not node.succeeds(f"grep -q probe /proc/$(</tmp/{pod.name}.pid)/cmdline")
