//! One method for each route that answers with JSON.

use std::time::Duration;

use reqwest::Method;

use super::{Client, Error};
use crate::wire::{
    self, Allocation, AllocationFilter, AllocationId, Allocations, Attach, Change, Cordon, Estimate, Gpu, Gpus, Join,
    Launch, Limits, Links, Node, Queue, Release, Request, Reservation, ReservationRequest, Reservations, Signal, State,
    Usage, UsageQuery, Verification,
};

impl Client {
    /// The node's capacity, what of it is available, and its warnings.
    pub fn node(&self) -> Result<Node, Error> {
        self.call(self.route(Method::GET, &["node"]))
    }

    /// The same, with a timeout of its own.
    pub(crate) fn node_within(&self, timeout: Duration) -> Result<Node, Error> {
        self.call(self.route(Method::GET, &["node"]).timeout(timeout))
    }

    /// Every known GPU, by index.
    pub fn gpus(&self) -> Result<Gpus, Error> {
        self.call(self.route(Method::GET, &["gpus"]))
    }

    /// One GPU, by its id, index, PCI address, `major:minor` or `/dev` path.
    pub fn gpu(&self, gpu: &str) -> Result<Gpu, Error> {
        self.call(self.route(Method::GET, &["gpus", gpu]))
    }

    /// How well each pair of GPUs is linked.
    pub fn links(&self) -> Result<Links, Error> {
        self.call(self.route(Method::GET, &["links"]))
    }

    /// Withholds a GPU from new allocations.
    pub fn cordon(&self, gpu: &str, how: &Cordon) -> Result<Gpu, Error> {
        self.call(self.route(Method::POST, &["gpus", gpu, "cordon"]).json(how))
    }

    /// Clears a cordon, a recorded fault or a missing card.
    pub fn uncordon(&self, gpu: &str) -> Result<Gpu, Error> {
        self.call(self.route(Method::POST, &["gpus", gpu, "uncordon"]))
    }

    /// Withholds all GPUs from new allocations.
    pub fn cordon_node(&self, how: &Cordon) -> Result<Node, Error> {
        self.call(self.route(Method::POST, &["node", "cordon"]).json(how))
    }

    /// Lifts the node's cordon. The cordons and faults of single GPUs stay.
    pub fn uncordon_node(&self) -> Result<Node, Error> {
        self.call(self.route(Method::POST, &["node", "uncordon"]))
    }

    /// Asks for an allocation, which comes back active or queued.
    pub fn allocate(&self, id: &AllocationId, request: &Request) -> Result<Allocation, Error> {
        self.call(self.route(Method::PUT, &["allocations", id.as_str()]).json(request))
    }

    /// Those that fit the filter; by default, all that are not released.
    pub fn allocations(&self, filter: &AllocationFilter) -> Result<Allocations, Error> {
        let labels: Vec<(&str, &String)> = filter.label.iter().map(|label| ("label", label)).collect();
        let AllocationFilter { state, owner, mine, name, id_prefix, since, limit, after, .. } = filter;
        let request = self.route(Method::GET, &["allocations"]).query(&[("state", state)]).query(&labels);
        let request = request.query(&[("owner", owner), ("name", name), ("id_prefix", id_prefix), ("after", after)]);
        self.call(
            request.query(&[("mine", mine.then_some(true))]).query(&[("since", since)]).query(&[("limit", limit)]),
        )
    }

    /// The queue in sum, which costs the same however many wait.
    pub fn queue(&self) -> Result<Queue, Error> {
        self.call(self.route(Method::GET, &["queue"]))
    }

    /// The same with one entry for each array.
    pub fn folded_queue(&self) -> Result<Queue, Error> {
        self.call(self.route(Method::GET, &["queue"]).query(&[("fold", true)]))
    }

    /// When a request would start if it were queued now. Nothing is queued.
    pub fn estimate(&self, request: &Request) -> Result<Estimate, Error> {
        self.call(self.route(Method::POST, &["queue", "estimate"]).json(request))
    }

    /// The limits, recent use and standing of a user or of `client:NAME`, or with `None` the caller's.
    pub fn limits(&self, user: Option<&str>) -> Result<Limits, Error> {
        self.call(self.route(Method::GET, &["limits"]).query(&[("user", user)]))
    }

    /// One allocation, for as long as its record is kept.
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

    /// Sets an allocation's time limit or priority.
    pub fn change(&self, id: &AllocationId, change: &Change) -> Result<Allocation, Error> {
        self.call(self.route(Method::PATCH, &["allocations", id.as_str()]).json(change))
    }

    /// Sends a signal, such as `USR1`, to all of an allocation's processes.
    pub fn signal(&self, id: &AllocationId, signal: &str) -> Result<Allocation, Error> {
        self.call(
            self.route(Method::POST, &["allocations", id.as_str(), "signal"]).json(&Signal { signal: signal.into() }),
        )
    }

    /// An allocation's launch, as it was sent.
    pub fn sent_launch(&self, id: &AllocationId) -> Result<Launch, Error> {
        self.call(self.route(Method::GET, &["allocations", id.as_str(), "launch"]))
    }

    /// Keeps GPUs for some users, or for maintenance.
    pub fn reserve(&self, id: &AllocationId, request: &ReservationRequest) -> Result<Reservation, Error> {
        self.call(self.route(Method::PUT, &["reservations", id.as_str()]).json(request))
    }

    /// Removes a reservation, and returns it.
    pub fn unreserve(&self, id: &AllocationId) -> Result<Reservation, Error> {
        self.call(self.route(Method::DELETE, &["reservations", id.as_str()]))
    }

    /// The reservations that have not ended.
    pub fn reservations(&self) -> Result<Reservations, Error> {
        self.call(self.route(Method::GET, &["reservations"]))
    }

    /// Restarts an allocation's lease.
    pub fn renew(&self, id: &AllocationId) -> Result<Allocation, Error> {
        self.call(self.route(Method::POST, &["allocations", id.as_str(), "renew"]))
    }

    /// Moves a process of the agent's host into an allocation. It keeps any GPU that it has open.
    pub fn join(&self, id: &AllocationId, pid: u32) -> Result<Allocation, Error> {
        self.call(self.route(Method::POST, &["allocations", id.as_str(), "processes"]).json(&Join { pid }))
    }

    /// Attaches an existing cgroup, named from its mount: `/system.slice/x.scope`.
    pub fn attach(&self, id: &AllocationId, cgroup: &str) -> Result<Allocation, Error> {
        let body = Attach { path: cgroup.to_owned() };
        self.call(self.route(Method::POST, &["allocations", id.as_str(), "cgroups"]).json(&body))
    }

    /// Probes an allocation's fence from inside.
    pub fn verify(&self, id: &AllocationId) -> Result<Verification, Error> {
        self.call(self.route(Method::POST, &["allocations", id.as_str(), "verify"]))
    }

    /// Starts one command inside an allocation. Repeating the call never starts it again.
    pub fn launch(&self, id: &AllocationId, launch: &Launch) -> Result<Allocation, Error> {
        self.call(self.route(Method::PUT, &["allocations", id.as_str(), "launch"]).json(launch))
    }

    /// GPU time, idle time, energy and waiting times.
    pub fn usage(&self, query: &UsageQuery) -> Result<Usage, Error> {
        self.call(self.route(Method::GET, &["usage"]).query(query))
    }
}
