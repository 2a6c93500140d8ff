//! The memory size that a GPU is sold as. A driver reports less: an 80 GB card has 81,559 MiB.

use super::Gpu;

/// In GiB.
const SOLD_SIZES: [u64; 24] =
    [2, 3, 4, 6, 8, 10, 11, 12, 16, 20, 24, 32, 40, 48, 64, 72, 80, 94, 96, 128, 141, 144, 180, 192];
/// Error correction and firmware take up to 8% of a card, and a little more of a MIG slice.
const CARD_PERCENT: u64 = 92;
const SLICE_PERCENT: u64 = 85;

impl Gpu {
    /// In MiB, and never less than it has.
    pub(crate) fn sold_memory_mib(&self) -> Option<u64> {
        let mib = self.memory_mib?;
        let is_close = |gib: &u64, percent: u64| {
            let sold = gib.saturating_mul(1024);
            sold >= mib && sold / 100 * percent <= mib
        };
        let of_slice = self.model.as_deref().and_then(profile_gib).filter(|gib| is_close(gib, SLICE_PERCENT));
        let of_card = || SOLD_SIZES.into_iter().find(|gib| is_close(gib, CARD_PERCENT));
        Some(of_slice.or_else(of_card).unwrap_or(mib.div_ceil(1024)).saturating_mul(1024))
    }

    /// A whole number of GiB is a size from a data sheet. Any other is taken to the MiB.
    pub(crate) fn meets_size(&self, mib: u64) -> bool {
        let size = if mib.is_multiple_of(1024) { self.sold_memory_mib() } else { self.memory_mib };
        size.is_some_and(|size| size >= mib)
    }
}

/// 10, of "NVIDIA H100 MIG 1g.10gb".
fn profile_gib(model: &str) -> Option<u64> {
    model.split_once("MIG")?.1.rsplit_once("g.")?.1.split_once("gb")?.0.parse().ok()
}

#[cfg(test)]
mod tests {
    use crate::model::{Gpu, GpuId, Vendor};

    fn gpu(model: &str, mib: u64) -> Gpu {
        Gpu { model: Some(model.into()), memory_mib: Some(mib), ..Gpu::new(GpuId::new("a"), Vendor::Nvidia, vec![]) }
    }

    #[test]
    fn a_card_meets_the_size_that_it_is_sold_as_and_no_larger_one() {
        for (model, mib, sold) in [
            ("Tesla K80", 11_441, 12),
            ("RTX 2080 Ti", 11_264, 11),
            ("Tesla T4", 15_109, 16),
            ("L4", 23_034, 24),
            ("RTX 5090", 32_607, 32),
            ("L40S", 46_068, 48),
            ("H100", 81_559, 80),
            ("H100 NVL", 95_830, 94),
            ("GH200", 97_871, 96),
            ("GB10", 122_570, 128),
            ("H200", 143_771, 141),
            ("B200", 183_359, 180),
            ("MI325X", 261_824, 256),
            ("A100 MIG 1g.5gb", 4864, 5),
            ("H200 MIG 1g.18gb", 16_384, 18),
            ("H100 MIG 1c.3g.40gb", 40_192, 40),
            ("H100 MIG 1g.10gb+me", 9728, 10),
        ] {
            let gpu = gpu(model, mib);
            assert!(gpu.meets_size(sold * 1024) && !gpu.meets_size((sold + 1) * 1024), "{model}");
        }
    }

    #[test]
    fn a_size_that_is_no_whole_number_of_gib_is_exact() {
        assert!(gpu("H100", 81_559).meets_size(81_559) && !gpu("H100", 81_559).meets_size(81_560));
    }
}
