//! The routes that stream: logs and events.

use std::io::{self, BufRead, BufReader, ErrorKind, Read};

use reqwest::Method;
use reqwest::blocking::Response;
use serde_json::{Value, json};

use super::{Client, Error};
use crate::wire::{self, AllocationId, Event, Stream};

impl Client {
    /// A launched command's output, from the byte `offset`. With `follow`, it ends when the allocation is released.
    ///
    /// A read fails when the agent goes away, after the client's timeout in silence, or when the agent has dropped
    /// a reader that read nothing for 30 seconds. Ask again from there.
    pub fn logs(
        &self,
        id: &AllocationId,
        stream: Stream,
        offset: u64,
        follow: bool,
    ) -> Result<impl Read + Send + use<>, Error> {
        let request = self.route(Method::GET, &["allocations", id.as_str(), "logs", &wire::word(stream)]);
        self.send(request.query(&[("offset", offset)]).query(&[("follow", follow)]))
    }

    /// The changes after a revision, or else from now.
    pub fn events(&self, after: Option<u64>) -> Result<Events, Error> {
        let request = self.route(Method::GET, &["events"]);
        let request = after.into_iter().fold(request, |request, revision| request.header("last-event-id", revision));
        Ok(Events { client: self.clone(), stream: Some(BufReader::new(self.send(request)?)) })
    }
}

/// Events, each with its revision. It ends with one error; go on with [`Client::events`] from the last revision.
#[derive(Debug)]
pub struct Events {
    client: Client,
    stream: Option<BufReader<Response>>,
}

impl Iterator for Events {
    type Item = Result<(u64, Event), Error>;

    fn next(&mut self) -> Option<Self::Item> {
        let event = next_event(self.stream.as_mut()?);
        Some(event.map_err(|cause| {
            self.stream = None;
            if cause.kind() == ErrorKind::InvalidData {
                self.client.bad_answer(cause)
            } else {
                self.client.cut_off(cause)
            }
        }))
    }
}

/// Passes over keep-alive comments, and the kinds of event that later releases add.
fn next_event(stream: impl BufRead) -> io::Result<(u64, Event)> {
    let invalid = |cause: String| io::Error::new(ErrorKind::InvalidData, cause);
    let (mut id, mut kind, mut data) = (String::new(), String::new(), String::new());
    for line in stream.lines() {
        let line = line?;
        match line.split_once(':') {
            Some(("id", value)) => id = value.trim().to_owned(),
            Some(("event", value)) => kind = value.trim().to_owned(),
            Some(("data", value)) => data.push_str(value),
            None if line.is_empty() && matches!(kind.as_str(), "allocation" | "gpu" | "node" | "drift" | "reset") => {
                let revision = id.parse().map_err(|_| invalid(format!("{id:?} is not a revision")))?;
                let event = serde_json::from_str::<Value>(&data)
                    .and_then(|data| serde_json::from_value(json!({"event": kind, "data": data})));
                return Ok((revision, event.map_err(|cause| invalid(cause.to_string()))?));
            }
            None if line.is_empty() => (kind, data) = Default::default(),
            _ => {}
        }
    }
    Err(ErrorKind::UnexpectedEof.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn comments_and_unknown_events_are_passed_over_and_half_an_event_is_none() {
        let mut stream =
            &b":\n\nid: 6\nevent: new\ndata: 1\n\nid: 7\r\nevent: reset\r\ndata: {\"revision\": 7}\r\n\r\n\
            id: 8\nevent: reset\ndata: {\"revision\": 8}\n"[..];
        assert_eq!(next_event(&mut stream).unwrap(), (7, Event::Reset(wire::Reset { revision: 7 })));
        assert_eq!(next_event(&mut stream).unwrap_err().kind(), ErrorKind::UnexpectedEof);
    }
}
