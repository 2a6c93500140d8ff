//! `status`: the GPUs, who holds them, and the queue.

mod all_hosts;
mod screen;
mod view;

use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use clap::Args;
use jiff::Timestamp;
use serde::Serialize;

use super::connect::{Connection, through_restarts, when_ready};
use super::hosts::AllHosts;
use super::output;
use crate::client::{self, Client};
use crate::wire::{Allocation, AllocationFilter, Gpu, Node, Queue, Reservation};
use screen::Screen;

const COLUMNS: usize = 80;

#[derive(Args)]
pub(super) struct Status {
    /// Show it again every second
    #[arg(long)]
    watch: bool,
    /// Print long ids and names in full, even beyond 80 columns
    #[arg(long)]
    wide: bool,
    #[command(flatten)]
    hosts: AllHosts,
}

#[derive(Serialize)]
struct Report {
    node: Node,
    gpus: Vec<Gpu>,
    /// For the screen, only those that are not queued.
    allocations: Vec<Allocation>,
    queue: Queue,
    reservations: Vec<Reservation>,
}

impl Status {
    pub(super) fn execute(self, connection: &Connection) -> Result<ExitCode> {
        if let Some(hosts) = self.hosts.hosts(connection)? {
            return all_hosts::execute(&self, hosts, connection.json);
        }
        let client = connection.client()?;
        let mut report = when_ready(|| fetch(&client, connection.json))?;
        loop {
            let draw = |screen: &mut Screen| view::draw(screen, &report, Timestamp::now());
            if connection.json { output::json(&report) } else { self.show(COLUMNS, draw) }?;
            if !self.watch {
                return Ok(ExitCode::SUCCESS);
            }
            std::thread::sleep(Duration::from_secs(1));
            report = fetch(&client, connection.json).or_else(|error| {
                output::note(format_args!("{error}; waiting for it"));
                through_restarts(|| fetch(&client, connection.json))
            })?;
        }
    }

    fn show(&self, columns: usize, draw: impl FnOnce(&mut Screen)) -> Result<()> {
        let mut screen = Screen::new(if self.wide { usize::MAX } else { columns }, output::has_colour());
        draw(&mut screen);
        let text = match (self.watch, io::stdout().is_terminal()) {
            (false, _) => screen.text,
            (true, false) => screen.text + "\n",
            // Overwriting each line, and then clearing what is left, does not flicker.
            (true, true) => format!("\x1b[H{}\x1b[J", screen.text.replace('\n', "\x1b[K\n")),
        };
        let mut stdout = io::stdout().lock();
        stdout.write_all(text.as_bytes())?;
        Ok(stdout.flush()?)
    }
}

fn fetch(client: &Client, with_queued: bool) -> Result<Report, client::Error> {
    Ok(Report {
        node: client.node()?,
        gpus: client.gpus()?.gpus,
        allocations: match with_queued {
            true => client.allocations(&AllocationFilter::default())?.allocations,
            false => client.active_allocations()?,
        },
        queue: if with_queued { client.queue()? } else { client.folded_queue()? },
        reservations: client.reservations()?.reservations,
    })
}
