//! Loads `nvidia-uvm`. CUDA needs it, and a job that cannot run setuid programs cannot load it.

use std::process::{Command, Stdio};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crate::model::Warning;

const RETRY: Duration = Duration::from_secs(60);
/// The first also makes the nodes in `/dev`.
pub(super) const COMMANDS: &[&[&str]] = &[&["nvidia-modprobe", "-u", "-c", "0"], &["modprobe", "nvidia-uvm"]];

#[derive(Default)]
pub(super) struct Loader {
    attempt: Option<JoinHandle<String>>,
    started: Option<Instant>,
    outcome: Option<String>,
}

impl Loader {
    /// Call while the module is missing. It never waits, and warns once an attempt has not helped.
    pub(super) fn load(&mut self, commands: &'static [&[&str]]) -> Option<Warning> {
        if let Some(attempt) = self.attempt.take_if(|attempt| attempt.is_finished()) {
            self.outcome = attempt.join().ok();
        }
        if self.attempt.is_none() && self.started.is_none_or(|started| started.elapsed() > RETRY) {
            self.started = Some(Instant::now());
            self.attempt = thread::Builder::new().name("load-uvm".into()).spawn(|| try_each(commands)).ok();
        }
        let detail = |outcome| format!("CUDA needs nvidia-uvm and /dev/nvidia-uvm, and one is missing ({outcome})");
        self.outcome.as_ref().map(|outcome| Warning::new("uvm_missing", detail(outcome)))
    }
}

fn try_each(commands: &[&[&str]]) -> String {
    let mut outcomes = Vec::new();
    for command in commands {
        let status = Command::new(command[0]).args(&command[1..]).stdin(Stdio::null()).status();
        let outcome = status.as_ref().map_or_else(ToString::to_string, ToString::to_string);
        outcomes.push(format!("{}: {outcome}", command.join(" ")));
        if status.is_ok_and(|status| status.success()) {
            break;
        }
    }
    outcomes.join("; ")
}
