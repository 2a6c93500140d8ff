//! Many connections over the one stream that ssh gives, so that a command logs in only once.
//!
//! A frame is a byte for its kind, then the channel's number and the length of its data as four bytes each, big-endian,
//! and then the data. A channel that is not read holds up the others.

use std::collections::HashMap;
use std::io::{self, ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex, MutexGuard};

const DATA: u8 = b'd';
const CLOSE: u8 = b'c';
const MAX_DATA_BYTES: usize = 1 << 16;

/// What a channel leads to. Each is also the kind of the frame that opens one.
#[derive(Clone, Copy)]
#[repr(u8)]
pub(super) enum Service {
    Agent = b'a',
    /// The relay itself, which reads one line and answers it.
    Question = b'q',
}

/// One end of the stream.
pub(super) struct Channels {
    output: Mutex<Box<dyn Write + Send>>,
    sockets: Mutex<Sockets>,
}

#[derive(Default)]
struct Sockets {
    by_number: HashMap<u32, Arc<UnixStream>>,
    last_number: u32,
    has_ended: bool,
}

impl Channels {
    pub(super) fn new(output: impl Write + Send + 'static) -> Arc<Self> {
        Arc::new(Self { output: Mutex::new(Box::new(output)), sockets: Mutex::default() })
    }

    /// Joins a socket to a service at the other end.
    pub(super) fn open(self: &Arc<Self>, service: Service, socket: UnixStream) {
        let number = {
            let mut sockets = self.sockets();
            sockets.last_number += 1;
            sockets.last_number
        };
        self.forward(number, socket, Some(service));
    }

    /// Passes on what the other end sends, until that ends. `connect` gives the socket for a channel that it opens.
    pub(super) fn receive(
        self: &Arc<Self>,
        mut input: impl Read,
        connect: impl Fn(Service) -> io::Result<UnixStream>,
    ) -> io::Error {
        loop {
            let (kind, number, data) = match read_frame(&mut input) {
                Ok(frame) => frame,
                Err(error) => return error,
            };
            let opened = [Service::Agent, Service::Question].into_iter().find(|service| *service as u8 == kind);
            match (kind, opened.map(&connect)) {
                (_, Some(Ok(socket))) => self.forward(number, socket, None),
                (_, Some(Err(_))) => drop(self.send(CLOSE, number, &[])),
                (DATA, _) => {
                    let socket = self.sockets().by_number.get(&number).cloned();
                    // Its reader may have gone. Then `forward` finds that too, and tells the other end.
                    let _ = socket.map(|socket| (&*socket).write_all(&data));
                }
                (CLOSE, _) => self.close(number),
                _ => return ErrorKind::InvalidData.into(),
            }
        }
    }

    /// Closes all channels, and any that are opened later.
    pub(super) fn end(&self) {
        let mut sockets = self.sockets();
        sockets.has_ended = true;
        for (_, socket) in sockets.by_number.drain() {
            let _ = socket.shutdown(Shutdown::Both);
        }
    }

    /// Sends what the socket reads, from a thread of its own.
    fn forward(self: &Arc<Self>, number: u32, socket: UnixStream, opens: Option<Service>) {
        let (channels, socket, mut sockets) = (self.clone(), Arc::new(socket), self.sockets());
        if sockets.has_ended {
            return;
        }
        sockets.by_number.insert(number, socket.clone());
        std::thread::spawn(move || {
            // If the stream has broken, `receive` ends, and its caller learns why before anything is closed.
            if let Some(service) = opens {
                let _ = channels.send(service as u8, number, &[]);
            }
            let mut buffer = vec![0; MAX_DATA_BYTES];
            while let Ok(count @ 1..) = (&*socket).read(&mut buffer) {
                let _ = channels.send(DATA, number, &buffer[..count]);
            }
            let _ = channels.send(CLOSE, number, &[]);
            channels.close(number);
        });
    }

    fn close(&self, number: u32) {
        if let Some(socket) = self.sockets().by_number.remove(&number) {
            let _ = socket.shutdown(Shutdown::Both);
        }
    }

    fn send(&self, kind: u8, number: u32, data: &[u8]) -> io::Result<()> {
        let frame = [&[kind][..], &number.to_be_bytes(), &(data.len() as u32).to_be_bytes(), data].concat();
        let mut output = self.output.lock().expect("writing does not panic");
        output.write_all(&frame).and_then(|()| output.flush())
    }

    fn sockets(&self) -> MutexGuard<'_, Sockets> {
        self.sockets.lock().expect("nothing panics with this lock")
    }
}

fn read_frame(input: &mut impl Read) -> io::Result<(u8, u32, Vec<u8>)> {
    let (mut kind, mut number, mut length) = ([0; 1], [0; 4], [0; 4]);
    for field in [&mut kind[..], &mut number, &mut length] {
        input.read_exact(field)?;
    }
    let length = u32::from_be_bytes(length) as usize;
    if length > MAX_DATA_BYTES {
        return Err(ErrorKind::InvalidData.into());
    }
    let mut data = vec![0; length];
    input.read_exact(&mut data)?;
    Ok((kind[0], u32::from_be_bytes(number), data))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The near end of a stream at whose far end the agent sends back what it gets, and no question can be asked.
    fn echoing() -> Arc<Channels> {
        let echo = |service| {
            let (Service::Agent, (ours, theirs)) = (service, UnixStream::pair()?) else {
                return Err(ErrorKind::ConnectionRefused.into());
            };
            std::thread::spawn(move || io::copy(&mut &theirs, &mut &theirs));
            Ok(ours)
        };
        let ends = <[UnixStream; 2]>::from(UnixStream::pair().unwrap()).map(|stream| {
            let channels = Channels::new(stream.try_clone().unwrap());
            let receiver = channels.clone();
            std::thread::spawn(move || receiver.receive(stream, echo));
            channels
        });
        ends[0].clone()
    }

    fn open(channels: &Arc<Channels>, service: Service) -> UnixStream {
        let (ours, theirs) = UnixStream::pair().unwrap();
        channels.open(service, theirs);
        ours
    }

    #[test]
    fn channels_keep_their_bytes_apart() {
        let channels = echoing();
        std::thread::scope(|scope| {
            for seed in 0..4 {
                let (socket, mut sent) = (open(&channels, Service::Agent), vec![0; 3 * MAX_DATA_BYTES + 1]);
                fastrand::Rng::with_seed(seed).fill(&mut sent);
                let (mut writer, mut back) = (socket.try_clone().unwrap(), vec![0; sent.len()]);
                let expected = sent.clone();
                scope.spawn(move || writer.write_all(&sent).unwrap());
                scope.spawn(move || assert!((&socket).read_exact(&mut back).is_ok() && back == expected));
            }
        });
    }

    #[test]
    fn a_channel_closes_if_its_service_is_away_or_the_stream_has_ended() {
        let channels = echoing();
        let (refused, before) = (open(&channels, Service::Question), open(&channels, Service::Agent));
        assert_eq!((&refused).read(&mut [0]).unwrap(), 0);
        channels.end();
        for mut socket in [before, open(&channels, Service::Agent)] {
            assert_eq!(socket.read(&mut [0]).unwrap(), 0);
        }
    }

    #[test]
    fn text_among_the_frames_ends_the_stream() {
        let error = Channels::new(io::sink()).receive(&b"You have new mail.\n"[..], |_| unreachable!());
        assert_eq!(error.kind(), ErrorKind::InvalidData);
    }
}
