//! What is written to the store and to labels, as types of its own. No I/O.
//!
//! The model and the API can change without touching these. Here, a new field needs a default, and any other
//! change needs a new format, a module that reads the old one, and a folder in `fixtures/formats/`.

pub(crate) mod earlier;
mod ending;
mod inventory;
mod job;
mod launch;
mod parts;
mod patch;
mod record;
mod run_times;
mod terms;
#[cfg(test)]
pub(crate) mod tests;
mod usage;

use anyhow::{Result, ensure};

pub(crate) use job::{job_from_json, job_to_json, member_from_json, member_to_json};
pub(crate) use launch::{launch_from_json, launch_to_json};
pub(crate) use patch::Base;
pub(crate) use usage::{interval_from_json, interval_to_json};

use crate::model::{Checkpoint, Inventory, OwnerKey, ProcessId, Record};
pub(crate) use run_times::{run_times_from_json, run_times_to_json};

/// The format that this release writes.
pub(crate) const FORMAT: u8 = 3;

pub(crate) fn record_to_json(record: &Record) -> Result<String> {
    Ok(serde_json::to_string(&record::Record::from(record))?)
}

/// `format` is the one that it was written in.
pub(crate) fn record_from_json(format: u8, json: &[u8]) -> Result<Record> {
    if format == FORMAT { checked(serde_json::from_slice(json)?) } else { Ok(earlier::from_json(format, json)?.record) }
}

/// For a label. JSON would not do: its escapes can take the largest request past the 64 KiB of an
/// extended attribute. The members' former cgroups might not fit either, and stay out. So does the idle time,
/// since a label is not written again when the job goes back to work.
pub(crate) fn record_to_cbor(record: &Record) -> Result<Vec<u8>> {
    let (mut stored, mut bytes) = (record::Record::from(record), Vec::new());
    stored.members.clear();
    stored.measured.idle_for = None;
    stored.measured.idle_gpus.clear();
    ciborium::into_writer(&stored, &mut bytes)?;
    Ok(bytes)
}

pub(crate) fn record_from_cbor(format: u8, cbor: &[u8]) -> Result<Record> {
    if format == FORMAT { checked(from_cbor(cbor)?) } else { earlier::from_label(format, cbor) }
}

pub(crate) fn from_cbor<T: serde::de::DeserializeOwned>(cbor: &[u8]) -> Result<T> {
    // The default buffer refuses a text of more than 4 KiB.
    Ok(ciborium::de::from_reader_with_buffer(cbor, &mut vec![0; cbor.len()])?)
}

/// Every format has had the same one.
pub(crate) fn inventory_to_json(inventory: &Inventory) -> Result<String> {
    Ok(serde_json::to_string(&inventory::Inventory::from(inventory))?)
}

pub(crate) fn inventory_from_json(json: &[u8]) -> Result<Inventory> {
    Ok(serde_json::from_slice::<inventory::Inventory>(json)?.into())
}

pub(crate) fn checkpoint_to_json(Checkpoint { last_number, boot_id, at, trusted }: &Checkpoint) -> Result<String> {
    Ok(serde_json::to_string(&(last_number, boot_id, parts::Moment::from(*at), trusted))?)
}

pub(crate) fn checkpoint_from_json(json: &[u8]) -> Result<Checkpoint> {
    let (last_number, boot_id, at, trusted): (u64, _, parts::Moment, _) = serde_json::from_slice(json)?;
    ensure!(last_number < 1 << 62, "the last number is impossible");
    Ok(Checkpoint { last_number, boot_id, at: at.into(), trusted })
}

pub(crate) fn owner_key_to_text(key: &OwnerKey) -> String {
    match key {
        OwnerKey::Uid(uid) => format!("uid:{uid}"),
        OwnerKey::Client(name) => format!("client:{name}"),
        OwnerKey::Anonymous => String::new(),
    }
}

pub(crate) fn owner_key_from_text(text: &str) -> Option<OwnerKey> {
    match text.split_once(':')? {
        ("uid", uid) => uid.parse().ok().map(OwnerKey::Uid),
        ("client", name) => Some(OwnerKey::Client(name.into())),
        _ => None,
    }
}

/// For a mock cgroup.
pub(crate) fn processes_to_json(processes: &[ProcessId]) -> Result<Vec<u8>> {
    Ok(serde_json::to_vec(&all::<_, parts::Process>(processes.iter().copied()))?)
}

pub(crate) fn processes_from_json(json: &str) -> Result<Vec<ProcessId>> {
    Ok(all(serde_json::from_str::<Vec<parts::Process>>(json)?))
}

fn checked(stored: record::Record) -> Result<Record> {
    let record = Record::from(stored);
    check_amounts(&record)?;
    Ok(record)
}

/// Neither SQLite nor a label has a checksum, so damage can leave a record that still decodes. No agent writes
/// other amounts than these. They would overflow the ledger's sums, or not come back from the store.
fn check_amounts(record: &Record) -> Result<()> {
    /// All that 64 bits can address.
    const MAX_MIB: u64 = 1 << 44;
    let request = &record.request;
    // A share of no GPU may have any size.
    let share_mib = request.share_mib.filter(|_| !record.gpus().is_empty());
    let is_sound = record.edition.max(record.serial).max(record.number()) < 1 << 63
        && request.memory_mib.max(share_mib).is_none_or(|mib| mib <= MAX_MIB)
        && request.cpus.is_none_or(|cpus| (0.0..=u32::MAX.into()).contains(&cpus))
        && record.gpus().iter().all(|grant| (0.0..=1.0).contains(&grant.fraction));
    ensure!(is_sound, "the record of {} has impossible amounts", record.id);
    Ok(())
}

fn all<A, B: From<A>>(items: impl IntoIterator<Item = A>) -> Vec<B> {
    items.into_iter().map(B::from).collect()
}

/// Declares the stored twin of an enum of the model, so that renaming a value there changes nothing that is stored.
macro_rules! stored_enum {
    ($name:ident: $($value:ident),+) => {
        #[derive(Clone, Copy, PartialEq, serde::Serialize, serde::Deserialize)]
        #[serde(rename_all = "snake_case")]
        pub(super) enum $name {
            $($value),+
        }

        impl From<crate::model::$name> for $name {
            fn from(value: crate::model::$name) -> Self {
                match value {
                    $(crate::model::$name::$value => Self::$value),+
                }
            }
        }

        impl From<$name> for crate::model::$name {
            fn from(value: $name) -> Self {
                match value {
                    $($name::$value => Self::$value),+
                }
            }
        }
    };
}
use stored_enum;
