//! The environment of a process in an allocation.

use std::collections::BTreeMap;

use super::{Grant, Record, Vendor};

impl Record {
    /// What tells a program inside which GPUs it has. Behind a fence, runtimes count from 0 again.
    pub(crate) fn env(&self) -> BTreeMap<String, String> {
        let list = |vendors: &[Vendor], name: fn(usize, &Grant) -> String| {
            let theirs = self.gpus.iter().filter(|grant| vendors.contains(&grant.vendor));
            theirs.enumerate().map(|(ordinal, grant)| name(ordinal, grant)).collect::<Vec<_>>().join(",")
        };
        let ordinal = |ordinal: usize, _: &Grant| ordinal.to_string();
        let cuda = |ordinal: usize, grant: &Grant| {
            if grant.id.as_str().starts_with("MIG-") { grant.id.to_string() } else { ordinal.to_string() }
        };
        // NVIDIA's container runtime takes a UUID or an index, and nothing else.
        let runtime = |_: usize, grant: &Grant| match grant.id.as_str().get(..4) {
            Some("GPU-" | "MIG-") => grant.id.to_string(),
            _ => grant.index.to_string(),
        };
        let lists = [
            ("CUDA_VISIBLE_DEVICES", list(&[Vendor::Nvidia, Vendor::Other], cuda)),
            ("ROCR_VISIBLE_DEVICES", list(&[Vendor::Amd], ordinal)),
            ("ZE_AFFINITY_MASK", list(&[Vendor::Intel], ordinal)),
        ];
        // HIP reads CUDA's variable too, so an empty one would hide an AMD grant. To Level Zero, an
        // empty mask means every GPU.
        let wanted =
            |(name, list): &(&str, String)| !list.is_empty() || (self.gpus.is_empty() && *name != "ZE_AFFINITY_MASK");
        let nvidia =
            Some(list(&[Vendor::Nvidia], runtime)).filter(|list| !list.is_empty()).unwrap_or_else(|| "void".into());
        let always = [("NVIDIA_VISIBLE_DEVICES", nvidia), ("GPUFENCE_ALLOCATION", self.id.to_string())];
        lists.into_iter().filter(wanted).chain(always).map(|(name, value)| (name.to_owned(), value)).collect()
    }
}
