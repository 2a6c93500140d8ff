"""`ssh://` and docs/users/several-hosts.md as the user ada, with OpenSSH's own client and servers on loopback.

gpu-01 is this host, with the default agent. gpu-02 shares /home, and has a /scratch and an agent of its own.
Nothing listens on gpu-03.
"""

import json
import os
import pwd
import re
import shutil
import signal
import socket
import subprocess
import unittest
from pathlib import Path

from guide import blocks, follow
from testhost import PROBE, SCRATCH, Agent, daemon, eventually, install, main, run, write

HOME = Path("/home/ada")
WORK = HOME / "bert"
LOCAL_DISK = Path("/var/lib/scratch")
NAMES = ["gpu-01", "gpu-02", "gpu-03", "silent", "stuck", "bare", "old", "stopped", "chatty"]
ADDRESSES = {name: f"127.0.0.{11 + place}" for place, name in enumerate(NAMES)}
# One server stands in for all the hosts that have something wrong.
ODD_HOSTS = {
    "stuck": "ForceCommand cat >/dev/null",
    "bare": "SetEnv PATH=/nonexistent",
    "old": "ForceCommand gpufence an-unknown-command",
    "stopped": "SetEnv GPUFENCE_AGENT=/run/gpufence/stopped.sock",
    "chatty": """ForceCommand echo Welcome; printf 'no end of line'; GPUFENCE_AGENT=ssh://gpu-03 $SSH_ORIGINAL_COMMAND""",
}
THERE = "gpufence --agent ssh://gpu-02"
agents = {}


def start_sshd(name, hosts, settings):
    listening = "".join(f"ListenAddress {ADDRESSES[host]}\n" for host in hosts)
    write(SCRATCH / f"{name}.conf", f"HostKey /run/host_key\nPidFile none\nDisableForwarding yes\n{listening}{settings}")
    script = f"hostname {name}; mount -t tmpfs tmpfs {LOCAL_DISK}; exec /usr/sbin/sshd -De -f {SCRATCH}/{name}.conf"
    daemon(f"sshd-{name}", "unshare", "--mount", "--uts", "sh", "-ec", script)
    eventually(f"sshd on {name}", lambda: logins(name, "Server listening") == len(hosts))


def logins(name, words="Accepted publickey"):
    return (SCRATCH / f"sshd-{name}.log").read_text().count(words)


def setUpModule():
    install("hosts", gpus=8)
    write("/usr/bin/python", "#!/bin/sh\necho epoch 1\nexec sleep 600\n", 0o755)
    write("/usr/bin/probe", "#!/bin/sh\n" + PROBE, 0o755)
    write("/etc/hosts", "127.0.0.1 localhost\n" + "".join(f"{at} {name}\n" for name, at in ADDRESSES.items()))
    run("ip", "link", "delete", "eth0")
    run("mount", "-t", "tmpfs", "tmpfs", "/home")
    run("groupadd", "--force", "gpufence")
    run("useradd", "--system", "--no-log-init", "sshd", check=False)
    for name in ("ada", "bob"):
        run("useradd", "--no-log-init", "--create-home", "--password=*", "--shell=/bin/sh", "--groups=gpufence", name)
    for folder in (WORK, LOCAL_DISK):
        run("install", "--directory", "--owner=ada", folder)
    os.mkdir("/run/sshd")
    run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", "/run/host_key")
    ada("mkdir ~/.ssh; cd ~/.ssh; ssh-keygen -q -t ed25519 -N '' -f id_ed25519; cp id_ed25519.pub authorized_keys")
    write("/home/bob/.ssh/authorized_keys", (HOME / ".ssh/id_ed25519.pub").read_text())
    write(HOME / ".ssh/known_hosts", "* " + Path("/run/host_key.pub").read_text())
    # What people set for their interactive logins.
    write(HOME / ".ssh/config", "RequestTTY force\nRemoteCommand tmux attach\nKexAlgorithms curve25519-sha256\n")

    for name, own, minors in (("gpu-01", None, range(4)), ("gpu-02", "gpu-02", range(4, 8))):
        agents[name] = Agent(minors, own, f'[node]\nname = "{name}"\ncpus = 16\n')
    start_sshd("gpu-01", ["gpu-01"], "")
    start_sshd("gpu-02", ["gpu-02"], f"SetEnv GPUFENCE_AGENT={agents['gpu-02'].socket} CUDA_HOME=/opt/cuda\n")
    matches = "".join(f"Match LocalAddress {ADDRESSES[name]}\n{line}\n" for name, line in ODD_HOSTS.items())
    start_sshd("odd", list(ODD_HOSTS), matches)
    unittest.addModuleCleanup(socket.create_server((ADDRESSES["silent"], 22)).close)


def as_user(user="ada"):
    env = {**os.environ, "HOME": f"/home/{user}", "USER": user}
    return {"cwd": WORK, "env": env, "user": user, "group": user, "extra_groups": ["gpufence"]}


def ada(script, check=True):
    return run("bash", "-ec", script, check=check, **as_user())


def processes(*words):
    found = run("pgrep", "--uid", "ada", "--full", "--runstates", "R,S,D,T", *words, check=False)
    return [int(pid) for pid in found.stdout.split()]


class Hosts(unittest.TestCase):
    def tearDown(self):
        for agent in agents.values():
            agent.release_all()
        shutil.rmtree(HOME / ".config", ignore_errors=True)
        eventually("every ssh and relay to end", lambda: not processes("gpufence relay"))

    def fails(self, script, *words, status=1):
        done = ada(script, check=False)
        self.assertEqual((done.returncode, done.stdout), (status, ""), done.stderr)
        for word in words:
            self.assertIn(word, done.stderr)

    def job_prints(self, arguments, before="", agent=THERE):
        return ada(f"{before}\njob=$({agent} submit {arguments}); {agent} logs --follow $job").stdout

    def follow_job(self, script):
        """Gives `logs --follow` of a job, once that has printed its first line."""
        job = ada(f"{THERE} submit -- sh -c 'echo one; {script}'").stdout.strip()
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        follower = subprocess.Popen([*THERE.split(), "logs", "--follow", job], **pipes, **as_user())
        self.addCleanup(follower.kill)
        self.assertEqual(follower.stdout.readline(), "one\n")
        return follower

    def test_a_guide_that_comes_first_while_no_job_has_run(self):
        for name, limit in (("gpu-01", "8h"), ("gpu-02", "40m")):
            submit = f"submit --id big-{name[-1]} -g 3 --time {limit} -- python train.py"
            run("gpufence", "--agent", agents[name].socket, *submit.split(), **as_user("bob"))

        def shell(_, script):
            done = ada(script, check=False)
            return done.returncode, done.stdout

        for block in blocks("docs/users/several-hosts.md"):
            follow(block, shell, "ada")

    def test_each_command_of_a_user_works_with_one_login(self):
        commands = {
            "submit --id held --hold --time 1h -- sleep 600": "held",
            "jobs": "queued (held)",
            "update held --priority -1": "held",
            "unhold held": "held",
            "extend held 1h": "held now has a time limit of 2h",
            "show held": "sleep 600",
            "status": "gpu-02: 3 of 4 GPUs free",
            "verify held": "ok",
            "signal held CONT": "held",
            "limits": "ada has 1 running",
            "requeue held --hold": "held",
            "cancel held": "held",
            "allocate --id plain --lease 1h": "plain",
            "renew plain": "plain expires",
            "release plain": "plain is released",
            "reservations": "",
            "usage --per month": "user:ada",
        }
        before = logins("gpu-02")
        for command, expected in commands.items():
            self.assertIn(expected, ada(f"{THERE} {command}").stdout, command)
            if command == "unhold held":
                eventually("its start", lambda: agents["gpu-02"].json("show", "held")["state"] == "active")
        self.assertEqual(logins("gpu-02") - before, len(commands))
        self.fails(f"{THERE} wait $({THERE} submit -- sh -c 'exit 7')", "exit code 7", status=7)
        self.fails(f"{THERE} cordon 0", "ada")
        with subprocess.Popen([*THERE.split(), "events", "--after=1"], stdout=subprocess.PIPE, **as_user()) as events:
            first = events.stdout.readline()
            events.terminate()
        self.assertRegex(first, rb"^\d+ reset")
        self.assertNotIn("held", agents["gpu-01"].cli("jobs", "--all").stdout)

    def test_a_job_is_fenced_and_has_the_folder_the_variables_and_the_words_that_it_was_given(self):
        write(WORK / "venv/report", '#!/bin/sh\nprobe; pwd; umask; ulimit -s; printf "<%s>" "$@" "$SEED"\n', 0o755)
        words = ["$(touch planted)", "a  b", "'", "-oProxyCommand=x", "\n", "", "é"]
        quoted = " ".join("'" + word.replace("'", "'\\''") + "'" for word in words)
        before = "mkdir -p 'a $b'; cd 'a $b'; umask 027; ulimit -Ss 4096; export SEED='`x`' PATH=$OLDPWD/venv:$PATH"
        printed = self.job_prints(f"--gpu 1 -- report {quoted}", before)
        self.assertEqual(printed, f"opens=5\n{WORK}/a $b\n0027\n4096\n" + "".join(f"<{it}>" for it in [*words, "`x`"]))
        self.assertEqual(list(HOME.rglob("planted")), [])

    def test_a_job_has_the_login_of_its_own_host_and_user(self):
        script = "'id -u; echo $HOME $USER ${SSH_AUTH_SOCK-none} $CUDA_HOME $GPUFENCE_AGENT'"
        before = "cd /; export SSH_AUTH_SOCK=/run/agent GPUFENCE_AGENT=ssh://bob@gpu-02:22"
        expected = f"{pwd.getpwnam('bob').pw_uid}\n/home/bob bob none /opt/cuda {agents['gpu-02'].socket}\n"
        self.assertEqual(self.job_prints(f"-- sh -c {script}", before, "gpufence"), expected)

    def test_paths_are_checked_on_the_jobs_host(self):
        write(LOCAL_DISK / "only-here/probe", "#!/bin/sh\n", 0o755)
        here = LOCAL_DISK / "only-here"
        run("chown", "ada", here)
        self.fails(f"cd {here}; {THERE} submit -- true", f"on gpu-02: the working folder {here} is missing")
        self.fails(f"{THERE} submit -- {here}/probe", "on gpu-02: cannot run")
        self.fails(f"{THERE} submit -o {here}/out -- true", "on gpu-02: cannot make")
        self.fails(f"{THERE} submit -- 'a | b'", "hint: no shell sees the command")
        self.assertEqual(agents["gpu-02"].allocations(), [])
        self.assertIn("the job runs /usr/bin/probe", ada(f"PATH={here}:$PATH; {THERE} submit -- probe").stderr)
        # The link is only here, and what it leads to is on both.
        self.assertEqual(self.job_prints("-- pwd", f"ln -s {WORK} {here}/link; cd {here}/link"), f"{WORK}\n")

    def test_a_long_log_arrives_whole(self):
        ada("head -c 8000000 /dev/urandom >noise")
        ada(f"{THERE} logs --follow $({THERE} submit -- cat noise) | cmp - noise")

    def test_following_outlasts_a_restart_of_the_agent_without_another_login(self):
        follower = self.follow_job("until test -e go; do sleep 0.1; done; echo two")
        before = logins("gpu-02")
        agents["gpu-02"].crash()
        agents["gpu-02"].start()
        ada("touch go")
        self.assertEqual((*follower.communicate(timeout=120), follower.returncode), ("two\n", "", 0))
        self.assertEqual(logins("gpu-02"), before)

    def test_a_lost_connection_ends_the_command_and_not_the_job(self):
        follower = self.follow_job("sleep 600")
        for pid in processes("^sshd: ada"):
            os.kill(pid, signal.SIGKILL)
        self.assertIn("lost the connection to ssh://gpu-02: ", follower.communicate(timeout=120)[1])
        self.assertEqual((follower.returncode, len(agents["gpu-02"].allocations())), (1, 1))

    def test_nobody_else_gets_through_the_login(self):
        follower = self.follow_job("sleep 600")
        with socket.socket(socket.AF_UNIX) as other:
            other.settimeout(120)
            other.connect("\0" + re.search(r"@(gpufence-ssh-\w+)", Path("/proc/net/unix").read_text())[1])
            with self.assertRaises(ConnectionError):
                other.sendall(b"GET /v1/node HTTP/1.1\r\nHost: a\r\n\r\n")
                self.assertEqual(other.recv(100), b"")
                other.sendall(b"\r\n")
        follower.kill()
        follower.communicate()

    def test_what_works_only_on_the_host_itself_says_what_to_type_and_does_not_log_in(self):
        before = logins("gpu-02")
        self.fails(f"{THERE} run -- true", "ssh -t gpu-02 gpufence run", status=125)
        self.fails("gpufence --agent ssh://bob@gpu-02:22 exec a true", "ssh -t -p 22 bob@gpu-02 gpufence exec", status=125)
        self.fails(f"{THERE} doctor", "ssh -t gpu-02 sudo gpufence doctor")
        ada("gpufence slurm-commands ~/slurm")
        for command in ("sbatch --wrap true", "srun true", "salloc true", "squeue", "sacct", "scancel 1", "sinfo"):
            self.fails(f"GPUFENCE_AGENT=ssh://gpu-02 ~/slurm/{command}", f"ssh -t gpu-02 {command.split()[0]}")
        self.fails("GPUFENCE_AGENT=ssh://gpu-02 ~/slurm/scontrol show job", "ssh -t gpu-02 scontrol")
        self.assertEqual(logins("gpu-02"), before)

    def test_each_failure_to_get_there_names_its_cause(self):
        for address, cause in {
            "gpu-03": "Connection refused",
            "nobody@gpu-02": "Permission denied",
            "bare": "that host has no gpufence",
            "old": "too old",
            "stopped": "no agent is running at /run/gpufence/stopped.sock",
            "-oProxyCommand=id": "is no host's name",
        }.items():
            self.fails(f"gpufence --agent ssh://{address} jobs", f"ssh://{address}", cause)
        self.fails(f"PATH=/nonexistent /usr/bin/{THERE} jobs", "there is no program ssh")
        self.assertIn("gpu-01: 4 of 4", ada("gpufence --agent ssh://chatty status").stdout)

    def test_hosts_that_hang_are_given_up_and_one_with_two_addresses_counts_once(self):
        hosts = ["ssh://silent", "ssh://stuck", "ssh://gpu-01", agents["gpu-01"].socket, "ssh://gpu-02"]
        write(HOME / ".config/gpufence/hosts", "\n".join(hosts))
        with subprocess.Popen(["gpufence", "--agent", hosts[0], "jobs"], stderr=subprocess.PIPE, **as_user()) as alone:
            done = ada("gpufence usage --all-hosts --json --timeout 15s", check=False)
            self.assertIn(b"ssh://silent: no answer within 15s", alone.communicate()[1])
        report = json.loads(done.stdout)
        self.assertEqual((done.returncode, report["hosts"]), (1, ["gpu-01", "gpu-02"]))
        self.assertEqual(report["missing"], [{"address": it, "error": "no answer within 15s"} for it in hosts[:2]])


if __name__ == "__main__":
    main()
