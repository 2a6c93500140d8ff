//! The plugin's decisions. `tests/system/engines/kubernetes` runs it under a real kubelet.

use std::time::{Duration, Instant};

use serde_json::{from_value, json};

use super::last_use::{LastUse, Waits};
use super::prefer::prefer;
use super::protocol::{Assigned, Choice};
use super::view::{View, gpu_of, gpus_of};
use super::{checkpoint, containers};
use crate::integrations::cdi::nvidia::NvidiaDevices;
use crate::model::DEVICE_PLUGIN_LABEL;
use crate::wire::{Allocation, DeviceNumber, Gpu, GpuId, State};

const OWNER: &str = "user:root";
const RESOURCE: &str = "gpufence.local/gpu";

fn host(count: u32) -> View {
    let gpu = |n: u32| {
        json!({"id": format!("GPU-{n}"), "index": n, "vendor": "nvidia", "numa_node": n / 2, "available": true,
            "devices": [format!("195:{n}")], "processes": [], "allocations": [], "withheld": [],
            "drives_display": false, "hard_memory_limits": false})
    };
    View {
        gpus: from_value((0..count).map(gpu).collect()).unwrap(),
        allocations: Vec::new(),
        shared: vec![DeviceNumber::new(195, 255), DeviceNumber::new(511, 0)],
        files: (0..count).map(|n| (DeviceNumber::new(195, n), format!("/dev/nvidia{n}"))).collect(),
    }
}

impl View {
    /// An allocation with the plugin's label, as `owner` would make it.
    fn grant(&mut self, index: usize, owner: &str) -> &mut Allocation {
        let (gpu, id) = (&mut self.gpus[index], format!("job-{}", self.allocations.len()));
        gpu.allocations.push(id.parse().unwrap());
        let allocation = json!({"id": id, "number": 1, "state": "active", "owner": owner, "origin": "request",
            "request": {"gpu_count": 1, "labels": {DEVICE_PLUGIN_LABEL: RESOURCE}}, "denied_devices": [],
            "gpus": [{"id": gpu.id, "index": index, "devices": gpu.devices}], "env": {"NVIDIA_VISIBLE_DEVICES": gpu.id},
            "enforced": {"devices": true, "cpu": false, "memory": false, "gpu_memory": false}, "created_at": "2025-01-01T00:00:00Z",
            "priority": 0, "extensions": [], "stats": {"gpu_seconds": 0}});
        self.allocations.push_mut(from_value(allocation).unwrap())
    }

    fn withhold(&mut self, index: usize, reason: &str) {
        self.gpus[index].withheld.push(from_value(json!({"reason": reason})).unwrap());
    }

    fn healthy(&self, assigned: &[Assigned]) -> Vec<String> {
        let devices = self.offer(RESOURCE, assigned).devices.into_iter();
        devices.filter(|device| device.health == "Healthy").map(|device| gpu_of(&device.name).to_string()).collect()
    }
}

#[test]
fn only_free_gpus_and_the_plugins_own_are_healthy() {
    let mut view = host(5);
    view.grant(1, OWNER);
    view.grant(2, OWNER).request.labels.clear();
    view.grant(3, "user:mallory");
    view.grant(4, OWNER).state = State::Releasing;
    assert_eq!(view.healthy(&[]), ["GPU-0", "GPU-1"]);
}

#[test]
fn a_pods_gpu_may_be_busy_but_not_cordoned_or_faulty() {
    let mut view = host(4);
    for (index, reason) in ["busy", "cordoned", "unhealthy"].into_iter().enumerate() {
        view.grant(index, OWNER);
        view.withhold(index, reason);
    }
    view.withhold(3, "busy");
    assert_eq!(view.healthy(&[]), ["GPU-0"]);
    assert_eq!(view.check_in_service(&view.gpus[1]).unwrap_err().to_string(), "GPU 1 is cordoned");
}

#[test]
fn the_offer_has_numa_nodes_and_no_excluded_gpu() {
    let mut view = host(3);
    view.withhold(1, "excluded");
    let devices = view.offer(RESOURCE, &[]).devices.into_iter();
    assert_eq!(devices.map(|device| device.topology.unwrap().nodes[0].id).collect::<Vec<_>>(), [0, 1]);
}

#[test]
fn free_gpus_are_left_to_a_queue_that_can_be_served() {
    let mut view = host(3);
    view.grant(0, OWNER);
    let entry = view.grant(2, "user:alice");
    (entry.state, entry.request.gpu_count) = (State::Queued, Some(3));
    view.gpus[2].allocations.clear();
    assert_eq!(view.healthy(&[]), ["GPU-0"]);
    view.withhold(2, "cordoned");
    assert_eq!(view.healthy(&[]), ["GPU-0", "GPU-1"]);
}

#[test]
fn a_gpu_without_its_file_is_unhealthy() {
    let mut view = host(2);
    view.files.pop_first();
    assert_eq!(view.healthy(&[]), ["GPU-1"]);
}

#[test]
fn a_gpu_whose_minor_changed_serves_neither_its_old_pod_nor_a_second_one() {
    let mut view = host(2);
    let old = view.name(&view.gpus[0]);
    let assigned = [Assigned { resource: RESOURCE.into(), devices: vec![old.clone()] }];
    assert_eq!(view.find(&old).unwrap().index, 0);
    assert_eq!(view.healthy(&assigned), ["GPU-0", "GPU-1"]);
    (view.gpus[0].devices[0].minor, view.gpus[1].devices[0].minor) = (1, 0);
    assert!(view.find(&old).unwrap_err().to_string().contains("have changed"));
    assert_eq!(view.healthy(&assigned), ["GPU-1"]);
    assert_eq!(view.healthy(&[]), ["GPU-0", "GPU-1"]);
}

#[test]
fn a_gpu_whose_id_changed_stays_with_its_pod() {
    let mut view = host(2);
    view.grant(0, OWNER);
    view.gpus[0].id = GpuId::new("GPU-new");
    assert_eq!(view.healthy(&[]), ["GPU-1"]);
    assert_eq!(view.holds().flat_map(gpus_of).collect::<Vec<_>>(), [GpuId::new("GPU-0")]);
}

#[test]
fn a_gpu_that_a_pod_has_from_another_plugin_is_unhealthy() {
    let assigned = [Assigned { resource: "nvidia.com/gpu".into(), devices: vec!["GPU-0".into()] }];
    assert_eq!(host(2).healthy(&assigned), ["GPU-1"]);
}

#[test]
fn a_container_gets_nvidias_cdi_device_only_where_a_spec_has_it() {
    let (mut view, folder) = (host(3), tempfile::tempdir().unwrap());
    // That of /dev/null.
    view.gpus[2].devices = vec![DeviceNumber::new(1, 3)];
    let mut hold = view.grant(0, OWNER).clone();
    hold.env.insert("CUDA_MPS_PIPE_DIRECTORY".into(), "/tmp/own".into());
    let equipment = |gpu: usize| {
        view.equipment(std::slice::from_ref(&hold), vec![&view.gpus[gpu]], &NvidiaDevices::read(&[folder.path()]))
    };
    let devices = || [0, 1, 2].map(|gpu| String::from_iter(equipment(gpu).cdi_devices.into_iter().map(|it| it.name)));
    let write = |name: &str, text: &str| std::fs::write(folder.path().join(name), text).unwrap();

    let spec = |kind: &str, devices: &[(&str, &[u32])]| {
        let node = |minor: &u32| json!({"path": "/dev/any", "major": 195, "minor": minor});
        let device = |(name, minors): &(&str, &[u32])| json!({"name": name, "containerEdits": {"deviceNodes": Vec::from_iter(minors.iter().map(node))}});
        json!({"kind": kind, "devices": Vec::from_iter(devices.iter().map(device))}).to_string()
    };
    write("other.json", &spec("management.nvidia.com/gpu", &[("0", &[0])]));
    write("nvidia.json.old", &spec("nvidia.com/gpu", &[("0", &[0])]));
    write("broken.yaml", "kind: nvidia.com/gpu\ndevices: [");
    assert_eq!(devices(), ["", "", ""]);
    write("nvidia.json", &spec("nvidia.com/gpu", &[("all", &[0, 1]), ("7", &[0]), ("GPU-1", &[5])]));
    assert_eq!(devices(), ["nvidia.com/gpu=7", "", ""]);
    let yaml = "---\nkind: nvidia.com/gpu\ndevices:\n  - name: \"2\"\n    containerEdits:\n      deviceNodes:\n        \
                - path: /dev/nvidia2\n          hostPath: /dev/null\n";
    write("nvidia.yaml", &yaml.replace('\n', "\r\n"));
    assert_eq!(devices(), ["nvidia.com/gpu=7", "", "nvidia.com/gpu=2"]);
    assert_eq!(equipment(0).env["CUDA_MPS_PIPE_DIRECTORY"], "/tmp/own");
}

#[test]
fn a_container_gets_its_gpus_and_the_shared_devices_that_exist() {
    let mut view = host(3);
    view.files.insert(view.shared[0], "/dev/nvidiactl".into());
    let holds = [view.grant(2, OWNER).clone(), view.grant(0, OWNER).clone()];
    let equipment = view.equipment(&holds, vec![&view.gpus[2], &view.gpus[0]], &NvidiaDevices::default());
    let files: Vec<&str> = equipment.files.iter().map(|file| file.host_path.as_str()).collect();
    assert_eq!(files, ["/dev/nvidia0", "/dev/nvidia2", "/dev/nvidiactl"]);
    assert_eq!(equipment.env["NVIDIA_VISIBLE_DEVICES"], "GPU-0,GPU-2");
    let lines =
        equipment.mounts.iter().map(|mount| format!("9 8 0:5 /null {} ro - tmpfs x rw\n", mount.container_path));
    let table: String = lines.chain(["7 1 0:5 /dev/gpufence/GPU-1 /dev rw - tmpfs x rw\n".into()]).collect();
    assert_eq!(containers::marked(&table).collect::<Vec<_>>(), ["GPU-0", "GPU-2"].map(GpuId::new));
}

#[test]
fn a_pod_has_the_gpus_of_all_its_containers_and_none_of_another_plugin() {
    let entry = |pod, resource, devices| json!({"PodUID": pod, "ResourceName": resource, "DeviceIDs": devices});
    let parse =
        |entries| checkpoint::parse(json!({"Data": {"PodDeviceEntries": entries}}).to_string().as_bytes(), RESOURCE);
    let pods = parse(json!([
        entry("a", RESOURCE, json!({"0": ["GPU-0::1"], "1": ["GPU-2::1"]})),
        entry("a", RESOURCE, json!({"-1": ["GPU-3::1"]})),
        entry("b", "example.com/nic", json!({"0": ["eth1"]})),
    ]));
    assert_eq!(pods.unwrap(), [("a".into(), ["GPU-0", "GPU-2", "GPU-3"].map(GpuId::new).into())].into());
    assert!(parse(json!(null)).unwrap().is_empty());
    assert!(parse(json!([entry("a", RESOURCE, json!(["GPU-0::1"]))])).is_err());
}

/// Among GPUs that are bridged in pairs.
fn preferred(gpus: &[Gpu], available: &[u32], required: &[u32], count: i32) -> Vec<String> {
    let names = |indexes: &[u32]| indexes.iter().map(|n| format!("GPU-{n}::0")).collect();
    let choice = Choice { available: names(available), required: names(required), count };
    let set = prefer(&choice, gpus, |a, b| if a.index / 2 == b.index / 2 { 400 } else { 10 });
    set.iter().map(|name| gpu_of(name).to_string()).collect()
}

#[test]
fn linked_gpus_are_taken_together_and_left_together() {
    let gpus = host(4).gpus;
    assert_eq!(preferred(&gpus, &[3, 2, 1], &[], 2), ["GPU-2", "GPU-3"]);
    assert_eq!(preferred(&gpus, &[0, 1, 3], &[], 1), ["GPU-3"]);
    assert_eq!(preferred(&gpus, &[0, 1, 2, 3], &[3], 2), ["GPU-3", "GPU-2"]);
}

#[test]
fn one_model_comes_before_good_links() {
    let mut gpus = host(3).gpus;
    gpus[1].model = Some("older".into());
    assert_eq!(preferred(&gpus, &[0, 1, 2], &[], 2), ["GPU-0", "GPU-2"]);
    assert_eq!(preferred(&gpus, &[0, 1], &[], 2), ["GPU-0", "GPU-1"]);
}

#[test]
fn a_choice_that_cannot_be_met_is_left_to_the_kubelet() {
    for count in [-1, 0, 2] {
        assert!(preferred(&host(2).gpus, &[0, 7], &[], count).is_empty());
    }
}

#[test]
fn a_gpu_waits_for_the_next_pod_and_longer_for_a_start() {
    let (now, seconds) = (Instant::now(), Duration::from_secs);
    let waits = Waits { handover: seconds(5), start: seconds(120) };
    let over = |last_use: LastUse| [4, 6, 121].map(|later| last_use.is_over(now + seconds(later), waits));
    assert_eq!(over(LastUse::in_use(now)), [false, true, true]);
    assert_eq!(over(LastUse::starting(now)), [false, false, true]);
}
