//! Why a request gets no GPUs, in words: the one constraint that fails, with its values, and what would work.

use std::collections::BTreeSet;

use jiff::Timestamp;

use super::fit::{Among, Constraint, grouped};
use crate::ledger::NodeState;
use crate::model::{Code, Exclusion, KnownGpu, Record, Refusal, Request, words};

impl NodeState {
    /// Refuses a request that no waiting would help.
    pub(in crate::ledger) fn check_satisfiable(&self, record: &Record) -> Result<(), Refusal> {
        let (request, host) = (&record.request, &self.settings);
        let cause = if let Some(cpus) = request.cpus.filter(|cpus| *cpus > host.cpus) {
            format!("the request is for {cpus} cpus, and this host has only {}", host.cpus)
        } else if let Some(mib) = request.memory_mib.filter(|mib| *mib > host.memory_mib) {
            let [asked, present] = words::sizes_apart(mib, host.memory_mib);
            format!("the request is for {asked} of memory, and this host has only {present}")
        } else if self.are_enough(record, &self.may_suit(record)) {
            return Ok(());
        } else if record.wanted.is_some() {
            self.why_not_those_named(record)
        } else {
            self.why_too_few(request)
        };
        Err(Code::Unsatisfiable.because(cause))
    }

    fn why_not_those_named(&self, record: &Record) -> String {
        let request = &record.request;
        let failure = |(index, known)| Some((index, known, Constraint::first_unmet(known, request)?));
        let Some((index, known, constraint)) = self.named(record).find_map(failure) else {
            return match self.by_vendor(&self.candidates(record, Among::Offered)).len() {
                2.. => "those GPUs are from different vendors, and one job gets GPUs of only one".into(),
                _ => self.too_many(request.count(), self.offered().len()),
            };
        };
        match (constraint, memory_present(constraint, request, known)) {
            (Constraint::Offered, _) => format!("GPU {index} is not for jobs: {}", exclusion(known)),
            (Constraint::Model, _) => {
                format!("GPU {index} is {}, which does not have {} in its name", models(&[known]), model(request))
            }
            (_, Some(mib)) => {
                let [asked, present] = words::sizes_apart(memory_wanted(constraint, request), mib);
                format!("GPU {index} has {present} of memory, and the request is for {asked}")
            }
            (_, None) => format!("the memory size of GPU {index} is not known; ask for it whole, without a size"),
        }
    }

    /// Applies one constraint after another, and names the one that leaves too few.
    fn why_too_few(&self, request: &Request) -> String {
        let (count, mut left) = (request.count(), self.offered());
        if left.len() < count {
            return self.too_many(count, left.len());
        }
        let all = left.len();
        for constraint in Constraint::ALL {
            let before = left.clone();
            left.retain(|known| constraint.is_met(known, request));
            if left.len() >= count {
                continue;
            }
            let narrowed = match (before.len() < all, &request.model) {
                (true, Some(_)) => format!("of the model {}", model(request)),
                _ => "here".into(),
            };
            let have = match left.len() {
                0 => format!("no GPU {narrowed} has"),
                1 => format!("the request is for {count} GPUs, and only 1 {narrowed} has"),
                few => format!("the request is for {count} GPUs, and only {few} {narrowed} have"),
            };
            return match constraint {
                Constraint::Model => {
                    format!("{have} {} in its name; this host has {}", model(request), models(&before))
                }
                Constraint::WholeCard => format!(
                    "the request is for {count} GPUs, and this host has {} that are not MIG slices. A CUDA program \
                     uses only one slice; to get several, name them by id, or by a model such as \"1g.10gb\"",
                    left.len()
                ),
                _ => too_little_memory(&have, constraint, request, &before, left.is_empty()),
            };
        }
        let indexes = Vec::from_iter(0..left.len());
        let most = grouped(&indexes, |n| left[n].gpu.vendor).iter().map(Vec::len).max().unwrap_or(0);
        format!("the request is for {count} GPUs, and one job gets GPUs of only one vendor; ask for at most {most}")
    }

    fn too_many(&self, count: usize, offered: usize) -> String {
        let excluded = self.inventory().gpus.iter().enumerate().find(|(_, known)| known.excluded.is_some());
        let more = match (excluded, offered) {
            (Some((index, known)), _) => format!("; GPU {index} is not for jobs: {}", exclusion(known)),
            (None, 0) => "; `gpufence doctor` says why".into(),
            (None, _) => String::new(),
        };
        let present = if offered == 0 { "none".into() } else { format!("only {offered}") };
        format!("the request is for {}, and this host has {present}{more}", words::gpus(count))
    }

    /// Why a request that could fit does not fit now.
    pub(in crate::ledger) fn shortage(&self, record: &Record, now: Timestamp) -> String {
        if let Some(id) = self.forgotten_gpu(record) {
            return format!("it needs the GPU {id}, which this host no longer has; it starts only if that comes back");
        }
        let (suitable, mut free) = (self.candidates(record, Among::Offered), self.candidates(record, Among::Free));
        let is_for_others = |index: &usize| {
            let reservation = self.reservation_of(&self.inventory().gpus[*index], now);
            reservation.is_some_and(|id| !self.inventory().reservations[id].is_for(record.owner.as_ref()))
        };
        let reserved = free.iter().find(|index| is_for_others(index)).map(|index| format!("GPU {index} is reserved"));
        free.retain(|index| !is_for_others(index));
        let withheld = suitable.iter().find_map(|index| {
            let why = self.withheld(&self.inventory().gpus[*index]).pop()?;
            let detail = why.detail.map(|detail| format!(": {detail}")).unwrap_or_default();
            Some(format!("GPU {index} is {}{detail}", why.reason.in_words()))
        });
        let withheld = withheld.or(reserved);
        if record.wanted.is_some() {
            let taken =
                suitable.iter().find(|index| !free.contains(index)).map(|index| format!("GPU {index} is in use"));
            let names = Vec::from_iter(self.named(record).map(|(index, _)| index.to_string())).join(",");
            return format!(
                "it needs GPU {names}, and {}",
                withheld.or(taken).unwrap_or("that is not for jobs".into())
            );
        }
        let free = match self.largest_of(&free) {
            0 => "none is".into(),
            1 => "only 1 is".into(),
            few => format!("only {few} are"),
        };
        let withheld = withheld.map(|why| format!("; {why}")).unwrap_or_default();
        format!("it needs {}, and {free} free{withheld}", needs(&record.request))
    }
}

/// As in `2 GPUs of the model "H100" with 40 GiB or more`.
fn needs(request: &Request) -> String {
    let parts = [
        request.share_mib.map(|mib| format!("{} on", words::size(mib))),
        Some(words::gpus(request.count())),
        request.model.as_ref().map(|_| format!("of the model {}", model(request))),
        request.min_gpu_memory_mib.filter(|mib| *mib > 0).map(|mib| format!("with {} or more", words::size(mib))),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join(" ")
}

/// `among` are the GPUs that meet the earlier constraints, and `have` is the start of the sentence.
fn too_little_memory(
    have: &str,
    constraint: Constraint,
    request: &Request,
    among: &[&KnownGpu],
    is_none: bool,
) -> String {
    let asked = memory_wanted(constraint, request);
    let mut sizes: Vec<u64> = among.iter().filter_map(|known| memory_present(constraint, request, known)).collect();
    sizes.sort_unstable_by(|a, b| b.cmp(a));
    let enough = sizes.get(if is_none { 0 } else { request.count() - 1 });
    match enough.map(|mib| words::sizes_apart(asked, *mib)) {
        Some([asked, largest]) if is_none => format!("{have} {asked} of memory; the largest has {largest}"),
        Some([asked, less]) => format!("{have} {asked} of memory; ask for fewer GPUs, or for {less}"),
        None => format!("{have} a known memory size of {} or more; ask without a size", words::size(asked)),
    }
}

fn memory_wanted(constraint: Constraint, request: &Request) -> u64 {
    if constraint == Constraint::Share { request.share_mib } else { request.min_gpu_memory_mib }.unwrap_or(0)
}

/// The size that the constraint is checked against: for a whole number of GiB, the one that the GPU is sold as.
fn memory_present(constraint: Constraint, request: &Request, known: &KnownGpu) -> Option<u64> {
    let is_as_sold = constraint == Constraint::Memory && memory_wanted(constraint, request).is_multiple_of(1024);
    match constraint {
        Constraint::Share => known.gpu.shareable_mib(),
        _ if is_as_sold => known.gpu.sold_memory_mib(),
        _ => known.gpu.memory_mib,
    }
}

fn model(request: &Request) -> String {
    format!("\"{}\"", request.model.as_deref().unwrap_or_default())
}

fn models(gpus: &[&KnownGpu]) -> String {
    let names: BTreeSet<&str> =
        gpus.iter().map(|known| known.gpu.model.as_deref().unwrap_or("an unknown model")).collect();
    Vec::from_iter(names).join(", ")
}

fn exclusion(known: &KnownGpu) -> String {
    match known.excluded {
        Some(Exclusion::Setting(setting)) => format!("the setting {setting} excludes it"),
        other => other.map(|exclusion| exclusion.to_string()).unwrap_or_default(),
    }
}
