//! The routes of jobs. Wherever one takes an id, a job's number does too.

use std::time::Duration;

use reqwest::Method;
use reqwest::blocking::RequestBuilder;

use super::{Client, Error};
use crate::wire::{AllocationId, Cancel, Job, JobChange, JobFilter, JobRequest, JobSignal, Jobs, Launch, Requeue};

impl Client {
    /// Queues a job or a whole array, all or nothing. Once this has returned, it survives a power cut.
    pub fn submit(&self, id: &AllocationId, request: &JobRequest) -> Result<Job, Error> {
        self.call(self.route(Method::PUT, &["jobs", id.as_str()]).json(request))
    }

    /// One page of the jobs that fit the filter. An array is one entry.
    pub fn jobs(&self, filter: &JobFilter) -> Result<Jobs, Error> {
        self.call(self.page_request(None, filter))
    }

    /// One page of an array's members.
    pub fn members(&self, array: &AllocationId, filter: &JobFilter) -> Result<Jobs, Error> {
        self.call(self.page_request(Some(array), filter))
    }

    /// A job, an array or a member. The id of any of a job's attempts names that job.
    pub fn job(&self, id: &AllocationId) -> Result<Job, Error> {
        self.call(self.route(Method::GET, &["jobs", id.as_str()]))
    }

    /// The job once it has ended for good, or as it stands after `wait`.
    pub fn wait_for_job(&self, id: &AllocationId, wait: Duration) -> Result<Job, Error> {
        let request = self.route(Method::GET, &["jobs", id.as_str()]).query(&[("wait_seconds", wait.as_secs_f64())]);
        self.call(request.timeout(wait.saturating_add(Duration::from_secs(30))))
    }

    /// Ends a job, a member or a whole array for good. It comes back unfinished while processes remain.
    pub fn cancel(&self, id: &AllocationId, how: &Cancel) -> Result<Job, Error> {
        self.call(self.route(Method::DELETE, &["jobs", id.as_str()]).query(how))
    }

    /// Changes, holds or unholds a job, a member or a whole array.
    pub fn update_job(&self, id: &AllocationId, change: &JobChange) -> Result<Job, Error> {
        self.call(self.route(Method::PATCH, &["jobs", id.as_str()]).json(change))
    }

    /// Queues a running or ended job, member or array again. It keeps its id and its number.
    pub fn requeue(&self, id: &AllocationId, how: &Requeue) -> Result<Job, Error> {
        self.call(self.route(Method::POST, &["jobs", id.as_str(), "requeue"]).json(how))
    }

    /// Sends a signal to a running job, or to all running members of an array.
    pub fn signal_job(&self, id: &AllocationId, signal: &JobSignal) -> Result<Job, Error> {
        self.call(self.route(Method::POST, &["jobs", id.as_str(), "signal"]).json(signal))
    }

    /// A job's or an array's launch, as it was sent.
    pub fn job_launch(&self, id: &AllocationId) -> Result<Launch, Error> {
        self.call(self.route(Method::GET, &["jobs", id.as_str(), "launch"]))
    }

    /// For a page of jobs, or of an array's members.
    pub(super) fn page_request(&self, array: Option<&AllocationId>, filter: &JobFilter) -> RequestBuilder {
        let route = match array {
            Some(array) => self.route(Method::GET, &["jobs", array.as_str(), "members"]),
            None => self.route(Method::GET, &["jobs"]),
        };
        let labels: Vec<(&str, &String)> = filter.label.iter().map(|label| ("label", label)).collect();
        route.query(filter).query(&labels)
    }
}
