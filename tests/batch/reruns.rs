//! Further attempts of a job: `--continue`, `--retry`, `--requeue` and the command `requeue`.

use jiff::Timestamp;

use crate::lab::*;
use crate::support::*;

fn outcomes(job: &Value) -> Vec<&str> {
    job["attempts"].as_array().unwrap().iter().map(|attempt| attempt["outcome"].as_str().unwrap_or("")).collect()
}

#[test]
fn a_job_that_saves_and_exits_at_its_warning_is_continued_and_its_dependent_waits_for_the_last_piece() {
    let Some(lab) = Lab::open(json!({})) else { return };
    let script = r#"trap "echo saved $GPUFENCE_ATTEMPT; exit 0" USR1; [ $GPUFENCE_ATTEMPT = 1 ] && exit; sleep 600 & trap "kill $!" EXIT; wait"#;
    lab.submit("train", "--time 10m --signal USR1@598s --continue 3", script);
    lab.submit("short", "--time 10m --signal USR1@598s --continue 1", &script.replace("= 1", "= 9"));
    lab.submit("plain", "--time 10m --signal USR1@598s", script);
    lab.submit("eval", "--after train", "true");
    assert_eq!(lab.ended("eval")["outcome"], "succeeded");
    assert_eq!(outcomes(&lab.job("train")), ["timed_out", "succeeded"]);
    assert!(lab.alice(&["show", "train"]).contains("after the signal that warned of its time limit"));
    assert_eq!(outcomes(&lab.ended("short")), ["timed_out", "timed_out"]);
    assert_eq!(lab.alice(&["logs", "short"]), "saved 0\nsaved 1\n");
    assert_eq!(lab.alice(&["logs", "--last", "short"]), "saved 1\n");
    assert_eq!(outcomes(&lab.ended("plain")), ["succeeded"]);
}

#[test]
fn retries_are_counted_and_ever_further_apart_also_across_a_crash() {
    let Some(mut lab) = Lab::open(json!({})) else { return };
    lab.submit("flaky", "--retry 2", "echo $GPUFENCE_JOB $GPUFENCE_JOB_NUMBER $GPUFENCE_ATTEMPT >> ran; exit 3");
    eventually("a second attempt", || lab.lines("ran").len() >= 2);
    lab.restart();
    let job = lab.ended("flaky");
    assert_eq!(lab.lines("ran"), [0, 1, 2].map(|attempt| format!("flaky {} {attempt}", job["number"])));
    assert_eq!((outcomes(&job), &job["exit_code"]), (vec!["failed"; 3], &json!(3)));
    let start = |place: usize| job["attempts"][place]["granted_at"].as_str().unwrap().parse::<Timestamp>().unwrap();
    assert!(
        start(1).duration_since(start(0)).as_millis() >= 990 && start(2).duration_since(start(1)).as_millis() >= 1990
    );
}

#[test]
fn a_cancel_is_final() {
    let Some(lab) = Lab::open(json!({})) else { return };
    lab.submit(
        "job",
        "--retry 5 --requeue --time 1h --continue 5",
        r#"trap "exit 1" TERM; touch ready; sleep 600 & wait"#,
    );
    lab.awaits("ready");
    lab.alice(&["cancel", "job"]);
    assert_eq!(outcomes(&lab.ended("job")), ["cancelled"]);
    assert!(lab.refuses(&["requeue", "job"]).contains("was cancelled, which is final"));
}

#[test]
fn a_running_job_is_requeued_under_its_number_and_only_by_its_owner() {
    let Some(lab) = Lab::open(json!({})) else { return };
    lab.submit("job", "", &format!("[ $GPUFENCE_ATTEMPT = 1 ] && exit; {SAVES_ON_SIGTERM}"));
    lab.awaits("ready");
    let number = lab.job("job")["number"].to_string();
    assert!(lab.types(BOB, &["requeue", "job"]).2.contains("not the owner"));
    lab.alice(&["requeue", "--hold", &number]);
    eventually("the next attempt to be held", || lab.job("job")["waiting"]["reason"] == "held");
    assert_eq!(lab.alice(&["requeue", "job"]), "job waits already\n");
    lab.alice(&["unhold", "job"]);
    let job = lab.ended(&number);
    assert_eq!(
        (outcomes(&job), &job["attempts"][0]["release_reason"]),
        (vec!["interrupted", "succeeded"], &json!("requeued"))
    );
}

#[test]
fn a_drained_job_with_requeue_gets_its_signal_first_and_runs_again() {
    let Some(lab) = Lab::open(json!({})) else { return };
    let script = r#"[ $GPUFENCE_ATTEMPT = 1 ] && exit; trap "echo USR1 >> got" USR1; trap "echo TERM >> got; exit" TERM
        touch ready; while :; do sleep 600 & wait; done"#;
    lab.submit("job", "--requeue --signal USR1@1s", script);
    lab.awaits("ready");
    let gpu = lab.allocation("job")["gpus"][0]["index"].to_string();
    lab.does(ROOT, &["drain", &gpu, "--kill-after", "0s"]);
    assert_eq!(outcomes(&lab.ended("job")), ["interrupted", "succeeded"]);
    assert_eq!(lab.lines("got"), ["USR1", "TERM"]);
}

#[test]
fn what_never_started_because_of_a_failure_waits_again_with_it_also_after_a_restart() {
    let Some(mut lab) = Lab::open(json!({})) else { return };
    let script = "echo $GPUFENCE_JOB >> ran; [ $GPUFENCE_ARRAY_INDEX -lt 2 -o -e fixed ]";
    lab.submit("sweep", "--array 0-3%1", script);
    lab.submit("each", "--array 0-3 --after-each sweep", "echo $GPUFENCE_JOB >> ran");
    lab.submit("report", "--after each", "true");
    lab.submit_as(BOB, "bobs", "--after report", "true");
    lab.submit("other", "", "false");
    lab.submit("both", "--after sweep --after other", "true");
    for id in ["bobs", "both"] {
        assert_eq!(lab.ended(id)["outcome"], "not_started");
    }
    assert_eq!(lab.job("each")["array"]["outcomes"], json!({"succeeded": 2, "not_started": 2}));
    assert!(lab.refuses(&["requeue", "report"]).contains("Requeue that first"));
    lab.restart();

    write(lab.home.join("fixed"), "");
    lab.alice(&["requeue", "sweep", "--failed", "--hold"]);
    lab.restart();
    assert_eq!(lab.job("sweep")["array"]["states"], json!({"queued": 2, "released": 2}));
    assert_eq!(
        (&lab.job("sweep-3")["state"], &lab.job("bobs")["waiting"]["reason"]),
        (&json!("queued"), &json!("dependency"))
    );
    lab.alice(&["unhold", "sweep"]);
    assert_eq!(lab.ended("bobs")["outcome"], "succeeded");
    let mut ran = lab.lines("ran");
    ran.sort();
    let expected = "each-0 each-1 each-2 each-3 sweep-0 sweep-1 sweep-2 sweep-2 sweep-3 sweep-3";
    assert_eq!(ran.join(" "), expected);
    assert_eq!(lab.job("sweep")["array"]["outcomes"], json!({"succeeded": 4}));
    assert_eq!(lab.job("both")["outcome"], "not_started");
    assert!(lab.alice(&["requeue", "sweep", "--failed"]).contains("nothing that has failed"));
}

#[test]
fn logs_passes_over_an_attempt_that_never_started() {
    let Some(lab) = Lab::open(json!({})) else { return };
    lab.submit("train", "", "test -e fixed");
    lab.submit("report", "--after train", "echo reported");
    assert_eq!(lab.ended("report")["outcome"], "not_started");
    assert!(lab.refuses(&["logs", "report"]).contains("has no log"));
    write(lab.home.join("fixed"), "");
    lab.alice(&["requeue", "train"]);
    assert_eq!(lab.alice(&["logs", "--follow", "report"]), "reported\n");
    assert_eq!(outcomes(&lab.ended("report")), ["not_started", "succeeded"]);
    assert_eq!(lab.alice(&["logs", "report"]), "reported\n");
}

#[test]
fn one_member_of_an_ended_array_runs_again() {
    let Some(lab) = Lab::open(json!({})) else { return };
    lab.submit("sweep", "--array 0-2", "echo $GPUFENCE_JOB $GPUFENCE_ATTEMPT >> ran");
    lab.ended("sweep");
    lab.alice(&["requeue", "sweep-1"]);
    assert_eq!(lab.ended("sweep")["array"]["outcomes"], json!({"succeeded": 3}));
    assert_eq!(lab.lines("ran")[3..], ["sweep-1 1"]);
}
