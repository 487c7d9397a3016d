//! The start line of a request or a response, with its headers.

use std::ops::Range;

use http::{Method, StatusCode, Version};

use super::{
    Headers,
    names::{CONTENT_LENGTH, EXPECT, HOST},
};

#[derive(Clone, Debug, Default)]
pub struct RequestHead {
    pub method: Method,
    /// The client's.
    pub version: Version,
    pub headers: Headers,
    /// The text of `origin` and `absolute` is stored with the headers.
    origin: Range<usize>,
    absolute: Option<Box<Absolute>>,
}

/// What HTTP/2 and a target such as `http://host/path` say apart from the path.
#[derive(Clone, Debug)]
struct Absolute {
    scheme: Range<usize>,
    /// Without a user or a password.
    host: Range<usize>,
}

impl RequestHead {
    /// `target` is as HTTP/1 has it (RFC 9112, section 3.2).
    pub fn new(method: Method, target: &[u8], version: Version, mut headers: Headers) -> Self {
        if target.starts_with(b"/") || target == b"*" {
            return Self { method, version, origin: headers.store(target), headers, absolute: None };
        }
        let is_scheme = |text: &[u8]| !text.is_empty() && text.iter().all(u8::is_ascii_alphanumeric);
        let Some(colon) = memchr::memmem::find(target, b"://").filter(|&colon| is_scheme(&target[..colon])) else {
            return Self { method, version, headers, ..Self::default() };
        };
        let rest = &target[colon + 3..];
        let (authority, origin) = rest.split_at(memchr::memchr3(b'/', b'?', b'#', rest).unwrap_or(rest.len()));
        let start = headers.store(if origin.starts_with(b"/") { b"" } else { b"/" }).start;
        let origin = start..headers.store(origin).end;
        Self { method, version, origin, headers, absolute: None }.with_authority(&target[..colon], authority)
    }

    pub(super) fn with_authority(mut self, scheme: &[u8], authority: &[u8]) -> Self {
        let host = authority.rsplit(|&byte| byte == b'@').next().unwrap_or_default();
        self.absolute = Some(Box::new(Absolute { scheme: self.headers.store(scheme), host: self.headers.store(host) }));
        self
    }

    /// The path with its query, byte for byte. It is empty if the target has none.
    pub fn path_and_query(&self) -> &[u8] {
        self.headers.stored(&self.origin)
    }

    pub fn path(&self) -> &[u8] {
        let both = self.path_and_query();
        &both[..memchr::memchr(b'?', both).unwrap_or(both.len())]
    }

    pub fn query(&self) -> Option<&[u8]> {
        self.path_and_query().get(self.path().len() + 1..)
    }

    /// The scheme and the host, if the target names them.
    pub fn authority(&self) -> Option<(&[u8], &[u8])> {
        self.absolute.as_ref().map(|it| (self.headers.stored(&it.scheme), self.headers.stored(&it.host)))
    }

    /// The host that the client named, in either way.
    pub fn host(&self) -> Option<&[u8]> {
        self.authority().map(|(_, host)| host).or_else(|| self.headers.get(HOST))
    }

    /// Makes `Host` the one place that names it.
    pub fn set_host(&mut self, host: &[u8]) {
        self.absolute = None;
        self.headers.set(HOST, host);
    }

    pub fn expects_continue(&self) -> bool {
        self.headers.lists(EXPECT, "100-continue")
    }

    /// Says the body's length. That there is no body is said only where a server would otherwise miss the length.
    pub fn set_length(&mut self, length: Option<u64>) {
        let is_expected = matches!(self.method, Method::POST | Method::PUT | Method::PATCH);
        if length != Some(0) || is_expected || self.headers.contains(CONTENT_LENGTH) {
            self.headers.set_length(length);
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct ResponseHead {
    pub status: StatusCode,
    /// The app's. anteroom's own answers, whose names have no case either, count as HTTP/2.
    pub version: Version,
    pub headers: Headers,
    /// Stored with the headers.
    reason: Range<usize>,
}

impl ResponseHead {
    pub fn new(status: StatusCode, reason: &str, version: Version, mut headers: Headers) -> Self {
        Self { status, version, reason: headers.store(reason.as_bytes()), headers }
    }

    pub fn reason(&self) -> &[u8] {
        match self.headers.stored(&self.reason) {
            [] => self.status.canonical_reason().unwrap_or_default().as_bytes(),
            given => given,
        }
    }

    /// Whether a final response is still to come.
    pub fn is_interim(&self) -> bool {
        self.status.is_informational() && self.status != StatusCode::SWITCHING_PROTOCOLS
    }

    /// Whether a body follows, whatever the headers say (RFC 9112, section 6.3).
    pub fn has_body(&self, method: &Method) -> bool {
        let is_empty = matches!(self.status, StatusCode::NO_CONTENT | StatusCode::NOT_MODIFIED);
        !(is_empty || self.status.is_informational() || method == Method::HEAD)
    }

    /// Says the body's length. An answer to HEAD and a 304 keep the length of the body that they stand for.
    pub fn set_length(&mut self, length: Option<u64>, method: &Method) {
        if self.has_body(method) {
            self.headers.set_length(length);
        } else if self.status.is_informational() || self.status == StatusCode::NO_CONTENT {
            self.headers.set_length(None);
        } else {
            let stated = self.headers.stated_length().unwrap_or_default();
            self.headers.set_length(stated.or(length.filter(|&length| length > 0)));
        }
    }
}

/// `Content-Length` is no number, or is two different ones.
#[derive(Debug, PartialEq, Eq)]
pub struct BadLength;

impl Headers {
    /// The one number that all `Content-Length` lines agree on. Servers keep it in 63 bits, so it has to fit those.
    pub fn stated_length(&self) -> Result<Option<u64>, BadLength> {
        let mut stated = None;
        for digits in self.all(CONTENT_LENGTH).flat_map(|line| line.split(|&byte| byte == b',')) {
            let add_digit =
                |number: i64, digit: &u8| number.checked_mul(10)?.checked_add(char::from(*digit).to_digit(10)?.into());
            let digits = Some(digits.trim_ascii()).filter(|digits| !digits.is_empty());
            let length = digits.and_then(|digits| digits.iter().try_fold(0, add_digit)).ok_or(BadLength)?;
            if stated.replace(length).is_some_and(|earlier| earlier != length) {
                return Err(BadLength);
            }
        }
        Ok(stated.map(i64::unsigned_abs))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_target_in_any_form_gives_its_path_and_its_host() {
        for (target, origin, host) in [
            ("/a?b#c", "/a?b#c", None),
            ("//h/a://b", "//h/a://b", None),
            ("*", "*", None),
            ("h:80", "", None),
            ("a/b://h/", "", None),
            ("HTTP://user:secret@h:1/a@b?c", "/a@b?c", Some("h:1")),
            ("http://h?a", "/?a", Some("h")),
            ("http://h", "/", Some("h")),
        ] {
            let head = RequestHead::new(Method::GET, target.as_bytes(), Version::HTTP_11, Headers::default());
            assert_eq!((head.path_and_query(), head.host()), (origin.as_bytes(), host.map(str::as_bytes)), "{target}");
        }
    }
}
