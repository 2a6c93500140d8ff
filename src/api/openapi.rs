//! The OpenAPI document: what the routes say of themselves, and what holds for all of them.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use utoipa::OpenApi;

use super::{problem, routes};
use crate::wire::{self, Code};

#[derive(OpenApi)]
#[openapi(
    info(
        title = "gpufence",
        description = "The agent of one GPU host. Every request is safe to repeat. Answers may gain fields and enum values; unknown fields in a request are refused."
    ),
    components(schemas(wire::Problem, wire::Event, wire::Heartbeat, wire::State, wire::Stream))
)]
pub(super) struct Base;

const ANY_CALL: &[Code] =
    &[Code::InvalidRequest, Code::Unauthenticated, Code::Forbidden, Code::NotFound, Code::Internal, Code::NotReady];
const ANY_WRITE: &[Code] = &[Code::TooLarge, Code::WrongState, Code::EnforcementFailed];
const GRANT: &[Code] = &[Code::IdInUse, Code::InsufficientGpus, Code::LimitReached, Code::Unsatisfiable];

pub(crate) fn document() -> Value {
    let mut document = serde_json::to_value(routes::described().into_openapi()).expect("the document serialises");
    for (path, methods) in document["paths"].as_object_mut().into_iter().flatten() {
        for (method, operation) in methods.as_object_mut().into_iter().flatten() {
            if matches!(path.as_str(), "/" | "/healthz" | "/readyz") {
                operation["security"] = json!([]);
                add_problems(operation, if path == "/readyz" { &[Code::NotReady] } else { &[] });
                continue;
            }
            let only = |applies: bool, codes: &'static [Code]| if applies { codes } else { &[] };
            let uses_store = ["/allocations", "/jobs", "/reservations"].iter().any(|part| path.contains(part));
            let codes = [
                ANY_CALL,
                only(uses_store, &[Code::StoreUnavailable]),
                only(method != "get", ANY_WRITE),
                only(path.ends_with("/cgroups") || method == "patch", &[Code::LimitReached]),
                only(path.ends_with("/verify") || path.ends_with("/estimate"), &[Code::Unsatisfiable]),
                only(method == "put" && path.ends_with("{id}"), GRANT),
            ];
            add_problems(operation, &codes.concat());
        }
    }
    for request in ["Request", "Launch", "Join", "Attach", "Cordon", "Array", "Change", "Signal", "ReservationRequest"]
    {
        document["components"]["schemas"][request]["additionalProperties"] = json!(false);
    }
    document["components"]["securitySchemes"] = json!({
        "token": {"type": "http", "scheme": "bearer", "description": "On TCP. On the Unix socket, the caller's uid decides."},
        "certificate": {"type": "mutualTLS"},
    });
    document["security"] = json!([{"token": []}, {"certificate": []}]);
    document["webhooks"] = json!({"heartbeat": {"post": {
        "summary": "Sent to scheduler.url at the start, on change, and every scheduler.interval_ms",
        "requestBody": {"required": true, "content": {"application/json": {"schema": {"$ref": "#/components/schemas/Heartbeat"}}}},
        "responses": {"2XX": {"description": "Taken. On any other answer, the agent backs off and sends a new one."}},
    }}});
    document
}

fn add_problems(operation: &mut Value, codes: &[Code]) {
    let mut by_status: BTreeMap<u16, Vec<String>> = BTreeMap::new();
    for code in codes {
        by_status.entry(problem::status(*code).as_u16()).or_default().push(format!("`{}`", wire::word(code)));
    }
    for (status, codes) in by_status {
        operation["responses"][status.to_string()] = json!({
            "description": codes.join(", "),
            "content": {problem::MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/Problem"}}},
        });
    }
}
