//! The routes of jobs. Wherever one takes an id, a job's number does too.

use std::rc::Rc;
use std::thread;
use std::time::Duration;

use reqwest::Method;
use reqwest::blocking::Response;

use super::{Client, Error, when_ready};
use crate::wire::{
    AllocationId, Cancel, Job, JobChange, JobFilter, JobRequest, JobSignal, Jobs, Launch, NEXT_PAGE, Requeue,
};

const PAGE_SIZE: usize = 1000;

impl Client {
    /// Queues a job or a whole array, all or nothing. Once this has returned, it survives a power cut.
    pub fn submit(&self, id: &AllocationId, request: &JobRequest) -> Result<Job, Error> {
        self.call(self.route(Method::PUT, &["jobs", id.as_str()]).json(request))
    }

    /// One page of the jobs that fit the filter. An array is one entry.
    pub fn jobs(&self, filter: &JobFilter) -> Result<Jobs, Error> {
        self.list_jobs(&["jobs"], filter)
    }

    /// One page of an array's members.
    pub fn members(&self, array: &AllocationId, filter: &JobFilter) -> Result<Jobs, Error> {
        self.list_jobs(&["jobs", array.as_str(), "members"], filter)
    }

    /// All jobs that fit the filter.
    pub(crate) fn all_jobs(&self, filter: &JobFilter) -> Result<Vec<Rc<Job>>, Error> {
        self.list_all_jobs(&["jobs"], filter)
    }

    /// All members of an array that fit the filter.
    pub(crate) fn all_members(&self, array: &AllocationId, filter: &JobFilter) -> Result<Vec<Rc<Job>>, Error> {
        self.list_all_jobs(&["jobs", array.as_str(), "members"], filter)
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

    fn list_jobs(&self, route: &[&str], filter: &JobFilter) -> Result<Jobs, Error> {
        self.decode(self.ask_for_page(route, filter)?)
    }

    fn ask_for_page(&self, route: &[&str], filter: &JobFilter) -> Result<Response, Error> {
        let labels: Vec<(&str, &String)> = filter.label.iter().map(|label| ("label", label)).collect();
        self.send(self.route(Method::GET, route).query(filter).query(&labels))
    }

    /// The jobs of all pages. The agent writes each page while this reads the one before.
    fn list_all_jobs(&self, route: &[&str], filter: &JobFilter) -> Result<Vec<Rc<Job>>, Error> {
        let fetch = |after: Option<u64>| {
            let filter = JobFilter { after, limit: Some(PAGE_SIZE), ..filter.clone() };
            let response = when_ready(|| self.ask_for_page(route, &filter))?;
            let next = response.headers().get(NEXT_PAGE).and_then(|number| number.to_str().ok()?.parse::<u64>().ok());
            Ok::<_, Error>((response.bytes().map_err(|cause| self.unreachable(cause))?, next))
        };
        thread::scope(|scope| {
            let (mut all, mut page) = (Vec::new(), fetch(filter.after)?);
            loop {
                let following = page.1.map(|after| scope.spawn(move || fetch(Some(after))));
                let Jobs { jobs, next } = serde_json::from_slice(&page.0).map_err(|cause| self.bad_answer(cause))?;
                all.extend(jobs.into_iter().map(Rc::new));
                page = match (following, next) {
                    (Some(thread), _) => thread.join().expect("no panic is survived")?,
                    (None, None) => return Ok(all),
                    (None, Some(_)) => return Err(self.bad_answer(format!("the header {NEXT_PAGE} is missing"))),
                };
            }
        })
    }
}
