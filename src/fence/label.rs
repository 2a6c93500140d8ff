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
    Ok(record.filter(|record| record.cgroup.as_ref().is_some_and(|named| named.path == cgroup.path)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fence::v1::Note;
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
}
