"""What must hold for every container engine that is given allocations as CDI devices."""

import json
import shutil
from pathlib import Path

from guide import blocks
from testhost import ENGINES, PROBE, SCRATCH, V1, Agent, eventually, output, run, write

SPECS = Path("/var/run/cdi")
IMAGE = "localhost/probe"
KIND = "gpufence.local/allocation"
ALL_NODES = [f"--device=/dev/nvidia{minor}" for minor in range(4)]


def set_up(command):
    """Gives the engine an image, and starts the agent."""
    global agent, engine
    engine = command
    image = SCRATCH / "image"
    write(image / "bin/probe", "#!/bin/sh\n" + PROBE, 0o755)
    shutil.copy(next((ENGINES / engine).glob("**/bin/busybox")), image / "bin")
    for applet in ("sh", "sleep", "cat"):
        (image / "bin" / applet).symlink_to("busybox")
    run("tar", "-C", image, "-cf", "image.tar", ".")
    run(engine, "import", "--change", "ENV PATH=/bin", "image.tar", IMAGE)
    agent = Agent(range(4))


def allocate(name, gpus):
    return agent.json("allocate", "--id", name, "--gpu", gpus)["cdi_device"]


def contained(device, *flags, command=("probe",), **options):
    return run(engine, "run", "--rm", "--device", device, *flags, IMAGE, *command, **options)


def start(device, *flags):
    return output(engine, "run", "--detach", "--device", device, *flags, IMAGE, "sleep", "600")


def specs():
    found = [json.loads(file.read_text()) for file in SPECS.glob("gpufence*.json")]
    return sorted(f"{spec['kind']}={spec['devices'][0]['name']}" for spec in found)


class Containers:
    """For a `unittest.TestCase` to inherit."""

    def tearDown(self):
        for container in output(engine, "ps", "--all", "--quiet").split():
            run(engine, "kill", container, check=False)
            run(engine, "rm", "--force", container, check=False)
        agent.release_all()

    def assert_refused(self, done, cause):
        self.assertNotEqual(done.returncode, 0)
        self.assertNotIn("opens", done.stdout)
        self.assertIn(cause, done.stderr)

    def test_the_manuals_commands_run_a_container_and_free_its_gpus(self):
        one_liners, kept = (block.text for block in blocks("docs/admins/containers.md")[:2])
        (one_liner,) = [line for line in one_liners.splitlines() if engine in line]
        for script in (one_liner, kept.replace("podman", engine)):
            script = script.replace("sudo ", "").replace("IMAGE COMMAND", f"{IMAGE} probe")
            self.assertIn("opens=01\n", run("sh", "-ec", script).stdout)
            eventually("the release", lambda: not agent.allocations() and not specs())

    def test_a_detached_container_keeps_the_allocation_that_started_it(self):
        line = f'{engine} run --detach --device "$GPUFENCE_CDI_DEVICE" {IMAGE} sleep 600'
        container = output("gpufence", "run", "--", "sh", "-c", line)
        self.assertEqual(output(engine, "exec", container, "probe"), "opens=0")
        self.assertNotEqual(agent.cli("allocate", "--gpu", "0", check=False).returncode, 0)
        run(engine, "stop", "-t0", container)
        eventually("the release", lambda: not agent.allocations())

    def test_a_container_of_any_user_gets_the_nodes_and_the_environment(self):
        device = allocate("nodes", "1,3")
        self.assertEqual(device, f"{KIND}=nodes")
        script = "probe; echo $CUDA_VISIBLE_DEVICES $GPUFENCE_CDI_DEVICE; cat /dev/nvidiactl 2>&1 || true"
        lines = contained(device, "--user=4242", command=("sh", "-c", script)).stdout.splitlines()
        self.assertEqual(lines[:2], ["opens=13", f"0,1 {device}"])
        self.assertIn("No such device", lines[2])

    def test_asking_the_runtime_for_all_gpus_gains_nothing(self):
        self.assertEqual(output(engine, "run", "--rm", *ALL_NODES, IMAGE, "probe"), "opens=0123")
        # As NVIDIA's spec does, this one brings every GPU, and a library.
        write(SCRATCH / "libcuda.so.1", "library")
        edits = {
            "deviceNodes": [{"path": f"/dev/nvidia{minor}"} for minor in range(4)],
            "mounts": [{"hostPath": f"{SCRATCH}/libcuda.so.1", "containerPath": "/libcuda.so.1", "options": ["bind"]}],
        }
        spec = {"cdiVersion": "0.3.0", "kind": "example.com/gpu", "devices": [{"name": "all", "containerEdits": edits}]}
        write("/etc/cdi/example.json", json.dumps(spec))
        device = allocate("greedy", "2")
        both = contained(device, "--device=example.com/gpu=all", command=("sh", "-c", "probe; cat /libcuda.so.1"))
        self.assertEqual(both.stdout, "opens=2\nlibrary")
        for flags in (ALL_NODES, ["--volume=/dev:/dev", "--device-cgroup-rule=c 195:* rwm"]):
            self.assertEqual(contained(device, *flags).stdout, "opens=2\n", flags)

    def test_a_privileged_container_is_fenced_too(self):
        self.assertEqual(contained(allocate("privileged", "2"), "--privileged").stdout, "opens=2\n")

    def test_a_container_holds_its_gpus_until_it_ends(self):
        container = start(allocate("held", "0"), *ALL_NODES)
        self.assertEqual(agent.json("release", "held")["state"], "releasing")
        self.assertEqual(specs(), [])
        self.assertNotEqual(agent.cli("allocate", "--gpu", "0", check=False).returncode, 0)
        self.assertEqual(output(engine, "exec", container, "probe"), "opens=0")
        agent.cli("release", "--kill", "--wait", "held")
        self.assertEqual(output(engine, "wait", container), "137")

    def test_a_restarted_container_is_fenced_again(self):
        container = start(allocate("again", "3"), *ALL_NODES)
        run(engine, "restart", "-t0", container)
        self.assertEqual(output(engine, "exec", container, "probe"), "opens=3")

    def test_no_container_starts_without_the_agent_and_specs_come_back_with_it(self):
        kept, lost = allocate("kept", "0"), allocate("lost", "1")
        container = start(kept, *ALL_NODES)
        agent.crash()
        try:
            self.assert_refused(contained(lost, check=False), "no agent is running")
            self.assertEqual(output(engine, "exec", container, "probe"), "opens=0")
            file = next(SPECS.glob("*_lost.json"))
            write(str(file).replace("lost", "stale"), file.read_text().replace("lost", "stale"))
            file.unlink()
        finally:
            agent.start()
        self.assertEqual(specs(), [kept, lost])
        self.assertEqual(contained(lost).stdout, "opens=1\n")

    def test_a_container_cannot_be_in_two_allocations(self):
        done = contained(allocate("one", "0"), "--device", allocate("other", "1"), check=False)
        self.assert_refused(done, "overlaps the allocation")

    def test_a_container_below_its_allocations_cgroup_needs_no_attaching(self):
        done = contained(allocate("parent", "1"), "--cgroup-parent=/gpufence/parent", *ALL_NODES[1:2])
        self.assertEqual(done.stdout, "opens=1\n")
        self.assertEqual(agent.allocations()[0]["cgroup"]["attached"], [])

    def test_the_hook_fences_no_cgroup_but_the_containers_own(self):
        allocate("shared", "0")
        login = Path("/sys/fs/cgroup", "devices" if V1 else "", "login")
        login.mkdir()
        script = f"""echo $$ >{login}/cgroup.procs; echo '{{"id": "c0ffee", "pid": '$$'}}' | gpufence cdi-hook shared"""
        self.assert_refused(run("sh", "-c", script, check=False), "no cgroup of its own")

    def test_every_id_makes_a_valid_device(self):
        for name, gpu in (("7up", "0"), ("dash-", "1")):
            self.assertEqual(contained(allocate(name, gpu)).stdout, f"opens={gpu}\n")

    def test_a_queued_allocation_has_its_spec_when_the_wait_is_answered(self):
        allocate("first", "0")
        script = "gpufence allocate --id second --gpu 0 --queue & until gpufence status | grep -q second; do :; done"
        run("sh", "-c", f"{script}; gpufence release first; wait; ls {SPECS}/*_second.json")
        self.assertEqual(specs(), [f"{KIND}=second"])

    def test_two_agents_keep_their_devices_apart(self):
        ours = allocate("twin", "0")
        other = Agent([4, 5], "other")
        self.addCleanup(other.crash)
        theirs = other.json("allocate", "--id", "twin")["cdi_device"]
        self.assertEqual([contained(device).stdout for device in (ours, theirs)], ["opens=0\n", "opens=4\n"])
        other.release_all()
        self.assertEqual(specs(), [ours])

    def test_a_spec_that_cannot_be_written_is_only_a_warning(self):
        blocked = Agent([4, 5], "blocked", '[cdi]\nspec_dir = "/sys/cdi"\n')
        self.addCleanup(blocked.crash)
        self.assertEqual(blocked.json("allocate")["state"], "active")
        self.assertRegex(blocked.log(), "WARN.*cannot write /sys/cdi/")
