//! `relay`: what `--agent ssh://HOST` runs on that host.

use anyhow::Result;

use super::connect::Connection;
use super::jobs;
use crate::client::ssh::relay;

pub(super) fn execute(connection: &Connection) -> Result<()> {
    Ok(relay::serve(connection.own_socket().map_err(|error| format!("{error:#}")), jobs::check_for_another_host)?)
}
