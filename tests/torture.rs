//! `kill -9` at random moments, under concurrent grants, joins and releases, on the real kernel.
//!
//! `GPUFENCE_KILLS` is the number of kills on each cgroup version, and `GPUFENCE_SEED` the seed.

mod support;

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use fastrand::Rng;
use nix::sys::signal::Signal;
use support::*;

on_both_versions!(no_crash_takes_an_answer_back);

/// One caller, and what it has been told.
struct Worker {
    chance: Rng,
    name: usize,
    serial: usize,
    /// Answered grants with their GPUs, until a release is sent.
    granted: BTreeMap<String, Value>,
    released: Vec<String>,
    job: u32,
    /// The allocation that an answer has put the job into.
    inside: Option<String>,
    /// The request that the agent died over.
    unanswered: Option<(&'static str, String, Value)>,
    answers: usize,
}

impl Worker {
    fn next_request(&mut self) -> (&'static str, String, Value) {
        match self.chance.choice(self.granted.keys()).cloned() {
            Some(id) if self.granted.len() > 1 || self.chance.bool() => {
                if self.inside.is_none() && self.chance.bool() {
                    return ("POST", id, json!({"pid": self.job}));
                }
                self.granted.remove(&id);
                ("DELETE", id, Value::Null)
            }
            _ => {
                self.serial += 1;
                let pids = if self.inside.is_none() && self.chance.bool() { vec![self.job] } else { vec![] };
                (
                    "PUT",
                    format!("w{}-{}", self.name, self.serial),
                    json!({"gpu_count": self.chance.u32(0..4), "pids": pids}),
                )
            }
        }
    }

    /// Sends the unanswered request again, or a new one. False once the agent is gone.
    fn step(&mut self, host: &Host) -> bool {
        let (method, id, body) = self.unanswered.take().unwrap_or_else(|| self.next_request());
        let suffix = if method == "POST" {
            "/processes"
        } else if method == "DELETE" {
            "?kill=true"
        } else {
            ""
        };
        let Ok((status, answer)) = host.try_call(method, &format!("/v1/allocations/{id}{suffix}"), body.clone()) else {
            self.unanswered = Some((method, id, body));
            return false;
        };
        self.answers += 1;
        match (method, status) {
            ("PUT", 200 | 201) => {
                assert_eq!(answer["state"], "active", "{answer}");
                self.inside = if body["pids"] == json!([]) { self.inside.take() } else { Some(id.clone()) };
                self.granted.insert(id, answer["gpus"].clone());
            }
            ("PUT", 409) => assert_eq!(answer["code"], "insufficient_gpus", "{answer}"),
            ("POST", 200) => self.inside = Some(id),
            ("DELETE", 202) => self.unanswered = Some((method, id, body)),
            // Retention is short here, so a repeat may come after the record has gone.
            ("DELETE", 200 | 404) => {
                if self.inside.take_if(|inside| *inside == id).is_some() {
                    assert_eq!(host.wait(self.job), -9);
                    self.job = host.sleeper();
                }
                self.released.push(id);
            }
            _ => panic!("{method} {id} gave {status}: {answer}"),
        }
        true
    }

    /// With the agent dead: the job is where it was said to be, and wherever it is, it is fenced.
    fn check_job(&self, host: &Host) {
        if self
            .unanswered
            .as_ref()
            .is_some_and(|(method, id, _)| *method == "DELETE" && Some(id) == self.inside.as_ref())
        {
            return;
        }
        assert_eq!(host.status(self.job), None, "a job was disturbed");
        let found = allocation_of(host, self.job);
        assert!(self.inside.is_none() || found == self.inside, "the job left {:?}", self.inside);
        let Some(id) = found else { return };
        let open = host.reachable_in(&host.root.join(&id), &EIGHT);
        match self.granted.get(&id) {
            Some(gpus) => assert_eq!(
                open,
                gpus.as_array().unwrap().iter().map(|gpu| gpu["devices"][0].as_str().unwrap()).collect::<Vec<_>>()
            ),
            None => assert_eq!(json!(open.len()), self.unanswered.as_ref().unwrap().2["gpu_count"]),
        }
    }
}

fn allocation_of(host: &Host, pid: u32) -> Option<String> {
    let prefix = format!(":{}/", host.name_of(&host.root));
    fs::read_to_string(format!("/proc/{pid}/cgroup"))
        .unwrap()
        .lines()
        .find_map(|line| Some(line.split_once(&prefix)?.1.to_owned()))
}

fn cgroups(host: &Host) -> BTreeSet<String> {
    let paths =
        fs::read_dir(&host.root).unwrap().map(|entry| entry.unwrap().path()).filter(|path: &PathBuf| path.is_dir());
    paths.map(|path| path.file_name().unwrap().to_str().unwrap().to_owned()).collect()
}

fn check_recovery(host: &Host, workers: &mut [Worker]) {
    let list = host.get("/v1/allocations");
    let live: BTreeMap<&str, &Value> =
        list["allocations"].as_array().unwrap().iter().map(|one| (one["id"].as_str().unwrap(), one)).collect();
    let held: Vec<u32> = live.values().flat_map(|allocation| minors(allocation)).collect();
    assert_eq!(held.len(), BTreeSet::from_iter(&held).len(), "a GPU has two owners: {list}");
    let there = cgroups(host);
    assert!(there.iter().all(|id| live.contains_key(id.as_str())), "a cgroup has leaked: {there:?} {list}");
    let mut accounted = 0;
    for worker in workers {
        for (id, gpus) in &worker.granted {
            let allocation = live.get(id.as_str()).unwrap_or_else(|| panic!("the grant {id} is lost"));
            assert_eq!((&allocation["gpus"], &allocation["state"], there.contains(id)), (gpus, &json!("active"), true));
        }
        assert!(worker.released.drain(..).all(|id| !live.contains_key(id.as_str())), "a release was taken back");
        let pending =
            worker.unanswered.as_ref().filter(|(method, id, _)| *method != "POST" && live.contains_key(id.as_str()));
        accounted += worker.granted.len() + usize::from(pending.is_some());
    }
    assert_eq!(accounted, live.len(), "an allocation has leaked: {list}");
}

fn no_crash_takes_an_answer_back(mut host: Host) {
    let number = |name: &str, default: u64| std::env::var(name).map_or(default, |text| text.parse().unwrap());
    let (kills, mut chance) = (number("GPUFENCE_KILLS", 60), Rng::with_seed(number("GPUFENCE_SEED", 1)));
    host.set(json!({"retention_seconds": 1, "cgroups": {"reconcile_interval_ms": 20}})).start();
    let new = |name| Worker {
        chance: chance.fork(),
        name,
        serial: 0,
        granted: BTreeMap::new(),
        released: Vec::new(),
        job: host.sleeper(),
        inside: None,
        unanswered: None,
        answers: 0,
    };
    let mut workers: Vec<Worker> = (0..3).map(new).collect();
    for _ in 0..kills {
        std::thread::scope(|scope| {
            let (answered, answers) = std::sync::mpsc::channel();
            for worker in &mut workers {
                let (host, answered) = (&host, answered.clone());
                scope.spawn(move || while worker.step(host) && answered.send(()).is_ok() {});
            }
            drop(answered);
            // Counting answers first keeps the agent as busy on a slow machine as on a fast one.
            answers.iter().take(chance.usize(0..8)).for_each(drop);
            std::thread::sleep(Duration::from_micros(chance.u64(0..10_000)));
            host.signal(host.agent_pid(), Signal::SIGKILL);
        });
        host.crash();
        workers.iter().for_each(|worker| worker.check_job(&host));
        assert!(!host.log().contains("panicked"));
        write(host.dir.join("log"), "");
        host.start();
        check_recovery(&host, &mut workers);
    }
    for worker in &mut workers {
        while worker.unanswered.is_some() {
            worker.step(&host);
        }
        for id in worker.granted.keys() {
            host.call("DELETE", &format!("/v1/allocations/{id}?kill=true"), Value::Null);
        }
    }
    eventually("everything to be released", || host.free().len() == 8 && cgroups(&host).is_empty());
    let answers: usize = workers.iter().map(|worker| worker.answers).sum();
    assert!(answers > 0);
    println!("{:?}: {kills} kills, {answers} answers", host.mode);
}
