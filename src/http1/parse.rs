//! Reading a head, and deciding from it where the message ends (RFC 9112, section 6.3).

use std::mem::MaybeUninit;

use http::{Method, StatusCode, Version};
use httparse::{ParserConfig, Status};

use super::{
    Client, Error, Framing, Persistence, leniency,
    partial::{Parsed, Partial},
};
use crate::message::{
    Headers, MAX_HEADERS, MAX_METHOD_BYTES, MAX_TARGET_BYTES, RequestHead, ResponseHead,
    names::{CONNECTION, CONTENT_LENGTH, TE, TRANSFER_ENCODING},
};

/// Room for more would take several pages of the stack, so a head that needs it is parsed a second time.
const USUAL_HEADERS: usize = 64;

pub const HTTP2_PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";

/// What a client begins with.
pub enum Opening {
    Request(Box<ParsedRequest>),
    Http2Preface,
}

pub struct ParsedRequest {
    pub head: RequestHead,
    pub framing: Framing,
    pub client: Client,
}

pub struct ParsedResponse {
    pub head: ResponseHead,
    pub framing: Framing,
    pub persistence: Persistence,
}

#[derive(Default)]
pub struct RequestParser(Partial);

#[derive(Default)]
pub struct ResponseParser(Partial);

impl RequestParser {
    /// Takes all of the input, or the rest of a head.
    pub fn read(&mut self, input: &mut &[u8]) -> Result<Option<Opening>, Error> {
        read_head(&mut self.0, input, parse_opening)
    }

    pub fn has_begun(&self) -> bool {
        !self.0.is_empty()
    }

    pub fn held_bytes(&self) -> usize {
        self.0.held_bytes()
    }
}

impl ResponseParser {
    /// Takes all of the input, or the rest of a head. `method` is the request's.
    pub fn read(&mut self, input: &mut &[u8], method: &Method) -> Result<Option<ParsedResponse>, Error> {
        read_head(&mut self.0, input, |bytes| match parse_response::<USUAL_HEADERS>(bytes, method) {
            Err(Error::TooLarge) => parse_response::<MAX_HEADERS>(bytes, method),
            parsed => parsed,
        })
    }

    pub fn has_begun(&self) -> bool {
        !self.0.is_empty()
    }

    pub fn held_bytes(&self) -> usize {
        self.0.held_bytes()
    }
}

#[inline]
fn read_head<T>(
    partial: &mut Partial,
    input: &mut &[u8],
    parse: impl FnOnce(&[u8]) -> Parsed<T>,
) -> Result<Option<T>, Error> {
    if partial.is_empty() {
        // RFC 9112, section 2.2: some peers send an empty line after a body.
        while let [b'\r' | b'\n', rest @ ..] = input {
            *input = rest;
        }
    }
    if input.is_empty() { Ok(None) } else { partial.read(input, parse) }
}

fn parse_opening(bytes: &[u8]) -> Parsed<Opening> {
    if bytes.starts_with(HTTP2_PREFACE) {
        return Ok(Some((Opening::Http2Preface, HTTP2_PREFACE.len())));
    }
    if HTTP2_PREFACE.starts_with(bytes) {
        return Ok(None);
    }
    parse_request::<USUAL_HEADERS>(bytes, bytes).or_else(|_| parse_unusual_request(bytes))
}

/// httparse wants a target to be UTF-8. Old clients send Latin-1, so it is shown a copy without such bytes.
#[cold]
fn parse_unusual_request(bytes: &[u8]) -> Parsed<Opening> {
    let mut masked = bytes.to_vec();
    let target = masked.iter_mut().skip_while(|byte| **byte != b' ').skip(1).take_while(|byte| **byte > b' ');
    for byte in target.filter(|byte| !byte.is_ascii()) {
        *byte = b'~';
    }
    parse_request::<MAX_HEADERS>(&masked, bytes)
}

/// The target is taken from `original`, which differs from `bytes` in nothing else.
#[inline(never)]
fn parse_request<const HEADERS: usize>(bytes: &[u8], original: &[u8]) -> Parsed<Opening> {
    let mut request = httparse::Request::new(&mut []);
    let mut found = [MaybeUninit::uninit(); HEADERS];
    let Status::Complete(length) = request.parse_with_uninit_headers(bytes, &mut found)? else { return Ok(None) };
    let (method, target) = request.method.zip(request.path).ok_or(Error::Malformed)?;
    let is_huge = length > MAX_TARGET_BYTES && (target.len() > MAX_TARGET_BYTES || has_huge_name(request.headers));
    if is_huge || method.len() > MAX_METHOD_BYTES {
        return Err(Error::TooLarge);
    }
    let target = &original[method.len() + 1..][..target.len()];
    let method = Method::from_bytes(method.as_bytes()).map_err(|_| Error::Malformed)?;
    let version = version(request.version);
    let headers = Headers::parsed(&bytes[..length], request.headers, false);

    // A list is allowed to be read as its one number, but no honest client sends one.
    if headers.all(CONTENT_LENGTH).any(|line| line.contains(&b',')) {
        return Err(Error::AmbiguousLength);
    }
    let stated = headers.stated_length().map_err(|_| Error::AmbiguousLength)?;
    let framing = if is_chunked(&headers, version)? { Framing::Chunked } else { Framing::Length(stated.unwrap_or(0)) };
    // With both, a proxy in front may have gone by the length, and what follows cannot be trusted (section 6.1). Nor
    // can what follows a CONNECT, which is never granted.
    let is_suspect = (framing == Framing::Chunked && stated.is_some()) || method == Method::CONNECT;
    let client = Client {
        method: method.clone(),
        version,
        persistence: if is_suspect { Persistence::Close } else { persistence(&headers, version) },
        takes_trailers: headers.lists(TE, "trailers"),
    };
    let head = RequestHead::new(method, target, version, headers);
    Ok(Some((Opening::Request(Box::new(ParsedRequest { head, framing, client })), length)))
}

#[inline(never)]
fn parse_response<const HEADERS: usize>(bytes: &[u8], method: &Method) -> Parsed<ParsedResponse> {
    // RFC 9112, section 5: a proxy tidies spaces after a name and folded lines in a response, rather than refuse it. A
    // line that is no header at all, such as a script's notice, is dropped.
    let mut config = ParserConfig::default();
    config
        .allow_spaces_after_header_name_in_responses(true)
        .allow_obsolete_multiline_headers_in_responses(true)
        .ignore_invalid_headers_in_responses(true);
    let mut response = httparse::Response::new(&mut []);
    let mut found = [MaybeUninit::uninit(); HEADERS];
    let Status::Complete(length) = config.parse_response_with_uninit_headers(&mut response, bytes, &mut found)? else {
        return Ok(None);
    };
    let bytes = &bytes[..length];
    if length > MAX_TARGET_BYTES && has_huge_name(response.headers) {
        return Err(Error::TooLarge);
    }
    // Beside the headers there are the status line and the empty one. Any further line was folded or dropped.
    let is_sloppy = memchr::memchr_iter(b'\n', bytes).count() > response.headers.len() + 2;
    if is_sloppy && leniency::hides_framing(bytes) {
        return Err(Error::AmbiguousLength);
    }
    let status = response.code.and_then(|code| StatusCode::from_u16(code).ok()).ok_or(Error::Malformed)?;
    let version = version(response.version);
    let headers = Headers::parsed(bytes, response.headers, is_sloppy);
    let head = ResponseHead::new(status, response.reason.unwrap_or_default(), version, headers);

    let stated = head.headers.stated_length();
    let (framing, is_suspect) = if !head.has_body(method) {
        // An app that announces a body here may well send one, which would be taken for its next response.
        let announces_body = head.headers.contains(TRANSFER_ENCODING) || !matches!(stated, Ok(None | Some(0)));
        (Framing::Length(0), announces_body && status == StatusCode::NO_CONTENT)
    } else if is_chunked(&head.headers, version)? {
        (Framing::Chunked, stated != Ok(None))
    } else {
        (stated.map_err(|_| Error::AmbiguousLength)?.map_or(Framing::UntilClose, Framing::Length), false)
    };
    // A server that answers in HTTP/1.0 may not know chunks, and would take the next request's for a request of their own.
    let is_last = is_suspect || framing == Framing::UntilClose || version == Version::HTTP_10;
    let persistence = if is_last { Persistence::Close } else { persistence(&head.headers, version) };
    Ok(Some((ParsedResponse { head, framing, persistence }, length)))
}

fn version(minor: Option<u8>) -> Version {
    if minor == Some(0) { Version::HTTP_10 } else { Version::HTTP_11 }
}

fn has_huge_name(headers: &[httparse::Header<'_>]) -> bool {
    headers.iter().any(|header| header.name.len() > MAX_TARGET_BYTES)
}

/// Only the one plain spelling counts. Any other coding would be passed on undecoded and unlabelled.
fn is_chunked(headers: &Headers, version: Version) -> Result<bool, Error> {
    let mut lines = headers.all(TRANSFER_ENCODING);
    let Some(last_line) = lines.next_back() else { return Ok(false) };
    let last_coding = last_line.rsplit(|&byte| byte == b',').next().unwrap_or_default();
    if version == Version::HTTP_10 || !last_coding.trim_ascii().eq_ignore_ascii_case(b"chunked") {
        Err(Error::AmbiguousLength)
    } else if last_coding.len() < last_line.len() || lines.next().is_some() {
        Err(Error::UnsupportedCoding)
    } else {
        Ok(true)
    }
}

fn persistence(headers: &Headers, version: Version) -> Persistence {
    let is_offered = version == Version::HTTP_11 || headers.lists(CONNECTION, "keep-alive");
    if is_offered && !headers.lists(CONNECTION, "close") { Persistence::KeepAlive } else { Persistence::Close }
}

impl From<httparse::Error> for Error {
    fn from(error: httparse::Error) -> Self {
        if error == httparse::Error::TooManyHeaders { Self::TooLarge } else { Self::Malformed }
    }
}
