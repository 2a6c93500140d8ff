//! When a command may turn to a simulated agent.

use std::process::Command;

use crate::support::*;

#[test]
fn commands_never_fall_back_from_an_installed_agent_to_a_simulated_one() {
    if !is_root() {
        return skip("root");
    }
    // The test's folders `run` and `etc` stand for the host's. This agent listens where root's simulated one does.
    let mut host = Host::mock();
    let (run, etc) = (host.dir.join("run"), host.dir.join("etc"));
    std::fs::create_dir(&etc).unwrap();
    let simulated = run.join("gpufence-sim/api.sock");
    host.set(json!({"api": {"socket": simulated}}));
    host.adopt(host.serve().spawn().unwrap());
    eventually("the simulated agent", || Caller::socket(&simulated).try_call("GET", "/readyz", Value::Null).is_ok());
    let gpufence = |args: &[&str]| {
        let script = r#"mount -n --bind "$1" /run && mount -n --bind "$2" /etc && shift 2 && exec "$@""#;
        let mut command = Command::new("unshare");
        command.args(["--mount", "sh", "-c", script, "sh"]).args([&run, &etc]).arg(BIN).args(args);
        let output = command.env_remove("GPUFENCE_AGENT").output().unwrap();
        (output.status.success(), String::from_utf8(output.stderr).unwrap())
    };
    assert_eq!(gpufence(&["allocate"]), (true, String::new()));

    // What an agent that has stopped leaves behind, and what is there before its first start.
    for sign in [run.join("gpufence/gpus.lock"), etc.join("gpufence/config.toml")] {
        write(&sign, "");
        let (succeeded, said) = gpufence(&["run", "--", "true"]);
        assert!(!succeeded && said.contains("no agent is running at /run/gpufence/api.sock"), "{sign:?}: {said}");
        assert!(said.contains("--agent /run/gpufence-sim/api.sock"), "{said}");
        assert!(gpufence(&["--agent", "/run/gpufence-sim/api.sock", "allocate"]).0);
        std::fs::remove_dir_all(sign.parent().unwrap()).unwrap();
    }
}
