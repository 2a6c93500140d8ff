//! `--on-end` and `--mail`.

use crate::lab::*;
use crate::support::*;

fn notice_of(lab: &Lab, id: &str) -> Value {
    eventually("the notice", || matches!(lab.job(id)["notice"]["state"].as_str(), Some("sent" | "failed")));
    lab.job(id)["notice"].clone()
}

#[test]
fn a_notice_runs_once_after_the_last_attempt_as_the_user_and_opens_no_gpu() {
    let Some(lab) = Lab::open(json!({})) else { return };
    let node = lab.node("195:0").display().to_string();
    let on_end = format!(
        r#"echo "$(id -u) $GPUFENCE_JOB $GPUFENCE_OUTCOME $GPUFENCE_EXIT_CODE $GPUFENCE_SUMMARY" >> heard; cat {node} 2> opened; true"#
    );
    lab.alice(&["submit", "--id", "job", "--retry", "1", "--on-end", &on_end, "--", "sh", "-c", "exit 4"]);
    assert_eq!(notice_of(&lab, "job")["state"], "sent");
    let summary = "The job job has ended after 2 attempts: failed, with exit code 4.";
    assert_eq!(lab.lines("heard"), [format!("{ALICE} job failed 4 {summary}")]);
    assert!(lab.lines("opened")[0].contains("Operation not permitted"));
    assert_eq!(ids(&lab.get("/v1/jobs")), ["job"]);
    assert!(!lab.job("job").to_string().contains("heard"));

    lab.alice(&["requeue", "job"]);
    eventually("a second notice", || lab.lines("heard").len() == 2);
}

#[test]
fn a_notice_that_is_due_while_the_agent_is_down_is_sent_when_it_is_back_and_only_once() {
    let Some(mut lab) = Lab::open(json!({})) else { return };
    let until = |file: &str| format!("until [ -e {file} ]; do sleep 0.05; done");
    let on_end = format!("echo $GPUFENCE_OUTCOME >> heard; {}", until("done"));
    lab.alice(&[
        "submit",
        "--id",
        "job",
        "-g",
        "8",
        "--on-end",
        &on_end,
        "--",
        "sh",
        "-c",
        &format!("touch ready; {}", until("go")),
    ]);
    lab.awaits("ready");
    lab.crash();
    write(lab.home.join("go"), "");
    lab.awaits_empty("job");
    lab.start();
    lab.awaits("heard");
    lab.submit("next", "-g 8", "true");
    assert_eq!(lab.ended("next")["outcome"], "succeeded");
    lab.restart();
    write(lab.home.join("done"), "");
    assert_eq!((&notice_of(&lab, "job")["state"], lab.lines("heard")), (&json!("sent"), vec!["succeeded".to_owned()]));
}

#[test]
fn a_cancelled_array_has_one_notice_and_show_says_that_it_failed() {
    let Some(lab) = Lab::open(json!({})) else { return };
    lab.alice(&[
        "submit",
        "--id",
        "sweep",
        "--array",
        "0-49",
        "--hold",
        "--on-end",
        "echo $GPUFENCE_SUMMARY >&2; exit 7",
        "true",
    ]);
    lab.alice(&["cancel", "sweep"]);
    let id = notice_of(&lab, "sweep")["allocation"].as_str().unwrap().to_owned();
    assert_eq!(
        row(&lab.alice(&["show", "sweep"]), "Notice"),
        format!("failed: it exited with 7. For its output: gpufence logs --stderr {id}")
    );
    assert_eq!(lab.alice(&["logs", "--stderr", &id]), "The array sweep has ended: 50 cancelled.\n");
}

#[test]
fn a_name_stays_text_in_a_mail_and_in_a_notices_command() {
    let Some(lab) = Lab::open(json!({})) else { return };
    lab.write_program(
        "sendmail",
        &format!("#!/bin/sh\ncd {}; echo \"$@\" > arguments; cat > mail", lab.home.display()),
    );
    let name = "é\nBcc: eve\n\n$(touch ran)'; touch ran";
    let flags = [
        "submit",
        "--id",
        "job",
        "--name",
        name,
        "--mail",
        "ada@example.org,bob",
        "--on-end",
        "printenv GPUFENCE_SUMMARY > heard",
        "true",
    ];
    let path = format!("{}:/usr/bin:/bin", lab.home.display());
    assert!(lab.command_of(ALICE, &flags).env("PATH", path).output().unwrap().status.success());
    assert_eq!(notice_of(&lab, "job")["state"], "sent");
    assert_eq!(lab.lines("arguments"), ["-i -- ada@example.org bob"]);
    let mail = lab.lines("mail");
    let (headers, body) = mail.split_at(mail.iter().position(String::is_empty).unwrap());
    assert!(headers.iter().all(|line| line.is_ascii() && !line.starts_with("Bcc")), "{headers:?}");
    assert_eq!(body[1], r"The job job (é\nBcc: eve\n\n$(touch ran)'; touch ran) has ended: succeeded.");
    assert!(lab.lines("heard")[0].contains("$(touch ran)") && !lab.home.join("ran").exists());
}

#[test]
fn a_notice_is_sent_although_its_jobs_folder_has_gone() {
    let Some(lab) = Lab::open(json!({})) else { return };
    let (folder, on_end) = (lab.home.join("scratch"), format!("pwd > {}/heard", lab.home.display()));
    std::fs::create_dir(&folder).unwrap();
    let mut submit = lab.command_of(ALICE, &["submit", "--id", "job", "--on-end", &on_end, "rmdir", "../scratch"]);
    assert!(submit.current_dir(&folder).output().unwrap().status.success());
    assert_eq!((&notice_of(&lab, "job")["state"], folder.exists()), (&json!("sent"), false));
    assert!(lab.lines("heard")[0].starts_with("/tmp/"));
}

#[test]
fn a_notice_is_sent_although_its_jobs_required_file_has_gone() {
    let Some(lab) = Lab::open(json!({})) else { return };
    std::fs::write(lab.home.join("input"), "").unwrap();
    let launch = json!({"command": ["rm", "-f", "input"], "workdir": lab.home, "required_file": "input"});
    lab.expect(201, "PUT", "/v1/jobs/job", json!({"gpu_count": 0, "launch": launch, "notice": {"command": "true"}}));
    assert_eq!((&notice_of(&lab, "job")["state"], lab.home.join("input").exists()), (&json!("sent"), false));
}
