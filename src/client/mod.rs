//! A blocking client of the agent's HTTP API, over its Unix socket, ssh or TCP.
//!
//! In async code, make, use and drop it on a thread that may block.

mod builder;
mod jobs;
mod pages;
mod retry;
mod routes;
pub(crate) mod ssh;
mod streams;

use std::sync::Arc;

use reqwest::blocking::{RequestBuilder, Response};
use reqwest::{Method, Url};
use serde::Serialize;
use serde::de::DeserializeOwned;

pub use crate::model::DEFAULT_SOCKET;
use crate::wire::{Code, Problem};
pub use builder::Builder;
pub(crate) use builder::bearer;
pub(crate) use retry::{is_in_job, through_restarts, when_ready};
pub use streams::Events;

type Cause = Box<dyn std::error::Error + Send + Sync>;

/// Why a call failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The agent said no.
    #[error(transparent)]
    Refused(#[from] Problem),
    /// No answer came. The request may have taken effect, and is safe to repeat.
    #[error("cannot reach the agent at {address}")]
    #[non_exhaustive]
    Unreachable {
        /// The agent's socket or URL.
        address: String,
        /// What went wrong.
        source: Cause,
    },
    /// The login of an `ssh://` client has ended. The request may have taken effect; repeat it with a new client.
    #[error("lost the connection to {address}")]
    #[non_exhaustive]
    Disconnected {
        /// The agent's URL.
        address: String,
        /// What went wrong.
        source: Cause,
    },
    /// Something answered, but not as an agent does.
    #[error("cannot understand the answer from {address}")]
    #[non_exhaustive]
    BadAnswer {
        /// The agent's socket or URL.
        address: String,
        /// What went wrong.
        source: Cause,
    },
    /// The address, a token or a certificate is unusable, or ssh could not reach the agent.
    #[error("cannot set up a connection to {address}")]
    #[non_exhaustive]
    Setup {
        /// The agent's socket or URL.
        address: String,
        /// What went wrong.
        source: Cause,
    },
}

impl Error {
    /// The code of a refusal.
    pub fn code(&self) -> Option<Code> {
        match self {
            Self::Refused(problem) => Some(problem.code),
            _ => None,
        }
    }

    pub(crate) fn is_timeout(&self) -> bool {
        matches!(self, Self::Unreachable { source, .. } if source.downcast_ref().is_some_and(reqwest::Error::is_timeout))
    }

    /// This is what a call gives while the agent restarts.
    pub(crate) fn is_restart(&self) -> bool {
        matches!(self, Self::Unreachable { .. }) || self.code() == Some(Code::NotReady)
    }
}

/// A connection to one agent. It is cheap to clone.
#[derive(Clone, Debug)]
pub struct Client {
    http: reqwest::blocking::Client,
    base: Url,
    address: String,
    tunnel: Option<Arc<ssh::Tunnel>>,
}

impl Client {
    /// `address` is the path of a Unix socket, an `http://` or `https://` URL, or `ssh://[USER@]HOST[:PORT]`.
    pub fn builder(address: impl Into<String>) -> Builder {
        Builder::new(address.into())
    }

    /// The socket or URL, as it was given.
    pub fn address(&self) -> &str {
        &self.address
    }

    pub(crate) fn is_through_ssh(&self) -> bool {
        self.tunnel.is_some()
    }

    /// For a client through ssh: asks the `gpufence relay` on the agent's host, and not the agent.
    pub(crate) fn ask_relay<T: DeserializeOwned>(&self, question: &impl Serialize) -> Result<T, Error> {
        let tunnel = self.tunnel.as_ref().expect("the caller has checked that it is through ssh");
        let question = serde_json::to_string(question).expect("a question serialises");
        let answer = tunnel.ask(&question).map_err(|cause| self.cut_off(cause))?;
        serde_json::from_slice(&answer).map_err(|cause| self.bad_answer(cause))
    }

    fn route(&self, method: Method, segments: &[&str]) -> RequestBuilder {
        let mut url = self.base.clone();
        url.path_segments_mut().expect("an HTTP URL has a path").pop_if_empty().push("v1").extend(segments);
        self.http.request(method, url)
    }

    fn send(&self, request: RequestBuilder) -> Result<Response, Error> {
        let response = request.send().map_err(|cause| self.unreachable(cause))?;
        if response.status().is_success() {
            return Ok(response);
        }
        Err(Error::Refused(self.decode(response)?))
    }

    fn call<T: DeserializeOwned>(&self, request: RequestBuilder) -> Result<T, Error> {
        self.decode(self.send(request)?)
    }

    fn decode<T: DeserializeOwned>(&self, response: Response) -> Result<T, Error> {
        let status = response.status();
        let body = response.bytes().map_err(|cause| self.unreachable(cause))?;
        serde_json::from_slice(&body).map_err(|cause| self.bad_answer(format!("HTTP {status}: {cause}")))
    }

    fn bad_answer(&self, cause: impl Into<Cause>) -> Error {
        Error::BadAnswer { address: self.address.clone(), source: cause.into() }
    }

    /// No answer came, or a stream broke off.
    pub(crate) fn cut_off(&self, cause: impl Into<Cause>) -> Error {
        let address = self.address.clone();
        match self.tunnel.as_ref().and_then(|tunnel| tunnel.why_lost()) {
            Some(why) => Error::Disconnected { address, source: why.into() },
            None => Error::Unreachable { address, source: cause.into() },
        }
    }

    fn unreachable(&self, cause: reqwest::Error) -> Error {
        self.cut_off(cause.without_url())
    }
}
