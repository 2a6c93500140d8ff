//! `doctor --report`, and an agent that is started from one.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::hosts::{assert_inventory, hosts};
use crate::machine::fixture;
use crate::*;

fn write_report(host: &Host) -> PathBuf {
    let file = host.dir.join("report.tar.gz");
    let config = host.config();
    let (status, _, said) =
        host.cli(&["doctor", "--config", config.to_str().unwrap(), "--report", file.to_str().unwrap()]);
    assert_eq!(status, 0, "{said}");
    file
}

fn serve_report(host: &mut Host, file: &Path) -> Command {
    host.set(json!({"gpus": null}));
    let mut command = host.serve();
    command.arg("--report").arg(file);
    command
}

fn shell(script: &str, folder: &Path) -> String {
    let output = Command::new("sh").args(["-ec", script]).current_dir(folder).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8_lossy(&output.stdout).into_owned()
}

#[test]
fn an_agent_finds_in_a_report_what_the_reporting_host_has() {
    for name in hosts().into_iter().map(|(name, _)| name).chain(["amd", "drm", "nvidia"].map(String::from)) {
        let machine = Machine::from_fixture(&name);
        let original = serving(Host::mock(), &machine);
        let (file, mut copy) = (write_report(&original), Host::mock());
        let command = serve_report(&mut copy, &file);
        copy.start_with(command);
        let seen = |host: &Host| {
            let links = host.get("/v1/links")["links"].as_array().unwrap().clone();
            let mut gpus = host.gpus();
            for gpu in &mut gpus {
                let pids = gpu["processes"].as_array_mut().unwrap().iter_mut().map(|process| process["pid"].take());
                (gpu["pids"], gpu["id"], gpu["parent"]) =
                    (pids.count().into(), Value::Null, gpu["parent"].is_null().into());
            }
            let scores: Value = links.iter().map(|link| link["score"].clone()).collect();
            (gpus, scores, host.get("/v1/node")["shared_devices"].clone(), host.warnings())
        };
        assert_eq!(seen(&copy), seen(&original), "{name}");
    }
}

/// The expected values are those of `nvidia-smi -q` on that host, which has 616 MiB reserved.
#[test]
fn a_real_h200_is_found_well_and_shares_out_what_its_driver_leaves() {
    let mut host = Host::mock();
    let command = serve_report(&mut host, &fixture("reports/h200.tar.gz"));
    host.start_with(command);
    let gpu = json!({"model": "NVIDIA H200", "memory_mib": 143_771, "devices": ["195:0"], "withheld": []});
    assert_inventory(&host, "h200", &json!({"gpus": [gpu], "warnings": []}));
    host.grant("most", json!({"gpu_count": 1, "share_mib": 143_771 - 616}));
    host.refused("insufficient_gpus", "PUT", "/v1/allocations/more", json!({"gpu_count": 1, "share_mib": 2}));
}

#[test]
fn an_unpacked_report_is_a_host_root() {
    let (name, expected) = hosts().into_iter().find(|(name, _)| name == "hgx").unwrap();
    let (machine, mut host) = (Machine::from_fixture(&name), Host::mock());
    host.discover(machine.root(), Some(machine.library()));
    write_report(&host);
    shell("mkdir unpacked; tar -C unpacked -xzf report.tar.gz", &host.dir);
    let root = host.dir.join("unpacked");
    host.discover(&root, None).start();
    assert_inventory(&host, &name, &expected);
}

#[test]
fn a_report_tells_nothing_of_whose_host_it_is() {
    let secret = regex_lite::Regex::new(
        "[0-9a-f]{8}-[0-9a-f-]{27}|unique_id [0-9]{9,}|PCB[0-9-]+|builder|build-host|42000..|alice",
    )
    .unwrap();
    for name in ["workstation", "mig", "ryzen"] {
        let (machine, mut host) = (Machine::from_fixture(name), Host::mock());
        machine.write("proc/sys/kernel/osrelease", "6.8.0-alice\n");
        machine.write("proc/driver/nvidia/gpus/0000:f0:00.0/information", "Model: X\nSerial Number: PCB1234\n");
        host.discover(machine.root(), Some(machine.library()).filter(|library| library.exists()));
        write_report(&host);
        let all = shell("gzip -dc report.tar.gz; tar -tvzf report.tar.gz", &host.dir);
        let packed = fs::read_to_string(machine::fixture(&format!("hosts/{name}.txt"))).unwrap();
        let secrets: Vec<&str> = secret.find_iter(&packed).map(|found| found.as_str()).collect();
        assert!(secrets.len() > 1 && all.contains("Character devices"));
        for secret in secrets.into_iter().chain(["alice", "PCB1234", "root", machine.root().to_str().unwrap()]) {
            assert!(!all.contains(secret), "the report of {name} has {secret}");
        }
    }
}

#[test]
fn a_report_overwrites_no_file() {
    let host = Host::mock();
    let config = host.config().display().to_string();
    let (status, _, said) = host.cli(&["doctor", "--config", &config, "--report", &config]);
    assert!(status == 1 && said.contains("File exists"), "{said}");
    assert!(fs::read_to_string(config).unwrap().contains("state_dir"));
}

#[test]
fn a_file_that_is_no_report_is_refused_with_the_cause() {
    for (script, cause) in [
        ("echo text > bad", "not a whole .tar.gz"),
        ("mkdir a; tar -czf whole a; head -c 40 whole > bad", "not a whole .tar.gz"),
        ("mkdir sys; tar -czf bad sys", "no proc/"),
        ("mkdir proc; ln -s ../../config.toml proc/devices; tar -czf bad proc", "proc/devices has no place"),
        ("mkdir proc; ln -s /proc/devices proc/devices; tar -czf bad proc", "proc/devices has no place"),
        ("mkdir proc; mkfifo proc/devices; tar -czf bad proc", "proc/devices has no place"),
        ("head -c 140M /dev/zero | gzip -1 > bad", "more than 128 MiB"),
    ] {
        let mut host = Host::mock();
        shell(script, &host.dir);
        let file = host.dir.join("bad");
        let status = serve_report(&mut host, &file).status().unwrap();
        assert!(status.code() == Some(1) && host.log().contains(cause), "{script}: {}", host.log());
    }
}
