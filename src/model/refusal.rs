//! Why a request failed.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// The kind of a failure.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Code {
    InvalidRequest,
    TooLarge,
    Unauthenticated,
    Forbidden,
    NotFound,
    MethodNotAllowed,
    IdInUse,
    /// It may fit later.
    InsufficientGpus,
    WrongState,
    LimitReached,
    /// It can never work on this node.
    Unsatisfiable,
    EnforcementFailed,
    NotReady,
    StoreUnavailable,
    /// Also stands for a code from a later release.
    #[serde(other)]
    Internal,
}

impl Code {
    pub(crate) fn because(self, detail: impl Into<String>) -> Refusal {
        Refusal { code: self, detail: detail.into() }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{detail}")]
pub(crate) struct Refusal {
    pub code: Code,
    pub detail: String,
}
