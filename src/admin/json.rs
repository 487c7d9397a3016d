//! A response with a JSON body.

use bytes::Bytes;
use http::{Response, StatusCode};
use serde::Serialize;

use crate::proxy::document;

pub fn json(status: StatusCode, body: &impl Serialize) -> Response<Bytes> {
    let mut response = document("application/json", serde_json::to_string_pretty(body).unwrap_or_default() + "\n");
    *response.status_mut() = status;
    response
}
