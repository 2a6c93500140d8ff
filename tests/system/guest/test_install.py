"""The commands in docs/admins/install.md, word for word. The guest has no compiler, so what they build is given."""

import re
from pathlib import Path

from host import login

SETTINGS = ""
PROJECT = Path(__file__).parents[3]
(CARGO,) = re.findall(r"```sh\n(.*?)```", (PROJECT / "docs/admins/install.md").read_text(), re.S)
AS_ROOT = """set -e; export HOME=/root; mkdir -p /tmp/checkout; cd /tmp/checkout; sudo() { "$@"; }\n"""


def after_the_build(commands):
    return AS_ROOT + re.split(r"cargo install .*\n", commands)[1]


def test_the_binary_installs_by_hand_and_upgrades_and_goes_again(host):
    host.run("install -D /usr/bin/gpufence /root/.cargo/bin/gpufence; dpkg --purge gpufence")
    for file in [*PROJECT.glob("systemd/*"), PROJECT / "packaging/config.toml"]:
        host.write(f"/tmp/checkout/{file.relative_to(PROJECT)}", file.read_text())
    try:
        host.run(after_the_build(CARGO))
        job = host.start_job(2, starter=login)
        assert host.unit("gpufence-shutdown", "ActiveState") == "active"
        host.run(after_the_build("\n".join(CARGO.splitlines()[:9])))
        host.run("systemctl daemon-reload; systemctl restart gpufence")
        job.assert_undisturbed()
        host.run(f"gpufence release {job.name} --kill --wait")
        host.run("systemctl disable --now gpufence gpufence-shutdown && gpufence teardown")
        assert host.run("find /sys/fs/cgroup -name gpufence") == ""
    finally:
        host.run("rm -r /usr/local/bin/gpufence /etc/{gpufence,{sysusers,tmpfiles}.d/gpufence.conf,systemd/system/gpufence*}")
        host.run("rm /etc/systemd/{logind.conf.d,system/*.d}/50-gpufence.conf")
