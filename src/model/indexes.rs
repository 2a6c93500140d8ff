//! The indexes of an array's members.

use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use serde_with::{DeserializeFromStr, SerializeDisplay};
use utoipa::ToSchema;

const MAX_INDEXES: usize = 10_000;

/// A set of whole numbers, written as in `0-79`, `1,3,9` or `0-79:2`. It is never empty.
#[derive(Clone, Debug, PartialEq, Eq, SerializeDisplay, DeserializeFromStr, ToSchema)]
#[schema(value_type = String, pattern = "^[0-9]+(-[0-9]+(:[0-9]+)?)?(,[0-9]+(-[0-9]+(:[0-9]+)?)?)*$", example = "0-79")]
pub struct Indexes(Arc<[u32]>);

/// Text that gives no usable indexes.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct InvalidIndexes(String);

impl Indexes {
    pub(crate) const MOST: usize = MAX_INDEXES;

    /// In rising order.
    pub fn as_slice(&self) -> &[u32] {
        &self.0
    }

    pub(crate) fn contains(&self, index: u32) -> bool {
        self.0.binary_search(&index).is_ok()
    }

    /// `None` if there are none.
    pub(crate) fn of(indexes: BTreeSet<u32>) -> Option<Self> {
        (!indexes.is_empty()).then(|| Self(indexes.into_iter().collect()))
    }
}

impl FromStr for Indexes {
    type Err = InvalidIndexes;

    fn from_str(text: &str) -> Result<Self, InvalidIndexes> {
        let number = |text: &str| {
            let advice = "write an array as in 0-79, 1,3,9 or 0-79:2";
            text.trim().parse::<u32>().map_err(|_| InvalidIndexes(format!("{text:.40?} is no number; {advice}")))
        };
        let (mut all, mut listed) = (BTreeSet::new(), 0);
        for part in text.split(',') {
            let (range, step) = part.split_once(':').unwrap_or((part, "1"));
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            let (first, last, step) = (number(first)?, number(last)?, number(step)?);
            if first > last || step == 0 {
                return Err(InvalidIndexes(format!(
                    "{part:.40} has no index in it; write the lower one first, as in 0-79"
                )));
            }
            // Ranges may overlap, but not so often that reading them would take long.
            listed += u64::from((last - first) / step) + 1;
            if listed <= 10 * MAX_INDEXES as u64 {
                all.extend((first..=last).step_by(step as usize));
            }
            if all.len() > MAX_INDEXES || listed > 10 * MAX_INDEXES as u64 {
                return Err(InvalidIndexes(format!("an array may have {MAX_INDEXES} jobs at most")));
            }
        }
        Ok(Self(all.into_iter().collect()))
    }
}

impl fmt::Display for Indexes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut rest = self.as_slice();
        while let [first, later @ ..] = rest {
            let step = later.first().map_or(1, |second| second - first);
            let steps = rest.windows(2).take_while(|pair| pair[1] - pair[0] == step).count();
            let steps = if step > 1 && steps < 2 { 0 } else { steps };
            match (steps, step) {
                (0, _) => write!(f, "{first}")?,
                (_, 1) => write!(f, "{first}-{}", rest[steps])?,
                _ => write!(f, "{first}-{}:{step}", rest[steps])?,
            }
            rest = &rest[steps + 1..];
            if !rest.is_empty() {
                f.write_str(",")?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn indexes_are_ranges_with_steps_and_are_written_as_they_are_read() {
        assert_eq!("9,0-4:2,2".parse::<Indexes>().unwrap().as_slice(), [0, 2, 4, 9]);
        for text in ["7", "0-9999", "1,3-5", "0-78:2,100,4294967295"] {
            assert_eq!(text.parse::<Indexes>().unwrap().to_string(), text);
        }
    }

    #[test]
    fn bad_indexes_are_refused_with_the_cause() {
        for (text, cause) in [
            ("5-1", "no index"),
            ("a", "no number"),
            ("", "no number"),
            ("0-10000", "10000 jobs"),
            ("0-4294967295", "10000 jobs"),
        ] {
            assert!(text.parse::<Indexes>().unwrap_err().to_string().contains(cause), "{text}");
        }
    }
}
