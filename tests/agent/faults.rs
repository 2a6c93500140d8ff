//! A failing disk, and callers that take up connections.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::Command;

use crate::repair::open_fence;
use crate::support::*;

on_both_versions!(
    on_a_full_disk_only_grants_stop,
    a_nearly_full_disk_takes_no_new_command_and_keeps_the_rest_going,
    on_a_full_disk_a_cancel_is_final,
    on_a_full_disk_a_time_limit_is_not_forgotten,
    a_cancel_that_cannot_be_stored_ends_the_job_and_says_so,
    on_a_read_only_disk_jobs_are_recovered_from_their_labels
);

/// A small disk for the state, in a mount namespace of its own.
struct Disk {
    holder: u32,
    /// As seen from outside.
    path: PathBuf,
}

impl Disk {
    fn new(host: &Host) -> Self {
        let state = host.dir.join("state");
        fs::create_dir(&state).unwrap();
        let script = r#"mount -t tmpfs -o size=2m disk "$0" && : > "$0/mounted" && exec sleep 600"#;
        let holder =
            host.adopt(Command::new("unshare").args(["--mount", "sh", "-c", script]).arg(&state).spawn().unwrap());
        let path = PathBuf::from(format!("/proc/{holder}/root{}", state.display()));
        eventually("the disk", || path.join("mounted").exists());
        Self { holder, path }
    }

    fn inside(&self, program: &str) -> Command {
        let mut command = Command::new("nsenter");
        command.args(["--mount", "--target", &self.holder.to_string(), program]);
        command
    }

    fn start(&self, host: &mut Host) {
        let mut serve = self.inside(BIN);
        serve.args(host.serve().get_args()).stderr(fs::File::create(host.dir.join("log")).unwrap());
        host.start_with(serve);
    }

    fn remount(&self, host: &Host, how: &str) {
        assert!(
            self.inside("mount")
                .args(["-o", &format!("remount,{how}")])
                .arg(host.dir.join("state"))
                .status()
                .unwrap()
                .success()
        );
    }
}

fn on_a_full_disk_only_grants_stop(mut host: Host) {
    let disk = Disk::new(&host);
    disk.start(&mut host);
    let kept = host.grant_gpus("kept", 1);
    host.grant_gpus("ended", 7);
    host.expect(202, "PUT", "/v1/allocations/waiting", json!({"gpu_count": 1, "queue": true}));
    assert!(fs::write(disk.path.join("filler"), vec![1; 4 << 20]).is_err());
    host.refused("store_unavailable", "PUT", "/v1/allocations/new", json!({"gpu_count": 0}));
    assert!(!host.root.join("new").exists() && host.warnings().contains(&"store_unavailable".into()));
    host.release("ended");
    open_fence(&host, &host.root.join("kept"));
    eventually("the repair", || host.reachable(&kept, &EIGHT) == EIGHT[..1]);
    assert_eq!(host.allocation("waiting")["state"], "queued");

    fs::remove_file(disk.path.join("filler")).unwrap();
    host.becomes("waiting", "active");
    host.grant_gpus("new", 1);
    assert!(!host.warnings().contains(&"store_unavailable".into()));
    host.crash();
    disk.start(&mut host);
    assert_eq!(host.allocation("ended")["release_reason"], "requested");
}

fn a_nearly_full_disk_takes_no_new_command_and_keeps_the_rest_going(mut host: Host) {
    let disk = Disk::new(&host);
    disk.start(&mut host);
    let job = json!({"gpu_count": 1, "hold": true, "launch": {"command": ["true"]}});
    host.expect(201, "PUT", "/v1/jobs/before", job.clone());
    let free = || nix::sys::statvfs::statvfs(&disk.path).map(|it| it.blocks_free() * it.fragment_size()).unwrap();
    // A twentieth of the disk is kept.
    fs::write(disk.path.join("filler"), vec![1; free() as usize - (100 << 10)]).unwrap();
    let detail = host.refused("store_unavailable", "PUT", "/v1/jobs/new", job.clone());
    assert!(detail.contains("full, but for the room that running jobs need"), "{detail}");
    host.refused("not_found", "GET", "/v1/jobs/new", Value::Null);
    host.expect(200, "PUT", "/v1/jobs/before", job.clone());
    host.grant_gpus("plain", 1);

    fs::remove_file(disk.path.join("filler")).unwrap();
    host.expect(201, "PUT", "/v1/jobs/new", job);
}

/// One job runs and one waits, each of which would run again after a crash.
fn with_two_jobs(host: &mut Host) -> Disk {
    let disk = Disk::new(host);
    disk.start(host);
    let job = json!({"gpu_count": 8, "requeue": true, "retries": 1, "launch": {"command": ["sleep", "600"]}});
    host.expect(201, "PUT", "/v1/jobs/running", job.clone());
    host.becomes("running", "active");
    host.expect(201, "PUT", "/v1/jobs/waiting", job);
    disk
}

fn assert_both_are_cancelled(host: &Host) {
    for id in ["waiting", "running"] {
        let job = host.expect(200, "GET", &format!("/v1/jobs/{id}?wait_seconds=60"), Value::Null);
        assert_eq!((&job["outcome"], job["attempts"].as_array().unwrap().len()), (&json!("cancelled"), 1), "{id}");
    }
}

fn on_a_full_disk_a_cancel_is_final(mut host: Host) {
    let disk = with_two_jobs(&mut host);
    let reserve = || fs::metadata(disk.path.join("reserve")).unwrap().len();
    let whole = reserve();
    assert!(fs::write(disk.path.join("filler"), vec![1; 8 << 20]).is_err());
    host.refused("store_unavailable", "PUT", "/v1/allocations/new", json!({"gpu_count": 0}));
    assert_eq!(reserve(), whole);
    for id in ["waiting", "running"] {
        assert!(host.call("DELETE", &format!("/v1/jobs/{id}"), Value::Null).0 < 300);
        host.becomes(id, "released");
    }
    assert!(reserve() < whole);
    host.crash();

    fs::remove_file(disk.path.join("filler")).unwrap();
    disk.start(&mut host);
    assert_both_are_cancelled(&host);
    assert_eq!(reserve(), whole);
}

fn on_a_full_disk_a_time_limit_is_not_forgotten(mut host: Host) {
    let disk = Disk::new(&host);
    disk.start(&mut host);
    let job = json!({"gpu_count": 1, "time_limit_seconds": 3, "launch": {"command": ["sleep", "600"]}});
    host.expect(201, "PUT", "/v1/jobs/long", job);
    eventually("its command", || fs::read(host.root.join("long/cgroup.procs")).is_ok_and(|pids| !pids.is_empty()));
    assert!(fs::write(disk.path.join("filler"), vec![1; 8 << 20]).is_err());
    host.refused("store_unavailable", "PUT", "/v1/allocations/new", json!({"gpu_count": 0}));
    host.becomes("long", "released");
    host.crash();

    fs::remove_file(disk.path.join("filler")).unwrap();
    disk.start(&mut host);
    assert_eq!(host.expect(200, "GET", "/v1/jobs/long?wait_seconds=60", Value::Null)["outcome"], "timed_out");
}

fn a_cancel_that_cannot_be_stored_ends_the_job_and_says_so(mut host: Host) {
    let disk = with_two_jobs(&mut host);
    // The agent may take its room again between the two steps.
    eventually("a disk that is full to the last byte", || {
        let _ = fs::remove_file(disk.path.join("reserve"));
        let filler = fs::OpenOptions::new().append(true).create(true).open(disk.path.join("filler"));
        filler.unwrap().write_all(&vec![1; 8 << 20]).is_err() && !disk.path.join("reserve").exists()
    });
    for id in ["waiting", "running"] {
        let detail = host.refused("store_unavailable", "DELETE", &format!("/v1/jobs/{id}"), Value::Null);
        assert!(detail.contains("has taken effect") && detail.contains("full"), "{detail}");
        host.becomes(id, "released");
    }

    fs::remove_file(disk.path.join("filler")).unwrap();
    host.expect(200, "DELETE", "/v1/jobs/running", Value::Null);
    host.crash();
    disk.start(&mut host);
    assert_both_are_cancelled(&host);
}

fn on_a_read_only_disk_jobs_are_recovered_from_their_labels(mut host: Host) {
    let disk = Disk::new(&host);
    disk.start(&mut host);
    let kept = host.grant_gpus("kept", 1);
    host.grant_gpus("ended", 1);
    host.expect(200, "POST", "/v1/gpus/2/cordon", Value::Null);
    host.crash();
    disk.remount(&host, "ro");
    disk.start(&mut host);
    assert_eq!(host.allocation("kept"), kept);
    host.refused("store_unavailable", "PUT", "/v1/allocations/new", json!({"gpu_count": 2}));
    host.release("ended");
    disk.remount(&host, "rw");
    eventually("grants to resume", || host.call("PUT", "/v1/allocations/new", json!({"gpu_count": 2})).0 == 201);
    assert_eq!(
        (minors(&host.allocation("new")), &host.allocation("ended")["release_reason"]),
        (vec![1, 3], &json!("requested"))
    );
}

#[test]
fn a_store_deleted_under_the_agent_is_written_anew() {
    let mut host = Host::mock();
    host.start();
    host.grant_gpus("a", 8);
    host.expect(202, "PUT", "/v1/allocations/waiting", json!({"gpu_count": 1, "queue": true}));
    fs::remove_dir_all(host.dir.join("state")).unwrap();
    eventually("a new store", || host.dir.join("state/state.db").exists());
    host.grant_gpus("b", 0);
    host.restart();
    assert_eq!(host.allocation("waiting")["state"], "queued");
}

#[test]
fn idle_and_slow_connections_are_closed_and_starve_nobody() {
    let (mut host, port) = (Host::mock(), free_port());
    host.set(json!({"api": {"listen": format!("127.0.0.1:{port}"), "clients": [client("s", "schedule")]}}));
    let mut serve = Command::new("sh");
    serve.args(["-c", r#"ulimit -n 128; exec "$0" "$@" 2>/dev/null"#, BIN]).args(host.serve().get_args());
    host.start_with(serve);
    let mut slow_body = UnixStream::connect(host.dir.join("api.sock")).unwrap();
    slow_body.write_all(b"PUT /v1/allocations/slow HTTP/1.1\r\nHost: x\r\nContent-Length: 99\r\n\r\n{").unwrap();
    let mut idlers: Vec<TcpStream> = (0..300).map(|_| TcpStream::connect(("127.0.0.1", port)).unwrap()).collect();
    let _ = idlers[299].write_all(b"GET /v1/no");
    Caller::tcp(port).named("s").grant_gpus("a", 1);
    host.grant_gpus("b", 1);
    for mut idler in idlers {
        idler.set_read_timeout(Some(std::time::Duration::from_secs(60))).unwrap();
        let closed = idler.read_to_end(&mut Vec::new());
        assert!(closed.map_or_else(|error| error.kind() == std::io::ErrorKind::ConnectionReset, |_| true));
    }
    assert!(std::io::read_to_string(slow_body).unwrap().contains("did not arrive"));
}
