//! Who may do what.

use super::NodeState;
use crate::model::{Code, Origin, Owner, Record, Refusal, Role};

/// Who is asking.
#[derive(Clone, Debug)]
pub(crate) struct Caller {
    pub owner: Owner,
    pub role: Role,
    /// Known on the Unix socket only.
    pub pid: Option<u32>,
}

impl Caller {
    fn refuse(&self, what: impl std::fmt::Display) -> Result<(), Refusal> {
        Err(Code::Forbidden.because(format!("{} {what}", self.owner.in_words())))
    }

    pub(crate) fn owns(&self, record: &Record) -> bool {
        record.owner.as_ref().is_some_and(|owner| owner.is(&self.owner))
    }

    pub(crate) fn may_allocate(&self) -> Result<(), Refusal> {
        match (self.role, &self.owner) {
            (Role::Read, Owner::User(_)) => {
                self.refuse("may not ask for GPUs here; an administrator can add you to the group in users.group (gpufence by default)")
            }
            (Role::Read, _) => self.refuse("has the role read; to change anything it needs the role schedule or admin"),
            _ => Ok(()),
        }
    }

    pub(crate) fn may_manage(&self, record: &Record) -> Result<(), Refusal> {
        self.may_allocate()?;
        let permitted = self.role == Role::Admin
            || self.owns(record)
            || (self.role == Role::Schedule && record.origin == Origin::Adopted);
        if permitted {
            Ok(())
        } else {
            self.refuse(format_args!(
                "is not the owner of {}; only its owner or an administrator can change it",
                record.id
            ))
        }
    }

    pub(crate) fn may_administer(&self, what: &str) -> Result<(), Refusal> {
        if self.role == Role::Admin {
            Ok(())
        } else {
            self.refuse(format_args!("cannot {what}: only root, or a client with the role admin, can"))
        }
    }
}

impl NodeState {
    /// Whether `caller` may join, launch or end a process with these uids.
    pub(super) fn may_act_as(&self, caller: &Caller, uids: &[u32]) -> Result<(), Refusal> {
        let min_uid = self.policy.min_uid;
        let barred = uids.iter().find(|uid| match caller.role {
            Role::Admin => false,
            Role::Schedule => **uid < min_uid,
            Role::User | Role::Read => Some(**uid) != caller.owner.uid(),
        });
        match (barred, caller.role) {
            (None, _) => Ok(()),
            (Some(uid), Role::Schedule) => caller
                .refuse(format_args!("cannot act for uid {uid}, since users.min_uid allows only {min_uid} and above")),
            (Some(uid), _) => caller.refuse(format_args!("cannot use a process of another user (uid {uid})")),
        }
    }

    pub(super) fn check_launching_is_on(&self) -> Result<(), Refusal> {
        let off = "submit and launch are turned off on this host; an administrator has to set launch.enabled = true";
        if self.settings.may_launch { Ok(()) } else { Err(Code::Forbidden.because(off)) }
    }

    pub(crate) fn may_launch(&self, caller: &Caller) -> Result<(), Refusal> {
        self.check_launching_is_on()?;
        match caller.role {
            Role::Schedule | Role::Admin => Ok(()),
            Role::Read | Role::User => caller.refuse(
                "cannot launch into an existing allocation, which needs the role schedule; use `gpufence submit`",
            ),
        }
    }
}
