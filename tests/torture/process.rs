//! A job's process, which says on request which GPUs it can open. That starts no process and moves none.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{Child, ChildStdout, Command, Stdio};

use crate::GPUS;
use crate::support::{Host, can_open};

/// Prints a line for each node in its arguments: why it did not open, or nothing.
pub const TRY_NODES: &str = r#"for node; do { true <> "$node" && echo; } 2>&1; done"#;

pub fn nodes(host: &Host) -> [PathBuf; GPUS.len()] {
    GPUS.map(|gpu| host.node(gpu))
}

/// The minors of the GPUs that opened, from the output of [`TRY_NODES`].
pub fn opened<'a>(lines: impl Iterator<Item = &'a str>) -> Vec<u32> {
    (0..).zip(lines).filter(|(_, line)| can_open(line)).map(|(minor, _)| minor).collect()
}

pub struct Process {
    child: Child,
    answers: BufReader<ChildStdout>,
}

impl Process {
    pub fn start(host: &Host) -> Self {
        let mut command = Command::new("bash");
        command.env_clear().args(["-c", &format!("while read -r; do {TRY_NODES}; done"), "job"]).args(nodes(host));
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        Self { answers: BufReader::new(child.stdout.take().unwrap()), child }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// The minors of the GPUs that it can open, or `None` if it has ended.
    pub fn opens(&mut self) -> Option<Vec<u32>> {
        self.child.stdin.as_mut()?.write_all(b"\n").ok()?;
        let lines: Vec<String> = (&mut self.answers).lines().take(GPUS.len()).map(Result::unwrap).collect();
        (lines.len() == GPUS.len()).then(|| opened(lines.iter().map(String::as_str)))
    }

    /// The allocation whose own cgroup it is in.
    pub fn allocation(&self, host: &Host) -> Option<String> {
        let prefix = format!(":{}/", host.name_of(&host.root));
        let cgroups = fs::read_to_string(format!("/proc/{}/cgroup", self.pid())).unwrap();
        cgroups.lines().find_map(|line| Some(line.split_once(&prefix)?.1.to_owned()))
    }

    /// Has it exit by itself. Returns the signal if one has ended it instead.
    pub fn finish(&mut self) -> Option<i32> {
        self.child.wait().unwrap().signal()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
