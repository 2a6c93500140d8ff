use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use serde_json::{Value, json};

use super::*;
use crate::model::Owner;
use crate::testing::{read_json, stored_formats};

pub(crate) fn format_of(fixture: &Path) -> u8 {
    fixture.file_name().unwrap().to_str().unwrap().parse().unwrap()
}

/// A record in the shape that a format gave it, to compare with what that format stored.
pub(crate) fn as_stored(format: u8, record: &Record) -> Value {
    let mut stored: Value = serde_json::from_str(&record_to_json(record).unwrap()).unwrap();
    if format > 1 {
        return stored;
    }
    let (phase, state) = stored["state"].as_object().unwrap().clone().into_iter().next().unwrap();
    let resources = &state["resources"];
    let flat = json!({
        "phase": phase,
        "owner": record.owner.as_ref().map(ToString::to_string),
        "gpus": resources["gpus"].as_array().cloned().unwrap_or_default(),
        "cgroup": resources["cgroup"],
        "had_processes": resources["had_processes"] == true,
        "launch": resources["launch"],
        // It meant something only until the grant.
        "waited": phase == "queued" || state["was_queued"] == true,
        "kill": record.kill_at().map(|at| json!({"at": at})),
        "exit_code": state["exit_code"],
        "granted_at": state["granted_at"],
        "released_at": state["released_at"],
        "release_reason": state["reason"],
    });
    stored.as_object_mut().unwrap().extend(flat.as_object().unwrap().clone());
    stored
}

/// An active record of format 1, with these fields changed.
fn from_format_1(changes: Value) -> Result<Record> {
    let fixture = stored_formats().into_iter().find(|fixture| format_of(fixture) == 1).unwrap();
    let mut stored = read_json(&fixture.join("labels.json"))["record"].take();
    stored.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    record_from_json(1, stored.to_string().as_bytes())
}

#[test]
fn an_owner_of_format_1_has_a_uid_only_where_its_name_tells_it() {
    for (owner, uid) in [("user:root", Some(0)), ("user:1234", Some(1234)), ("user:ada", None), ("client:7", None)] {
        let found = from_format_1(json!({"owner": owner})).unwrap().owner.unwrap();
        assert_eq!((found.to_string().as_str(), found.uid()), (owner, uid));
    }
}

#[test]
fn a_record_of_format_1_that_lacks_what_its_phase_needs_is_refused() {
    for (changes, cause) in [
        (json!({"cgroup": null}), "has no cgroup"),
        (json!({"granted_at": null}), "has no time of grant"),
        (json!({"phase": "releasing"}), "has no reason"),
        (json!({"phase": "released", "release_reason": "exited"}), "has no time of release"),
        (json!({"released_at": "2026-01-01T00:00:00Z"}), "live and released"),
    ] {
        let error = from_format_1(changes).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn a_path_that_is_not_utf_8_and_an_owners_uid_come_back_from_store_and_label() {
    let mut record = from_format_1(json!({})).unwrap();
    record.resources_mut().unwrap().cgroup.path.push(OsStr::from_bytes(b"caf\xe9"));
    record.owner = Some(Owner::user(1000, "ada", vec![1000, 27]));
    assert_eq!(record_from_json(FORMAT, record_to_json(&record).unwrap().as_bytes()).unwrap(), record);
    assert_eq!(record_from_cbor(FORMAT, &record_to_cbor(&record).unwrap()).unwrap(), record);
}
