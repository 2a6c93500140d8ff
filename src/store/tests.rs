use super::*;
use crate::format::tests::{as_stored, format_of};
use crate::model::{Now, ReleaseReason, Request, State};
use crate::testing::{assert_whole, read_json, stored_formats};

fn save(store: &mut Store, records: &[Record]) -> Result<()> {
    let records = Vec::from_iter(records.iter().map(|record| (record.id.clone(), Some(Arc::new(record.clone())))));
    store.save(&Changes { records: &records, ..Changes::default() })
}

#[test]
fn every_format_opens_whole_and_again_after_its_migration() {
    for fixture in stored_formats() {
        let dir = tempfile::tempdir().unwrap();
        fs::copy(fixture.join(FILE), dir.path().join(FILE)).unwrap();
        let expected = read_json(&fixture.join("state.json"));
        let released_before = Archive::new(dir.path()).list(None, Some, 99).unwrap();
        for _ in 0..2 {
            let (store, contents) = Store::open(dir.path()).unwrap();
            assert_eq!((&contents.set_aside, &contents.damaged_rows), (&None, &None));
            let inventory = format::inventory_to_json(contents.inventory.as_ref().unwrap()).unwrap();
            assert_whole(&serde_json::from_str(&inventory).unwrap(), &expected["stock"]);
            for stored in expected["records"].as_array().unwrap() {
                let id: AllocationId = stored["id"].as_str().unwrap().parse().unwrap();
                let live = contents.records.iter().find(|record| record.id == id).cloned();
                let record = live.or(store.released(&id).unwrap()).unwrap();
                assert_whole(&as_stored(format_of(&fixture), &record), stored);
                assert_eq!(Archive::new(dir.path()).launch(&record).unwrap().is_some(), record.submitted.is_some());
            }
            assert!(!released_before.is_empty());
            assert_eq!(Archive::new(dir.path()).list(None, Some, 99).unwrap(), released_before);
        }
    }
}

#[test]
fn only_released_records_are_pruned_and_the_oldest_first() {
    let dir = tempfile::tempdir().unwrap();
    let (mut store, _) = Store::open(dir.path()).unwrap();
    let at = |second| Timestamp::from_second(second).unwrap();
    let released = (0..=HEADROOM + 2).rev().map(|second| (format!("r{second}"), Some(second)));
    let records: Vec<Record> = [("live".to_owned(), None)]
        .into_iter()
        .chain(released)
        .map(|(id, released)| Record {
            state: released.map_or(State::Queued, |second| State::Released {
                resources: None,
                granted_at: None,
                reason: ReleaseReason::Requested,
                detail: None,
                released_at: at(second),
                exit_code: None,
            }),
            ..Record::new(
                id.parse().unwrap(),
                Request::gpus(0),
                "boot",
                Now { wall: at(0), uptime: Default::default() },
            )
        })
        .collect();
    save(&mut store, &records).unwrap();
    store.released = MAX_RELEASED + 1;
    let mut oldest = store.prune(at(0)).unwrap();
    oldest.sort_by_key(|id| records.iter().position(|record| record.id == *id));
    assert_eq!(oldest, Vec::from_iter(records[3..].iter().map(|record| record.id.clone())));
    assert_eq!(store.prune(at(HEADROOM + 2)).unwrap(), [records[2].id.clone()]);
    assert_eq!(Store::open(dir.path()).unwrap().1.records, records[..1]);
    assert_eq!(Archive::new(dir.path()).list(None, Some, 9).unwrap(), records[1..2]);
}

#[test]
fn a_save_that_fails_halfway_stores_nothing_and_the_next_one_works() {
    let dir = tempfile::tempdir().unwrap();
    let (mut store, _) = Store::open(dir.path()).unwrap();
    let refusal = "CREATE TEMP TRIGGER refusal BEFORE INSERT ON allocations WHEN new.id = 'bad'
        BEGIN SELECT raise(ABORT, 'refused'); END";
    store.connection.execute_batch(refusal).unwrap();
    let now = Now { wall: Timestamp::UNIX_EPOCH, uptime: Default::default() };
    let records = ["first", "bad", "next"].map(|id| Record::new(id.parse().unwrap(), Request::gpus(0), "boot", now));
    assert!(save(&mut store, &records[..2]).is_err());
    save(&mut store, &records[2..]).unwrap();
    assert_eq!(Store::open(dir.path()).unwrap().1.records, records[2..]);
}
