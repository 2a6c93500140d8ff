//! Refusals as problem documents.

use axum::Json;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};

use crate::model::{Code, Refusal};
use crate::wire::Problem;

pub(super) const MEDIA_TYPE: &str = "application/problem+json";

pub(super) fn status(code: Code) -> StatusCode {
    match code {
        Code::InvalidRequest => StatusCode::BAD_REQUEST,
        Code::TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
        Code::Unauthenticated => StatusCode::UNAUTHORIZED,
        Code::Forbidden => StatusCode::FORBIDDEN,
        Code::NotFound => StatusCode::NOT_FOUND,
        Code::MethodNotAllowed => StatusCode::METHOD_NOT_ALLOWED,
        Code::IdInUse | Code::InsufficientGpus | Code::WrongState | Code::LimitReached => StatusCode::CONFLICT,
        Code::Unsatisfiable => StatusCode::UNPROCESSABLE_ENTITY,
        Code::EnforcementFailed | Code::Internal => StatusCode::INTERNAL_SERVER_ERROR,
        Code::NotReady | Code::StoreUnavailable => StatusCode::SERVICE_UNAVAILABLE,
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let status = status(self.code);
        let problem = Problem {
            r#type: "about:blank".into(),
            title: status.canonical_reason().unwrap_or_default().into(),
            status: status.as_u16(),
            detail: self.detail,
            code: self.code,
        };
        let mut response = (status, [(header::CONTENT_TYPE, MEDIA_TYPE)], Json(problem)).into_response();
        // For the metrics.
        response.extensions_mut().insert(self.code);
        if self.code == Code::Unauthenticated {
            response.headers_mut().insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        }
        response
    }
}
