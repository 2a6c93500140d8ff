//! The `createRuntime` hook. If it fails, the runtime does not start the container.

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use crate::client::Client;
use crate::integrations::host;
use crate::process;
use crate::wire::{self, Allocation, State};

/// What matters of the state that an OCI runtime gives its hooks.
#[derive(Deserialize)]
pub(crate) struct Container {
    id: String,
    pub pid: u32,
}

impl Container {
    /// Puts it behind an allocation's fence.
    pub(crate) fn fence(&self, client: &Client, allocation: &Allocation) -> Result<()> {
        let id = &allocation.id;
        ensure!(allocation.state == State::Active, "the allocation {id} is {}", wire::word(allocation.state));
        let own = allocation.cgroup.as_ref().filter(|_| allocation.enforced.devices);
        let own = own.with_context(|| format!("the allocation {id} has no real fence"))?;
        let cgroup = process::cgroup_of(self.pid, own.version)?;
        if host::folder_of(&cgroup, own)?.starts_with(&own.path) {
            return Ok(());
        }
        // Engines name a container's cgroup after its id. Any other is that of a login or a service,
        // whose processes must not lose their GPUs, or be killed with the allocation.
        let is_named = |name: &std::ffi::OsStr| !self.id.is_empty() && name.to_string_lossy().contains(&self.id);
        let top = cgroup.ancestors().find(|above| above.file_name().is_some_and(is_named)).with_context(|| {
            format!("the container has no cgroup of its own to fence: it is in {}", cgroup.display())
        })?;
        client.attach(id, &top.to_string_lossy())?;
        Ok(())
    }
}
