//! What changes in a head between the two hops. Everything else passes untouched.

use std::net::SocketAddr;

use bytes::BytesMut;
use http::{
    HeaderMap, HeaderName, HeaderValue, Method, Request, StatusCode, Uri, Version,
    header::{CONNECTION, CONTENT_LENGTH, COOKIE, EXPECT, Entry, FORWARDED, HOST, TE, TRANSFER_ENCODING, UPGRADE},
    uri::Scheme,
};
use hyper::body::Body;

use super::{
    ProxyError, TrustedProxies,
    forwarded::{self, X_FORWARDED_FOR},
    server::Peer,
};

const CHUNKED: HeaderValue = HeaderValue::from_static("chunked");

/// The elements of a comma-separated list, across all of a header's lines.
pub fn items<'a>(headers: &'a HeaderMap, name: &HeaderName) -> impl DoubleEndedIterator<Item = &'a [u8]> + use<'a> {
    headers.get_all(name).into_iter().flat_map(split)
}

fn split(line: &HeaderValue) -> impl DoubleEndedIterator<Item = &[u8]> {
    line.as_bytes().split(|&byte| byte == b',').map(<[u8]>::trim_ascii).filter(|item| !item.is_empty())
}

fn lists(headers: &HeaderMap, name: &HeaderName, item: &str) -> bool {
    items(headers, name).any(|listed| listed.eq_ignore_ascii_case(item.as_bytes()))
}

/// `Trailer` is not among them: hyper writes only the trailers that it announces.
fn is_hop_by_hop(name: &HeaderName) -> bool {
    matches!(
        name.as_str(),
        "connection"
            | "keep-alive"
            | "proxy-authenticate"
            | "proxy-authorization"
            | "proxy-connection"
            | "te"
            | "transfer-encoding"
            | "upgrade"
    )
}

fn strip_hop_by_hop(headers: &mut HeaderMap) {
    if let Ok(Entry::Occupied(connection)) = headers.try_entry(CONNECTION) {
        let mut named = Vec::new();
        for line in connection.iter().filter(|line| !line.as_bytes().eq_ignore_ascii_case(b"keep-alive")) {
            named.extend(split(line).filter_map(|name| HeaderName::from_bytes(name).ok()));
        }
        connection.remove_entry();
        // Without `Host` the next hop could not read the message.
        for name in named.into_iter().filter(|name| name != HOST) {
            headers.remove(name);
        }
    }
    while let Some(name) = headers.keys().find(|name| is_hop_by_hop(name)).cloned() {
        headers.remove(name);
    }
}

/// Any other coding would be passed on undecoded and unlabelled.
fn is_plainly_framed(headers: &HeaderMap) -> bool {
    let mut codings = items(headers, &TRANSFER_ENCODING);
    codings.next().is_none_or(|coding| coding.eq_ignore_ascii_case(b"chunked") && codings.next().is_none())
}

/// Refuses what two servers could read in two ways.
fn validate<B>(request: &Request<B>) -> Result<(), ProxyError> {
    let headers = request.headers();
    let mut hosts = headers.get_all(HOST).iter();
    let (status, fault) = match (hosts.next(), hosts.next()) {
        _ if request.method() == Method::CONNECT => (StatusCode::NOT_IMPLEMENTED, "CONNECT is not supported"),
        (None, _) if request.version() == Version::HTTP_11 => (StatusCode::BAD_REQUEST, "missing required Host header"),
        (_, Some(_)) => (StatusCode::BAD_REQUEST, "more than one Host header"),
        (Some(host), _) if !is_valid_host(host) => (StatusCode::BAD_REQUEST, "malformed Host header"),
        _ if !is_plainly_framed(headers) => (StatusCode::NOT_IMPLEMENTED, "unsupported transfer encoding"),
        _ if items(headers, &EXPECT).next().is_some() && !expects_continue(headers) => {
            (StatusCode::EXPECTATION_FAILED, "unsupported expectation")
        }
        _ if request.uri().path_and_query().is_none() => (StatusCode::BAD_REQUEST, "the request target has no path"),
        _ => return Ok(()),
    };
    Err(ProxyError::BadRequest(status, fault))
}

fn is_valid_host(host: &HeaderValue) -> bool {
    let is_allowed = |byte: &u8| {
        byte.is_ascii_alphanumeric()
            || matches!(byte, b'!' | b'$'..=b'.' | b':' | b';' | b'=' | b'[' | b']' | b'_' | b'~')
    };
    host.as_bytes().iter().all(is_allowed)
}

pub(super) fn expects_continue(headers: &HeaderMap) -> bool {
    lists(headers, &EXPECT, "100-continue")
}

/// Returns the protocols that the client offers to switch to, if it does.
///
/// Without `trusted`, every peer's forwarding headers are passed on, as Knative's sidecar does.
pub fn prepare_request<B>(
    request: &mut Request<B>,
    peer: &Peer,
    trusted: Option<&TrustedProxies>,
) -> Result<Option<HeaderValue>, ProxyError> {
    validate(request)?;
    let version = request.version();
    let headers = request.headers_mut();
    let upgrade = if headers.keys().any(is_hop_by_hop) { renew_hop_by_hop(headers, version) } else { None };
    if version == Version::HTTP_2 && headers.get_all(COOKIE).iter().nth(1).is_some() {
        headers.insert(COOKIE, joined(headers.get_all(COOKIE), b"; ")?);
    }
    // After the hop-by-hop headers, or a client could name ours in `Connection` and have them removed.
    if let Some(trusted) = trusted {
        trusted.check_claims(peer, headers);
    }
    if headers.get(FORWARDED).is_none_or(HeaderValue::is_empty)
        && let Some(forwarded) = forwarded::build(headers)
    {
        headers.insert(FORWARDED, forwarded);
    }
    let client = &peer.ip_text;
    match headers.try_entry(X_FORWARDED_FOR).map_err(|_| ProxyError::HEAD_TOO_LARGE)? {
        Entry::Vacant(entry) => drop(entry.insert(client.clone())),
        Entry::Occupied(mut entry) => drop(entry.insert(joined(entry.iter().chain([client]), b", ")?)),
    }
    Ok(upgrade)
}

/// Replaces a request's hop-by-hop headers with those of the next hop, and returns its offer to switch protocols.
fn renew_hop_by_hop(headers: &mut HeaderMap, version: Version) -> Option<HeaderValue> {
    // A tunnel to the app's h2c would carry requests past the breaker, so that offer is declined by ignoring it.
    let upgrade = headers.get(UPGRADE).filter(|_| {
        version == Version::HTTP_11 && lists(headers, &CONNECTION, "upgrade") && !lists(headers, &UPGRADE, "h2c")
    });
    let upgrade = upgrade.cloned();
    let takes_trailers = lists(headers, &TE, "trailers");
    strip_hop_by_hop(headers);
    if let Some(protocols) = &upgrade {
        headers.insert(CONNECTION, HeaderValue::from_static("Upgrade"));
        headers.insert(UPGRADE, protocols.clone());
    }
    if takes_trailers {
        headers.insert(TE, HeaderValue::from_static("trailers"));
    }
    upgrade
}

/// Says the host and the framing in the way of the version that the app is sent. Doing it again changes nothing.
pub fn convert<B: Body>(request: &mut Request<B>, version: Version, app: SocketAddr) {
    *request.version_mut() = version;
    let (has_body, is_sized) = (!request.body().is_end_stream(), request.body().size_hint().exact().is_some());
    // h2 lets an empty length pass, which an HTTP/1 app may refuse or misread.
    let expects_length = matches!(*request.method(), Method::POST | Method::PUT | Method::PATCH);
    if !has_body && (expects_length || request.headers().contains_key(CONTENT_LENGTH)) {
        request.headers_mut().insert(CONTENT_LENGTH, HeaderValue::from_static("0"));
    }
    if version == Version::HTTP_2 {
        return prepare_target_for_http2(request);
    }
    prepare_target_for_http1(request);
    let headers = request.headers_mut();
    if !headers.contains_key(HOST) {
        headers.extend(HeaderValue::try_from(app.to_string()).ok().map(|address| (HOST, address)));
    }
    // Said outright, because hyper would drop the body of a GET that does not.
    if has_body && !is_sized {
        headers.insert(TRANSFER_ENCODING, CHUNKED);
    }
}

/// Makes one line of a header's lines.
fn joined<'a>(lines: impl IntoIterator<Item = &'a HeaderValue>, separator: &[u8]) -> Result<HeaderValue, ProxyError> {
    let mut text = BytesMut::with_capacity(64);
    for (index, line) in lines.into_iter().enumerate() {
        if index > 0 {
            text.extend_from_slice(separator);
        }
        text.extend_from_slice(line.as_bytes());
    }
    HeaderValue::from_maybe_shared(text.freeze())
        .map_err(|_| ProxyError::BadRequest(StatusCode::BAD_REQUEST, "malformed header value"))
}

fn prepare_target_for_http1<B>(request: &mut Request<B>) {
    if let Some(host) =
        request.uri().authority().and_then(|authority| authority.as_str().rsplit('@').next()?.parse().ok())
    {
        request.headers_mut().insert(HOST, host);
        *request.uri_mut() = request.uri().path_and_query().cloned().map(Uri::from).unwrap_or_default();
    }
}

/// The hop to the app is plain text, and names its host in `:authority` alone.
fn prepare_target_for_http2<B>(request: &mut Request<B>) {
    // An earlier attempt may have gone as HTTP/1.
    request.headers_mut().remove(TRANSFER_ENCODING);
    let host = request.headers_mut().remove(HOST);
    if request.uri().scheme() != Some(&Scheme::HTTP) {
        let mut parts = request.uri().clone().into_parts();
        parts.scheme = Some(Scheme::HTTP);
        let host = || host?.as_bytes().try_into().ok();
        parts.authority = parts.authority.or_else(host).or(Some(http::uri::Authority::from_static("localhost")));
        *request.uri_mut() = Uri::from_parts(parts).unwrap_or_default();
    }
}

pub fn prepare_response(headers: &mut HeaderMap) -> Result<(), ProxyError> {
    if headers.contains_key(TRANSFER_ENCODING) {
        if !is_plainly_framed(headers) {
            return Err(ProxyError::BadResponse("unsupported transfer encoding"));
        }
        // The body was read by its chunks, so a length beside them is wrong (RFC 9112, section 6.3).
        headers.remove(CONTENT_LENGTH);
    }
    strip_hop_by_hop(headers);
    Ok(())
}

/// For a 101, which has to choose one of the protocols that the client offered.
pub(super) fn prepare_switch(headers: &mut HeaderMap, offered: Option<&HeaderValue>) -> Result<(), ProxyError> {
    let is_offered = |chosen: &HeaderValue| {
        offered.into_iter().flat_map(split).any(|protocol| protocol.eq_ignore_ascii_case(chosen.as_bytes()))
    };
    let chosen = headers.get(UPGRADE).filter(|chosen| is_offered(chosen)).cloned();
    let chosen = chosen.ok_or(ProxyError::BadResponse("it switches to a protocol that the client did not ask for"))?;
    strip_hop_by_hop(headers);
    headers.insert(CONNECTION, HeaderValue::from_static("Upgrade"));
    headers.insert(UPGRADE, chosen);
    Ok(())
}
