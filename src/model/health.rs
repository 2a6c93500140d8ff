//! What can be wrong with a GPU, and what it takes to put that right.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// What it takes to make an unhealthy GPU fit for jobs again, from the least to the most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Remedy {
    /// Nothing: it passes by itself.
    Wait,
    /// A reset of the GPU.
    Reset,
    /// A reboot of the host.
    Reboot,
    /// Work on the hardware, or a new GPU.
    Repair,
    /// A remedy from a later release.
    #[serde(other)]
    Other,
}

/// Why a GPU is unfit for jobs.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Fault {
    pub detail: String,
    pub remedy: Remedy,
}

/// What the driver says of a GPU now.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) enum Health {
    /// It does not say, so what it said last stands.
    #[default]
    Unknown,
    Fit,
    Unfit(Fault),
}

impl Fault {
    /// The one that takes most to put right, and of several such the first.
    pub(crate) fn worst(faults: impl IntoIterator<Item = Self>) -> Option<Self> {
        faults.into_iter().reduce(|worst, next| if next.remedy > worst.remedy { next } else { worst })
    }

    /// What an administrator should do. `uncordon` is the index of a GPU that does not come back by itself.
    pub(crate) fn advice(&self, uncordon: Option<usize>) -> String {
        let step = match self.remedy {
            Remedy::Wait => "wait",
            Remedy::Reset => "reset the GPU after `gpufence drain --all`, or reboot the host",
            Remedy::Reboot => "reboot the host",
            Remedy::Repair | Remedy::Other => "have the GPU checked, or replace it",
        };
        match uncordon {
            Some(index) => format!("{step}; then run `gpufence uncordon {index}`"),
            None => format!("{step}; it is offered again as soon as the driver reports it well"),
        }
    }
}
