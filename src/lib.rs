//! A client for the gpufence agent, and the JSON types of its HTTP API.
//!
//! ```no_run
//! use gpufence::client::Client;
//! use gpufence::wire::Request;
//!
//! let agent = Client::builder("/run/gpufence/api.sock").build()?;
//! let allocation = agent.allocate(&"job-1".parse()?, &Request::gpus(2))?;
//! println!("{:?}", allocation.env);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

pub mod client;
#[allow(dead_code, unused_imports, reason = "the binary uses the rest")]
mod model;
pub mod wire;
