//! Now and then one GPU falls off the bus or is cordoned or reserved, and later comes back.

use std::sync::{Arc, Mutex};
use std::time::Instant;

use fastrand::Rng;

use crate::GPUS;
use crate::job::Job;
use crate::machine::{GPU_IS_LOST, Machine, address};
use crate::support::{Host, Value, json, minors};

const RESERVATION: &str = "/v1/reservations/maintenance";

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
    Reserving(usize),
    Reserved,
    Unreserving,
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
    pub reservations: usize,
}

impl<'a> Operator<'a> {
    pub fn new(machine: &'a Machine, chance: Rng) -> Self {
        Self {
            machine,
            chance,
            state: State::AllWell,
            withheld: Withheld::default(),
            faults: 0,
            cordons: 0,
            reservations: 0,
        }
    }

    pub fn withheld(&self) -> Withheld {
        self.withheld.clone()
    }

    /// One step in each life of the agent. One that gets no answer is repeated in the next.
    pub fn step(&mut self, host: &Host) {
        let (is_time, gpu) = (self.chance.u32(0..6) == 0, self.chance.usize(0..GPUS.len()));
        match self.state {
            State::AllWell if is_time && self.chance.u32(0..3) == 0 => self.state = State::Cordoning(gpu),
            State::AllWell if is_time && self.chance.bool() => self.state = State::Reserving(gpu),
            State::Reserving(gpu) if reserve(host, gpu) => {
                self.reservations += 1;
                self.note_withheld(gpu);
                self.state = State::Reserved;
            }
            State::Reserved if is_time => {
                self.repair();
                self.state = State::Unreserving;
            }
            State::Unreserving if unreserve(host) => self.state = State::AllWell,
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
        unreserve(host) && uncordon_all(host) == Some(true)
    }

    pub fn check_after_restart(&self, host: &Host) {
        if matches!(self.state, State::Reserved) {
            assert_eq!(host.get(RESERVATION)["gpu_count"], 1, "a restart has lost a reservation");
        } else if let Some(gpu) = self.withheld.gpu() {
            let gpu = host.get(&format!("/v1/gpus/{gpu}"));
            assert!(is_withheld(&gpu), "a restart has lost a fault or a cordon: {gpu}");
        }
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

/// For maintenance, from now on. False if no answer came.
fn reserve(host: &Host, gpu: usize) -> bool {
    let wanted = json!({"gpu_ids": [gpu.to_string()], "until": "2200-01-01T00:00:00Z"});
    let answered = host.try_call("PUT", RESERVATION, wanted);
    answered.inspect(|(status, answer)| assert!([200, 201].contains(status), "{answer}")).is_ok()
}

fn unreserve(host: &Host) -> bool {
    let answered = host.try_call("DELETE", RESERVATION, Value::Null);
    answered.inspect(|(status, answer)| assert!([200, 404].contains(status), "{answer}")).is_ok()
}

/// By a fault or a cordon.
fn is_withheld(gpu: &Value) -> bool {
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
