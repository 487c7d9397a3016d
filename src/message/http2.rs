//! Heads to and from the `http` types, which h2 takes and gives.

use bytes::Bytes;
use http::{
    HeaderMap, HeaderName, HeaderValue, Request, Response, Uri, Version, request, response,
    uri::{Authority, PathAndQuery, Scheme},
};
use percent_encoding::{AsciiSet, CONTROLS, percent_encode};

use super::{
    Headers, MAX_HEAD_BYTES, MAX_HEADERS, RequestHead, ResponseHead,
    names::{HOST, TRANSFER_ENCODING},
};

/// What `http::Uri` refuses or cuts off, beside bytes that are not UTF-8.
const REFUSED_IN_PATH: &AsciiSet = &CONTROLS.add(b'#').add(b'<').add(b'>').add(b'`');
const REFUSED_IN_QUERY: &AsciiSet = &CONTROLS.add(b'#').add(b'<').add(b'>').add(b'"');

impl Headers {
    /// The `http` types hold no control bytes. They do let spaces around a value pass, and a quote in a name, and
    /// an HTTP/1 server would read either in its own way.
    pub fn from_map(map: &HeaderMap) -> Self {
        let mut headers = Self::with_capacity(Self::text_bytes(map), map.len());
        for (name, value) in map.iter().filter(|(name, _)| !name.as_str().as_bytes().contains(&b'"')) {
            headers.append_checked(name.as_ref(), value.as_bytes().trim_ascii());
        }
        headers
    }

    /// Whether a map is within the limits of a head. A few bytes of HPACK can stand for one that is far beyond them.
    pub fn fit(map: &HeaderMap) -> bool {
        map.len() <= MAX_HEADERS && Self::text_bytes(map) <= MAX_HEAD_BYTES
    }

    /// Of the names and values in a map.
    pub fn text_bytes(map: &HeaderMap) -> usize {
        map.iter().map(|(name, value)| name.as_str().len() + value.len()).sum()
    }

    pub fn to_map(&self) -> http::Result<HeaderMap> {
        self.to_map_without(|_| false)
    }

    fn to_map_without(&self, is_left_out: impl Fn(&[u8]) -> bool) -> http::Result<HeaderMap> {
        let mut map = HeaderMap::try_with_capacity(self.len())?;
        for (name, value) in self.iter().filter(|(name, _)| !is_left_out(name)) {
            map.try_append(HeaderName::from_bytes(name)?, HeaderValue::from_bytes(value)?)?;
        }
        Ok(map)
    }
}

impl RequestHead {
    pub fn from_http2(request::Parts { method, uri, headers, .. }: request::Parts) -> Self {
        let origin = uri.path_and_query().map(PathAndQuery::as_str).filter(|it| it.starts_with('/') || *it == "*");
        let head =
            Self::new(method, origin.unwrap_or_default().as_bytes(), Version::HTTP_2, Headers::from_map(&headers));
        match uri.authority() {
            Some(authority) => {
                head.with_authority(uri.scheme_str().unwrap_or_default().as_bytes(), authority.as_str().as_bytes())
            }
            None => head,
        }
    }

    /// The hop to the app is plain text, and names its host in `:authority` alone.
    pub fn to_http2(&self) -> http::Result<Request<()>> {
        let mut uri = http::uri::Parts::default();
        let authority = self.host().and_then(|host| Authority::try_from(host).ok());
        uri.authority = Some(authority.unwrap_or(Authority::from_static("localhost")));
        uri.scheme = Some(Scheme::HTTP);
        uri.path_and_query = Some(self.escaped_origin()?);
        let mut request = Request::new(());
        *request.method_mut() = self.method.clone();
        *request.uri_mut() = Uri::from_parts(uri)?;
        *request.version_mut() = Version::HTTP_2;
        // An earlier attempt may have gone as HTTP/1, in chunks.
        *request.headers_mut() = self.headers.to_map_without(|name| HOST.is(name) || TRANSFER_ENCODING.is(name))?;
        Ok(request)
    }

    fn escaped_origin(&self) -> http::Result<PathAndQuery> {
        let origin = self.path_and_query();
        if let Some(whole) = PathAndQuery::try_from(origin).ok().filter(|_| !origin.contains(&b'#')) {
            return Ok(whole);
        }
        let mut escaped = percent_encode(self.path(), REFUSED_IN_PATH).to_string();
        escaped.extend(self.query().map(|query| format!("?{}", percent_encode(query, REFUSED_IN_QUERY))));
        Ok(PathAndQuery::from_maybe_shared(Bytes::from(escaped))?)
    }
}

impl ResponseHead {
    pub fn from_http2(parts: &response::Parts) -> Self {
        Self::new(parts.status, "", Version::HTTP_2, Headers::from_map(&parts.headers))
    }

    /// Of the hop-by-hop headers only a 426's are left by now, and HTTP/2 has no place for those.
    pub fn into_http2(mut self) -> http::Result<Response<()>> {
        self.headers.strip_hop_by_hop();
        let mut response = Response::new(());
        *response.status_mut() = self.status;
        *response.headers_mut() = self.headers.to_map()?;
        Ok(response)
    }
}

#[cfg(test)]
mod tests {
    use http::Method;

    use super::*;

    #[test]
    fn a_target_is_escaped_only_if_http2_cannot_carry_it() {
        for (target, expected) in [
            (&b"/\xc3\xa9{|}?x=%zz"[..], "http://localhost/é{|}?x=%zz"),
            (b"/`<%2F\xe9?q={\"a\":`1`}>0", "http://localhost/%60%3C%2F%E9?q={%22a%22:`1`}%3E0"),
            (b"http://h/a#b", "http://h/a%23b"),
        ] {
            let head = RequestHead::new(Method::GET, target, Version::HTTP_11, Headers::default());
            assert_eq!(head.to_http2().unwrap().uri().to_string(), expected);
        }
    }
}
