//! `gpufence doctor --cuda`, on real fences and the stand-ins for NVML and CUDA.

use std::fs;
use std::path::Path;
use std::process::Command;

use crate::machine::Machine;
use crate::support::{BIN, Host, Mode, Value, eventually, json, on_both_versions};

on_both_versions!(it_runs_a_kernel_on_each_free_gpu_also_from_a_guarded_login);

/// Three cards, whose minors are not in their order.
fn start_with_cuda(host: &mut Host) -> Machine {
    let machine = Machine::nvidia(&[2, 0, 1]);
    fs::create_dir(machine.path("dev")).unwrap();
    for minor in [0, 1, 2, 255] {
        let link = machine.path(format!("dev/nvidia{minor}"));
        std::os::unix::fs::symlink(host.node(&format!("195:{minor}")), link).unwrap();
    }
    let mut compile = Command::new("cc");
    compile.args(["-shared", "-fPIC", "-Wall", "-Wextra", "-Werror", "-o"]).arg(machine.path("libcuda.so.1"));
    compile.arg(format!("-DROOT={:?}", machine.root()));
    assert!(
        compile.arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/system/gpu/cuda.c")).status().unwrap().success()
    );
    host.discover(machine.root(), Some(machine.library())).start();
    eventually("the GPUs to be free", || host.free() == [0, 1, 2]);
    machine
}

/// The findings about CUDA of a `doctor` that runs in this cgroup, each as one line.
fn findings_in(host: &Host, cgroup: &Path) -> Vec<String> {
    let mut doctor = host.shell_in(cgroup, r#"CUDA_VISIBLE_DEVICES=7 exec "$1" doctor --cuda --json --config "$2""#);
    let report: Value = serde_json::from_slice(&doctor.arg(BIN).arg(host.config()).output().unwrap().stdout).unwrap();
    let about_cuda = report["checks"].as_array().unwrap().iter().filter(|check| check["check"] == "cuda");
    let line = |check: &Value| ["verdict", "detail", "fix"].map(|field| check[field].as_str().unwrap_or("")).join(" ");
    about_cuda.map(line).collect()
}

fn it_runs_a_kernel_on_each_free_gpu_also_from_a_guarded_login(mut host: Host) {
    let logins = host.scratch.join("logins");
    fs::create_dir(&logins).unwrap();
    host.set(json!({"cgroups": {"guard": [host.name_of(&logins)]}}));
    let _machine = start_with_cuda(&mut host);
    host.grant("other", json!({"gpu_ids": ["1"]}));

    let findings = findings_in(&host, &logins);
    let starts = ["warn not tried on GPU 1", "ok GPU 0", "ok GPU 2", "ok a job of 2 GPUs", "ok a job without GPUs"];
    assert_eq!(
        findings.iter().map(|line| line.split(':').next().unwrap()).collect::<Vec<_>>(),
        starts,
        "{findings:#?}"
    );
    eventually("the GPUs to be given back", || host.free() == [0, 2]);
    assert_eq!(host.allocation("other")["state"], "active");
}

#[test]
fn each_failure_says_what_it_means() {
    let Some(mut host) = Host::real(Mode::V2) else { return };
    let login = host.scratch.join("login");
    fs::create_dir(&login).unwrap();
    assert!(findings_in(&host, &login)[0].starts_with("fail it takes root, and a running agent"));

    let machine = start_with_cuda(&mut host);
    let fails_with = |fault: &str, words: &[&str]| {
        machine.write("cuda-faults", fault);
        eventually("the GPUs to be free", || host.free() == [0, 1, 2]);
        let findings = findings_in(&host, &login);
        let fits = |line: &String| line.starts_with("fail ") && words.iter().all(|word| line.contains(word));
        assert!(findings.iter().any(fits), "{fault}: {findings:#?}");
        findings
    };
    let findings = fails_with("fail cuInit 802", &["outside every fence", "error 802", "nvidia-fabricmanager"]);
    assert!(findings.iter().all(|line| line.starts_with("fail ")), "{findings:#?}");
    fails_with("fail cuInit 803", &["different releases", "reboot"]);
    fails_with("fail cuModuleLoadData 221", &["cuModuleLoadData", "libnvidia-ptxjitcompiler"]);
    fails_with("fenced cuInit 304", &["inside its fence", "gpus.shared_devices"]);
    fails_with("blind", &["CUDA finds 3 GPUs and should find 1", "does not hide"]);
    fails_with("reversed", &["a job of 3 GPUs", "in place of"]);
    fails_with("miscompute", &["thread 255 wrote 0", "cordon"]);
    fails_with("crash", &["has died", "SIGKILL"]);
    machine.remove("libcuda.so.1");
    fails_with("", &["cannot load CUDA's library", "libcuda.so.1"]);
}
