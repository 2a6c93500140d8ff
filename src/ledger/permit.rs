//! Who may do what.

use super::Ledger;
use crate::model::{Code, Origin, Owner, Record, Refusal, Role};

/// Who is asking.
#[derive(Clone, Debug)]
pub(crate) struct Caller {
    pub owner: Owner,
    pub role: Role,
    /// Known on the Unix socket only.
    pub uid: Option<u32>,
    pub pid: Option<u32>,
    /// The gids that a local caller's process carries, and those that the name service lists for its user.
    /// Root has only the gid of its process.
    pub groups: Vec<u32>,
}

impl Caller {
    fn refuse(&self, what: impl std::fmt::Display) -> Result<(), Refusal> {
        Err(Code::Forbidden.because(format!("{} {what}", self.owner)))
    }

    pub(crate) fn may_allocate(&self) -> Result<(), Refusal> {
        match (self.role, self.uid) {
            (Role::Read, Some(_)) => {
                self.refuse("may only read: ask to be added to the group in users.group (gpufence by default)")
            }
            (Role::Read, None) => self.refuse("has the role read, and may only read"),
            _ => Ok(()),
        }
    }

    pub(crate) fn may_manage(&self, record: &Record) -> Result<(), Refusal> {
        self.may_allocate()?;
        let permitted = self.role == Role::Admin
            || record.owner.as_ref() == Some(&self.owner)
            || (self.role == Role::Schedule && record.origin == Origin::Adopted);
        if permitted { Ok(()) } else { self.refuse(format_args!("does not own the allocation {}", record.id)) }
    }

    pub(crate) fn may_administer(&self, what: &str) -> Result<(), Refusal> {
        if self.role == Role::Admin {
            Ok(())
        } else {
            self.refuse(format_args!("cannot {what}: that takes the role admin"))
        }
    }
}

impl Ledger {
    /// Whether `caller` may join, or launch, a process with these uids.
    pub(crate) fn may_act_as(&self, caller: &Caller, uids: &[u32]) -> Result<(), Refusal> {
        let min_uid = self.quota.min_uid;
        let barred = uids.iter().find(|uid| match caller.role {
            Role::Admin => false,
            Role::Schedule => **uid < min_uid,
            Role::User | Role::Read => Some(**uid) != caller.uid,
        });
        match (barred, caller.role) {
            (None, _) => Ok(()),
            (Some(uid), Role::Schedule) => {
                caller.refuse(format_args!("cannot act for uid {uid}: users.min_uid is {min_uid}"))
            }
            (Some(uid), _) => caller.refuse(format_args!("cannot join a process of another user (uid {uid})")),
        }
    }
}
