//! `import-yarn`.

use std::process::ExitCode;

use anyhow::{Result, bail};
use clap::Args;

use super::connect::Connection;

#[derive(Args)]
pub(super) struct ImportYarn {}

impl ImportYarn {
    pub(super) fn execute(self, _: &Connection) -> Result<ExitCode> {
        bail!("not built yet")
    }
}
