//! The status page. Its files need no credentials: they say nothing of the host, and the page has
//! to load before it can ask for a token.

use axum::http::header;
use axum::response::{IntoResponse, Response};

use crate::api::extract::Segment;
use crate::model::{Code, Refusal};

/// With Trusted Types on and no policy, the browser refuses to take any string for HTML.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'";

/// The status page
///
/// It needs no credentials itself, and asks for a token if the other routes do.
#[utoipa::path(get, path = "/", tag = "node", responses((status = 200, description = "The page", body = String, content_type = "text/html")))]
pub(super) async fn page() -> Response {
    file("text/html; charset=utf-8", include_str!("index.html"))
}

pub(super) async fn part(Segment(name): Segment<String>) -> Result<Response, Refusal> {
    let script = |text| file("text/javascript; charset=utf-8", text);
    Ok(match name.as_str() {
        "address.js" => script(include_str!("address.js")),
        "agent.js" => script(include_str!("agent.js")),
        "dialog.js" => script(include_str!("dialog.js")),
        "dom.js" => script(include_str!("dom.js")),
        "feed.js" => script(include_str!("feed.js")),
        "gpu-details.js" => script(include_str!("gpu-details.js")),
        "gpus.js" => script(include_str!("gpus.js")),
        "job-details.js" => script(include_str!("job-details.js")),
        "job-list.js" => script(include_str!("job-list.js")),
        "jobs.js" => script(include_str!("jobs.js")),
        "links.js" => script(include_str!("links.js")),
        "login.js" => script(include_str!("login.js")),
        "main.js" => script(include_str!("main.js")),
        "marks.js" => script(include_str!("marks.js")),
        "node.js" => script(include_str!("node.js")),
        "owners.js" => script(include_str!("owners.js")),
        "queue.js" => script(include_str!("queue.js")),
        "summary.js" => script(include_str!("summary.js")),
        "timeline.js" => script(include_str!("timeline.js")),
        "usage.js" => script(include_str!("usage.js")),
        "words.js" => script(include_str!("words.js")),
        "page.css" => file("text/css; charset=utf-8", include_str!("page.css")),
        "icon.svg" => file("image/svg+xml", include_str!("icon.svg")),
        _ => return Err(Code::NotFound.because("the status page has no such file")),
    })
}

fn file(media_type: &'static str, text: &'static str) -> Response {
    let headers = [
        (header::CONTENT_TYPE, media_type),
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::REFERRER_POLICY, "no-referrer"),
        (header::CACHE_CONTROL, "no-cache"),
    ];
    (headers, text).into_response()
}
