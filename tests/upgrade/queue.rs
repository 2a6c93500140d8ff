//! An upgrade while arrays wait, run and depend on each other. The release of format 1 had no batch queue.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::lab::{Lab, ids};
use crate::support::*;

on_both_versions!(
    arrays_and_their_dependents_go_on_and_each_member_runs_once,
    labels_that_are_ahead_of_the_old_store_keep_their_places_in_their_arrays,
    members_that_end_while_the_store_cannot_be_migrated_count_for_their_array,
    without_the_store_the_running_members_run_to_their_end,
    the_old_logs_count_against_their_user_and_go_first,
);

/// Notes the run, waits for the file `go`, and prints a variable of the submitter's.
const WORK: &str = r#"echo "$0$GPUFENCE_ARRAY_INDEX" >> runs; until [ -e go ]; do sleep 0.05; done; echo "$COLOUR""#;

/// With the path of its binary.
fn start_old_agent(mut host: Host) -> Option<(Lab, PathBuf)> {
    let old = host.dir.join("old-gpufence");
    assert!(Command::new("cp").arg(crate::binary_of(crate::FORMAT_2)?).arg(&old).status().unwrap().success());
    host.set(json!({"launch": {"enabled": true}}));
    let mut lab = Lab::stopped(host);
    let serve = lab.with_own_users(&old);
    lab.start_with(serve);
    Some((lab, old))
}

/// Leaves the old agent killed, with `sweep-0`, `sweep-1` and `bad` running.
fn busy_queue(host: Host) -> Option<Lab> {
    let (mut lab, old) = start_old_agent(host)?;
    submit(&lab, &old, "done", "--array 1-3", "[ $GPUFENCE_ARRAY_INDEX != 2 ]");
    ["done-1", "done-2", "done-3"].iter().for_each(|id| drop(lab.becomes(id, "released")));
    submit(&lab, &old, "sweep", "-g 0 --array 0-4%2 --output sweep.%a.log", WORK);
    submit(&lab, &old, "then", "-g 0 --array 1-2 --after sweep --output %j.log", WORK);
    submit(&lab, &old, "last", "--after then", WORK);
    submit(&lab, &old, "bad", "-g 0", &format!("{WORK}; exit 3"));
    submit(&lab, &old, "doomed", "--array 1-2 --after bad", WORK);
    submit(&lab, &old, "meek", "--gpu 7 --preemptible --requeue", WORK);
    submit(&lab, &old, "follows", "--after meek", WORK);
    eventually("four jobs to run", || lab.lines("runs").len() == 4);
    lab.expect(202, "PUT", "/v1/allocations/urgent", json!({"gpu_ids": ["7"], "queue": true}));
    lab.becomes("urgent", "active");
    lab.crash();
    Some(lab)
}

/// As alice, with the old release's command.
fn submit(lab: &Lab, old: &Path, id: &str, flags: &str, script: &str) {
    let mut command = Command::new(old);
    command.env_clear().env("PATH", "/usr/bin:/bin").env("GPUFENCE_AGENT", lab.dir.join("api.sock"));
    command.current_dir(&lab.home).uid(ALICE).gid(USERS_GROUP).args(["submit", "--id", id]);
    let done =
        command.args(flags.split(' ')).args(["--", "sh", "-c", script, id]).env("COLOUR", "teal").output().unwrap();
    assert!(done.status.success(), "{id}: {}", String::from_utf8_lossy(&done.stderr));
}

fn store(lab: &Lab) -> PathBuf {
    lab.dir.join("state/state.db")
}

fn sorted_runs(lab: &Lab) -> Vec<String> {
    let mut runs = lab.lines("runs");
    runs.sort();
    runs
}

fn assert_queue_is_as_it_was(lab: &Lab) {
    let all = lab.get("/v1/jobs");
    assert_eq!(
        BTreeSet::from_iter(ids(&all)),
        ["bad", "done", "doomed", "follows", "last", "meek", "sweep", "then", "urgent"].into()
    );
    let states =
        ["sweep-0", "sweep-1", "sweep-2", "then-1", "last", "bad", "meek"].map(|id| lab.job(id)["state"].take());
    assert_eq!(states, ["active", "active", "queued", "queued", "queued", "active", "queued"]);
    let outcomes = ["done", "done-1", "done-2"].map(|id| lab.job(id)["outcome"].take());
    assert_eq!(outcomes, ["failed", "succeeded", "failed"]);
    assert_eq!(lab.job("meek")["attempts"][0]["outcome"], "preempted");
    for id in ids(&all).into_iter().chain(["sweep-0", "sweep-4", "done-2"]) {
        assert_eq!(lab.job(&lab.job(id)["number"].to_string())["id"], id);
    }
    assert_eq!(lab.warnings(), [""; 0]);
}

fn assert_all_ends_well(lab: &Lab) {
    write(lab.home.join("go"), "");
    lab.release("urgent");
    let outcomes =
        ["sweep", "then", "last", "meek", "follows", "bad", "doomed"].map(|id| lab.ended(id)["outcome"].take());
    assert_eq!(outcomes, ["succeeded", "succeeded", "succeeded", "succeeded", "succeeded", "failed", "not_started"]);
    let once = "bad follows last meek meek sweep0 sweep1 sweep2 sweep3 sweep4 then1 then2";
    assert_eq!(sorted_runs(lab).join(" "), once);
    let runs = lab.lines("runs");
    let last_run = |job: &str| runs.iter().rposition(|run| run.starts_with(job));
    let first_run = |job: &str| runs.iter().position(|run| run.starts_with(job));
    for (earlier, later) in [("sweep", "then"), ("then", "last"), ("meek", "follows")] {
        assert!(last_run(earlier) < first_run(later), "{runs:?}");
    }
    for log in ["sweep.0.log", "sweep.3.log", "then-1.log", "then-2.log"] {
        assert_eq!(lab.lines(log), ["teal"], "{log}");
    }
}

fn arrays_and_their_dependents_go_on_and_each_member_runs_once(host: Host) {
    let Some(mut lab) = busy_queue(host) else { return };
    // The second start reads what the first has written in the new format.
    for _ in 0..2 {
        lab.restart();
        assert_queue_is_as_it_was(&lab);
    }
    assert_all_ends_well(&lab);
}

fn labels_that_are_ahead_of_the_old_store_keep_their_places_in_their_arrays(host: Host) {
    let Some(mut lab) = busy_queue(host) else { return };
    let behind = "UPDATE allocations SET record = json_set(record, '$.edition', 1)";
    rusqlite::Connection::open(store(&lab)).unwrap().execute(behind, []).unwrap();
    lab.start();
    assert_queue_is_as_it_was(&lab);
    assert_all_ends_well(&lab);
}

/// Another writer's lock fails the migration as a full disk would.
fn members_that_end_while_the_store_cannot_be_migrated_count_for_their_array(host: Host) {
    let Some(mut lab) = busy_queue(host) else { return };
    let writer = rusqlite::Connection::open(store(&lab)).unwrap();
    writer.execute_batch("BEGIN IMMEDIATE").unwrap();
    lab.start();
    assert!(lab.warnings().contains(&"store_unavailable".into()));
    assert_eq!(lab.allocation("sweep-0")["state"], "active");
    lab.refused("store_unavailable", "PUT", "/v1/allocations/new", json!({"gpu_count": 1}));
    write(lab.home.join("go"), "");
    ["sweep-0", "sweep-1", "bad"].iter().for_each(|id| drop(lab.becomes(id, "released")));
    writer.execute_batch("ROLLBACK").unwrap();
    eventually("the migration", || lab.call("GET", "/v1/jobs/sweep", Value::Null).0 == 200);
    assert_all_ends_well(&lab);
}

fn without_the_store_the_running_members_run_to_their_end(host: Host) {
    let Some(mut lab) = busy_queue(host) else { return };
    ["db", "db-wal", "db-shm"].iter().for_each(|end| fs::remove_file(store(&lab).with_extension(end)).unwrap());
    lab.start();
    let running = ["sweep-0", "sweep-1", "bad"];
    assert_eq!(running.map(|id| lab.job(id)["state"].take()), ["active"; 3]);
    assert_eq!(BTreeSet::from(running.map(|id| lab.job(id)["number"].as_u64().unwrap())).len(), 3);
    write(lab.home.join("go"), "");
    assert_eq!(running.map(|id| lab.ended(id)["outcome"].take()), ["succeeded", "succeeded", "failed"]);
    assert_eq!(sorted_runs(&lab), ["bad", "meek", "sweep0", "sweep1"]);
}

fn the_old_logs_count_against_their_user_and_go_first(host: Host) {
    let Some((mut lab, old)) = start_old_agent(host) else { return };
    const PRINTS: &str = "yes | head -c 3M";
    for id in ["oldest", "older"] {
        submit(&lab, &old, id, "-g 0", PRINTS);
        lab.becomes(id, "released");
    }
    submit(&lab, &old, "running", "-g 0", &format!("{WORK}; {PRINTS}"));
    lab.awaits("runs");
    lab.set(json!({"launch": {"max_user_mib": 11}}));
    lab.restart();
    write(lab.home.join("go"), "");
    eventually("the logs to be counted", || lab.dir.join("state/launched/.budgets/all-counted").exists());
    let has_log = |id: &str| lab.types(ALICE, &["logs", id]).1.len() >= 3 << 20;
    assert_eq!(["oldest", "older", "running"].map(has_log), [true; 3]);
    lab.submit("new", "", PRINTS);
    lab.ended("new");
    assert_eq!(["oldest", "older", "running", "new"].map(has_log), [false, true, true, true]);
}
