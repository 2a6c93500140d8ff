//! Counting the logs that releases before 0.2 have left against `launch.max_user_mib`. Their supervisors kept no account.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;

use super::{Agent, blocking};
use crate::model::{AllocationId, Owner};
use crate::process::launch::{self, log};

/// Until the store has been migrated, and the last of those supervisors has ended.
const PAUSE: Duration = Duration::from_secs(5);

/// Nothing is removed here. They are the first to go when their user's newer logs need the room.
pub(super) async fn count(agent: Agent) {
    let state_dir = agent.settings.state_dir();
    let Some(mut folders) = blocking(move || log::uncounted(&state_dir)).await else { return };
    while !folders.is_empty() {
        let agent = agent.clone();
        folders = blocking(move || count_ended(&agent, &folders).unwrap_or(folders)).await;
        if !folders.is_empty() {
            tokio::time::sleep(PAUSE).await;
        }
    }
    // If it fails, the next start looks again.
    let _ = blocking(move || log::note_all_counted(&agent.settings.state_dir())).await;
}

/// Gives the folders of the commands that still run.
fn count_ended(agent: &Agent, folders: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let (snapshot, archive) = (agent.snapshot(), agent.archive.open()?);
    let (mut running, mut ended) = (Vec::new(), Vec::new());
    for folder in folders.iter().filter(|folder| fs::exists(folder).unwrap_or(true)) {
        let id = folder.parent().and_then(|it| it.file_name()?.to_str()?.parse::<AllocationId>().ok());
        let Some(id) = id else { continue };
        if snapshot.node.record(&id).is_some_and(|record| record.released_at().is_none()) {
            running.push(folder.clone());
        } else if let Some(record) = archive.record(&id)? {
            // Of a command that was launched into an allocation, only its folder may still tell the user.
            let uid = record.submitted().map(|it| it.uid).or_else(|| launch::owner_of_working_folder(folder));
            let uid = uid.or(record.owner.as_ref().and_then(Owner::uid)).unwrap_or(0);
            ended.push((record.released_at(), folder, uid));
        } else if snapshot.node.record(&id).is_some() {
            // Its release has not reached the store.
            running.push(folder.clone());
        }
    }
    ended.sort();
    for (_, folder, uid) in ended {
        log::count(folder, uid)?;
    }
    Ok(running)
}
