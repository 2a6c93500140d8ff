//! Users and groups. Every lookup of the agent goes through here.
//!
//! The name service may be remote, and a call to it cannot be cancelled. So each lookup runs on a thread
//! of its own, and its caller waits for a short time only. Good answers are remembered, and stand in
//! while the service is down or slow.

mod database;
mod threads;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

use nix::unistd::User;
use serde::{Deserialize, Serialize};

use crate::model::{Code, Refusal};
use threads::LookupThreads;

/// How long a caller waits when there is no earlier answer to use.
const DEADLINE: Duration = Duration::from_secs(2);
/// How long it waits when there is one.
const SHORT_DEADLINE: Duration = Duration::from_millis(500);
/// How long a round of readings waits for the name of a uid that it has never seen.
const DISPLAY_DEADLINE: Duration = Duration::from_millis(250);
/// How often a name that is only displayed is looked up again.
const DISPLAY_REFRESH: Duration = Duration::from_secs(10);
const ACCOUNT_REFRESH: Duration = Duration::from_secs(1);

static THREADS: LookupThreads = LookupThreads::new();
static KNOWN: Mutex<Known> = Mutex::new(Known {
    users: BTreeMap::new(),
    groups_of: BTreeMap::new(),
    gids: BTreeMap::new(),
    group_names: BTreeMap::new(),
    display_lookups: BTreeMap::new(),
    last_account: None,
});

/// The last good answers. "No such entry" removes none, since many name services say that while they are down.
struct Known {
    users: BTreeMap<u32, User>,
    groups_of: BTreeMap<u32, Vec<u32>>,
    /// By the group's name.
    gids: BTreeMap<String, u32>,
    group_names: BTreeMap<u32, String>,
    /// When each uid's name was last looked up for display.
    display_lookups: BTreeMap<u32, Instant>,
    last_account: Option<(Instant, Account)>,
}

fn known() -> MutexGuard<'static, Known> {
    KNOWN.lock().expect("no panic is survived")
}

/// What the name service says, or last said, of a user and a group. `None` is what it has never said.
pub(crate) struct Membership {
    pub user_name: Option<String>,
    pub user_groups: Option<Vec<u32>>,
    pub group_gid: Option<u32>,
    /// False if the service failed, or took too long, this time.
    pub service_answered: bool,
}

/// Looks up a user and a group afresh. The deadline counts from `asked_at`.
pub(crate) fn membership(uid: u32, group: &str, asked_at: Instant) -> Membership {
    let can_do_without = known().groups_of.contains_key(&uid);
    let deadline = asked_at + if can_do_without { SHORT_DEADLINE } else { DEADLINE };
    let name = group.to_owned();
    let service_answered = THREADS.run_until(deadline, move || refresh_membership(uid, &name)) == Some(true);
    let known = known();
    Membership {
        user_name: known.users.get(&uid).map(|user| user.name.clone()),
        user_groups: known.groups_of.get(&uid).cloned(),
        group_gid: known.gids.get(group).copied(),
        service_answered,
    }
}

/// Returns whether every lookup was answered.
fn refresh_membership(uid: u32, group: &str) -> bool {
    let (group_found, user_found) = (refresh_group(group), refresh_user(uid));
    // getgrouplist reports no failure: it leaves out the groups of a service that is down.
    let can_list_groups = matches!((group_found, user_found), (Ok(true), _) | (Ok(false), Ok(true)));
    let user = known().users.get(&uid).filter(|_| can_list_groups).cloned();
    if let Some(user) = user {
        let Ok(groups) = database::groups_of(&user) else { return false };
        known().groups_of.insert(uid, groups);
    }
    group_found.is_ok() && user_found.is_ok()
}

/// Returns whether the service has such a group.
fn refresh_group(name: &str) -> nix::Result<bool> {
    let Some(gid) = database::gid_of(name)? else { return Ok(false) };
    known().gids.insert(name.to_owned(), gid);
    Ok(true)
}

/// Returns whether the service has such a user.
fn refresh_user(uid: u32) -> nix::Result<bool> {
    let Some(user) = database::user_with_uid(uid)? else { return Ok(false) };
    known().users.insert(uid, user);
    Ok(true)
}

/// Looks up a group in the background, so that its gid is known if the service goes down later.
pub(crate) fn learn_group(name: &str) {
    let name = name.to_owned();
    THREADS.start(move || refresh_group(&name));
}

/// A user's name for display, or else the uid. Only the first call for a uid waits.
pub(crate) fn user_name(uid: u32) -> String {
    let (now, last_lookup) = (Instant::now(), known().display_lookups.get(&uid).copied());
    // Nobody waits for a refresh, so without this check a service that hangs would get one for each uid.
    let is_due = |last: Instant| now - last > DISPLAY_REFRESH && THREADS.has_answered();
    if last_lookup.is_none_or(is_due)
        && let Some(answer) = THREADS.start(move || refresh_user(uid))
    {
        known().display_lookups.insert(uid, now);
        if last_lookup.is_none() {
            let _ = answer.recv_timeout(DISPLAY_DEADLINE);
        }
    }
    known().users.get(&uid).map_or_else(|| uid.to_string(), |user| user.name.clone())
}

/// For display. Those that have no name, or none in time, are left out.
pub(crate) fn group_names(mut gids: Vec<u32>) -> BTreeMap<u32, String> {
    gids.retain(|gid| !known().group_names.contains_key(gid));
    if !gids.is_empty() {
        let found = gids.into_iter().filter_map(|gid| Some((gid, database::group_name(gid)?)));
        THREADS.run_until(Instant::now() + DEADLINE, || {
            found.for_each(|(gid, name)| drop(known().group_names.insert(gid, name)))
        });
    }
    known().group_names.clone()
}

/// The uid of a user's name. `None` if there is no such user, or if the service gives no answer in time.
pub(crate) fn uid_of(name: &str) -> Option<u32> {
    Some(look_up(name, database::user_named, |user| user.name == name).ok()?.uid.as_raw())
}

/// The gid of a group's name or number, as the service gives it now or last gave it.
pub(crate) fn gid_of(group: &str) -> Option<u32> {
    let name = group.to_owned();
    THREADS.run_until(Instant::now() + DEADLINE, move || refresh_group(&name));
    known().gids.get(group).copied().or(group.parse().ok())
}

/// Whether the service has a user of this name. `None` if it fails, or gives no answer in time.
pub(crate) fn user_exists(name: &str) -> Option<bool> {
    let name = name.to_owned();
    Some(THREADS.run_until(Instant::now() + DEADLINE, move || database::user_named(&name))?.ok()?.is_some())
}

/// Whether the service has a group of this name. `None` if it fails, or gives no answer in time.
pub(crate) fn group_exists(name: &str) -> Option<bool> {
    let name = name.to_owned();
    THREADS.run_until(Instant::now() + DEADLINE, move || refresh_group(&name))?.ok()
}

/// Whether the service has had a user with this uid, without asking it again.
pub(crate) fn has_known(uid: u32) -> bool {
    known().users.contains_key(&uid)
}

/// A user by name, or else by uid.
pub(crate) fn find_user(name: &str) -> Result<User, Refusal> {
    look_up(name, database::user_by_name_or_uid, |user| user.name == name || name.parse() == Ok(user.uid.as_raw()))
}

/// All that it takes to run a command as a user.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Account {
    pub name: String,
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    pub home: OsString,
    pub shell: OsString,
}

/// The account that [`account_with_uid`] has just found, so that jobs which start in a burst share one lookup.
pub(crate) fn recent_account(uid: u32) -> Option<Account> {
    let is_fresh = |(at, last): &(Instant, Account)| last.uid == uid && at.elapsed() < ACCOUNT_REFRESH;
    known().last_account.clone().filter(is_fresh).map(|(_, account)| account)
}

/// That of the user with this uid, whatever name that has by now. No earlier answer stands in: while the service is
/// down, `getgrouplist` leaves out its groups and reports no failure.
pub(crate) fn account_with_uid(uid: u32) -> Result<Account, Refusal> {
    let look_up = move || {
        let Some(user) = database::user_with_uid(uid)? else { return Ok(None) };
        let groups = database::groups_of(&user)?;
        // The service may have gone down between the two lookups.
        nix::Result::Ok(database::user_with_uid(uid)?.map(|_| (user, groups)))
    };
    let answer = THREADS.run_until(Instant::now() + DEADLINE, look_up).and_then(Result::ok);
    let (user, groups) = answer.ok_or_else(|| no_answer(&uid.to_string()))?.ok_or_else(|| {
        Code::Internal.because(format!("the node's name service does not know the user with uid {uid}"))
    })?;
    let (home, shell) = (user.dir.into(), user.shell.into());
    let account = Account { name: user.name, uid, gid: user.gid.as_raw(), groups, home, shell };
    known().last_account = Some((Instant::now(), account.clone()));
    Ok(account)
}

fn look_up(
    name: &str,
    lookup: fn(&str) -> nix::Result<Option<User>>,
    is_wanted: impl Fn(&User) -> bool,
) -> Result<User, Refusal> {
    let earlier = known().users.values().find(|user| is_wanted(user)).cloned();
    let deadline = Instant::now() + if earlier.is_some() { SHORT_DEADLINE } else { DEADLINE };
    let wanted = name.to_owned();
    let answer = THREADS.run_until(deadline, move || {
        let found = lookup(&wanted);
        if let Ok(Some(user)) = &found {
            // A uid can have several names, and keeps the one that a lookup by uid has given.
            known().users.entry(user.uid.as_raw()).or_insert_with(|| user.clone());
        }
        found
    });
    match answer {
        Some(Ok(found)) => found.ok_or_else(|| no_such_user(name)),
        Some(Err(_)) | None => earlier.ok_or_else(|| no_answer(name)),
    }
}

fn no_such_user(name: &str) -> Refusal {
    Code::InvalidRequest.because(format!("this host has no user {name:?}"))
}

fn no_answer(name: &str) -> Refusal {
    Code::Internal.because(format!(
        "cannot look up the user {name:?}: the node's name service fails or does not answer. \
         Try again once `getent passwd` works there"
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_name_gives_a_uid_but_a_user_is_also_found_by_number() {
        assert_eq!([uid_of("root"), uid_of("0"), uid_of("no-such-user"), uid_of("a\0b")], [Some(0), None, None, None]);
        assert_eq!(find_user("0").unwrap().name, "root");
        assert_eq!(find_user("no-such-user").unwrap_err().code, Code::InvalidRequest);
    }
}
