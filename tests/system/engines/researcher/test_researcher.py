"""The recipes of docs/users/long-runs.md as the user ada, with real PyTorch on the CPU, OpenSSH, Jupyter and curl."""

import json
import os
import threading
import unittest
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

from guide import blocks
from testhost import ENGINES, PROBE, Agent, daemon, eventually, install, main, run, write

PAGE = "docs/users/long-runs.md"
HOME = Path("/home/ada")
# It needs its data loaders while it saves, as a program does that finishes its step first.
TRAINER = """
import os, signal, sys, time, torch
name = f"{os.environ['GPUFENCE_JOB']}.{os.environ.get('RANK', 0)}"
signals = []
for number in (signal.SIGUSR1, signal.SIGTERM):
    signal.signal(number, lambda number, _: signals.append(signal.Signals(number).name))
if "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")
model = torch.nn.Linear(4, 1)
batches = iter(torch.utils.data.DataLoader(range(10**9), batch_size=4, num_workers=2))
def step():
    model(next(batches).float()).sum().backward()
    time.sleep(0.05)
step()
open(f"{name}.ready", "w").write(os.environ.get("MASTER_PORT", ""))
while not signals:
    step()
for _ in range(30):
    step()
torch.save(model.state_dict(), f"{name}.pt")
open(f"{name}.saved", "w").write(" ".join(signals))
print("saved")
"""
CLIENT = """
from jupyter_client.manager import start_new_kernel
manager, client = start_new_kernel(kernel_name="gpu", startup_timeout=100)
client.execute_interactive("import subprocess; print(subprocess.getoutput('probe'))", timeout=100)
manager.shutdown_kernel()
"""


def setUpModule():
    install("researcher", gpus=4)
    python = Path("/usr/local/lib/researcher")
    python.mkdir(parents=True)
    run("mount", "--bind", ENGINES / "researcher-python", python)
    write("/usr/bin/python", f'#!/bin/sh\nexec {python}/bin/python "$@"\n', 0o755)
    write("/usr/bin/torchrun", '#!/bin/sh\nexec python -m torch.distributed.run "$@"\n', 0o755)
    write("/usr/bin/probe", "#!/bin/sh\n" + PROBE, 0o755)
    write("/etc/hosts", "127.0.0.1 localhost testhost gpu-07\n")
    run("ip", "link", "delete", "eth0")
    os.chmod("/dev/shm", 0o1777)
    run("mount", "-t", "tmpfs", "tmpfs", "/home")
    run("groupadd", "--force", "gpufence")
    run("useradd", "--no-log-init", "--create-home", "--password=*", "--shell=/bin/bash", "--groups=gpufence", "ada")
    write(HOME / "train.py", TRAINER)
    write(HOME / "eval.py", "")


def ada(script, **variables):
    env = {**os.environ, "HOME": str(HOME), "USER": "ada", **variables}
    return run("bash", "-ec", script, cwd=HOME, env=env, user="ada", group="ada", extra_groups=["gpufence"]).stdout


def recipe(language, word):
    return next(block.text for block in blocks(PAGE, language) if word in block.text)


class Researcher(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.agent = Agent(range(4), settings="[node]\ncpus = 16\n")

    def tearDown(self):
        self.agent.release_all()

    def wait_until_ready(self, job, ranks):
        def is_ready():
            if self.agent.json("show", job)["state"] == "released":
                self.fail(ada(f"gpufence logs --stderr {job}"))
            return all((HOME / f"{job}.{rank}.ready").exists() for rank in range(ranks))

        eventually(f"{job} to train", is_ready)

    def assert_saves(self, job, ranks, how, expected):
        self.wait_until_ready(job, ranks)
        ada(f"gpufence {how}; gpufence wait {job} || true")
        for rank in range(ranks):
            saved = HOME / f"{job}.{rank}.saved"
            self.assertTrue(saved.exists(), ada(f"gpufence logs --stderr {job}"))
            self.assertEqual(saved.read_text(), expected)

    def check_saving(self, name, command, ranks=1):
        for job in (f"{name}-term", f"{name}-usr1"):
            ada(f"gpufence submit --id {job} --grace 2m -- {command}")
        self.assert_saves(f"{name}-term", ranks, f"cancel {name}-term", "SIGTERM")
        self.assert_saves(f"{name}-usr1", ranks, f"signal {name}-usr1 USR1", "SIGUSR1")

    def test_pytorch_saves_when_it_is_the_command(self):
        self.check_saving("direct", "python train.py")

    def test_pytorch_saves_under_a_shell_and_its_output_still_gets_through_tee(self):
        self.check_saving("shell", "bash -c 'python train.py | tee $GPUFENCE_JOB.log; true'")
        self.assertEqual((HOME / "shell-term.log").read_text(), "saved\n")

    def test_pytorch_saves_under_torchrun_and_two_jobs_have_ports_of_their_own(self):
        term, usr1 = (ada(recipe("sh", "torchrun").replace("--cpus", "--grace 2m --cpus")).strip() for _ in range(2))
        self.wait_until_ready(usr1, 2)
        self.assert_saves(term, 2, f"cancel {term}", "SIGTERM")
        self.assert_saves(usr1, 2, f"signal {usr1} USR1", "SIGUSR1")
        self.assertNotEqual(*((HOME / f"{job}.0.ready").read_text() for job in (term, usr1)))

    def test_a_notice_reaches_a_webhook_as_json(self):
        posted = []

        class Chat(BaseHTTPRequestHandler):
            def do_POST(self):
                posted.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
                self.send_response(204)
                self.end_headers()

        with HTTPServer(("127.0.0.1", 0), Chat) as chat:
            threading.Thread(target=chat.handle_request, daemon=True).start()
            submit = recipe("sh", "WEBHOOK").replace("chatty", """'a "b" $(c)'""")
            job = ada(submit, WEBHOOK=f"http://127.0.0.1:{chat.server_port}/").strip()
            eventually("the notice", lambda: posted)
        self.assertEqual(posted, [{"text": f'The job {job} (a "b" $(c)) has ended: succeeded.'}])

    def test_ssh_leads_into_a_job_with_what_vs_code_needs_of_it(self):
        run("useradd", "--system", "--no-log-init", "sshd", check=False)
        os.mkdir("/run/sshd")
        run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", "/run/host_key")
        server = daemon("sshd", "/usr/sbin/sshd", "-De", "-f/dev/null", "-h/run/host_key", "-oListenAddress=127.0.0.1")
        self.addCleanup(server.wait)
        self.addCleanup(server.kill)
        ada("mkdir .ssh; ssh-keygen -q -t ed25519 -N '' -f .ssh/id_ed25519")
        ada("cp .ssh/id_ed25519.pub .ssh/authorized_keys")
        write(HOME / ".ssh/config", "StrictHostKeyChecking accept-new\n" + recipe("sshconfig", "ProxyCommand"))
        self.agent.cli("allocate", "--gpu", "0,1,3")
        ada(recipe("sh", "job_host_key"))
        eventually("sshd", lambda: ada("ssh gpu-07 echo up || true"))

        self.assertEqual(ada("ssh dev probe"), "opens=2\n")
        # VS Code feeds a script to a shell, copies its server, and reaches that through a forwarded port.
        self.assertEqual(ada("echo probe | ssh -T dev bash"), "opens=2\n")
        self.assertEqual(ada("scp train.py dev:copy.py; cmp train.py copy.py; echo same"), "same\n")
        self.assertRegex(ada("ssh -W 127.0.0.1:22 dev </dev/null"), "^SSH-2.0")

    def test_a_jupyter_kernel_has_one_gpu_and_gives_it_back(self):
        ada("mkdir -p .local/share/jupyter/kernels/gpu")
        write(HOME / ".local/share/jupyter/kernels/gpu/kernel.json", recipe("json", "ipykernel"))
        write(HOME / "client.py", CLIENT)
        self.agent.cli("allocate", "--gpu", "0,2,3")
        self.assertEqual(ada("python client.py"), "opens=1\n")
        eventually("the release", lambda: len(self.agent.allocations()) == 1)


if __name__ == "__main__":
    main()
