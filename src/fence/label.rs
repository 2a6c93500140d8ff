//! Labels: values that stick to a cgroup, and outlive the agent and its store.
//!
//! A label is one byte with the format version, and then CBOR. JSON would not do: its escapes can
//! take the largest request past the 64 KiB of an extended attribute.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::layer::Layer;
use crate::model::{Cgroup, Record};

const FORMAT: u8 = 1;
/// Formats count up to this. Any other first byte is damage.
const LAST_FORMAT: u8 = 8;
const RECORD: &str = "record";

#[derive(Debug, thiserror::Error)]
#[error("the label on {0} is from a newer release: upgrade gpufence")]
pub(crate) struct NewerLabel(PathBuf);

pub(super) fn write(layer: Layer, folder: &Path, name: &str, value: &impl Serialize) -> Result<()> {
    let mut bytes = vec![FORMAT];
    ciborium::into_writer(value, &mut bytes)?;
    layer.set_note(folder, name, &bytes)
}

/// A damaged label is no label.
pub(super) fn read<T: DeserializeOwned>(layer: Layer, folder: &Path, name: &str) -> Result<Option<T>> {
    let bytes = layer.note(folder, name)?.unwrap_or_default();
    let Some((format, body)) = bytes.split_first() else { return Ok(None) };
    ensure!(!(FORMAT + 1..=LAST_FORMAT).contains(format), NewerLabel(folder.to_owned()));
    // The default buffer refuses a text of more than 4 KiB.
    Ok(ciborium::de::from_reader_with_buffer(body, &mut vec![0; body.len()]).ok().filter(|_| *format == FORMAT))
}

/// Puts a record on its cgroup. The processes' former cgroups might not fit, and stay out.
pub(crate) fn write_record(cgroup: &Cgroup, record: &Record) -> Result<()> {
    write(Layer::of(cgroup), &cgroup.path, RECORD, &Record { members: Vec::new(), ..record.clone() })
}

/// The record on a cgroup, unless it has been renamed since.
pub(crate) fn read_record(cgroup: &Cgroup) -> Result<Option<Record>> {
    let record: Option<Record> = read(Layer::of(cgroup), &cgroup.path, RECORD)?;
    let is_this =
        |named: &Cgroup| (&named.path, named.version, named.mock) == (&cgroup.path, cgroup.version, cgroup.mock);
    Ok(record.filter(|record| record.cgroup.as_ref().is_some_and(is_this) && is_sound(record)))
}

/// Damage can leave a label that still decodes. One that is not holding would free the GPUs of a running job.
fn is_sound(record: &Record) -> bool {
    record.holds() && record.released_at.is_none() && record.has_sound_amounts()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fence::v1::Note;
    use crate::model::{CgroupVersion, Phase};
    use crate::testing::{assert_whole, read_json, stored_formats};

    #[test]
    fn every_released_label_opens_whole() {
        fn check<T: DeserializeOwned + Serialize>(fixture: &Path, name: &str) {
            let label: T = read(Layer::Mock, fixture, name).unwrap().unwrap();
            assert_whole(&serde_json::to_value(label).unwrap(), &read_json(&fixture.join("labels.json"))[name]);
        }
        for fixture in stored_formats() {
            check::<Record>(&fixture, RECORD);
            check::<Vec<PathBuf>>(&fixture, "guards");
            check::<Note>(&fixture, "undo");
        }
    }

    #[test]
    fn a_record_that_no_agent_would_write_is_no_label() {
        let folder = tempfile::tempdir().unwrap();
        let mut sound: Record = read(Layer::Mock, &stored_formats()[0], RECORD).unwrap().unwrap();
        sound.cgroup.as_mut().unwrap().path = folder.path().into();
        let cgroup = sound.cgroup.clone().unwrap();
        let read_back = |damage: fn(&mut Record)| {
            let mut record = sound.clone();
            damage(&mut record);
            write_record(&cgroup, &record).unwrap();
            read_record(&cgroup).unwrap()
        };
        assert_eq!(read_back(|_| ()).as_ref(), Some(&sound));
        for damage in [
            |record: &mut Record| record.phase = Phase::Queued,
            |record: &mut Record| record.phase = Phase::Released,
            |record: &mut Record| record.released_at = Some(record.created_at),
            |record: &mut Record| record.edition = u64::MAX,
            |record: &mut Record| record.serial = u64::MAX,
            |record: &mut Record| record.request.memory_mib = Some(1 << 63),
            |record: &mut Record| record.request.share_mib = Some(u64::MAX),
            |record: &mut Record| record.request.cpus = Some(-1e300),
            |record: &mut Record| record.gpus[0].fraction = f64::NAN,
            |record: &mut Record| record.cgroup.as_mut().unwrap().mock = false,
            |record: &mut Record| record.cgroup.as_mut().unwrap().version = CgroupVersion::V2,
        ] {
            assert_eq!(read_back(damage), None);
        }
    }
}
