//! Asking several hosts the same thing at the same time. Each agent knows nothing of the others.

mod list;

use std::collections::{HashMap, HashSet};
use std::process::ExitCode;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use clap::Args;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use serde::Serialize;

use super::connect::Connection;
use super::{output, request};
use crate::client::{self, Client};
use crate::model::words;
use crate::wire::Node;
pub(super) use list::{HOW_TO_LIST, listed};

const AT_ONCE: usize = 256;
/// A host that sees many failed logins bans their sender, so `--watch` does not try each second.
const PAUSE_AFTER_FAILED_LOGIN: Duration = Duration::from_secs(300);

#[derive(Args)]
pub(super) struct AllHosts {
    /// Ask each host in ~/.config/gpufence/hosts, /etc/gpufence/hosts or the file in GPUFENCE_HOSTS
    #[arg(long)]
    all_hosts: bool,
    /// With --all-hosts: give up on a host that is silent for this long
    #[arg(long, value_name = "DURATION", value_parser = timeout, default_value = "5s", requires = "all_hosts")]
    timeout: Duration,
}

impl AllHosts {
    /// `None` without the flag.
    pub(super) fn hosts<'a>(&self, connection: &'a Connection) -> Result<Option<Hosts<'a>>> {
        if !self.all_hosts {
            return Ok(None);
        }
        match listed()? {
            addresses if addresses.is_empty() => Err(output::hint(anyhow!("no hosts are listed"), HOW_TO_LIST)),
            addresses => Hosts::new(connection, addresses, self.timeout).map(Some),
        }
    }
}

pub(super) fn timeout(text: &str) -> Result<Duration> {
    Ok(Duration::from_secs(request::seconds(text)?.min(u32::MAX.into())))
}

/// Their connections are kept from one question to the next.
pub(super) struct Hosts<'a> {
    connection: &'a Connection,
    timeout: Duration,
    hosts: Vec<Host>,
}

struct Host {
    address: String,
    /// The client, or why there is none, and since when.
    connected: Option<(Result<Client, String>, Instant)>,
}

pub(super) struct Answer<T> {
    /// Its node's name, or its address if another has that name too.
    pub host: String,
    pub address: String,
    pub node: Node,
    pub value: T,
}

/// A host that has given no answer.
#[derive(Serialize)]
pub(super) struct Missing {
    pub address: String,
    pub error: String,
}

impl<'a> Hosts<'a> {
    pub(super) fn new(connection: &'a Connection, addresses: Vec<String>, timeout: Duration) -> Result<Self> {
        // Credentials that cannot be read are the caller's failure, and no host's.
        drop(connection.builder("")?);
        // Each host takes a dozen descriptors, and a login may at first have only 1,024.
        let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
        setrlimit(Resource::RLIMIT_NOFILE, most, most)?;
        let hosts = addresses.into_iter().map(|address| Host { address, connected: None }).collect();
        Ok(Self { connection, timeout, hosts })
    }

    /// In the order of the list. An agent that several addresses lead to answers only by the first.
    pub(super) fn ask_each<T: Send>(
        &mut self,
        question: impl Fn(&Client) -> Result<T, client::Error> + Sync,
    ) -> Vec<Result<Answer<T>, Missing>> {
        let (connection, timeout, count) = (self.connection, self.timeout, self.hosts.len());
        let mut replies = Vec::from_iter((0..count).map(|_| None));
        let waiting = Mutex::new(self.hosts.iter_mut().zip(&mut replies));
        let next = || waiting.lock().expect("asking does not panic").next();
        std::thread::scope(|scope| {
            for _ in 0..count.min(AT_ONCE) {
                scope.spawn(|| {
                    while let Some((host, reply)) = next() {
                        *reply = Some(host.ask(connection, timeout, &question));
                    }
                });
            }
        });
        let mut replies = Vec::from_iter(replies.into_iter().flatten());
        let mut seen = HashSet::new();
        replies.retain(|reply| reply.as_ref().map_or(true, |answer| seen.insert(answer.node.instance.clone())));
        let mut namesakes: HashMap<String, usize> = HashMap::new();
        for answer in replies.iter().flatten() {
            *namesakes.entry(answer.host.clone()).or_default() += 1;
        }
        for answer in replies.iter_mut().flatten().filter(|answer| namesakes[&answer.host] > 1) {
            answer.host = answer.address.clone();
        }
        replies
    }

    /// The same, with the answers apart from the hosts that gave none.
    pub(super) fn ask<T: Send>(
        &mut self,
        question: impl Fn(&Client) -> Result<T, client::Error> + Sync,
    ) -> (Vec<Answer<T>>, Vec<Missing>) {
        let (mut answers, mut missing) = (Vec::new(), Vec::new());
        for reply in self.ask_each(question) {
            match reply {
                Ok(answer) => answers.push(answer),
                Err(host) => missing.push(host),
            }
        }
        (answers, missing)
    }
}

impl Host {
    /// The login and the first answer together have `timeout`. So has each later answer, so that a long list can be read.
    fn ask<T>(
        &mut self,
        connection: &Connection,
        timeout: Duration,
        question: impl Fn(&Client) -> Result<T, client::Error>,
    ) -> Result<Answer<T>, Missing> {
        let (began, address) = (Instant::now(), self.address.clone());
        self.connected.take_if(|(client, since)| client.is_err() && since.elapsed() > PAUSE_AFTER_FAILED_LOGIN);
        let (client, _) = self.connected.get_or_insert_with(|| (connect(connection, &address, timeout), began));
        let client = client.as_ref().map_err(|error| Missing { address: address.clone(), error: error.clone() })?;
        let node = client.node_within(timeout.saturating_sub(began.elapsed()));
        match node.and_then(|node| Ok((node, question(client)?))) {
            Ok((node, value)) => Ok(Answer { host: node.name.clone(), address, node, value }),
            Err(error) if error.is_timeout() => {
                Err(Missing { address, error: format!("no answer within {}", words::duration(timeout)) })
            }
            Err(error) => {
                self.connected.take_if(|_| matches!(error, client::Error::Disconnected { .. }));
                Err(Missing { address, error: anyhow!(error).root_cause().to_string() })
            }
        }
    }
}

fn connect(connection: &Connection, address: &str, timeout: Duration) -> Result<Client, String> {
    if !address.contains('/') {
        return Err("write a URL, as in ssh://gpu-07 or https://gpu-07:7195, or the path of a socket".into());
    }
    // The prompts of several logins could not be told apart.
    let client =
        connection.builder(address).and_then(|builder| Ok(builder.timeout(timeout).without_prompts().build()?));
    client.map_err(|error| error.root_cause().to_string())
}

impl Missing {
    pub(super) fn describe(&self) -> String {
        format!("{} is left out: {}", self.address, self.error)
    }
}

/// Names the missing hosts on standard error. They are a failure if the output `must_be_whole`.
pub(super) fn report(missing: &[Missing], must_be_whole: bool) -> ExitCode {
    for host in missing {
        output::note(format_args!("gpufence: {}", host.describe()));
    }
    if must_be_whole && !missing.is_empty() { ExitCode::FAILURE } else { ExitCode::SUCCESS }
}
