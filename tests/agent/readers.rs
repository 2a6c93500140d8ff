//! Readers that are slow, or that read nothing.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::net::UnixStream;
use std::process::Stdio;
use std::time::Duration;

use crate::support::*;

/// More than the kernel's buffers hold.
const LOG_BYTES: usize = 16 << 20;
const LOG: &str = "/v1/allocations/a/logs/stdout";

/// A host on which the allocation `a` has ended and left a long log, and its TCP port.
fn host_with_a_long_log() -> Option<(Host, u16)> {
    let (mut host, port) = (Host::real(Mode::V2)?, free_port());
    let api = json!({"listen": format!("127.0.0.1:{port}"), "clients": [client("boss", "admin")]});
    host.set(json!({"api": api, "launch": {"enabled": true}})).start();
    host.grant_gpus("a", 1);
    let launch = json!({"command": ["head", "-c", LOG_BYTES.to_string(), "/dev/zero"], "user": "nobody"});
    host.expect(201, "PUT", "/v1/allocations/a/launch", launch);
    host.becomes("a", "released");
    Some((host, port))
}

/// Sends a request, and reads only the first byte of its answer.
fn ask<S: Read + Write>(mut stream: S, path: &str) -> S {
    let headers = "Host: x\r\nAuthorization: Bearer token-boss\r\nConnection: close";
    write!(stream, "GET {path} HTTP/1.1\r\n{headers}\r\n\r\n").unwrap();
    stream.read_exact(&mut [0]).unwrap();
    stream
}

fn local(host: &Host) -> UnixStream {
    UnixStream::connect(host.dir.join("api.sock")).unwrap()
}

fn remote(port: u16) -> TcpStream {
    TcpStream::connect(("127.0.0.1", port)).unwrap()
}

fn open_sockets(host: &Host) -> usize {
    let descriptors = fs::read_dir(format!("/proc/{}/fd", host.agent_pid())).unwrap().flatten();
    let targets = descriptors.filter_map(|descriptor| fs::read_link(descriptor.path()).ok());
    targets.filter(|target| target.to_string_lossy().starts_with("socket:")).count()
}

/// The agent's memory, without the pages of its program file.
fn memory_mib(host: &Host) -> u64 {
    procfs::process::Process::new(host.agent_pid() as i32).unwrap().status().unwrap().rssanon.unwrap() >> 10
}

#[test]
fn a_reader_that_stops_is_dropped_and_a_pager_still_gets_the_whole_log() {
    let Some((host, port)) = host_with_a_long_log() else { return };
    let before = open_sockets(&host);
    let pagers = [&["logs", "a"][..], &["logs", "--follow", "a"]].map(|args| {
        let mut child = host.command(args).stdout(Stdio::piped()).spawn().unwrap();
        let mut output = child.stdout.take().unwrap();
        output.read_exact(&mut [0]).unwrap();
        (host.adopt(child), output)
    });
    let _stopped = (ask(local(&host), LOG), ask(remote(port), LOG));
    eventually("the agent to drop all four connections", || open_sockets(&host) <= before);
    for (pid, mut output) in pagers {
        let printed = 1 + output.read_to_end(&mut Vec::new()).unwrap();
        assert_eq!((printed, host.wait(pid)), (LOG_BYTES, 0));
    }
}

#[test]
fn a_reader_that_makes_progress_keeps_its_connection() {
    let Some((host, port)) = host_with_a_long_log() else { return };
    let mut readers: [(&str, Box<dyn Read>); 2] =
        [("the socket", Box::new(ask(local(&host), LOG))), ("TCP", Box::new(ask(remote(port), LOG)))];
    // 15 KB a second, for longer than the agent waits for a reader that has stopped.
    for _ in 0..350 {
        for (name, reader) in &mut readers {
            reader.read_exact(&mut [0; 1500]).unwrap_or_else(|error| panic!("cut off on {name}: {error}"));
        }
        std::thread::sleep(Duration::from_millis(100));
    }
    for (name, mut reader) in readers {
        let mut rest = Vec::new();
        reader.read_to_end(&mut rest).unwrap();
        assert!(rest.ends_with(b"\r\n0\r\n\r\n"), "cut off on {name}, with {} more bytes", rest.len());
    }
}

#[test]
fn unread_lists_of_waiting_allocations_share_one_copy() {
    let mut host = Host::mock();
    host.start();
    host.grant_gpus("first", 8);
    // The ids fall, so that their order is not that of arrival.
    let ids: Vec<String> = (0..4000).rev().map(|n| format!("job-{n:04}")).collect();
    for id in &ids {
        host.expect(202, "PUT", &format!("/v1/allocations/{id}"), json!({"gpu_count": 1, "queue": true}));
    }
    let _unread = leave_unread(&host, "/v1/allocations");
    host.grant_gpus("last", 0);

    let queued = host.get("/v1/allocations?state=queued");
    let queued = queued["allocations"].as_array().unwrap();
    assert_eq!(queued.len(), ids.len());
    for (ahead, (allocation, id)) in queued.iter().zip(&ids).enumerate() {
        assert_eq!((&allocation["id"], &allocation["queue_position"]), (&json!(id), &json!(ahead + 1)));
    }
    let active = host.get("/v1/allocations?state=active");
    assert_eq!(active["allocations"], json!([host.allocation("first"), host.allocation("last")]));
    assert_eq!(host.get("/v1/allocations?owner=nobody")["allocations"], json!([]));
}

#[test]
fn unread_lists_of_released_allocations_share_one_copy() {
    let mut host = Host::mock();
    host.start();
    let labels: Value = (0..64).map(|n| (format!("key-{n}"), "x".repeat(500))).collect();
    let released: Vec<Value> = (0..40)
        .map(|n| {
            host.grant(&format!("job-{n}"), json!({"gpu_count": 1, "labels": labels}));
            host.release(&format!("job-{n}"))
        })
        .collect();
    let _unread = leave_unread(&host, "/v1/allocations?state=released");
    assert_eq!(host.get("/v1/allocations?state=released")["allocations"], json!(released));
}

/// Asks for 200 answers, and checks after each that the agent stays small.
fn leave_unread(host: &Host, path: &str) -> Vec<UnixStream> {
    let one_more = |count| {
        let stream = ask(local(host), path);
        let memory = memory_mib(host);
        assert!(memory < 64, "{count} unread lists take the agent to {memory} MiB");
        stream
    };
    (1..=200).map(one_more).collect()
}
