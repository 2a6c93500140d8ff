//! Now and then one GPU falls off the bus or is cordoned, and later comes back.

use std::sync::{Arc, Mutex};
use std::time::Instant;

use fastrand::Rng;

use crate::GPUS;
use crate::job::Job;
use crate::machine::{GPU_IS_LOST, Machine, address};
use crate::support::{Host, Value, minors};

/// The GPU that the agent has said is withheld, and since when.
#[derive(Clone, Default)]
pub struct Withheld(Arc<Mutex<Option<(usize, Instant)>>>);

impl Withheld {
    pub fn gpu(&self) -> Option<usize> {
        self.0.lock().unwrap().map(|(gpu, _)| gpu)
    }

    /// An earlier request may have been granted before the GPU was withheld.
    pub fn check(&self, job: &Job) {
        let withheld = *self.0.lock().unwrap();
        if let Some((gpu, _)) = withheld.filter(|(_, since)| job.created > *since && job.granted.is_some()) {
            assert!(!minors(&job.seen).contains(&(gpu as u32)), "the withheld GPU {gpu} was granted: {}", job.seen);
        }
    }
}

#[derive(Clone, Copy)]
enum State {
    AllWell,
    Cordoning(usize),
    /// The agent has not noticed yet.
    Lost(usize),
    Withheld,
    Restoring,
}

pub struct Operator<'a> {
    machine: &'a Machine,
    chance: Rng,
    state: State,
    withheld: Withheld,
    pub faults: usize,
    pub cordons: usize,
}

impl<'a> Operator<'a> {
    pub fn new(machine: &'a Machine, chance: Rng) -> Self {
        Self { machine, chance, state: State::AllWell, withheld: Withheld::default(), faults: 0, cordons: 0 }
    }

    pub fn withheld(&self) -> Withheld {
        self.withheld.clone()
    }

    /// One step in each life of the agent. One that gets no answer is repeated in the next.
    pub fn step(&mut self, host: &Host) {
        let (is_time, gpu) = (self.chance.u32(0..6) == 0, self.chance.usize(0..GPUS.len()));
        match self.state {
            State::AllWell if is_time && self.chance.u32(0..3) == 0 => self.state = State::Cordoning(gpu),
            State::AllWell if is_time => {
                self.machine.set(address(gpu), format_args!("fail * {GPU_IS_LOST}"));
                self.state = State::Lost(gpu);
            }
            State::Cordoning(gpu) if call(host, "POST", &format!("/v1/gpus/{gpu}/cordon")).is_some() => {
                self.cordons += 1;
                self.note_withheld(gpu);
            }
            State::Lost(gpu) if call(host, "GET", &format!("/v1/gpus/{gpu}")).is_some_and(|it| is_withheld(&it)) => {
                self.faults += 1;
                self.note_withheld(gpu);
            }
            State::Withheld if is_time => {
                self.repair();
                self.state = State::Restoring;
            }
            State::Restoring if uncordon_all(host) == Some(true) => self.state = State::AllWell,
            _ => {}
        }
    }

    /// True once no GPU is withheld.
    pub fn restore_all(&mut self, host: &Host) -> bool {
        self.repair();
        uncordon_all(host) == Some(true)
    }

    fn note_withheld(&mut self, gpu: usize) {
        *self.withheld.0.lock().unwrap() = Some((gpu, Instant::now()));
        self.state = State::Withheld;
    }

    fn repair(&self) {
        *self.withheld.0.lock().unwrap() = None;
        (0..GPUS.len()).for_each(|gpu| self.machine.unset(address(gpu), "fail"));
    }
}

/// By a fault or a cordon.
pub fn is_withheld(gpu: &Value) -> bool {
    gpu["withheld"].as_array().unwrap().iter().any(|why| why["reason"] == "unhealthy" || why["reason"] == "cordoned")
}

/// True if there was nothing left to uncordon.
fn uncordon_all(host: &Host) -> Option<bool> {
    let list = call(host, "GET", "/v1/gpus")?;
    let withheld: Vec<&Value> = list["gpus"].as_array().unwrap().iter().filter(|gpu| is_withheld(gpu)).collect();
    for gpu in &withheld {
        call(host, "POST", &format!("/v1/gpus/{}/uncordon", gpu["index"]))?;
    }
    Some(withheld.is_empty())
}

fn call(host: &Host, method: &str, path: &str) -> Option<Value> {
    let (status, answer) = host.try_call(method, path, Value::Null).ok()?;
    assert_eq!(status, 200, "{method} {path}: {answer}");
    Some(answer)
}
