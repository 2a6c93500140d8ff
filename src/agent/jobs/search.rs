//! Searching for jobs by words.

use super::Entry;

/// Words that must each be in a job's id, its name or its owner. They are kept in lower case.
pub(crate) struct SearchWords(Vec<String>);

impl SearchWords {
    pub(crate) fn new(text: &str) -> Self {
        Self(text.split_whitespace().map(str::to_lowercase).collect())
    }

    pub(super) fn fit(&self, entry: &Entry) -> bool {
        if self.0.is_empty() {
            return true;
        }
        let record = entry.request_record();
        let owner = record.owner.as_ref().map(ToString::to_string).unwrap_or_default();
        let text =
            format!("{} {owner} {}", entry.id(), record.request.name.as_deref().unwrap_or_default()).to_lowercase();
        self.0.iter().all(|word| text.contains(word))
    }

    /// The longest run of ASCII letters and digits, by which the store can pass over most jobs without decoding them.
    /// It does not write an owner with `user:` or `client:`, so no part of those will do.
    pub(super) fn letters(&self) -> Option<String> {
        let runs = self.0.iter().flat_map(|word| word.split(|letter: char| !letter.is_ascii_alphanumeric()));
        runs.filter(|run| !"user client".contains(run))
            .max_by_key(|run| run.len())
            .map(|run| run[..run.len().min(128)].to_owned())
    }
}
