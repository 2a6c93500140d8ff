//! Who gets a signal, so that a job can save its work.

use crate::lab::*;
use crate::support::*;

/// It saves on the signal in `$1`, and cannot once its worker has died. Both are the same program.
const TRAINER: &str = r#"#!/bin/sh
sh -c 'sleep 600 & while :; do wait; sleep 600 & done' & worker=$!
trap 'sleep 0.5; grep -q "^State:.[RS]" /proc/$worker/status && echo whole; exit' $1
touch ready-$GPUFENCE_JOB
while :; do sleep 0.1; done"#;

#[test]
fn a_trainer_saves_while_its_worker_and_its_tee_live_and_the_rest_end_with_it() {
    let Some(lab) = Lab::open(json!({"grace_seconds": 600})) else { return };
    lab.write_program("train", TRAINER);
    lab.alice(&["submit", "--id", "job", "--", "bash", "-c", "./train TERM | tee saved; echo after > saved"]);
    lab.awaits("ready-job");
    lab.alice(&["cancel", "job"]);
    assert_eq!((&lab.ended("job")["outcome"], lab.lines("saved")), (&json!("cancelled"), vec!["whole".to_owned()]));
}

#[test]
fn what_is_left_behind_during_the_grace_gets_sigterm_before_sigkill() {
    let Some(lab) = Lab::open(json!({})) else { return };
    lab.write_program("late", "#!/bin/sh\ntrap 'touch told; exit' TERM; sleep 600 & wait");
    lab.submit("job", "--grace 8s", "trap './late & exit' TERM; touch ready; while :; do sleep 0.05; done");
    lab.awaits("ready");
    lab.alice(&["cancel", "job"]);
    lab.ended("job");
    assert!(lab.home.join("told").exists());
}

#[test]
fn a_signal_goes_to_those_with_a_handler_or_to_whom_the_caller_says() {
    let Some(lab) = Lab::open(json!({})) else { return };
    let waits = |name: &str| {
        format!(r#"trap "echo {name} >> got-$GPUFENCE_JOB" USR1; trap "echo done >> got-$GPUFENCE_JOB; exit" WINCH"#)
    };
    lab.write_program(
        "inner",
        &format!("#!/bin/bash\n{}; touch ready-$GPUFENCE_JOB; while :; do sleep 0.05; done", waits("inner")),
    );
    for (to, expected) in [("command", vec!["outer"]), ("others", vec!["inner"]), ("handlers", vec!["inner", "outer"])]
    {
        lab.submit(to, "", &format!("{}; ./inner & while :; do sleep 0.05; done", waits("outer")));
        lab.awaits(&format!("ready-{to}"));
        lab.expect(200, "POST", &format!("/v1/jobs/{to}/signal"), json!({"signal": "usr1", "to": to}));
        eventually("the signal", || lab.lines(&format!("got-{to}")).len() >= expected.len());
        lab.alice(&["signal", to, "WINCH"]);
        assert_eq!(lab.ended(to)["outcome"], "succeeded");
        let mut got = lab.lines(&format!("got-{to}"));
        got.retain(|line| line != "done");
        got.sort();
        assert_eq!(got, expected);
    }
    assert!(lab.refuses(&["signal", "command", "USR1"]).contains("is not running"));

    lab.submit("deaf", "--array 0-1", "echo >> ready; exec sleep 600");
    eventually("both members", || lab.lines("ready").len() == 2);
    assert!(lab.types(BOB, &["signal", "deaf", "KILL"]).2.contains("not the owner"));
    lab.alice(&["signal", "deaf", "KILL"]);
    assert_eq!(
        (&lab.ended("deaf")["array"]["outcomes"], &lab.job("deaf")["exit_code"]),
        (&json!({"failed": 2}), &json!(137))
    );
}

#[test]
fn a_job_that_exits_on_its_owners_sigterm_keeps_its_own_outcome_and_runs_once() {
    let Some(lab) = Lab::open(json!({})) else { return };
    lab.submit("job", "--requeue", "trap 'exit 0' TERM; echo >> ready; while :; do sleep 0.05; done");
    lab.awaits("ready");
    lab.alice(&["signal", "--all", "job", "TERM"]);
    assert_eq!((&lab.ended("job")["outcome"], lab.lines("ready").len()), (&json!("succeeded"), 1));
}

#[test]
fn a_job_has_its_own_grace_at_a_cancel_and_at_its_time_limit() {
    let Some(lab) = Lab::open(json!({"grace_seconds": 600})) else { return };
    lab.submit("cancelled", "--grace 1s", IGNORES_SIGTERM);
    lab.awaits("ready");
    lab.submit("late", "--grace 1s --time 2s", IGNORES_SIGTERM);
    lab.alice(&["cancel", "cancelled"]);
    assert_eq!(
        [lab.ended("cancelled")["outcome"].clone(), lab.ended("late")["outcome"].clone()],
        ["cancelled", "timed_out"]
    );
}

#[test]
fn a_job_that_ends_with_its_command_has_that_outcome_whatever_is_left() {
    let Some(lab) = Lab::open(json!({})) else { return };
    let script = "(trap '' TERM; setsid sh -c 'sleep 600 & sleep 600') & touch ready; until [ -e go ]; do sleep 0.05; done; echo last";
    let launch = json!({"command": ["sh", "-c", script], "workdir": lab.home});
    lab.expect(201, "PUT", "/v1/jobs/job", json!({"gpu_count": 1, "launch": launch, "ends_with_command": true}));
    lab.awaits("ready");
    lab.expect(200, "POST", "/v1/allocations/job/processes", json!({"pid": lab.sleeper()}));
    write(lab.home.join("go"), "");
    assert_eq!(lab.ended("job")["outcome"], "succeeded");
    assert_eq!([lab.does(ROOT, &["logs", "job"]), lab.does(ROOT, &["logs", "--stderr", "job"])], ["last\n", ""]);
}
