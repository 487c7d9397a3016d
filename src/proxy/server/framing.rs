//! Where an HTTP/1 request begins and ends. No I/O.
//!
//! hyper has no hook between reading a head and acting on it. It refuses targets that other servers take, and answers a
//! bad head by itself, without a cause. So each head is checked here first, with hyper's own parser, and hyper is handed
//! one request at a time. It still decodes the body, and fails the connection if that is malformed.

use std::mem::MaybeUninit;

use bytes::BytesMut;
use http::{StatusCode, Uri};

use super::target;
use crate::{
    net::protocol::{MAX_HEAD_BYTES, MAX_HEADERS, MAX_TARGET_BYTES},
    proxy::ProxyError,
};

const MALFORMED: ProxyError = ProxyError::BadRequest(StatusCode::BAD_REQUEST, "the request is not valid HTTP");
const AMBIGUOUS: ProxyError =
    ProxyError::BadRequest(StatusCode::BAD_REQUEST, "the request body's length is malformed or ambiguous");

pub struct ParsedHead {
    pub headers: usize,
    /// All of the request, the head included.
    pub remaining: Remaining,
}

/// What is left of a request.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Remaining {
    /// Bytes that need no looking at: the head, a body of known length, or a chunk with its line end.
    plain: u64,
    then: Then,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Then {
    #[default]
    End,
    ChunkSize(u64),
    ChunkExtension(u64),
    TrailerStart,
    Trailer,
}

/// Checks the head at the start of the buffer, and escapes its target in place. `None` until all of it has come.
pub fn parse_head(buffer: &mut BytesMut) -> Result<Option<ParsedHead>, ProxyError> {
    if let Some(escaped) = target::escape(buffer) {
        *buffer = escaped[..].into();
    }
    let (mut request, mut headers) = (httparse::Request::new(&mut []), [MaybeUninit::uninit(); MAX_HEADERS]);
    let length = match request.parse_with_uninit_headers(buffer, &mut headers) {
        Ok(httparse::Status::Complete(length)) if length <= MAX_HEAD_BYTES => length as u64,
        Ok(httparse::Status::Partial) if buffer.len() < MAX_HEAD_BYTES => return Ok(None),
        Ok(_) | Err(httparse::Error::TooManyHeaders) => return Err(ProxyError::HEAD_TOO_LARGE),
        Err(_) => return Err(MALFORMED),
    };
    let target = request.path.unwrap_or_default();
    if target.len() > MAX_TARGET_BYTES || request.headers.iter().any(|header| header.name.len() > MAX_TARGET_BYTES) {
        return Err(ProxyError::HEAD_TOO_LARGE);
    }
    if !target.starts_with('/') && target.parse::<Uri>().is_err() {
        return Err(MALFORMED);
    }

    let parsed =
        |plain, then| Ok(Some(ParsedHead { headers: request.headers.len(), remaining: Remaining { plain, then } }));
    // RFC 9112, section 6.3.
    let values = |name: &'static str| {
        request.headers.iter().filter(move |header| header.name.eq_ignore_ascii_case(name)).map(|header| header.value)
    };
    let mut body = None;
    for value in values("content-length") {
        let digits = str::from_utf8(value).ok().filter(|text| text.bytes().all(|byte| byte.is_ascii_digit()));
        let stated = digits.and_then(|digits| digits.parse::<i64>().ok()).ok_or(AMBIGUOUS)?.unsigned_abs();
        if body.replace(stated).is_some_and(|earlier| earlier != stated) {
            return Err(AMBIGUOUS);
        }
    }
    let Some(codings) = values("transfer-encoding").next_back() else {
        return parsed(length + body.unwrap_or(0), Then::End);
    };
    let last_coding = codings.rsplit(|&byte| byte == b',').next().unwrap_or_default().trim_ascii();
    if request.version != Some(1) || !codings.is_ascii() || !last_coding.eq_ignore_ascii_case(b"chunked") {
        return Err(AMBIGUOUS);
    }
    parsed(length, Then::ChunkSize(0))
}

impl Remaining {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// Returns how many of these bytes belong to the request.
    pub fn advance(&mut self, bytes: &[u8]) -> usize {
        let mut taken = 0;
        loop {
            let skipped = self.plain.min((bytes.len() - taken) as u64);
            self.plain -= skipped;
            taken += skipped as usize;
            let Some(&byte) = bytes.get(taken) else { return taken };
            self.then = match (self.then, byte) {
                (Then::End, _) => return taken,
                (Then::ChunkSize(0) | Then::ChunkExtension(0), b'\n') => Then::TrailerStart,
                (Then::ChunkSize(size) | Then::ChunkExtension(size), b'\n') => {
                    self.plain = size.saturating_add(2);
                    Then::ChunkSize(0)
                }
                (Then::ChunkSize(size), _) => match char::from(byte).to_digit(16) {
                    Some(digit) => Then::ChunkSize(size.saturating_mul(16).saturating_add(digit.into())),
                    None => Then::ChunkExtension(size),
                },
                (Then::TrailerStart, b'\n') => Then::End,
                (Then::TrailerStart, b'\r') | (Then::Trailer, b'\n') => Then::TrailerStart,
                (Then::TrailerStart | Then::Trailer, _) => Then::Trailer,
                (Then::ChunkExtension(size), _) => Then::ChunkExtension(size),
            };
            taken += 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_ends_in_the_same_place_however_it_is_split() {
        for rest in [
            "\r\n",
            "Content-Length: 4\r\ncontent-length: 4\r\n\r\n\r\n\r\n",
            "Content-Length: 1\r\nTransfer-Encoding: Chunked\r\n\r\n0\r\n\r\n",
            "Transfer-Encoding: chunked\r\n\r\n0A ;b=1\r\n0\r\n\r\n0\r\n\r\n\r\n00\r\nSum: 1\r\n\r\n",
        ] {
            let request = format!("POST / HTTP/1.1\r\n{rest}");
            let mut buffer = BytesMut::from(format!("{request}GET / HTTP/1.1\r\n\r\n").as_str());
            for size in [1, 5, 1000] {
                let mut remaining = parse_head(&mut buffer).unwrap().unwrap().remaining;
                let taken: usize = buffer.chunks(size).map(|piece| remaining.advance(piece)).sum();
                assert_eq!((taken, remaining.is_empty()), (request.len(), true), "{rest:?}");
            }
        }
    }
}
