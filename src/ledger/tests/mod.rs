//! The ledger against a model of the host. Nothing here touches a file, a thread or a clock.

mod commands;
mod kernel;
mod rules;
mod shell;
mod simulation;
mod store;
mod world;
