//! Responses that anteroom makes itself.

use bytes::Bytes;
use http::{
    HeaderValue, Response, StatusCode,
    header::{CACHE_CONTROL, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS},
};

pub fn plain_text(status: StatusCode, text: impl Into<Bytes>) -> Response<Bytes> {
    let mut response = document("text/plain; charset=utf-8", text);
    *response.status_mut() = status;
    response.headers_mut().insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response
}

pub fn not_found() -> Response<Bytes> {
    plain_text(StatusCode::NOT_FOUND, "404 page not found\n")
}

/// For a monitor, in place of an app that has no process and needs none.
pub(super) fn at_zero() -> Response<Bytes> {
    let mut response = plain_text(StatusCode::OK, "the app is scaled to zero\n");
    response.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
    response
}

/// A 200 with a body of this type.
pub fn document(content_type: &'static str, body: impl Into<Bytes>) -> Response<Bytes> {
    let mut response = Response::new(body.into());
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}
