//! One caller, who takes one job after another through its steps, and repeats what got no answer.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use fastrand::Rng;

use crate::GPUS;
use crate::job::{Job, Kind, Step};
use crate::operator::Withheld;
use crate::process::{self, Process, TRY_NODES};
use crate::support::{Host, Value, json, minors};

pub struct Worker {
    number: usize,
    kinds: Vec<Kind>,
    chance: Rng,
    serial: usize,
    /// The cgroup that its jobs attach.
    cgroup: PathBuf,
    pub job: Option<Job>,
    /// The last job to end, until it has been checked after a restart.
    pub ended: Option<Job>,
    pub answers: usize,
    pub waited: usize,
    pub completed: BTreeMap<Kind, usize>,
}

impl Worker {
    pub fn new(host: &Host, number: usize, kinds: &[Kind], chance: Rng) -> Self {
        let cgroup = host.scratch.join(format!("service-{number}"));
        fs::create_dir(&cgroup).unwrap();
        let (kinds, completed) = (kinds.to_vec(), BTreeMap::new());
        Self { number, kinds, chance, serial: 0, cgroup, job: None, ended: None, answers: 0, waited: 0, completed }
    }

    /// Takes the next step, or the unanswered one again. False once the agent is gone.
    pub fn step(&mut self, host: &Host, withheld: &Withheld) -> bool {
        let mut job = self.job.take().unwrap_or_else(|| self.new_job(host));
        let is_stuck = job.kind != Kind::Leased && job.created.elapsed() > Duration::from_secs(120);
        assert!(!is_stuck, "{} is stuck at {:?}: {}", job.id, job.steps[0], job.seen);
        let is_answered = self.send(host, &mut job).is_some();
        withheld.check(&job);
        self.answers += usize::from(is_answered);
        if !job.steps.is_empty() {
            self.job = Some(job);
        } else if !job.seen.is_null() {
            *self.completed.entry(job.kind).or_default() += 1;
            self.waited += usize::from(job.waited);
            self.ended = Some(job);
        }
        is_answered
    }

    fn new_job(&mut self, host: &Host) -> Job {
        self.serial += 1;
        let has_failed = self.ended.as_ref().is_some_and(|last| last.seen["exit_code"].as_u64() > Some(0));
        let kind =
            if has_failed && self.chance.bool() { Kind::Doomed } else { *self.chance.choice(&self.kinds).unwrap() };
        let mut job = Job::new(host, format!("w{}-{}", self.number, self.serial), kind, &mut self.chance);
        if let Some(process) = job.process.as_mut().filter(|_| kind == Kind::Attached) {
            self.enter_cgroup(process);
        }
        if kind.is_submitted() {
            job.request["launch"] = launch(host, &job);
            let earlier = self.ended.iter().filter(|last| last.seen["exit_code"] == 0 || kind == Kind::Doomed);
            job.request["queue"] = json!(job.request["queue"] == true || kind == Kind::Doomed);
            job.request["after"] = earlier.map(|last| json!(last.id)).collect();
        }
        job
    }

    fn enter_cgroup(&self, process: &mut Process) {
        fs::write(self.cgroup.join("cgroup.procs"), process.pid().to_string()).unwrap();
        let open = process.opens().unwrap();
        assert_eq!(open.len(), GPUS.len(), "{} has kept an earlier job's fence: {open:?}", self.cgroup.display());
    }

    /// `None` if no answer came.
    fn send(&self, host: &Host, job: &mut Job) -> Option<()> {
        let (step, sent) = (job.steps[0], Instant::now());
        job.was_told_to_end |= matches!(step, Step::Launch | Step::Signal | Step::Exit | Step::Release);
        let (method, suffix, body) = match step {
            Step::Request => ("PUT", "", job.request.clone()),
            Step::AwaitGrant => ("GET", "?until=active&wait_seconds=1", Value::Null),
            Step::Join => ("POST", "/processes", json!({"pid": job.process.as_ref().unwrap().pid()})),
            Step::Attach => ("POST", "/cgroups", json!({"path": host.name_of(&self.cgroup)})),
            Step::Launch => ("PUT", "/launch", launch(host, job)),
            Step::Renew => ("POST", "/renew", Value::Null),
            Step::Change => ("PATCH", "", json!({"time_limit_seconds": 3600, "priority": 1})),
            Step::AwaitStart => {
                std::thread::sleep(Duration::from_millis(5));
                ("GET", "?until=active&wait_seconds=1", Value::Null)
            }
            Step::Signal => ("POST", "/signal", json!({"signal": "WINCH"})),
            Step::Exit => {
                assert_eq!(job.process.as_mut().unwrap().finish(), None, "{} was killed", job.id);
                ("GET", "", Value::Null)
            }
            Step::Release => ("DELETE", "?kill=true", Value::Null),
            Step::AwaitEnd => ("GET", "?until=released&wait_seconds=1", Value::Null),
            Step::ReadLog => ("GET", "/logs/stdout", Value::Null),
        };
        let (status, answer) = host.try_call(method, &format!("{}{suffix}", job.path()), body).ok()?;
        match (step, status, answer["code"].as_str()) {
            (Step::ReadLog, 200, _) => check_command(host, job, answer.as_str().unwrap()),
            (_, 200..=202, _) => job.observe(answer),
            (Step::Request, _, Some("insufficient_gpus")) if job.request["queue"] == false && job.seen.is_null() => {
                job.steps.clear();
            }
            (Step::Request, _, Some("id_in_use")) | (Step::Renew | Step::Signal, _, Some("wrong_state"))
                if job.may_have_ended() =>
            {
                job.steps.retain(|step| matches!(step, Step::AwaitEnd | Step::ReadLog));
                return Some(());
            }
            _ => panic!("{step:?} of {} gave {status}: {answer}\nafter {}", job.id, job.seen),
        }
        match step {
            Step::AwaitGrant if job.seen["state"] == "queued" => return Some(()),
            Step::AwaitStart if !starts(host, job).exists() => return Some(()),
            Step::AwaitEnd if job.seen["state"] != "released" => return Some(()),
            Step::Join | Step::Attach => job.is_inside = true,
            Step::Renew => job.renewed = sent,
            _ => {}
        }
        job.steps.pop_front();
        Some(())
    }
}

/// Where a job's command notes each of its starts.
fn starts(host: &Host, job: &Job) -> PathBuf {
    host.dir.join(format!("starts-{}", job.id))
}

fn launch(host: &Host, job: &Job) -> Value {
    let code = job.exit_code;
    // Some end at once, and some outlive the agent that started them.
    let pause = match job.kind {
        Kind::Signalled => "until [ $told ]; do sleep 0.01; done;".into(),
        _ if code.is_multiple_of(2) => String::new(),
        _ => format!("sleep 0.0{code:02};"),
    };
    let script = format!(r#"trap told=1 WINCH; echo started >> "$0"; {pause} {TRY_NODES}; exit {code}"#);
    let mut command = vec![json!("bash"), json!("-c"), json!(script), json!(starts(host, job))];
    command.extend(process::nodes(host).map(|node| json!(node)));
    json!({"command": command, "user": "root"})
}

fn check_command(host: &Host, job: &Job, log: &str) {
    let noted = fs::read_to_string(starts(host, job)).unwrap_or_default();
    assert_eq!(noted, "started\n", "the command of {} did not run exactly once", job.id);
    fs::remove_file(starts(host, job)).unwrap();
    assert_eq!(log.lines().count(), GPUS.len(), "the log of {} is not whole: {log}", job.id);
    let mut granted = minors(&job.seen);
    granted.sort_unstable();
    assert_eq!(process::opened(log.lines()), granted, "the command of {} had the wrong fence", job.id);
}
