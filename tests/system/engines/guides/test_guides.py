"""The commands of the README and the guides, on a host with four GPUs and the users ada and bob."""

import hashlib
import os
import re
import shutil
import subprocess
import tomllib
import unittest
from pathlib import Path

from guide import PROJECT, blocks, follow
from testhost import SCRATCH, Agent, install, main, output, run, write

TRAINING = """#!/bin/sh
case $* in
*wiki*) echo "FileNotFoundError: [Errno 2] No such file or directory: 'wiki'" >&2; exit 1 ;;
train.py) exec sleep 600 ;;
esac
"""
NAME = '[node]\nname = "gpu-07"\n'
PAGES = [PROJECT / "README.md", *sorted(PROJECT.glob("docs/*/*.md"))]


def setUpModule():
    (Path(os.environ["GPUFENCE_ENGINES"]) / "guides/etc").mkdir(exist_ok=True)
    install("guides", gpus=4)
    write("/usr/bin/python", TRAINING, 0o755)
    for group in ("gpufence", "students"):
        run("groupadd", "--force", group)
    run("mount", "-t", "tmpfs", "tmpfs", "/home")
    for name in ("ada", "bob"):
        run("useradd", "--no-log-init", "--create-home", "--groups", "gpufence", name)
    run("install", "--directory", "--owner=ada", "/home/ada/bert")


def shell(user, script, folder="/home/ada/bert"):
    ids = {} if user == "root" else {"user": user, "group": user, "extra_groups": ["gpufence"]}
    done = run("bash", "-c", script, check=False, cwd=folder, **ids)
    return done.returncode, done.stdout


def do(*some):
    for block in some:
        follow(block, shell, "ada")


class Guides(unittest.TestCase):
    def start(self, minors=range(4), name=None, settings=None):
        """By default with the queue and the limits that the guide for a shared machine gives."""
        guide = re.search(r"\[users\].*?(?=END)", (PROJECT / "docs/admins/shared-machine.md").read_text(), re.S)[0]
        agent = Agent(minors, name, f"declared_memory_mib = 81920\n{settings or guide + NAME}")
        self.addCleanup(shutil.rmtree, f"/var/lib/{agent.name if name else 'gpufence'}")
        self.addCleanup(agent.crash)
        self.addCleanup(agent.release_all)
        self.addCleanup(agent.cli, "cordon", "--all")
        return agent

    def test_the_readmes_session(self):
        self.start()
        do(*blocks("README.md", "console"))

    def test_a_simulation_as_the_readme_starts_it(self):
        (block,) = blocks("README.md", "sh")
        serve, install, tests = (line.split("#")[0].strip() for line in block.text.splitlines())
        self.assertEqual(tests, "cargo test")
        # The guest follows that guide.
        self.assertIn(install, blocks("docs/admins/shared-machine.md")[0].text)
        shutil.rmtree("/run/gpufence", ignore_errors=True)
        write("/usr/bin/cargo", '#!/bin/sh\nshift 2\nexec target/debug/gpufence "$@"\n', 0o755)
        run("install", "-D", "/usr/bin/gpufence", "/home/ada/bert/target/debug/gpufence")
        os.environ["TMPDIR"] = "/home/ada"
        self.addCleanup(os.environ.pop, "TMPDIR")
        options = {"cwd": "/home/ada/bert", "user": "ada", "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(["sh", "-c", f"exec {serve}"], stderr=subprocess.DEVNULL, **options) as agent:
            try:
                suggested = [agent.stdout.readline() for _ in range(6)][1:]
                self.assertEqual(shell("ada", "set -e\n" + "".join(suggested))[0], 0, suggested)
                shell("ada", "gpufence cancel demo")
            finally:
                agent.terminate()

    def test_running_jobs(self):
        self.start()
        first, submit, show, *rest = blocks("docs/users/jobs.md")
        do(first)
        for command in re.findall(r"^\| .* \| `(gpufence run [^`]*)`", (PROJECT / "docs/users/jobs.md").read_text(), re.M):
            # These GPUs have no model.
            status, printed = shell("ada", f"{command.replace('train.py', 'try.py')} 2>&1")
            self.assertTrue(status == 0 or "in its name" in printed, printed)
        self.doCleanups()
        agent = self.start()
        agent.cli("allocate", "--id", "others", "-g", "4", "--time", "2h")
        do(submit, show)
        agent.cli("release", "others")
        do(*rest)
        self.assertEqual(shell("ada", "gpufence wait report extra && test -e sweep-79.log"), (0, ""))

    def test_the_queue(self):
        self.start()
        shell("ada", "gpufence run -- true")
        do(*blocks("docs/admins/queue.md"))

    def test_monitoring_and_maintenance(self):
        agent = self.start()
        agent.cli("cordon", "3", "--reason", "fan to be replaced")
        for user, flags in [
            ("ada", "pretrain -g 2 --time 12h"),
            ("bob", "notebook --share 20g --time 8h"),
            ("ada", "serve --share 40g"),
            ("bob", "finetune -g 2 --min-gpu-memory 40g"),
        ]:
            self.assertEqual(shell(user, f"gpufence submit --id {flags} -- python train.py")[0], 0)
        os.makedirs("/etc/gpufence")
        self.addCleanup(shutil.rmtree, "/etc/gpufence")
        shutil.copy(agent.config, "/etc/gpufence/config.toml")
        do(*blocks("docs/admins/monitoring.md"))
        agent.cli("cancel", "finetune", "pretrain", "notebook", "serve")
        do(*blocks("docs/admins/maintenance.md"))

    def test_writing_a_scheduler(self):
        names = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=CA:FALSE"]
        key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-keyout", "key.pem"]
        run("openssl", "req", "-x509", *key, *names, "-out", "ca.pem")
        client = f'{{ name = "mine", role = "schedule", token_sha256 = "{hashlib.sha256(b"secret").hexdigest()}" }}'
        for name, minors, port in (("a", [0, 1], 7195), ("b", [2, 3], 7196)):
            tls = f'{{ cert = "{SCRATCH}/ca.pem", key = "{SCRATCH}/key.pem" }}'
            api = f'api.listen = "127.0.0.1:{port}"\napi.tls = {tls}\napi.clients = [{client}]\n'
            agent = self.start(minors, name, "[launch]\nenabled = true\n")
            agent.crash()
            write(agent.config, api + agent.config.read_text())
            agent.start()
        script = "".join(block.text for block in blocks("docs/reference/scheduler.md"))
        script = re.sub(r"(--max-time .*?) +#.*", r"\1 || test $? = 28", script)
        variables = "A=https://127.0.0.1:7195 B=https://127.0.0.1:7196 TOKEN=secret"
        status, printed = shell("root", f"set -eo pipefail; exec 2>&1; {variables}\n{script}", SCRATCH)
        self.assertEqual(status, 0, printed)
        for text in ("task 0 has GPUs 0,1", "task 1 has GPUs 0,1", '"exit_code": 0', "hello", "event: allocation"):
            self.assertIn(text, printed)

    def test_the_api_and_yarn(self):
        agent = self.start()
        write("/home/ada/bert/yarn-site.xml", "<configuration/>")
        do(*blocks("docs/reference/api.md"), *blocks("docs/admins/yarn.md"))
        self.assertEqual([one["id"] for one in agent.allocations()], ["job-1"])


class Pages(unittest.TestCase):
    def test_every_link_leads_to_a_file_and_a_heading(self):
        for page in PAGES:
            for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
                target = page.parent / file if file else page
                self.assertTrue(target.exists(), f"{page.name}: {file}")
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else [""]
                anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
                self.assertIn(anchor, anchors, f"{page.name}: {file}")

    def test_the_readme_names_every_page(self):
        readme = PAGES[0].read_text()
        self.assertEqual([page.name for page in PAGES[1:] if f"({page.relative_to(PROJECT)})" not in readme], [])

    def test_every_command_and_flag_exists(self):
        for page in PAGES:
            code = "\n".join(re.findall(r"```.*?```|`[^`]+`", page.read_text(), re.S))
            for command, rest in re.findall(r"(?:^|[`$]|sudo|exec) ?gpufence ([a-z][a-z-]+)([^`\n]*)", code, re.M):
                usage = output("gpufence", command, "--help")
                for flag in re.findall(r"(?<= )--[a-z-]+", rest.split(" -- ")[0]):
                    self.assertIn(flag, usage, f"{page.name}: gpufence {command}")

    def test_the_page_of_commands_names_every_command(self):
        commands = re.findall(r"^  ([a-z-]+)  ", output("gpufence", "--help").split("\nOptions:")[0], re.M)
        page = (PROJECT / "docs/reference/commands.md").read_text()
        self.assertIn("submit", commands)
        self.assertEqual([name for name in commands if f"`{name}`" not in page], [])

    def test_every_example_of_settings_is_toml(self):
        examples = [block for page in PAGES for block in blocks(page.relative_to(PROJECT), "toml")]
        self.assertTrue(all([tomllib.loads(block.text) for block in examples]) and examples)


if __name__ == "__main__":
    main()
