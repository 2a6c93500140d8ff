//! Finding the agent.

use std::fs;
use std::io::ErrorKind;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use clap::Args;

use super::{output, simulate};
use crate::client::ssh::Destination;
use crate::client::{self, Builder, Client, DEFAULT_SOCKET};
pub(super) use crate::client::{through_restarts, when_ready};
use crate::config;

/// Slurm's own commands wait about as long for their controller.
const RESTART_PATIENCE: Duration = Duration::from_secs(10);

#[derive(Args)]
#[command(next_help_heading = "Reaching the agent")]
pub(super) struct Connection {
    /// The agent's socket, its URL, or ssh://[USER@]HOST [default: the local agent, or a simulated one if none is installed]
    #[arg(long, global = true, env = "GPUFENCE_AGENT", value_name = "SOCKET|URL")]
    agent: Option<String>,
    /// A file with the bearer token [default: $GPUFENCE_TOKEN]
    #[arg(long, global = true, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// Trust these certificates, in place of the system's
    #[arg(long, global = true, value_name = "FILE")]
    ca: Option<PathBuf>,
    /// A client certificate
    #[arg(long, global = true, value_name = "FILE", requires = "key")]
    cert: Option<PathBuf>,
    /// Its private key
    #[arg(long, global = true, value_name = "FILE", requires = "cert")]
    key: Option<PathBuf>,
    /// Print JSON
    #[arg(long, global = true)]
    pub json: bool,
}

impl Connection {
    /// A client of an agent that is there, as far as can be told without a request.
    pub(super) fn client(&self) -> Result<Client> {
        let address = match self.named() {
            Some(url) if is_url(url) => url.to_owned(),
            _ => self.own_socket()?,
        };
        Ok(self.builder(&address)?.build()?)
    }

    /// That of an agent on this host, even if the agent that was named is on another.
    pub(super) fn own_socket(&self) -> Result<String> {
        match self.named().filter(|address| !is_url(address)) {
            Some(socket) => listening(socket.into()),
            None => local_agent(),
        }
    }

    /// For a command that works only on the agent's own host. `typed` is that command, as one would type it there.
    pub(super) fn refuse_ssh(&self, name: &str, typed: &str) -> Result<()> {
        let Some(address) = self.agent.as_deref().filter(|it| Destination::is_meant_by(it)) else { return Ok(()) };
        let there: Destination = address.parse().map_err(anyhow::Error::msg)?;
        Err(anyhow!(
            "{name} works only on the agent's own host, and the agent is {address}. Type: ssh -t {there} {typed}"
        ))
    }

    /// For the commands that a job's script builds on. Inside a job it waits for an agent that is away.
    pub(super) fn patient_client(&self) -> Result<Client> {
        if self.named().is_some_and(is_url) {
            return self.client();
        }
        Ok(self.builder(&self.await_socket(Duration::ZERO)?)?.build()?)
    }

    /// For Slurm's commands, whose callers may take a failure for the end of their job. So it waits for an agent that
    /// restarts, also outside a job.
    pub(super) fn socket_client(&self, name: &str) -> Result<Client> {
        // They take users, groups and the node's name from the host that they run on.
        self.refuse_ssh("it", &format!("{name} …"))?;
        ensure!(!self.named().is_some_and(is_url), "it needs the agent's Unix socket, and GPUFENCE_AGENT is a URL");
        let is_expected = self.named().is_some() || is_agent_installed();
        let socket = self.await_socket(if is_expected { RESTART_PATIENCE } else { Duration::ZERO })?;
        Ok(self.builder(&socket)?.build()?)
    }

    /// Waits for `patience`. Inside a job it then says so and goes on waiting, since a failure would cost the job.
    fn await_socket(&self, patience: Duration) -> Result<String> {
        let (began, mut has_told) = (Instant::now(), false);
        let socket = Path::new(self.named().unwrap_or(DEFAULT_SOCKET));
        loop {
            match self.own_socket() {
                Err(_) if began.elapsed() < patience => {}
                Err(_) if client::is_in_job() && may_come_back(socket) => {
                    if !std::mem::replace(&mut has_told, true) {
                        output::note(format_args!("gpufence: waiting for the agent at {}", socket.display()));
                    }
                }
                found => return found,
            }
            sleep(Duration::from_millis(100));
        }
    }

    fn named(&self) -> Option<&str> {
        self.agent.as_deref().filter(|address| !address.is_empty())
    }

    /// A builder with the credentials that the flags give.
    pub(super) fn builder(&self, address: &str) -> Result<Builder> {
        let read = |file: &PathBuf| fs::read(file).with_context(|| format!("cannot read {}", file.display()));
        let mut builder = Client::builder(address);
        if let Some(file) = &self.token_file {
            builder = builder.token(crate::model::text::decode(&read(file)?));
        } else if let Ok(token) = std::env::var("GPUFENCE_TOKEN")
            && !token.trim().is_empty()
        {
            builder = builder.token(token);
        }
        if let Some(file) = &self.ca {
            builder = builder.ca(read(file)?);
        }
        if let Some((cert, key)) = self.cert.as_ref().zip(self.key.as_ref()) {
            builder = builder.identity(&read(cert)?, &read(key)?);
        }
        Ok(builder)
    }
}

fn is_url(address: &str) -> bool {
    address.contains("://")
}

/// False where no agent could be reached even if one ran, as in a container that has a job's variables but not its files.
fn may_come_back(socket: &Path) -> bool {
    let is_denied = UnixStream::connect(socket).is_err_and(|error| error.kind() == ErrorKind::PermissionDenied);
    !is_denied && socket.with_file_name(".").exists()
}

/// Whether this host has a real agent, running or not. That agent's socket goes when it stops, but the socket's
/// folder stays. Between a boot and its first start, only its settings are there.
pub(super) fn is_agent_installed() -> bool {
    let signs = Path::new(DEFAULT_SOCKET).parent().into_iter().chain([Path::new(config::DEFAULT_PATH)]);
    signs.map(Path::try_exists).any(|exists| exists.unwrap_or(true))
}

fn local_agent() -> Result<String> {
    listening(DEFAULT_SOCKET.into()).or_else(|error| {
        match simulate::sockets().into_iter().find_map(|socket| listening(socket).ok()) {
            None => Err(error),
            // While the real agent restarts, a job must not get pretended GPUs instead.
            Some(simulated) if is_agent_installed() => Err(output::hint(
                error,
                format!("start it with `sudo systemctl start gpufence`, or use the simulated one: --agent {simulated}"),
            )),
            Some(simulated) => Ok(simulated),
        }
    })
}

fn listening(socket: PathBuf) -> Result<String> {
    match UnixStream::connect(&socket) {
        Ok(_) => Ok(socket.to_string_lossy().into_owned()),
        Err(error) => Err(output::hint(
            anyhow::Error::new(error).context(format!("no agent is running at {}", socket.display())),
            "start it with `sudo systemctl start gpufence`, or try one without GPUs: gpufence serve --simulate 8",
        )),
    }
}
