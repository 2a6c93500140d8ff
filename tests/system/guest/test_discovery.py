"""The virtio GPUs are real PCI devices with a real DRM driver."""

from host import PROBE, only
from machine import wait_for

SETTINGS = ""
DRIVER = "/sys/bus/pci/drivers/virtio-pci"
ADDRESSES = [f"0000:00:0{slot}.0" for slot in (3, 4, 5, 6)]


def nodes(host, address):
    """Linux 5.10 has them one folder further down, below the virtio device."""
    return sorted(host.run(f"find /sys/bus/pci/devices/{address}/ -path '*/drm/*/dev' -exec cat {{}} +").split())


def missing(host):
    return [gpu["index"] for gpu in host.gpus() if any(why["reason"] == "missing" for why in gpu["withheld"])]


def test_each_gpu_is_offered_with_its_card_and_render_node(host):
    found = [(gpu["pci_address"], sorted(gpu["devices"]), gpu["available"]) for gpu in host.gpus()]
    assert found == [(address, nodes(host, address), True) for address in ADDRESSES]


def test_rules_follow_a_card_that_comes_back_with_other_minors(host):
    ids = [gpu["id"] for gpu in host.gpus()]
    old_nodes = nodes(host, ADDRESSES[2])
    bystander = host.start_job(0)

    try:
        host.run(f"echo {ADDRESSES[2]} >{DRIVER}/unbind; echo {ADDRESSES[3]} >{DRIVER}/unbind")
        wait_for("two missing GPUs", lambda: missing(host) == [2, 3])
        assert not host.succeeds("gpufence allocate --gpu 2")
        assert host.run(f"udevadm settle; gpufence run -- {PROBE}") == "denied open absent absent"
    finally:
        # The first to come back takes the lowest free minors.
        host.run(f"echo {ADDRESSES[3]} >{DRIVER}/bind; echo {ADDRESSES[2]} >{DRIVER}/bind; udevadm settle")
    assert nodes(host, ADDRESSES[3]) == old_nodes

    wait_for("both GPUs to be back", lambda: not missing(host))
    assert [gpu["id"] for gpu in host.gpus()] == ids
    assert host.run(f"gpufence run --gpu 2 -- {PROBE}") == only(2)
    for words in bystander.history():
        assert [gpu for gpu, word in enumerate(words.split()) if word == "open"] == [0]
