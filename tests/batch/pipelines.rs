//! When a job may start: holds, times to begin, the kinds of dependency, and changes to those that wait.

use crate::lab::*;
use crate::support::*;

#[test]
fn a_held_job_holds_up_nobody_and_waits_through_a_crash() {
    let Some(mut lab) = Lab::open(json!({})) else { return };
    lab.submit("held", "--hold -g 8", "true");
    lab.submit("array", "--hold --array 0-9989", "true");
    lab.submit("later", "--begin 1h -g 8", "true");
    lab.restart();
    lab.submit("free", "-g 8", "true");
    assert_eq!(lab.ended("free")["outcome"], "succeeded");
    let reasons = ["held", "array", "array-77", "later"].map(|id| lab.job(id)["waiting"]["reason"].clone());
    assert_eq!(reasons, ["held", "held", "held", "begin"]);
    assert!(lab.refuses(&["release", "held"]).contains("gpufence unhold held"));
    assert!(lab.types(BOB, &["unhold", "held"]).2.contains("not the owner"));

    lab.alice(&["unhold", "held", "array-77"]);
    lab.alice(&["update", "later", "--begin", "1s"]);
    for id in ["held", "array-77", "later"] {
        assert_eq!(lab.ended(id)["outcome"], "succeeded");
    }
    assert_eq!(lab.job("array")["array"]["states"], json!({"queued": 9989, "released": 1}));
}

#[test]
fn an_update_of_an_array_reaches_members_that_run_and_those_to_come_within_the_callers_rights() {
    let Some(lab) = Lab::open(json!({"users": {"max_seconds": 7200}})) else { return };
    let submit = || lab.submit("sweep", "--array 0-99%1 --time 1h", "echo >> ready; exec sleep 600");
    submit();
    lab.awaits("ready");
    lab.alice(&["update", "sweep", "--max-running", "3", "--time", "0:30:00", "--priority", "-5"]);
    eventually("three members", || lab.lines("ready").len() == 3);
    for id in ["sweep", "sweep-0", "sweep-99"] {
        assert_eq!((&lab.job(id)["time_limit_seconds"], &lab.job(id)["priority"]), (&json!(1800), &json!(-5)), "{id}");
    }
    assert_eq!(submit().lines().count(), 100);
    assert!(lab.refuses(&["update", "sweep", "--time", "3h"]).contains("users.max_seconds"));
    assert!(lab.refuses(&["update", "sweep", "--priority", "0"]).contains("only an administrator"));
    assert!(lab.refuses(&["update", "sweep-5", "--max-running", "1"]).contains("only a whole array"));
    assert!(lab.refuses(&["hold", "sweep-0"]).contains("has started"));

    lab.alice(&["hold", "sweep"]);
    lab.alice(&["cancel", "sweep-0"]);
    lab.ended("sweep-0");
    assert_eq!((&lab.job("sweep")["waiting"]["reason"], lab.lines("ready").len()), (&json!("held"), 3));
}

#[test]
fn each_kind_of_dependency_asks_its_own_outcome() {
    let Some(lab) = Lab::open(json!({})) else { return };
    lab.submit("good", "--hold", "true");
    lab.submit("bad", "--hold", "false");
    let cases = [
        ("--after-any good", "succeeded"),
        ("--after-any bad", "succeeded"),
        ("--after-failed good", "not_started"),
        ("--after-failed bad", "succeeded"),
        ("--after good --after-failed bad", "succeeded"),
        ("--after bad --after-any bad", "not_started"),
    ];
    for round in ["before", "after"] {
        for (place, (flags, _)) in cases.iter().enumerate() {
            lab.submit(&format!("{round}{place}"), flags, "true");
        }
        if round == "before" {
            lab.alice(&["unhold", "good", "bad"]);
        }
        for (place, (flags, outcome)) in cases.iter().enumerate() {
            assert_eq!(lab.ended(&format!("{round}{place}"))["outcome"], *outcome, "{round}: {flags}");
        }
    }
}

#[test]
fn each_member_starts_when_its_own_has_succeeded_in_whatever_order() {
    let Some(mut lab) = Lab::open(json!({})) else { return };
    lab.submit("train", "--array 0-5 --hold", "[ $GPUFENCE_ARRAY_INDEX != 4 ]");
    lab.submit("eval", "--array 0-5 --after-each train", "true");
    for (index, outcome) in [(5, "succeeded"), (4, "not_started"), (2, "succeeded")] {
        lab.alice(&["unhold", &format!("train-{index}")]);
        assert_eq!(lab.ended(&format!("eval-{index}"))["outcome"], outcome);
        assert_eq!(lab.job("eval-0")["waiting"]["reason"], "dependency");
        lab.restart();
    }
    lab.alice(&["unhold", "train"]);
    lab.ended("train");
    lab.submit("late", "--array 0-5 --after-each train", "true");
    for id in ["eval", "late"] {
        assert_eq!(lab.ended(id)["array"]["outcomes"], json!({"succeeded": 5, "not_started": 1}));
    }
    assert!(lab.alice(&["show", "late-4"]).contains("train-4, which has not succeeded"));
}

#[test]
fn a_job_can_submit_a_job_with_nothing_of_its_own_place_and_cannot_run_one() {
    let Some(lab) = Lab::open(json!({})) else { return };
    let program = lab.public_binary().display().to_string();
    let report = "echo ${GPUFENCE_ARRAY_INDEX-none} $OMP_NUM_THREADS $CUDA_VISIBLE_DEVICES";
    let script =
        format!("{report}; {program} submit --id next -g 2 --cpus 2 -- sh -c '{report}' && ! {program} run true");
    lab.submit("first", "--array 7 --cpus 1", &script);
    assert_eq!(
        (&lab.ended("first")["outcome"], &lab.ended("next")["outcome"]),
        (&json!("succeeded"), &json!("succeeded"))
    );
    assert_eq!([lab.alice(&["logs", "first-7"]), lab.alice(&["logs", "next"])], ["7 1 0\nnext\n", "none 2 0,1\n"]);
    assert!(lab.alice(&["logs", "--stderr", "first-7"]).contains("cannot ask for more GPUs"));
}

#[test]
fn a_job_submits_to_its_own_agent_however_that_was_named() {
    let Some(lab) = Lab::open(json!({})) else { return };
    let script = format!("cd / && {} submit --id next -- true", lab.public_binary().display());
    let mut submit = lab.command_of(ALICE, &["--agent", "../api.sock", "submit", "--id", "first", "sh", "-c", &script]);
    assert!(submit.env_remove("GPUFENCE_AGENT").output().unwrap().status.success());
    for id in ["first", "next"] {
        assert_eq!(lab.ended(id)["outcome"], "succeeded", "{id}");
    }
}

#[test]
fn a_job_keeps_its_temporary_folder_when_the_job_that_has_submitted_it_ends() {
    let Some(lab) = Lab::open(json!({})) else { return };
    let program = lab.public_binary().display().to_string();
    let next = "echo kept > $TMPDIR/file; touch ready; until test -e go; do sleep 0.05; done; cat $TMPDIR/file";
    let first = format!("{program} submit --id next -- sh -c '{next}'; until test -e ready; do sleep 0.05; done");
    let mut submit = lab.command_of(ALICE, &["submit", "--id", "first", "--", "sh", "-c", &first]);
    assert!(submit.env("TMPDIR", lab.home.join("gone")).output().unwrap().status.success());
    lab.ended("first");
    std::fs::write(lab.home.join("go"), "").unwrap();
    lab.ended("next");
    assert_eq!(lab.alice(&["logs", "next"]), "kept\n");
}

#[test]
fn a_jobs_own_commands_wait_for_an_agent_that_is_down() {
    let Some(mut lab) = Lab::open(json!({})) else { return };
    let program = lab.public_binary().display().to_string();
    lab.submit("earlier", "", "true");
    lab.submit("again", "", "echo >> runs");
    lab.ended("again");
    let commands = ["submit --id next -- true", "wait earlier", "requeue again"];
    for (place, command) in commands.iter().enumerate() {
        let script = format!("touch ready{place}; until test -e go; do sleep 0.05; done; {program} {command} 2>>said");
        lab.submit(&format!("caller{place}"), "", &script);
        lab.awaits(&format!("ready{place}"));
    }
    lab.crash();
    std::fs::write(lab.home.join("go"), "").unwrap();
    eventually("each to have met no agent", || lab.lines("said").len() >= commands.len());
    assert!(lab.lines("said").iter().all(|line| line.contains("waiting for the agent")), "{:?}", lab.lines("said"));

    lab.start();
    for id in ["caller0", "caller1", "caller2", "next", "again"] {
        assert_eq!(lab.ended(id)["outcome"], "succeeded", "{id}");
    }
    assert_eq!(lab.lines("runs").len(), 2);
}

#[test]
fn a_job_that_cannot_see_the_agents_folder_does_not_wait_for_it() {
    let Some(lab) = Lab::open(json!({})) else { return };
    lab.submit("boxed", "", &format!("{} --agent /nowhere/api.sock submit -- true", lab.public_binary().display()));
    assert_eq!(lab.ended("boxed")["outcome"], "failed");
}

#[test]
fn a_job_with_little_memory_can_submit_one_with_more() {
    let Some(mut host) = Host::real(Mode::V1) else { return };
    let Some(_) = host.add_hierarchy("memory") else { return };
    let lab = Lab::on(host);
    let large = "submit --id large --memory 400m -- dd if=/dev/zero of=/dev/null bs=200M count=1";
    lab.submit("small", "--memory 128m", &format!("{} {large}", lab.public_binary().display()));
    assert_eq!(
        (&lab.ended("small")["outcome"], &lab.ended("large")["outcome"]),
        (&json!("succeeded"), &json!("succeeded"))
    );
}

#[test]
fn bad_terms_are_refused_with_the_cause_and_queue_nothing() {
    let Some(lab) = Lab::open(json!({})) else { return };
    lab.submit("array", "--array 0-3 --hold", "true");
    for (flags, cause) in [
        ("--time 1m --signal USR1@2m", "before its time limit, which is only 1m"),
        ("--signal NOPE@1m", "no signal"),
        ("--signal KILL@1m", "no program can handle"),
        ("--grace 301s", "users.max_grace_seconds allows at most 5m"),
        ("--continue 2", "has none"),
        ("--retry 1001", "1000 times at most"),
        ("--id loop --after loop", "cycle"),
        ("--id loop --array 0-1 --after-any loop-1", "cycle"),
        ("--array 0-4 --after-each array", "same indexes"),
        ("--after-each array", "both have to be arrays"),
        ("--output out-%q", "\"%q\""),
        ("--error missing/%j", "missing"),
        ("--mail=-oQ/tmp", "no mail address"),
        ("--begin soon", "write a date"),
    ] {
        let said = lab.refuses(&[&["submit"], &Vec::from_iter(flags.split(' '))[..], &["--", "true"]].concat());
        assert!(said.contains(cause), "{flags}: {said}");
    }
    let launch = json!({"command": ["true"], "error": "%z"});
    assert!(
        lab.refused("invalid_request", "PUT", "/v1/jobs/a", json!({"gpu_count": 0, "launch": launch})).contains("%z")
    );
    let own = json!({"gpu_count": 0, "launch": {"command": ["true"]}, "after_any": ["a"]});
    assert!(lab.refused("invalid_request", "PUT", "/v1/jobs/a", own).contains("cycle"));
    assert_eq!(ids(&lab.get("/v1/jobs")), ["array"]);
}
