//! Which GPUs suit a request.

use crate::ledger::NodeState;
use crate::model::{Code, Exclusion, Gpu, GpuId, KnownGpu, Record, Refusal, Request, words};

/// Ever smaller sets of the node's GPUs.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(in crate::ledger) enum Among {
    /// Not excluded by the settings.
    Offered,
    /// Not withheld for any reason.
    InService,
    /// With room for the request now.
    Free,
}

impl NodeState {
    pub(in crate::ledger) fn check_satisfiable(&self, record: &Record) -> Result<(), Refusal> {
        let never = |detail: String| Err(Code::Unsatisfiable.because(detail));
        let request = &record.request;
        if let Some(cpus) = request.cpus.filter(|cpus| *cpus > self.settings.cpus) {
            return never(format!("cpus is {cpus}, and the node has {}", self.settings.cpus));
        }
        if let Some(mib) = request.memory_mib.filter(|mib| *mib > self.settings.memory_mib) {
            return never(format!("memory_mib is {mib}, and the node has {}", self.settings.memory_mib));
        }
        if self.fits(record, Among::Offered) {
            return Ok(());
        }
        // An excluded GPU is the least likely to be the one that the caller had in mind.
        let objections =
            self.named(record).filter_map(|(index, known)| Some((index, known, objection(known, request)?)));
        let unsuited = objections.min_by_key(|(_, known, _)| known.excluded.is_some());
        let unsuited = unsuited.map(|(index, _, objection)| format!("GPU {index} {objection}"));
        let most = self.largest_group(record, Among::Offered);
        let is_mixed = most < self.candidates(record, Among::Offered).len();
        let (asked, kind) = (words::gpus(request.count()), if is_mixed { " together" } else { "" });
        let summary = format!("the request is for {asked}, and the node offers {most} that would do{kind}");
        never(match unsuited {
            Some(example) => format!("{summary}: {example}"),
            None => summary,
        })
    }

    /// Whether a request can be served from these GPUs.
    pub(in crate::ledger) fn are_enough(&self, record: &Record, indexes: &[usize]) -> bool {
        indexes.len() >= record.request.count() && self.largest_of(indexes) >= record.request.count()
    }

    pub(in crate::ledger) fn by_vendor(&self, indexes: &[usize]) -> Vec<Vec<usize>> {
        grouped(indexes, |index| self.inventory.gpus[index].gpu.vendor)
    }

    pub(in crate::ledger) fn fits(&self, record: &Record, among: Among) -> bool {
        self.largest_group(record, among) >= record.request.count()
    }

    /// Why a request that could fit does not fit now.
    pub(in crate::ledger) fn shortage(&self, record: &Record) -> String {
        if let Some(id) = self.forgotten_gpu(record) {
            return format!(
                "it asks for the GPU {id}, which the node no longer has; it starts only if that comes back"
            );
        }
        let free = self.largest_group(record, Among::Free);
        let count = record.request.count();
        let summary = format!(
            "it needs {}, and of those that would do, {free} {} free",
            words::gpus(count),
            if free == 1 { "is" } else { "are" }
        );
        let suitable = self.candidates(record, Among::Offered).into_iter();
        let mut withheld =
            suitable.filter_map(|index| Some((index, self.withheld(&self.inventory.gpus[index]).pop()?)));
        match withheld.next() {
            Some((index, why)) => {
                let detail = why.detail.map(|detail| format!(": {detail}")).unwrap_or_default();
                format!("{summary}; GPU {index} is {}{detail}", format!("{:?}", why.reason).to_lowercase())
            }
            None => summary,
        }
    }

    /// One that a request has named, and that an uncordon has since taken out of the inventory.
    pub(in crate::ledger) fn forgotten_gpu<'a>(&self, record: &'a Record) -> Option<&'a GpuId> {
        record.wanted.iter().flatten().find(|id| self.inventory.gpus.iter().all(|known| known.gpu.id != **id))
    }

    /// The largest `gpu_count` that could ever be granted.
    pub(crate) fn largest_request(&self) -> usize {
        let offered = self.offered();
        let whole: Vec<usize> = (0..offered.len()).filter(|n| !offered[*n].gpu.is_mig_slice()).collect();
        let groups = grouped(&whole, |n| offered[n].gpu.vendor);
        groups.iter().map(Vec::len).max().unwrap_or(offered.len().min(1))
    }

    fn largest_group(&self, record: &Record, among: Among) -> usize {
        self.largest_of(&self.candidates(record, among))
    }

    fn largest_of(&self, indexes: &[usize]) -> usize {
        let groups = self.by_vendor(indexes);
        // Missing GPUs may come back, and then the limit holds for them too.
        groups.iter().map(Vec::len).max().unwrap_or(0).min(self.settings.gpus.limit.unwrap_or(usize::MAX))
    }

    pub(in crate::ledger) fn candidates(&self, record: &Record, among: Among) -> Vec<usize> {
        self.named(record)
            .filter(|(_, known)| objection(known, &record.request).is_none())
            .filter(|(_, known)| among < Among::InService || self.withheld(known).is_empty())
            .filter(|(_, known)| among < Among::Free || self.has_room(known, record.request.share_mib))
            .map(|(index, _)| index)
            .collect()
    }

    /// The GPUs that a request names, or all of them.
    fn named<'a>(&'a self, record: &'a Record) -> impl Iterator<Item = (usize, &'a KnownGpu)> {
        let gpus = self.inventory.gpus.iter().enumerate();
        gpus.filter(|(_, known)| record.wanted.as_ref().is_none_or(|ids| ids.contains(&known.gpu.id)))
    }

    fn has_room(&self, known: &KnownGpu, share_mib: Option<u64>) -> bool {
        share_mib.map_or_else(|| !self.is_held(known), |share| self.unshared_mib(known) >= share)
    }

    /// The memory that is left for shares: none once somebody has the whole GPU.
    pub(crate) fn unshared_mib(&self, known: &KnownGpu) -> u64 {
        let taken: Option<u64> = self.holders(known).map(|(_, share)| share).sum();
        known.gpu.memory_mib.zip(taken).map_or(0, |(all, taken)| all.saturating_sub(taken))
    }
}

/// Why a GPU can never serve a request.
fn objection(known: &KnownGpu, request: &Request) -> Option<String> {
    match known.excluded {
        Some(Exclusion::Setting(setting)) => return Some(format!("is excluded by {setting}")),
        Some(exclusion) => return Some(format!("is excluded: {exclusion}")),
        None => {}
    }
    if let Some(part) = &request.model
        && !known.gpu.model.as_ref().is_some_and(|model| model.to_lowercase().contains(&part.to_lowercase()))
    {
        return Some(format!("is not of the model {part:?}"));
    }
    if known.gpu.is_mig_slice() && request.gpu_count > Some(1) && !names_slices(request, &known.gpu) {
        let advice = "to get several slices, name them by id, or by a model such as \"1g.10gb\"";
        return Some(format!("is a MIG slice, and a CUDA program uses only one; {advice}"));
    }
    let least = request.min_gpu_memory_mib.filter(|mib| *mib > 0);
    let Some(all) = known.gpu.memory_mib else {
        return least.or(request.share_mib).map(|_| "has memory of unknown size".into());
    };
    let unmet = least.filter(|mib| !known.gpu.meets_size(*mib)).or(request.share_mib.filter(|mib| *mib > all));
    unmet.map(|needed| format!("has {all} MiB, not {needed}"))
}

/// A slice's model starts with its card's, as in "NVIDIA H100 MIG 1g.10gb". "H100" asks for the card.
fn names_slices(request: &Request, slice: &Gpu) -> bool {
    let model = slice.model.as_deref().unwrap_or_default().to_lowercase();
    let card_model = model.split("mig").next().unwrap_or_default();
    request.model.as_ref().is_some_and(|part| !card_model.contains(&part.to_lowercase()))
}

/// Groups that keep the order of their members, in the order of their first members.
pub(super) fn grouped<K: PartialEq>(indexes: &[usize], key: impl Fn(usize) -> K) -> Vec<Vec<usize>> {
    let mut groups: Vec<Vec<usize>> = Vec::new();
    for &index in indexes {
        match groups.iter_mut().find(|group| key(group[0]) == key(index)) {
            Some(group) => group.push(index),
            None => groups.push(vec![index]),
        }
    }
    groups
}
