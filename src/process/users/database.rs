//! The C library's user and group lookups. Each can block for any length of time.

use std::ffi::CString;
use std::mem::MaybeUninit;

use nix::errno::Errno;
use nix::unistd::{Gid, Group, Uid, User, getgrouplist};

/// Enough for a group of a million members.
const MAX_GROUP_BYTES: usize = 64 << 20;

pub(super) fn user_with_uid(uid: u32) -> nix::Result<Option<User>> {
    User::from_uid(Uid::from_raw(uid)).or_else(absent_or_failed)
}

pub(super) fn user_named(name: &str) -> nix::Result<Option<User>> {
    User::from_name(name).or_else(absent_or_failed)
}

pub(super) fn user_by_name_or_uid(name: &str) -> nix::Result<Option<User>> {
    match (user_named(name), name.parse()) {
        (Ok(None) | Err(_), Ok(uid)) => user_with_uid(uid),
        (by_name, _) => by_name,
    }
}

pub(super) fn groups_of(user: &User) -> nix::Result<Vec<u32>> {
    let name = CString::new(user.name.as_str()).map_err(|_| Errno::EINVAL)?;
    Ok(getgrouplist(&name, user.gid)?.into_iter().map(Gid::as_raw).collect())
}

pub(super) fn group_name(gid: u32) -> Option<String> {
    Some(Group::from_gid(Gid::from_raw(gid)).ok()??.name)
}

/// The buffer has to hold every member's name, and nix's `Group::from_name` gives up at 1 MiB.
#[allow(unsafe_code)]
pub(super) fn gid_of(group: &str) -> nix::Result<Option<u32>> {
    let Ok(name) = CString::new(group) else { return Ok(None) };
    let mut size = 16 << 10;
    loop {
        let mut buffer = Vec::<libc::c_char>::with_capacity(size);
        let (mut entry, mut found) = (MaybeUninit::<libc::group>::uninit(), std::ptr::null_mut());
        // SAFETY: the name ends with NUL, the buffer has room for `size` bytes, and all four outlive the call.
        let code =
            unsafe { libc::getgrnam_r(name.as_ptr(), entry.as_mut_ptr(), buffer.as_mut_ptr(), size, &mut found) };
        match code {
            // SAFETY: after a success, `found` is null or points to `entry`, which is filled in.
            0 => return Ok(unsafe { found.as_ref() }.map(|entry| entry.gr_gid)),
            libc::ERANGE if size < MAX_GROUP_BYTES => size *= 4,
            code => return absent_or_failed(Errno::from_raw(code)),
        }
    }
}

/// Some name services give an error for an entry that they do not have.
fn absent_or_failed<T>(error: Errno) -> nix::Result<Option<T>> {
    if matches!(error, Errno::ENOENT | Errno::ESRCH) { Ok(None) } else { Err(error) }
}
