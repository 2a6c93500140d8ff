//! The links between GPUs.

use axum::Json;

use crate::api::extract::Call;
use crate::api::view;
use crate::wire::Links;

/// How well each pair of GPUs is linked
///
/// Placement judges a set of GPUs by the sum of its pairs' scores.
#[utoipa::path(get, path = "/v1/links", tag = "gpus", responses((status = 200, description = "The known links", body = Links)))]
pub(super) async fn links(call: Call) -> Json<Links> {
    let snapshot = call.agent.snapshot();
    Json(Links { links: view::links(&snapshot), revision: snapshot.revision })
}
