//! `open` inside a fence and outside any.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use crate::Bench;
use crate::report::{Report, Samples};
use crate::support::{Host, can_open, json};

const TURNS: usize = 200;
const EACH_TURN: u32 = 2000;

pub fn inside_a_fence(bench: &Bench, report: &mut Report) {
    let mut host = bench.host();
    host.start();
    // The last GPUs come last in the rules too.
    let allocation = host.grant("job", json!({"gpu_ids": ["6", "7"]}));
    assert_eq!(host.reachable(&allocation, &["195:5", "195:7"]), ["195:7"]);
    let join_file = host.root.join("job/cgroup.procs");
    // No device opens faster than /dev/null, so none shows the fence's share more.
    for (what, device) in [("a granted GPU", "195:7"), ("/dev/null", "1:3")] {
        let (mut inside, mut outside) = (opener(&host, device, Some(&join_file)), opener(&host, device, None));
        let mut times: [Samples; 2] = Default::default();
        for _ in 0..bench.sized(TURNS) {
            times[0].add(inside());
            times[1].add(outside());
        }
        report.ratio(&format!("open of {what} in a fence / outside"), times[0].median(), times[1].median(), 1.2);
    }
}

/// Starts a child, and returns a way to have it time one turn.
fn opener(host: &Host, device: &str, join_file: Option<&Path>) -> impl FnMut() -> Duration + use<> {
    let mut command = Command::new(std::env::current_exe().unwrap());
    let mut child =
        command.arg("--open").arg(host.node(device)).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let (mut orders, mut answers) = (child.stdin.take().unwrap(), BufReader::new(child.stdout.take().unwrap()).lines());
    let pid = host.adopt(child);
    join_file.inspect(|join_file| fs::write(join_file, pid.to_string()).unwrap());
    move || {
        orders.write_all(b"\n").unwrap();
        Duration::from_nanos(answers.next().unwrap().unwrap().parse().unwrap())
    }
}

/// The child: for each line of input, the nanoseconds that one `open` and `close` take.
pub fn serve(node: &Path) {
    let open = || File::options().read(true).write(true).open(node);
    for _ in std::io::stdin().lines() {
        assert!(open().map_or_else(|error| can_open(&error.to_string()), |_| true), "the fence denies it");
        let began = Instant::now();
        (0..EACH_TURN).for_each(|_| drop(open()));
        println!("{}", (began.elapsed() / EACH_TURN).as_nanos());
    }
}
