//! Submitted jobs, through `/v1/jobs` and the commands, mostly as ordinary users type them.

#[path = "../support/mod.rs"]
mod support;

mod api;
mod arrays;
mod clock;
mod commands;
mod endings;
mod host_faults;
mod lab;
mod lists;
mod names;
mod notices;
mod outcomes;
mod pipelines;
mod planning;
mod privacy;
mod reruns;
mod running;
mod signals;
mod slurm;
mod starting;
mod submitting;
mod surroundings;
