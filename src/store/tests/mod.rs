mod history;
mod keeping;
mod migration;

use std::sync::Arc;

use super::*;
use crate::model::{Attempt, Cause, CommandReport, Ending, Job, JobEnd, JobMember, Now, Owner, Request, Submitted};

/// A host whose name service has these users, or with `None` is silent. Every launch has started, but that of `late`.
struct FakeHost(Option<&'static [(&'static str, u32)]>);

impl Host for FakeHost {
    fn uid_of(&self, name: &str) -> Result<Option<u32>> {
        Ok(self.0.context("silence")?.iter().find(|(known, _)| *known == name).map(|(_, uid)| *uid))
    }

    fn has_started(&self, record: &Record) -> bool {
        record.id.as_str() != "late"
    }
}

pub(super) fn open(folder: &Path) -> (Store, StoreContents) {
    Store::open(folder, &FakeHost(Some(&[])), u64::MAX).unwrap()
}

fn reader(folder: &Path) -> Reader {
    Archive::new(folder).open().unwrap()
}

fn id(text: &str) -> AllocationId {
    text.parse().unwrap()
}

fn at(second: i64) -> Timestamp {
    Timestamp::from_second(second).unwrap()
}

fn queued(name: &str, uid: u32) -> Record {
    let owner = Some(Owner::user(uid, "somebody", Vec::new()));
    Record { owner, ..Record::new(id(name), Request::gpus(0), "boot", Now::default()) }
}

fn ended(record: Record, cause: Cause, second: i64) -> Record {
    Record {
        state: record.released(Ending::new(cause, Now::default()), &CommandReport::default(), at(second)),
        ..record
    }
}

fn save(store: &mut Store, records: &[Record]) -> Result<()> {
    let records = records.iter().map(|record| (record.id.clone(), Some(Arc::new(record.clone())))).collect();
    store.save(&Batch { records, ..Batch::default() })
}

/// Stores a waiting job of this user.
fn submit(store: &mut Store, name: &str, uid: u32, indexes: Option<&str>, launch: &Launch) -> Job {
    let last: i64 =
        store.connection.query_row("SELECT coalesce(max(number), 0) FROM jobs", [], |row| row.get(0)).unwrap();
    let (serial, digest) = (last as u64 + 20_000, launch.digest());
    let attempt = Attempt::first(id(name), serial, Some(Submitted { id: id(name), digest, uid, has_patterns: true }));
    let command = Some(crate::model::shortened(&launch.command));
    let template = Record { serial, attempt: Some(attempt), command, ..queued(name, uid) };
    let job = Job::new(template, indexes.map(|text| text.parse().unwrap()), Vec::new());
    let (jobs, launches) =
        (vec![(id(name), Some(Arc::new(job.clone())))], vec![(id(name), Arc::new(launch.clone()), uid)]);
    store.save(&Batch { jobs, launches, ..Batch::default() }).unwrap();
    job
}

/// Ends all of its members before they have started, in saves of a hundred.
fn stop(store: &mut Store, mut job: Job, cause: Cause, second: i64) -> Job {
    job.stopped = Some(Ending::new(cause, Now { wall: at(second), ..Now::default() }));
    for indexes in job.all_indexes().to_vec().chunks(100) {
        let mut batch = Batch::default();
        for index in indexes {
            let record = job.first_record(*index);
            job.members
                .insert(*index, JobMember { round: 0, attempts: vec![record.id.clone()], end: JobEnd::of(&record) });
            *job.outcomes.entry(record.outcome().unwrap()).or_default() += 1;
            batch.records.push((record.id.clone(), Some(Arc::new(record))));
        }
        job.end = job.end_of_members();
        let saved = Arc::new(job.clone());
        batch.members = indexes.iter().map(|index| (saved.clone(), *index)).collect();
        batch.jobs.push((job.id().clone(), Some(saved)));
        store.save(&batch).unwrap();
    }
    job
}

fn count(store: &Store, table: &str) -> i64 {
    store.connection.query_row(&format!("SELECT count(*) FROM {table}"), [], |row| row.get(0)).unwrap()
}

#[test]
fn a_save_that_fails_halfway_stores_nothing_and_the_next_one_works() {
    let dir = tempfile::tempdir().unwrap();
    let (mut store, _) = open(dir.path());
    let refusal = "CREATE TEMP TRIGGER refusal BEFORE INSERT ON allocations WHEN new.id = 'bad'
        BEGIN SELECT raise(ABORT, 'refused'); END";
    store.connection.execute_batch(refusal).unwrap();
    let records = ["first", "bad", "next"].map(|name| queued(name, 1));
    assert!(save(&mut store, &records[..2]).is_err());
    save(&mut store, &records[2..]).unwrap();
    drop(store);
    assert_eq!(open(dir.path()).1.records, records[2..]);
}
