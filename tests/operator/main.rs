//! What an operator sees and does: status, metrics, usage, doctor, drain and the messages.
//! `tests/system/page` has the browser's part.

#[path = "../hardware/machine.rs"]
mod machine;
#[path = "../support/mod.rs"]
mod support;

mod cuda;
mod doctor;
mod drain;
mod hosts;
mod messages;
mod metrics;
mod page;
mod status;
mod usage;

use machine::Machine;
use support::{Caller, Host, client, eventually, free_port, json};

/// Text that would do something in a terminal or a metrics file, if it got there raw.
const ODD_TEXT: &str = "a\u{1b}[2J\"\\\n\u{202e}z";

/// Starts an agent on a machine with four NVIDIA cards.
fn on_nvidia() -> (Host, Machine) {
    let (mut host, machine) = (Host::mock(), Machine::nvidia(&[0, 1, 2, 3]));
    let (host_root, nvml_library) = (machine.root(), machine.library());
    let gpus = json!({"devices": null, "shared_devices": null, "host_root": host_root, "nvml_library": nvml_library});
    host.set(json!({"gpus": gpus})).start();
    eventually("NVML's first readings", || host.gpus()[0]["utilization_percent"] == 0);
    (host, machine)
}

/// Admits schedulers of these names over TCP.
fn admit<const N: usize>(host: &mut Host, names: [&str; N]) -> [Caller; N] {
    let (port, clients) = (free_port(), names.map(|name| client(name, "schedule")));
    host.set(json!({"api": {"listen": format!("127.0.0.1:{port}"), "clients": clients.as_slice()}}));
    names.map(|name| Caller::tcp(port).named(name))
}

/// Starts a command that is killed with the host. Returns its pid, and a reader of all that it has printed.
fn background(host: &Host, mut command: std::process::Command) -> (u32, impl Fn() -> String + use<>) {
    let path = host.dir.join(format!("printed-{}", fastrand::u64(..)));
    let file = std::fs::File::create(&path).unwrap();
    let child = command.stdout(file.try_clone().unwrap()).stderr(file).spawn().unwrap();
    (host.adopt(child), move || String::from_utf8_lossy(&std::fs::read(&path).unwrap()).into_owned())
}
