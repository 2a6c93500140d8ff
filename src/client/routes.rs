//! One method for each route.

use std::time::Duration;

use reqwest::Method;

use super::{Client, Error};
use crate::wire::{
    self, Allocation, AllocationFilter, AllocationId, Allocations, Attach, Cordon, Gpu, Gpus, Join, Node, Release,
    Request, State, Verification,
};

impl Client {
    pub fn node(&self) -> Result<Node, Error> {
        self.call(self.route(Method::GET, &["node"]))
    }

    pub fn gpus(&self) -> Result<Gpus, Error> {
        self.call(self.route(Method::GET, &["gpus"]))
    }

    /// `gpu` is an id, index, PCI address, `major:minor` or `/dev` path.
    pub fn gpu(&self, gpu: &str) -> Result<Gpu, Error> {
        self.call(self.route(Method::GET, &["gpus", gpu]))
    }

    pub fn cordon(&self, gpu: &str, reason: Option<&str>) -> Result<Gpu, Error> {
        let body = Cordon { reason: reason.map(str::to_owned) };
        self.call(self.route(Method::POST, &["gpus", gpu, "cordon"]).json(&body))
    }

    /// Clears a cordon, a recorded fault or a missing card.
    pub fn uncordon(&self, gpu: &str) -> Result<Gpu, Error> {
        self.call(self.route(Method::POST, &["gpus", gpu, "uncordon"]))
    }

    pub fn cordon_node(&self, reason: Option<&str>) -> Result<Node, Error> {
        let body = Cordon { reason: reason.map(str::to_owned) };
        self.call(self.route(Method::POST, &["node", "cordon"]).json(&body))
    }

    pub fn uncordon_node(&self) -> Result<Node, Error> {
        self.call(self.route(Method::POST, &["node", "uncordon"]))
    }

    /// Asks for an allocation, which comes back active or queued.
    pub fn allocate(&self, id: &AllocationId, request: &Request) -> Result<Allocation, Error> {
        self.call(self.route(Method::PUT, &["allocations", id.as_str()]).json(request))
    }

    pub fn allocations(&self, filter: &AllocationFilter) -> Result<Allocations, Error> {
        let labels: Vec<(&str, &String)> = filter.label.iter().map(|label| ("label", label)).collect();
        let request = self.route(Method::GET, &["allocations"]).query(&[("state", filter.state)]);
        self.call(request.query(&[("owner", &filter.owner)]).query(&labels))
    }

    pub fn allocation(&self, id: &AllocationId) -> Result<Allocation, Error> {
        self.call(self.route(Method::GET, &["allocations", id.as_str()]))
    }

    /// The allocation once it is active or released, as `until` says, or as it stands after `wait`.
    pub fn wait(&self, id: &AllocationId, until: State, wait: Duration) -> Result<Allocation, Error> {
        let query = [("until", wire::word(until)), ("wait_seconds", wait.as_secs_f64().to_string())];
        let patience = wait.saturating_add(Duration::from_secs(30));
        self.call(self.route(Method::GET, &["allocations", id.as_str()]).query(&query).timeout(patience))
    }

    /// Releases an allocation. It comes back `releasing` while processes remain in it.
    pub fn release(&self, id: &AllocationId, how: Release) -> Result<Allocation, Error> {
        self.call(self.route(Method::DELETE, &["allocations", id.as_str()]).query(&how))
    }

    pub fn renew(&self, id: &AllocationId) -> Result<Allocation, Error> {
        self.call(self.route(Method::POST, &["allocations", id.as_str(), "renew"]))
    }

    pub fn join(&self, id: &AllocationId, pid: u32) -> Result<Allocation, Error> {
        self.call(self.route(Method::POST, &["allocations", id.as_str(), "processes"]).json(&Join { pid }))
    }

    /// Attaches an existing cgroup, named from its mount: `/system.slice/x.scope`.
    pub fn attach(&self, id: &AllocationId, cgroup: &str) -> Result<Allocation, Error> {
        let body = Attach { path: cgroup.to_owned() };
        self.call(self.route(Method::POST, &["allocations", id.as_str(), "cgroups"]).json(&body))
    }

    pub fn verify(&self, id: &AllocationId) -> Result<Verification, Error> {
        self.call(self.route(Method::POST, &["allocations", id.as_str(), "verify"]))
    }
}
