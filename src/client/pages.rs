//! Long lists, read one page at a time. An iterator ends after an error.

use std::iter;
use std::thread::{self, JoinHandle};

use super::{Client, Error, when_ready};
use crate::wire::{Allocation, AllocationFilter, AllocationId, Job, JobFilter, Jobs, NEXT_PAGE, State};

const PAGE_SIZE: usize = 1000;

/// A page of jobs that has not been parsed yet.
struct RawPage {
    json: Vec<u8>,
    next: Option<u64>,
}

impl Client {
    /// The jobs that fit the filter. A caller who may stop early gives a `limit`, which is then the size of a page.
    pub(crate) fn all_jobs(&self, filter: JobFilter) -> impl Iterator<Item = Result<Job, Error>> + use<> {
        self.paged_jobs(None, filter)
    }

    /// The same for the members of an array.
    pub(crate) fn all_members(
        &self,
        array: &AllocationId,
        filter: JobFilter,
    ) -> impl Iterator<Item = Result<Job, Error>> + use<> {
        self.paged_jobs(Some(array.clone()), filter)
    }

    pub(crate) fn all_allocations(&self, filter: AllocationFilter) -> impl Iterator<Item = Result<Allocation, Error>> {
        paged(move |after| {
            let filter = AllocationFilter { after, limit: Some(PAGE_SIZE), ..filter.clone() };
            when_ready(|| self.allocations(&filter)).map(|page| (page.allocations, page.next))
        })
    }

    /// The allocations that have their GPUs. That costs nothing for the queue's length.
    pub(crate) fn active_allocations(&self) -> Result<Vec<Allocation>, Error> {
        let in_state =
            |state: State| self.allocations(&AllocationFilter { state: Some(state), ..AllocationFilter::default() });
        let (mut found, releasing) = (in_state(State::Active)?.allocations, in_state(State::Releasing)?.allocations);
        found.retain(|one| releasing.iter().all(|later| later.id != one.id));
        Ok([found, releasing].concat())
    }

    /// Without a `limit`, the agent writes each page while the caller reads the one before.
    fn paged_jobs(
        &self,
        array: Option<AllocationId>,
        filter: JobFilter,
    ) -> impl Iterator<Item = Result<Job, Error>> + use<> {
        let (client, fetcher, reads_ahead) = (self.clone(), self.clone(), filter.limit.is_none());
        let fetch = move |after: Option<u64>| {
            let filter = JobFilter { after, limit: filter.limit.or(Some(PAGE_SIZE)), ..filter.clone() };
            when_ready(|| fetcher.raw_page(array.as_ref(), &filter))
        };
        let mut ahead: Option<JoinHandle<Result<RawPage, Error>>> = None;
        paged(move |after| {
            let page = match ahead.take() {
                Some(thread) => thread.join().expect("no panic is survived")?,
                None => fetch(after)?,
            };
            if reads_ahead && page.next.is_some() {
                let fetch = fetch.clone();
                ahead = Some(thread::spawn(move || fetch(page.next)));
            }
            let Jobs { jobs, next } = serde_json::from_slice(&page.json).map_err(|cause| client.bad_answer(cause))?;
            Ok((jobs, next))
        })
    }

    fn raw_page(&self, array: Option<&AllocationId>, filter: &JobFilter) -> Result<RawPage, Error> {
        let response = self.send(self.page_request(array, filter))?;
        let next = response.headers().get(NEXT_PAGE).and_then(|number| number.to_str().ok()?.parse().ok());
        Ok(RawPage { json: response.bytes().map_err(|cause| self.unreachable(cause))?.into(), next })
    }
}

/// The items of all pages. `fetch` takes the `next` of the page before.
fn paged<Item, Next>(
    mut fetch: impl FnMut(Option<Next>) -> Result<(Vec<Item>, Option<Next>), Error>,
) -> impl Iterator<Item = Result<Item, Error>> {
    let (mut items, mut next, mut is_last_page) = (Vec::new().into_iter(), None, false);
    iter::from_fn(move || {
        while items.len() == 0 && !is_last_page {
            is_last_page = true;
            let page = match fetch(next.take()) {
                Ok(page) => page,
                Err(error) => return Some(Err(error)),
            };
            (items, next) = (page.0.into_iter(), page.1);
            is_last_page = next.is_none();
        }
        items.next().map(Ok)
    })
}
