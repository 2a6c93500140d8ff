//! Who a caller on the Unix socket is, and whether it is in `users.group`.

use std::sync::Arc;
use std::time::Instant;

use nix::unistd::geteuid;
use tokio::net::unix::UCred;

use super::background::Background;
use crate::agent::Caller;
use crate::model::{Code, Owner, Refusal, Role};
use crate::process::{self, users};

/// So that a slow name service leaves threads for root's requests.
static LOOKUPS: Background = Background::new(4);

/// A write is refused here if the name service is why the caller may only read, so that the error can say so.
pub(super) async fn caller(peer: UCred, group: Arc<str>, is_write: bool) -> Result<Caller, Refusal> {
    // Root must not depend on the name service, and needs no group.
    if peer.uid() == 0 {
        return Ok(new_caller(&peer, "root", Role::Admin, vec![peer.gid()]));
    }
    let asked_at = Instant::now();
    LOOKUPS.run(move || look_up(&peer, &group, is_write, asked_at)).await
}

fn look_up(peer: &UCred, group: &str, is_write: bool, asked_at: Instant) -> Result<Caller, Refusal> {
    let uid = peer.uid();
    let found = users::membership(uid, group, asked_at);
    // The database knows of a member who has not logged in again yet.
    let mut groups = carried_groups(peer);
    groups.extend(found.user_groups.iter().flatten());
    groups.sort_unstable();
    groups.dedup();
    let role = if uid == geteuid().as_raw() {
        Role::Admin
    } else if found.group_gid.is_some_and(|gid| groups.contains(&gid)) {
        Role::User
    } else {
        Role::Read
    };
    let caller = new_caller(peer, &found.user_name.unwrap_or_else(|| uid.to_string()), role, groups);
    if role != Role::Read || !is_write {
        return Ok(caller);
    }
    let cause = match (found.service_answered, found.group_gid) {
        (true, Some(_)) => return Ok(caller),
        (true, None) => format!("the node's name service knows no group {group:?}. Create it, or change users.group"),
        (false, _) => format!(
            "the node's name service fails or does not answer, so the agent cannot tell who is in the group \
             {group:?}. Try again once `id {uid}` and `getent group {group}` work there"
        ),
    };
    Err(Code::Forbidden.because(format!("{} may only read: {cause}", caller.owner.in_words())))
}

/// A process can have groups that the database does not give its user, as a service's can.
fn carried_groups(peer: &UCred) -> Vec<u32> {
    let status = peer.pid().and_then(|pid| process::status(pid as u32)).filter(|status| status.euid == peer.uid());
    status.into_iter().flat_map(|status| status.groups).chain([peer.gid()]).collect()
}

fn new_caller(peer: &UCred, name: &str, role: Role, groups: Vec<u32>) -> Caller {
    Caller { owner: Owner::user(peer.uid(), name, groups), role, pid: peer.pid().map(|pid| pid as u32) }
}
