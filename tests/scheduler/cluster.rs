//! A mini cluster: three agents with real fences, and `mini_scheduler.py`, over TLS both ways.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::process::{ChildStdin, ChildStdout, Command, Stdio};

use crate::certificates::Certificates;
use crate::launching::{AWAIT_GO, runs, script};
use crate::support::*;

/// The scheduler's process, which stops after each step.
struct Scheduler {
    pid: u32,
    input: ChildStdin,
    steps: BufReader<ChildStdout>,
}

impl Scheduler {
    /// Runs it as far as its first step.
    fn start(host: &Host, plan: &Value) -> Self {
        let mut command = Command::new("python3");
        command.arg(crate::in_repository("tests/scheduler/mini_scheduler.py")).arg(plan.to_string());
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let (input, steps) = (child.stdin.take().unwrap(), BufReader::new(child.stdout.take().unwrap()));
        let mut scheduler = Self { pid: host.adopt(child), input, steps };
        assert_eq!(scheduler.read(), "registered a-cpu=0 b-gpu=8 c-gpu=8");
        scheduler
    }

    fn read(&mut self) -> String {
        (&mut self.steps).lines().next().expect("the scheduler has ended").unwrap()
    }

    fn go_on(&mut self) {
        writeln!(self.input).unwrap();
    }

    #[track_caller]
    fn takes(&mut self, steps: &[&str]) {
        for step in steps {
            self.go_on();
            assert_eq!(self.read(), *step);
        }
    }
}

#[test]
fn a_job_on_two_nodes_runs_once_through_a_refusal_and_crashes() {
    let [Some(mut cpu), Some(mut b), Some(mut c)] = [Mode::V1, Mode::V1, Mode::V2].map(Host::real) else { return };
    let (dir, port) = (cpu.dir.clone(), free_port());
    let tls = Certificates::make(&dir);
    write(dir.join("token"), "of-the-nodes\n");
    for (host, name) in [(&mut cpu, "a-cpu"), (&mut b, "b-gpu"), (&mut c, "c-gpu")] {
        let address = format!("127.0.0.1:{}", free_port());
        let clients = [client("mini", "schedule")];
        host.set(json!({
            "node": {"name": name, "labels": {"pool": "training"}, "advertise_url": format!("https://{address}")},
            "api": {"listen": address, "tls": {"cert": tls.cert, "key": tls.key}, "clients": clients},
            "gpus": {"enabled": name != "a-cpu"},
            "launch": {"enabled": true},
            "scheduler": {
                "url": format!("https://127.0.0.1:{port}/"),
                "ca": tls.ca,
                "token_file": dir.join("token"),
                "interval_ms": 100,
            },
        }))
        .start();
    }
    let (runs, _nodes) = (runs(&dir), EIGHT.map(|device| cpu.node(device)));
    let task = format!(
        r#"echo $TASK_INDEX >> $DIR/runs; echo "task $TASK_INDEX of $CLUSTER_SPEC"; {AWAIT_GO}
        for n in {{0..7}}; do [[ $( (: <> $DIR/node-195-$n) 2>&1) == *"not permitted" ]] || echo "GPU $n"; done
        exit $((10 + TASK_INDEX))"#
    );
    let plan = json!({
        "port": port, "ca": tls.ca, "cert": tls.cert, "key": tls.key, "journal": dir.join("journal"),
        "node_token": "of-the-nodes", "token": "token-mini",
        "nodes": 3, "labels": {"pool": "training"}, "tasks": 2, "gpus": 2, "launch": script(&cpu, &task),
    });

    let mut scheduler = Scheduler::start(&cpu, &plan);
    scheduler.takes(&["picked b-gpu c-gpu"]);
    c.grant_gpus("first-3", 3);
    c.grant_gpus("next-4", 4);
    scheduler.takes(&["reserved job-1 on b-gpu: 201", "rolled back job-1: c-gpu said insufficient_gpus"]);
    assert_eq!((&b.allocation("job-1")["state"], b.free().len()), (&json!("released"), 8));
    c.release("next-4");
    scheduler.takes(&["picked b-gpu c-gpu", "reserved job-2 on b-gpu: 201", "reserved job-2 on c-gpu: 201"]);
    scheduler.takes(&["launched task 0 on b-gpu: 201"]);

    cpu.end(scheduler.pid);
    b.restart();
    let mut scheduler = Scheduler::start(&cpu, &plan);
    scheduler.takes(&["reserved job-2 on b-gpu: 200", "reserved job-2 on c-gpu: 200"]);
    scheduler.takes(&["launched task 0 on b-gpu: 200", "launched task 1 on c-gpu: 201"]);

    // One task ends while its agent is down, and the scheduler is asking for it.
    b.crash();
    scheduler.go_on();
    write(dir.join("go"), "");
    eventually("task 0 to end", || fs::read(b.root.join("job-2/cgroup.procs")).unwrap().is_empty());
    b.start();
    let spec = r#"{"worker": ["b-gpu", "c-gpu"]}"#;
    let expected = json!([
        {"exit_code": 10, "log": format!("task 0 of {spec}\nGPU 0\nGPU 1\n")},
        {"exit_code": 11, "log": format!("task 1 of {spec}\nGPU 3\nGPU 4\n")},
    ]);
    assert_eq!(serde_json::from_str::<Value>(&scheduler.read()).unwrap(), expected);
    let runs = fs::read_to_string(runs).unwrap();
    assert!(runs == "0\n1\n" || runs == "1\n0\n", "{runs}");
    assert_eq!((b.free().len(), c.free().len()), (8, 5));
    assert_eq!(cpu.get("/v1/allocations?state=released")["allocations"], json!([]));
}
