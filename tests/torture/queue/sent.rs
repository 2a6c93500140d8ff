//! What has been submitted, and what has to come of it.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use fastrand::Rng;

use crate::support::{ALICE, BOB, Host, USERS_GROUP, Value};

/// It leaves a mark, prints, sleeps for its second argument, and fails if its index is the first.
const SCRIPT: &str =
    r#"echo "$GPUFENCE_JOB" >> "$0"; echo working; sleep "$2"; [ "${GPUFENCE_ARRAY_INDEX-0}" != "$1" ]"#;

#[derive(Clone, Copy, PartialEq)]
enum After {
    Success,
    Any,
    Failure,
    Each,
}

impl After {
    fn flag(self) -> &'static str {
        match self {
            Self::Success => "--after",
            Self::Any => "--after-any",
            Self::Failure => "--after-failed",
            Self::Each => "--after-each",
        }
    }

    fn is_met_by(self, other: &Value) -> bool {
        self == Self::Any || (other["outcome"] == "succeeded") == (self != Self::Failure)
    }
}

pub struct Sent {
    id: String,
    uid: u32,
    gpus: u32,
    /// `None` is no array.
    members: Option<u32>,
    /// The index of the member that fails. It may have none.
    failing: u32,
    after: Option<(After, String)>,
    retries: u32,
    /// It runs into its time limit, is continued, and does so again.
    is_continued: bool,
    /// It is submitted with a hold, which is lifted at once.
    is_held: bool,
    has_notice: bool,
    /// Once all have ended, its failed members are queued again.
    is_requeued: bool,
}

impl Sent {
    pub fn new(earlier: &[Self], chance: &mut Rng) -> Self {
        let other = chance.choice(&earlier[earlier.len().saturating_sub(3)..]).filter(|_| chance.bool());
        let kinds = [After::Success, After::Success, After::Any, After::Failure, After::Each];
        let after = other.map(|other| (kinds[chance.usize(..4 + usize::from(other.members.is_some()))], other));
        let members = match after {
            Some((After::Each, other)) => other.members,
            _ => chance.bool().then(|| chance.u32(1..40)),
        };
        Self {
            id: format!("job{}", earlier.len()),
            uid: if chance.bool() { ALICE } else { BOB },
            gpus: chance.u32(1..4),
            members,
            // The first always fails, so that no run lacks a failure.
            failing: if earlier.is_empty() { 0 } else { chance.u32(0..6 * members.unwrap_or(1)) },
            after: after.map(|(kind, other)| (kind, other.id.clone())),
            is_continued: members.is_none() && !earlier.is_empty() && chance.u32(0..3) == 0,
            retries: chance.u32(0..2),
            is_held: chance.u32(0..4) == 0,
            has_notice: chance.bool(),
            is_requeued: false,
        }
    }

    pub fn size(&self) -> u64 {
        self.members.unwrap_or(1).into()
    }

    /// Whether it was accepted.
    pub fn submit(&self, host: &Host) -> bool {
        let mut submit = self.command(host);
        submit.args(["submit", "--id", &self.id, "--gpus", &self.gpus.to_string()]);
        submit.args(self.members.map(|count| format!("--array=0-{}", count - 1)));
        submit.args(self.after.as_ref().map(|(kind, other)| format!("{}={other}", kind.flag())));
        submit.args(if self.is_continued { &["--time=1s", "--continue=1"][..] } else { &[] });
        submit.arg(format!("--retry={}", self.retries)).args(self.is_held.then_some("--hold"));
        let notice = format!("--on-end=echo $GPUFENCE_JOB >> {}/marks/notices-{}", host.dir.display(), self.uid);
        submit.args(self.has_notice.then_some(notice));
        submit
            .args(["--", "sh", "-c", SCRIPT])
            .arg(host.dir.join(format!("marks/{}", self.uid)))
            .args([self.failing.to_string().as_str(), if self.is_continued { "600" } else { "0.02" }]);
        let is_accepted = submit.status().is_ok_and(|status| status.success());
        let unhold = || self.command(host).args(["unhold", &self.id]).status().is_ok_and(|status| status.success());
        is_accepted
            && (!self.is_held || unhold() || host.get(&format!("/v1/jobs/{}", self.id))["waiting"]["reason"] != "held")
    }

    /// For one that has ended, and has run. Those that it has let down wait again, and are let down again.
    pub fn requeue_failed(&mut self, host: &Host) {
        if self.after.is_none()
            && !self.is_continued
            && self.members(host).iter().all(|member| member["outcome"] != "unknown")
        {
            assert!(self.command(host).args(["requeue", "--failed", &self.id]).status().unwrap().success());
            self.is_requeued = true;
        }
    }

    fn command(&self, host: &Host) -> Command {
        let mut command = Command::new(host.dir.join("gpufence"));
        command.env_clear().env("PATH", "/usr/bin:/bin").env("GPUFENCE_AGENT", host.dir.join("api.sock"));
        command.current_dir(host.dir.join("home")).uid(self.uid).gid(USERS_GROUP);
        command.stdout(Stdio::null()).stderr(Stdio::null());
        command
    }

    fn members(&self, host: &Host) -> Vec<Value> {
        match self.members {
            Some(_) => host.get(&format!("/v1/jobs/{}/members", self.id))["jobs"].as_array().unwrap().clone(),
            None => vec![host.get(&format!("/v1/jobs/{}", self.id))],
        }
    }
}

/// Gives how many have each outcome.
pub fn check_all(host: &Host, all: &[Sent], unsupervised: &BTreeSet<String>) -> BTreeMap<String, u32> {
    let marks =
        [ALICE, BOB].map(|uid| std::fs::read_to_string(host.dir.join(format!("marks/{uid}"))).unwrap_or_default());
    let mut runs = BTreeMap::<&str, u32>::new();
    marks.iter().flat_map(|text| text.lines()).for_each(|id| *runs.entry(id).or_default() += 1);
    let (mut outcomes, mut numbers) = (BTreeMap::new(), BTreeSet::new());
    for sent in all {
        let members = sent.members(host);
        assert_eq!(members.len() as u64, sent.size(), "{}", sent.id);
        for (index, member) in (0..).zip(&members) {
            let (id, outcome) = (member["id"].as_str().unwrap(), member["outcome"].as_str().unwrap());
            let (attempts, marks) = (member["attempts"].as_array().unwrap(), runs.remove(id).unwrap_or(0));
            // On a loaded machine, a time limit of a second can come before the mark.
            let may_lack_marks = sent.is_continued && outcome != "not_started";
            let got = (outcome, if may_lack_marks { marks.max(attempts.len() as u32) } else { marks });
            let before = sent.after.as_ref().map(|(kind, other)| {
                let member = if *kind == After::Each { format!("-{index}") } else { String::new() };
                (*kind, host.get(&format!("/v1/jobs/{other}{member}")))
            });
            let is_unsupervised = unsupervised.contains(attempts.last().unwrap()["id"].as_str().unwrap());
            let expected = match &before {
                Some((kind, before)) if !kind.is_met_by(before) => ("not_started", 0),
                _ if outcome == "unknown" && is_unsupervised => ("unknown", attempts.len() as u32),
                _ if sent.is_continued => ("timed_out", 2),
                _ if index == sent.failing => ("failed", (1 + sent.retries) * (1 + u32::from(sent.is_requeued))),
                _ => ("succeeded", 1),
            };
            assert_eq!(got, expected, "{member}");
            assert!(got.1 == 0 || attempts.len() as u32 == got.1, "{member}");
            assert_eq!(attempts.last().unwrap()["outcome"], member["outcome"]);
            assert!(numbers.insert(member["number"].as_u64().unwrap()), "{member}");
            // A requeue gives a later end only to what has not succeeded.
            if let Some((_, before)) = before.as_ref().filter(|(_, it)| got.1 > 0 && it["outcome"] == "succeeded") {
                assert!(
                    time(&before["ended_at"]) <= time(&member["started_at"]),
                    "{member} has started before {before}"
                );
            }
            *outcomes.entry(outcome.to_owned()).or_default() += 1;
        }
        let job = host.get(&format!("/v1/jobs/{}", sent.id));
        let heard = std::fs::read_to_string(host.dir.join(format!("marks/notices-{}", sent.uid))).unwrap_or_default();
        let heard = heard.lines().filter(|id| *id == sent.id).count();
        // It is told of once for each time that it has ended.
        let ends = if job["outcome"] == "succeeded" { 1 } else { 1 + all.iter().filter(|it| it.is_requeued).count() };
        assert!(if sent.has_notice { (1..=ends).contains(&heard) } else { heard == 0 }, "{heard} notices of {job}");
        let has_succeeded = job["outcome"] == "succeeded";
        assert_eq!(has_succeeded, members.iter().all(|member| member["outcome"] == "succeeded"), "{}", sent.id);
    }
    assert!(runs.is_empty(), "nobody has submitted {runs:?}");
    outcomes
}

fn time(text: &Value) -> jiff::Timestamp {
    text.as_str().unwrap().parse().unwrap()
}
