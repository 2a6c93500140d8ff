//! One kept-alive connection to the socket, on the calling thread, so that the time is the agent's.

use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicU64, Ordering};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use crate::support::Host;

static SERIAL: AtomicU64 = AtomicU64::new(0);

pub struct Line {
    stream: UnixStream,
    buffer: Vec<u8>,
}

impl Line {
    /// The agent closes it after ten idle seconds.
    pub fn to(host: &Host) -> Self {
        Self { stream: UnixStream::connect(host.dir.join("api.sock")).unwrap(), buffer: vec![0; 1 << 16] }
    }

    /// Reads the whole answer, which must have this status.
    pub fn call(&mut self, status: u16, method: &str, path: &str, body: &str) {
        let request = format!("{method} {path} HTTP/1.1\r\nhost: a\r\ncontent-length: {}\r\n\r\n{body}", body.len());
        self.stream.write_all(request.as_bytes()).unwrap();
        let mut filled = 0;
        loop {
            // As HTTP libraries wait. A blocking `read` is also woken, for nothing, when the agent takes the request.
            poll(&mut [PollFd::new(self.stream.as_fd(), PollFlags::POLLIN)], PollTimeout::NONE).unwrap();
            let count = self.stream.read(&mut self.buffer[filled..]).unwrap();
            assert!(count > 0, "{method} {path} got no answer");
            filled += count;
            let mut headers = [httparse::EMPTY_HEADER; 16];
            let mut answer = httparse::Response::new(&mut headers);
            let httparse::Status::Complete(head) = answer.parse(&self.buffer[..filled]).unwrap() else { continue };
            let length = answer.headers.iter().find(|header| header.name == "content-length").unwrap().value;
            if filled == head + str::from_utf8(length).unwrap().parse::<usize>().unwrap() {
                let text = || String::from_utf8_lossy(&self.buffer[..filled]);
                return assert_eq!(answer.code, Some(status), "{method} {path}: {}", text());
            }
        }
    }

    /// Returns the allocation's path. Its id is random, as most schedulers' are, and so lands anywhere in an index.
    pub fn grant(&mut self, gpus: usize) -> String {
        let path = format!("/v1/allocations/job-{:08x}-{}", fastrand::u32(..), SERIAL.fetch_add(1, Ordering::Relaxed));
        self.call(201, "PUT", &path, &format!(r#"{{"gpu_count": {gpus}}}"#));
        path
    }

    pub fn grant_and_release(&mut self) {
        let path = self.grant(2);
        self.call(200, "DELETE", &path, "");
    }
}

/// Makes `count` allocations. Four GPUs go to the first of them, and the rest get none.
pub fn fill(host: &Host, count: usize) {
    let mut line = Line::to(host);
    (0..count).for_each(|n| drop(line.grant(usize::from(n < 4))));
}

/// Leaves `count` released records.
pub fn wear(host: &Host, count: usize) {
    std::thread::scope(|scope| {
        for _ in 0..2 {
            let mut line = Line::to(host);
            scope.spawn(move || (0..count / 2).for_each(|_| line.grant_and_release()));
        }
    });
}
