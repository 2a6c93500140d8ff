//! Stores of earlier formats. `tests/upgrade` has those that the releases' own binaries write.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::*;
use crate::format::tests::{as_stored, format_of, without_earlier_serial};
use crate::format::{self, earlier};
use crate::model::{HOUR_MICROSECONDS, Outcome, OwnerKey, UsageBy, UsageSums};
use crate::testing::{assert_whole, read_json, stored_formats};

#[test]
fn every_format_opens_whole_and_again_after_its_migration() {
    for fixture in stored_formats() {
        let (dir, format) = (tempfile::tempdir().unwrap(), format_of(&fixture));
        fs::copy(fixture.join(FILE), dir.path().join(FILE)).unwrap();
        let expected = read_json(&fixture.join("state.json"));
        for _ in 0..2 {
            let (store, contents) = open(dir.path());
            assert_eq!((&contents.set_aside, &contents.damaged_rows), (&None, &None));
            let inventory = format::inventory_to_json(contents.inventory.as_ref().unwrap()).unwrap();
            assert_whole(&serde_json::from_str(&inventory).unwrap(), &expected["stock"]);
            let (released, mut serials) = (reader(dir.path()).records(None, Some, 99).unwrap(), BTreeSet::new());
            for stored in expected["records"].as_array().unwrap() {
                let mut all = contents.records.iter().chain(&released);
                let record = all.find(|record| stored["id"] == record.id.as_str()).unwrap();
                let job =
                    contents.jobs.iter().find(|job| record.attempt.as_ref().is_some_and(|it| it.job == *job.id()));
                let waits_for = job.map_or(&[][..], |job| &job.waits_for);
                assert_whole(&as_stored(format, record, waits_for), &without_earlier_serial(format, stored));
                let launch = reader(dir.path()).launch_of(record).unwrap();
                assert_eq!(launch.is_some(), record.submitted().is_some());
                assert!(serials.insert(record.serial));
            }
            for stored in expected["jobs"].as_array().into_iter().flatten() {
                let job_id = id(stored["template"]["id"].as_str().unwrap());
                let live = contents.jobs.iter().find(|job| *job.id() == job_id).cloned();
                let job = live.or_else(|| reader(dir.path()).job(&job_id).unwrap()).unwrap();
                let mut json: Value = serde_json::from_str(&format::job_to_json(&job).unwrap()).unwrap();
                if job.end.is_none() {
                    // They are counted anew from its members.
                    json["outcomes"] = stored["outcomes"].clone();
                }
                assert_whole(&json, stored);
            }
            for (name, stored) in expected["launches"].as_object().into_iter().flatten() {
                let launch = launches::get(&store.connection, &id(name)).unwrap().unwrap().launch;
                assert_whole(&serde_json::from_str(&format::launch_to_json(&launch).unwrap()).unwrap(), stored);
            }
            assert!(!released.is_empty() && count(&store, "usage") > 0);
            assert!(serials.last() <= Some(&contents.checkpoint.unwrap().last_number));
            assert_eq!(
                count(&store, "sqlite_schema WHERE name IN ('holds', 'hours', 'pulse') OR name GLOB 'earl*'"),
                0
            );
        }
    }
}

/// A copy of a format's fixture, to add rows to.
struct Earlier {
    dir: tempfile::TempDir,
    connection: Connection,
    /// An active record.
    sample: Value,
}

impl Earlier {
    fn new(format: u8) -> Self {
        let fixture = stored_formats().into_iter().find(|fixture| format_of(fixture) == format).unwrap();
        let dir = tempfile::tempdir().unwrap();
        fs::copy(fixture.join(FILE), dir.path().join(FILE)).unwrap();
        let connection = Connection::open(dir.path().join(FILE)).unwrap();
        connection.execute_batch("DELETE FROM allocations; DELETE FROM holds").unwrap();
        Self { dir, connection, sample: read_json(&fixture.join("labels.json"))["record"].take() }
    }

    fn add(&self, name: &str, is_released: bool, changes: Value) {
        let mut record = self.sample.clone();
        record.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        record["id"] = json!(name);
        let row = (name, is_released.then_some(1), record.to_string());
        self.connection.execute("INSERT INTO allocations VALUES (?1, ?2, ?3)", row).unwrap();
    }

    /// A submitted one of format 2. `state` is `queued`, `active`, or the reason for its release with exit code 0.
    fn add_job(&self, name: &str, state: &str, request: Value, mut job: Value, launch: &Launch) {
        let (mut held, is_released) = (self.sample["state"]["active"].clone(), !["queued", "active"].contains(&state));
        held["resources"]["launch"] = json!({"digest": launch.digest(), "folder": "/f"});
        (held["reason"], held["released_at"], held["exit_code"]) = (json!(state), json!(at(1)), json!(0));
        let state = json!({if is_released { "released" } else { state }: held});
        job["submitted"] = json!([launch.digest(), 0]);
        self.add(name, is_released, json!({"serial": 1, "request": request, "job": job, "state": state}));
        let row = [name, &format::launch_to_json(launch).unwrap()];
        self.connection.execute("REPLACE INTO launches VALUES (?1, ?2)", row).unwrap();
    }
}

fn member_launch(index: u32, output: &str) -> Launch {
    let env = [("GPUFENCE_ARRAY_INDEX".into(), index.to_string()), ("A".into(), "b".into())].into();
    Launch { env, workdir: Some("/w".into()), output: Some(output.into()), ..Launch::new(vec!["true".into()], "") }
}

#[test]
fn members_become_one_array_and_retries_its_attempts() {
    let old = Earlier::new(2);
    let request = json!({"gpu_count": 1, "array": {"id": "sweep"}});
    let members = [
        ("sweep-1", 1, "exited", json!({})),
        ("sweep-2", 2, "preempted", json!({"retry": "sweep-2-r00000001"})),
        ("sweep-2-r00000001", 2, "preempted", json!({"retry_of": "sweep-2", "retry": "sweep-2-r00000002"})),
        ("sweep-2-r00000002", 2, "active", json!({"retry_of": "sweep-2-r00000001"})),
        ("sweep-3-r00000003", 3, "queued", json!({"retry_of": "sweep-3"})),
        ("sweep-7", 7, "queued", json!({})),
    ];
    for (name, index, state, job) in members.clone() {
        old.add_job(name, state, request.clone(), job, &member_launch(index, &format!("v7/{index}.log")));
    }
    let odd = member_launch(5, "elsewhere");
    old.add_job("sweep-5", "queued", request.clone(), json!({}), &odd);
    old.add_job("sweep-9", "queued", json!({"gpu_count": 2, "array": {"id": "sweep"}}), json!({}), &odd);
    let waits = json!({"waits_for": ["sweep-2-r00000002", "sweep-7"]});
    old.add_job("then", "queued", json!({"gpu_count": 1, "after": ["sweep-2", "sweep-7"]}), waits, &odd);
    old.add_job("late", "active", json!({"gpu_count": 1}), json!({}), &odd);

    let (store, contents) = open(old.dir.path());
    assert_eq!(contents.damaged_rows, None);
    let job = |name: &str| contents.jobs.iter().find(|job| job.id().as_str() == name).unwrap();
    let record = |name: &str| contents.records.iter().find(|record| record.id.as_str() == name).unwrap();
    let sweep = job("sweep");
    assert_eq!((sweep.all_indexes(), &sweep.outcomes), (&[1, 2, 3, 5, 7][..], &[(Outcome::Succeeded, 1)].into()));
    assert_eq!(sweep.members[&2].attempts, ["sweep-2", "sweep-2-r00000001", "sweep-2-r00000002"].map(id));
    let running = record("sweep-2-r00000002");
    assert_eq!((running.first_id(), running.number()), (id("sweep-2"), sweep.member_number(2)));
    assert_eq!((running.attempt.as_ref().unwrap().earlier, running.public_phase()), (2, Phase::Active));
    assert!(record("late").awaits_launch() && !job("sweep-9").is_array());
    assert_eq!(job("then").waits_for, ["sweep-2", "sweep-7"].map(id));

    let checked = |launch: Launch| Some(Launch { paths_checked: true, ..launch });
    for (name, index, ..) in &members[3..] {
        assert_eq!(record(name).submitted().unwrap().id, id("sweep"));
        let launch = store.launch_of(record(name)).unwrap().map(|launch| record(name).expand_patterns(launch, "", ""));
        assert_eq!(launch, checked(member_launch(*index, &format!("v7/{index}.log"))));
    }
    assert_eq!(store.launch_of(record("sweep-5")).unwrap(), checked(odd));
    let released = reader(old.dir.path()).records(None, Some, 99).unwrap();
    let serials = contents.records.iter().chain(&released).map(|record| record.serial).chain([sweep.number()]);
    assert_eq!(BTreeSet::from_iter(serials).len(), 11);
}

#[test]
fn the_queue_keeps_its_order_although_the_clock_was_set_back() {
    let old = Earlier::new(1);
    for (name, serial, second) in [("b", 8, 1), ("a", 7, 2), ("c", 9, 3)] {
        old.add(name, false, json!({"phase": "queued", "serial": serial, "created_at": at(second)}));
    }
    let mut records = open(old.dir.path()).1.records;
    records.sort_by_key(|record| record.serial);
    assert_eq!(Vec::from_iter(records.into_iter().map(|record| record.id)), ["a", "b", "c"].map(id));
}

#[test]
fn a_silent_name_service_puts_the_migration_off_and_an_unknown_name_is_asked_for_again() {
    let old = Earlier::new(1);
    old.add("adas", false, json!({"owner": "user:ada"}));
    let released = json!({"owner": "user:bob", "phase": "released", "released_at": at(1), "release_reason": "exited"});
    old.add("bobs", true, released);
    let error = Store::open(old.dir.path(), &FakeHost(None), u64::MAX).err().unwrap();
    assert!(error.to_string().contains("name service"), "{error}");
    assert_eq!(old.connection.pragma_query_value(None, "user_version", |row| row.get(0)), Ok(1));
    assert!(Archive::new(old.dir.path()).open().is_err());

    let owners = |host: FakeHost| {
        let (_, contents) = Store::open(old.dir.path(), &host, u64::MAX).unwrap();
        let bobs = reader(old.dir.path()).record(&id("bobs")).unwrap().unwrap();
        ([contents.records[0].owner.clone(), bobs.owner].map(Option::unwrap), contents.past_use)
    };
    let user = |uid: u32, name: &str| Owner::user(uid, name, Vec::new());
    let without_bob = ([user(7, "ada"), user(earlier::UNKNOWN_UID, "bob")], Vec::new());
    assert_eq!(owners(FakeHost(Some(&[("ada", 7)]))), without_bob);
    old.connection.execute("INSERT INTO past_use VALUES ('user:bob', 5.0, 0)", []).unwrap();
    assert_eq!(owners(FakeHost(None)), without_bob);
    let (found, past_use) = owners(FakeHost(Some(&[("ada", 9), ("bob", 8)])));
    assert_eq!(found, [user(7, "ada"), user(8, "bob")]);
    assert_eq!((&past_use[0].0, past_use[0].1.gpu_seconds), (&OwnerKey::Uid(8), 5.0));
}

#[test]
fn the_first_releases_usage_and_pulse_still_count() {
    let old = Earlier::new(1);
    let rows = "INSERT INTO holds VALUES (60000000, 'old', 0, 'user:a', 2.0);
        INSERT INTO hours VALUES (0, '', 0.5), (0, 'user:a', 0.25); REPLACE INTO pulse VALUES (1, 9000000)";
    old.connection.execute_batch(rows).unwrap();
    assert_eq!(open(old.dir.path()).1.checkpoint.unwrap().at.wall, at(9));
    let mut sums = UsageSums::new();
    let add =
        |interval: crate::model::Interval| interval.add_to(&mut sums, &UsageBy::Owner.into(), 0, HOUR_MICROSECONDS);
    reader(old.dir.path()).intervals(0, HOUR_MICROSECONDS, add).unwrap();
    let sums = Vec::from_iter(sums.into_iter().map(|(owner, sum)| (owner.key, sum.gpu_seconds, sum.jobs)));
    assert_eq!(sums, [(None, 1800.0, 1), (Some("user:a".into()), 1020.0, 2)]);
}

#[test]
fn a_damaged_row_of_an_earlier_format_costs_only_itself() {
    let old = Earlier::new(2);
    old.add("sound", false, json!({}));
    old.add("damaged", false, json!({"state": "sideways"}));
    let (store, contents) = open(old.dir.path());
    assert_eq!((contents.records.len(), count(&store, "damaged_rows")), (1, 1));
    assert!(contents.damaged_rows.unwrap().contains("damaged: "));
}

#[test]
fn the_history_has_what_earlier_releases_stored() {
    let (now, minute) = (Timestamp::now().as_microsecond(), HOUR_MICROSECONDS / 60);
    let (began, ended) = (now - 50 * minute, now - 20 * minute);

    let first = Earlier::new(1);
    let (grant, granted_at) = (&first.sample["gpus"][0], json!({"wall": at(1), "uptime": {"secs": 1, "nanos": 0}}));
    let gpu = grant["id"].as_str().unwrap();
    let released = json!({
        "phase": "released", "release_reason": "exited", "gpus": [grant], "granted_at": granted_at, "released_at": at(2),
    });
    first.add("kept", true, released);
    for (id, gpus) in [("kept", 1.0), ("pruned", 2.0)] {
        let insert = "INSERT INTO holds (ended, id, began, owner, gpus) VALUES (?1, ?2, ?3, 'user:ada', ?4)";
        first.connection.execute(insert, (ended, id, began, gpus)).unwrap();
    }
    let second = Earlier::new(2);
    // The last release with format 2 had these tables, and the fixture is older.
    let tables = "CREATE TABLE usage (ended INTEGER, id TEXT, began INTEGER, hold TEXT, PRIMARY KEY (ended, id));
        CREATE TABLE usage_by_hour (began INTEGER, kind TEXT, hold TEXT, PRIMARY KEY (began, kind));
        DELETE FROM hours";
    second.connection.execute_batch(tables).unwrap();
    let hold =
        json!({"starts": 1, "owner": "user:ada", "groups": [], "labels": {}, "gpus": [["a", 0.5, [null, null]]]});
    second
        .connection
        .execute("INSERT INTO usage VALUES (?1, 'job', ?2, ?3)", (ended, began, hold.to_string()))
        .unwrap();
    let hour = now - now % HOUR_MICROSECONDS - 3 * HOUR_MICROSECONDS;
    second.connection.execute("INSERT INTO usage_by_hour VALUES (?1, 'kind', ?2)", (hour, hold.to_string())).unwrap();

    // Opening them again must not count anything twice.
    for _ in 0..2 {
        let _stores = [open(first.dir.path()), open(second.dir.path())];
        let minutes = |old: &Earlier, seconds| history::minutes(old.dir.path(), seconds, now, &[]);
        assert_eq!(minutes(&first, 3600), [" user:ada 60".to_owned(), format!("{gpu} user:ada 30")]);
        assert_eq!(minutes(&second, 3600), ["a user:ada 15"]);
        assert_eq!(minutes(&second, 86_400), ["a user:ada 30", "a user:ada 15"]);
    }
}
