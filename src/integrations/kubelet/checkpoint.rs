//! Which pod has which GPUs.
//!
//! No call of the kubelet names a pod, and its pod-resources API has neither UIDs nor init containers. But it writes
//! both into its checkpoint when it admits a pod, before it starts anything.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::ErrorKind;
use std::path::Path;

use anyhow::{Context, Result};
use serde::Deserialize;

use super::calls::PLUGIN_FOLDER;
use super::view::gpu_of;
use crate::wire::GpuId;

/// The GPUs of all a pod's containers, by its UID. A pod that has ended stays until the next is admitted.
pub(super) type Pods = BTreeMap<String, BTreeSet<GpuId>>;

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Checkpoint {
    data: Data,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Data {
    pod_device_entries: Option<Vec<Entry>>,
}

#[derive(Deserialize)]
struct Entry {
    #[serde(rename = "PodUID")]
    pod: String,
    #[serde(rename = "ResourceName")]
    resource: String,
    /// By NUMA node.
    #[serde(rename = "DeviceIDs")]
    devices: BTreeMap<String, Vec<String>>,
}

pub(super) fn read(resource: &str) -> Result<Pods> {
    let file = Path::new(PLUGIN_FOLDER).join("kubelet_internal_checkpoint");
    let pods = match fs::read(&file) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Pods::new()),
        text => text.map_err(Into::into).and_then(|text| parse(&text, resource)),
    };
    pods.with_context(|| format!("cannot read the pods' GPUs from {}", file.display()))
}

pub(super) fn parse(text: &[u8], resource: &str) -> Result<Pods> {
    let (entries, mut pods) = (serde_json::from_slice::<Checkpoint>(text)?.data.pod_device_entries, Pods::new());
    for entry in entries.into_iter().flatten().filter(|entry| entry.resource == resource) {
        pods.entry(entry.pod).or_default().extend(entry.devices.values().flatten().map(|name| gpu_of(name)));
    }
    Ok(pods)
}
