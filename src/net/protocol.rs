//! The protocol limits of both hops, and what anteroom accepts from an app.

use hyper::client::conn::http1;
use hyper_util::client::legacy;

/// Bytes in a request or response head, and in a set of trailers.
pub const MAX_HEAD_BYTES: usize = 256 * 1024;
/// In a request, and in an HTTP/1 response.
pub const MAX_HEADERS: usize = 512;
/// The longest that `http::Uri` can hold.
pub const MAX_TARGET_BYTES: usize = u16::MAX as usize - 1;

/// What a parsed header takes beside its text. On HTTP/2 one byte on the wire can be a whole header.
pub const HEADER_OVERHEAD: usize = 128;

/// What parsed headers take in memory.
pub fn header_footprint(headers: &http::HeaderMap) -> usize {
    header_bytes(headers) + headers.len() * HEADER_OVERHEAD
}

pub fn header_bytes(headers: &http::HeaderMap) -> usize {
    headers.iter().map(|(name, value)| name.as_str().len() + value.len()).sum()
}

// RFC 9112, section 5: a proxy tidies spaces after a name and folded lines in a response, rather than refuse it. A line
// that is no header at all, such as a script's notice, is dropped. hyper has two clients with a builder each, and a probe
// must pass whatever traffic would, so both get their settings here.

pub fn traffic_client() -> http1::Builder {
    let mut builder = http1::Builder::new();
    builder
        .allow_spaces_after_header_name_in_responses(true)
        .allow_obsolete_multiline_headers_in_responses(true)
        .ignore_invalid_headers_in_responses(true)
        .max_buf_size(MAX_HEAD_BYTES)
        .max_header_size(MAX_HEAD_BYTES)
        .max_headers(MAX_HEADERS)
        .title_case_headers(true);
    builder
}

pub(super) fn own_client() -> legacy::Builder {
    let mut builder = legacy::Builder::new(hyper_util::rt::TokioExecutor::new());
    builder
        .http1_allow_spaces_after_header_name_in_responses(true)
        .http1_allow_obsolete_multiline_headers_in_responses(true)
        .http1_ignore_invalid_headers_in_responses(true)
        .http1_max_headers(MAX_HEADERS)
        .http1_max_buf_size(MAX_HEAD_BYTES)
        .http2_max_header_list_size(MAX_HEAD_BYTES as u32)
        .http1_title_case_headers(true);
    builder
}
