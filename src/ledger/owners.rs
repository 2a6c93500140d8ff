//! Giving uids to the owners of records from the first release, which stored only their names.

use std::sync::Arc;

use super::{Caller, Effect, HostEffect, Ledger};
use crate::model::{Owner, OwnerKey, User};

impl Ledger {
    /// It is tried each interval, since the name service may be down.
    pub(super) fn look_up_owners(&mut self) {
        let name = |key: &OwnerKey| if let OwnerKey::UserName(name) = key { Some(name.clone()) } else { None };
        let names: Vec<Arc<str>> = self.node.records.owners.keys().filter_map(name).collect();
        if !names.is_empty() && !std::mem::replace(&mut self.is_looking_up_users, true) {
            self.effects.push(Effect::Host(HostEffect::LookUpUsers(names)));
        }
    }

    pub(super) fn take_uids(&mut self, users: Vec<(Arc<str>, u32)>) {
        self.is_looking_up_users = false;
        users.iter().for_each(|(name, uid)| self.set_uid(name, *uid));
    }

    /// A call shows a user's name and uid together, and their limits must count all that they hold.
    pub(super) fn learn_uid(&mut self, caller: &Caller) {
        if let Owner::User(User { uid: Some(uid), name, .. }) = &caller.owner {
            self.set_uid(name, *uid);
        }
    }

    fn set_uid(&mut self, name: &Arc<str>, uid: u32) {
        if self.node.records.owners.contains_key(&OwnerKey::UserName(name.clone())) {
            self.update_all(|record| match &mut record.owner {
                Some(Owner::User(user)) if user.uid.is_none() && user.name == *name => user.uid = Some(uid),
                _ => {}
            });
        }
    }
}
