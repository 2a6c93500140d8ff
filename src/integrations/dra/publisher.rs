//! Keeping the node's ResourceSlice up to date.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use reqwest::Method;
use serde_json::{Value, json};

use super::DRIVER;
use super::api_server::{ApiServer, RESOURCES};

/// How often to look whether somebody else has changed or removed it.
const CHECK: Duration = Duration::from_secs(30);

pub(super) struct Publisher {
    server: ApiServer,
    node: String,
    last: Option<Written>,
}

struct Written {
    devices: Vec<Value>,
    /// The server rewrites quantities, so only this tells whether the slice is still as it was sent.
    version: Value,
    checked_at: Instant,
}

impl Publisher {
    pub(super) fn new(server: ApiServer, node: String) -> Self {
        Self { server, node, last: None }
    }

    /// Makes the next call write the slice, whatever it has.
    pub(super) fn forget(&mut self) {
        self.last = None;
    }

    pub(super) fn publish(&mut self, devices: Vec<Value>) -> Result<()> {
        let same = self.last.as_mut().filter(|last| last.devices == devices);
        if same.as_ref().is_some_and(|last| last.checked_at.elapsed() < CHECK) {
            return Ok(());
        }
        let (node, all) = (&self.node, format!("{RESOURCES}/resourceslices"));
        let name = format!("{node}-{DRIVER}");
        let old = self.server.get(&format!("{all}/{name}"))?.unwrap_or_default();
        let version = &old["metadata"]["resourceVersion"];
        if let Some(last) = same.filter(|last| last.version == *version) {
            last.checked_at = Instant::now();
            return Ok(());
        }
        self.last = None;
        // With the node as its owner, the slice goes when that is deleted.
        let owner = self.server.get(&format!("api/v1/nodes/{node}"))?;
        let owner = owner.with_context(|| format!("the cluster has no node {node:?}: name this one with --node"))?;
        let owner = json!({"apiVersion": "v1", "kind": "Node", "name": node, "uid": owner["metadata"]["uid"]});
        let generation = old["spec"]["pool"]["generation"].as_u64().unwrap_or(0) + 1;
        let slice = json!({
            "apiVersion": "resource.k8s.io/v1",
            "kind": "ResourceSlice",
            "metadata": {"name": name, "resourceVersion": version, "ownerReferences": [owner]},
            "spec": {
                "driver": DRIVER,
                "nodeName": node,
                "pool": {"name": node, "generation": generation, "resourceSliceCount": 1},
                "devices": devices,
            },
        });
        let (method, path) = if old.is_null() { (Method::POST, all) } else { (Method::PUT, format!("{all}/{name}")) };
        let version = self.server.write(method, &path, &slice)?["metadata"]["resourceVersion"].take();
        tracing::info!(count = devices.len(), "offering GPUs");
        self.last = Some(Written { devices, version, checked_at: Instant::now() });
        Ok(())
    }
}
