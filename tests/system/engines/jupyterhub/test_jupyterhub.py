"""JupyterHub with the settings in docs/admins/jupyterhub-and-ray.md, used through its pages as a browser would."""

import html
import http.cookiejar
import json
import os
import re
import shutil
import unittest
import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path

from testhost import PROBE, SCRATCH, Agent, daemon, eventually, install, main, run, write

PROJECT = Path(__file__).resolve().parents[4]
HUB = "http://127.0.0.1:8000"
TOKEN = "the-administrators-token"
FOR_THE_TEST = f"""
c.JupyterHub.ip = "127.0.0.1"
c.JupyterHub.authenticator_class = "dummy"
c.JupyterHub.services = [{{"name": "test", "api_token": "{TOKEN}"}}]
c.JupyterHub.load_roles = [{{"name": "test", "services": ["test"], "scopes": ["admin:servers", "admin:users"]}}]
c.JupyterHub.tornado_settings = {{"slow_spawn_timeout": 100, "slow_stop_timeout": 100}}
c.Authenticator.allow_all = True
c.Spawner.http_timeout = 100
"""
# The server runs this as it starts, in its own process.
SERVER_SETTINGS = 'import os\nos.system("{ probe; echo $CUDA_VISIBLE_DEVICES; } >~/probed")\n'


def setUpModule():
    global agent
    install("jupyterhub", gpus=4)
    os.environ["PATH"] += ":/usr/local/bin"
    write("/usr/bin/probe", "#!/bin/sh\n" + PROBE, 0o755)
    write("/etc/jupyter/jupyter_server_config.py", SERVER_SETTINGS)
    run("groupadd", "gpufence")
    for name, groups in (("alice", "gpufence"), ("bob", "gpufence"), ("carol", "")):
        run("useradd", "--no-log-init", "--create-home", "--home-dir", SCRATCH / name, "--groups", groups, name)
    agent = Agent(range(4), settings="[users]\nmax_gpus = 3\n")

    (recipe,) = re.findall(r"```python\n(# /etc/jupyterhub/.*?)```", manual(), re.S)
    write("/etc/jupyterhub/jupyterhub_config.py", recipe + FOR_THE_TEST)
    shutil.copytree(PROJECT / "integrations/jupyterhub", "/etc/jupyterhub", dirs_exist_ok=True)
    daemon("jupyterhub", "jupyterhub", "--config", "/etc/jupyterhub/jupyterhub_config.py")
    eventually("the hub", lambda: run("curl", "--fail", f"{HUB}/hub/health", check=False).returncode == 0)


def manual():
    return (PROJECT / "docs/admins/jupyterhub-and-ray.md").read_text()


def text_of(opener, request):
    try:
        return html.unescape(opener.open(request, timeout=120).read().decode())
    except urllib.error.HTTPError as error:
        return html.unescape(error.read().decode())


def api(method, path, body=None):
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(f"{HUB}/hub/api{path}", data, {"Authorization": f"token {TOKEN}"}, method=method)
    return text_of(urllib.request.build_opener(), request)


class User:
    def __init__(self, name):
        self.name = name
        self.probed = SCRATCH / name / "probed"
        self.probed.unlink(missing_ok=True)
        self.browser = urllib.request.build_opener(urllib.request.HTTPCookieProcessor(http.cookiejar.CookieJar()))
        self.submit("/hub/login", username=name, password="any")

    def get(self, path):
        return text_of(self.browser, HUB + path)

    def submit(self, path, **fields):
        token = re.search(r"""_xsrf(?:=|"\s+value=")([^"&]+)""", self.get(path))[1]
        form = urllib.parse.urlencode({"_xsrf": urllib.parse.unquote(token), **fields}).encode()
        return text_of(self.browser, urllib.request.Request(HUB + path, form))

    def spawn(self, gpus):
        return self.submit("/hub/spawn", gpus=gpus)

    def server(self):
        """What a server that answers has found out about its GPUs."""
        eventually("the server", lambda: '"version"' in self.get(f"/user/{self.name}/api"))
        return self.probed.read_text().split()


class JupyterHub(unittest.TestCase):
    def tearDown(self):
        for name in ("alice", "bob", "carol"):
            api("DELETE", f"/users/{name}/server")
        agent.release_all()

    def test_a_user_picks_gpus_and_holds_just_those_until_the_server_stops(self):
        alice = User("alice")
        self.assertEqual(re.findall(r"<option>(\d+)", alice.get("/hub/spawn")), ["0", "1", "2", "3", "4"])
        alice.spawn(2)
        self.assertEqual(alice.server(), ["opens=01", "0,1"])
        self.assertRegex(agent.cli("status").stdout, "alice")
        api("DELETE", "/users/alice/server")
        eventually("the release", lambda: not agent.allocations())

    def test_a_user_is_told_when_none_is_free_and_can_go_on_without(self):
        agent.cli("allocate", "--gpus", "4")
        bob = User("bob")
        said = re.search(r"Your server was not started[^<\n]*", bob.spawn(1))[0]
        self.assertIn(said, manual())
        self.assertFalse(bob.probed.exists())
        bob.spawn(0)
        self.assertEqual(bob.server(), ["opens="])

    def test_the_hosts_limits_and_its_group_apply(self):
        self.assertRegex(User("alice").spawn(4), "not started.*3")
        self.assertRegex(User("carol").spawn(1), "not started.*group")
        self.assertEqual(agent.allocations(), [])

    def test_options_that_the_form_does_not_offer_start_nothing(self):
        alice = User("alice")
        for gpus in ("5", "-1", "two", ""):
            self.assertIn("Choose from 0 to 4 GPUs.", alice.spawn(gpus))
        api("POST", "/users/alice/server", {"gpus": [1]})
        self.assertEqual(agent.allocations(), [])
        self.assertFalse(alice.probed.exists())

    def test_no_server_starts_without_the_agent(self):
        alice = User("alice")
        agent.crash()
        try:
            self.assertRegex(alice.spawn(1), "not started.*no agent is running")
        finally:
            agent.start()
        self.assertFalse(alice.probed.exists())


if __name__ == "__main__":
    main()
