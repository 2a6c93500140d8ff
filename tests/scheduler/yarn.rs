//! The NodeManager's GPU view, and `import-yarn`.

use std::fs;
use std::path::Path;

use crate::in_repository;
use crate::support::*;

/// The exit status, the settings, and standard error.
fn import(file: &Path) -> (i32, Value, String) {
    let (status, settings, notes) = Host::mock().cli(&["import-yarn", file.to_str().unwrap()]);
    (status, toml::from_str(&settings).unwrap(), notes)
}

fn import_text(text: impl AsRef<[u8]>) -> (i32, Value, String) {
    let file = tempfile::NamedTempFile::new().unwrap();
    write(&file, text);
    import(file.path())
}

fn site(properties: &[(&str, &str)]) -> String {
    let property = |(key, value): &(&str, &str)| {
        format!("<property><name>yarn.nodemanager.{key}</name><value>{value}</value></property>")
    };
    format!("<configuration>{}</configuration>", properties.iter().map(property).collect::<String>())
}

#[test]
fn the_view_shows_offered_and_assigned_gpus() {
    let mut host = Host::mock();
    let gpus = json!({"devices": ["195:2", "195:3", "195:0"], "limit": 2, "declared_memory_mib": 16000});
    host.set(json!({"gpus": gpus})).start();
    host.grant("container_1_1_1_1", json!({"gpu_ids": ["1"]}));
    let path = "/ws/v1/node/resources/yarn.io%2Fgpu";
    let view = host.get(path);
    assert_eq!(view["totalGpuDevices"], json!([{"index": 0, "minorNumber": 2}, {"index": 1, "minorNumber": 3}]));
    assert_eq!(view["assignedGpuDevices"], json!([{"index": 1, "minorNumber": 3, "containerId": "container_1_1_1_1"}]));
    let last = &view["gpuDeviceInformation"]["gpus"][2];
    assert_eq!((&last["uuid"], &last["gpuMemoryUsage"]["totalMemoryMiB"]), (&host.gpus()[2]["id"], &json!(16000)));
    host.release("container_1_1_1_1");
    assert_eq!(host.get(path)["assignedGpuDevices"], json!([]));
    assert_eq!(host.get("/ws/v1/node/resources/yarn.io%2Ffpga"), json!({}));
}

#[test]
fn hops_settings_keep_their_hierarchy() {
    let (status, settings, notes) = import(&in_repository("fixtures/yarn/hops.xml"));
    let expected = json!({
        "node": {"cpus": 24, "memory_mib": 98304},
        "gpus": {"enabled": true, "limit": 3},
        "cgroups": {"hierarchy": "/hops-yarn", "cpu_percent": 90, "strict_cpu": true, "release_timeout_ms": 2500},
    });
    assert_eq!((status, settings), (0, expected));
    assert!(notes.contains("not mapped: yarn.nodemanager.example.password\n") && !notes.contains("swordfish"));
    assert_eq!(notes.matches("not mapped").count(), 2);
}

#[test]
fn a_hops_node_is_taken_over_with_its_containers_running() {
    let Some(mut host) = Host::real(Mode::V1) else { return };
    let container = host.root.join("container_e01_1_0001_01_000002");
    fs::create_dir_all(&container).unwrap();
    fs::write(container.join("devices.deny"), "a").unwrap();
    for rule in ["c 1:3 rwm", "c 195:255 rwm", "c 195:1 rwm"] {
        fs::write(container.join("devices.allow"), rule).unwrap();
    }
    let job = host.sleeper_in(&container);
    let properties = [
        ("resource.gpus.enabled", "true"),
        ("resource.gpus", "3"),
        ("linux-container-executor.cgroups.hierarchy", &host.name_of(&host.root)),
    ];
    host.set(json!({"cgroups": {"hierarchy": "not-imported"}})).set(import_text(site(&properties)).1).start();

    let adopted = host.allocation("container_e01_1_0001_01_000002");
    assert_eq!((&adopted["origin"], minors(&adopted), host.status(job)), (&json!("adopted"), vec![1], None));
    assert_eq!(host.reachable(&host.grant_gpus("new", 2), &EIGHT), ["195:0", "195:2"]);
    assert_eq!(host.reachable(&adopted, &EIGHT), ["195:1"]);
    host.end(job);
    eventually("the container's GPU to be free", || host.free() == [1]);
}

#[test]
fn apache_settings_start_an_agent_that_offers_the_allowed_gpus() {
    let (status, settings, notes) = import(&in_repository("fixtures/yarn/apache.xml"));
    assert_eq!((status, &settings["cgroups"], &settings["grace_seconds"]), (0, &Value::Null, &json!(2)));
    assert!(notes.contains("not mapped: yarn.nodemanager.linux-container-executor.cgroups.hierarchy"));
    let mut host = Host::mock();
    host.set(settings).start();
    assert_eq!(minors(&host.grant_gpus("a", 3)), [1, 0, 4]);
    assert_eq!(
        host.get("/v1/node")["capacity"],
        json!({"gpus": 3, "cpus": 12.0, "memory_mib": 65536, "gpu_memory_mib": 0})
    );
}

#[test]
fn the_layout_of_the_xml_makes_no_difference() {
    let plain = in_repository("fixtures/yarn/hops.xml");
    let (expected, text) = (import(&plain).1, fs::read_to_string(plain).unwrap());
    assert_eq!(import(&in_repository("fixtures/yarn/hops-tangled.xml")).1, expected);
    let latin1 = [text.replace("UTF-8", "ISO-8859-1").as_bytes(), b"<!-- \xe5 -->"].concat();
    let saved =
        [format!("\u{feff}\n\n{}", text.replace('\n', "\r\n")), text.replace('\n', ""), text.replace("true", "TRUE")];
    for variant in saved.map(String::into_bytes).into_iter().chain([latin1]) {
        assert_eq!(import_text(variant).1, expected);
    }
}

#[test]
fn a_node_manager_without_gpus_gives_an_agent_without_gpus() {
    let (status, settings, notes) = import_text(site(&[("resource-plugins", "yarn.io/fpga")]));
    assert_eq!((status, settings), (0, json!({"gpus": {"enabled": false}})));
    assert!(notes.contains("gpus.enabled = true"));
}

#[test]
fn each_unusable_value_is_named_with_its_key_and_no_settings_are_printed() {
    let properties = [
        ("resource.cpu-vcores", "${env.CORES}"),
        ("resource.memory-mb", "64g"),
        ("resource.percentage-physical-cpu-limit", "0"),
        ("resource.gpus", "-2"),
        ("resource.gpus.enabled", "yes"),
        ("resource-plugins.gpu.allowed-gpu-devices", "0:0,1:0"),
    ];
    let (status, settings, errors) = import_text(site(&properties));
    assert_eq!((status, settings), (1, json!({})));
    for (key, value) in properties {
        assert!(errors.contains(&format!("yarn.nodemanager.{key}: {value:?} is not")), "{errors}");
    }
}

#[test]
fn a_file_that_cannot_be_read_as_settings_says_why() {
    let include = |href: &str| format!(r#"<configuration><include href="{href}"/></configuration>"#);
    for (text, cause) in [
        ("\n<?xml version=\"1.0\"?>\n<configuration></property>".into(), "at 3:"),
        ("<html/>".into(), "no <configuration>"),
        ("<\0c\0".into(), "not UTF-8"),
        (include("gpufence-test-absent.xml"), "gpufence-test-absent.xml"),
        (include("hdfs://example.invalid/a.xml"), "not a local file"),
    ] {
        let (status, _, error) = import_text(text);
        assert!(status == 1 && error.contains(cause), "{error}");
    }
}
