//! The `gpufence` binary: the agent, and the commands that talk to it.
#![allow(dead_code, unused_imports)]

mod client;
mod config;
mod gpu;
mod ledger;
mod model;
mod wire;

fn main() {}
