//! What changes in a head between the two hops, apart from its framing. Everything else passes untouched.

use http::{Method, StatusCode, Version};

use super::{ProxyError, TrustedProxies, forwarded};
use crate::{
    message::{
        Headers, RequestHead, ResponseHead, list_items,
        names::{CONNECTION, COOKIE, EXPECT, FORWARDED, HOST, TE, UPGRADE, X_FORWARDED_FOR},
    },
    net::Peer,
};

/// The protocols that a client offers to switch to, with commas between them.
pub type Offer = Box<[u8]>;

/// Refuses what two servers could read in two ways.
fn validate(head: &RequestHead) -> Result<(), ProxyError> {
    let mut hosts = head.headers.all(HOST);
    let first = hosts.next();
    let named = head.authority().map(|(_, host)| host);
    let (status, fault) = match (first, hosts.next()) {
        _ if head.method == Method::CONNECT => (StatusCode::NOT_IMPLEMENTED, "CONNECT is not supported"),
        (None, _) if head.version == Version::HTTP_11 => (StatusCode::BAD_REQUEST, "missing required Host header"),
        (_, Some(_)) => (StatusCode::BAD_REQUEST, "more than one Host header"),
        _ if !first.into_iter().chain(named).all(is_valid_host) || named == Some(b"") => {
            (StatusCode::BAD_REQUEST, "malformed Host header")
        }
        _ if head.headers.items(EXPECT).next().is_some() && !head.expects_continue() => {
            (StatusCode::EXPECTATION_FAILED, "unsupported expectation")
        }
        _ if head.path_and_query().is_empty() => (StatusCode::BAD_REQUEST, "the request target has no path"),
        _ => return Ok(()),
    };
    Err(ProxyError::BadRequest(status, fault))
}

fn is_valid_host(host: &[u8]) -> bool {
    host.iter().all(|byte| {
        byte.is_ascii_alphanumeric()
            || matches!(byte, b'!' | b'$'..=b'.' | b':' | b';' | b'=' | b'[' | b']' | b'_' | b'~')
    })
}

/// Without `trusted`, every peer's forwarding headers are passed on, as Knative's sidecar does.
pub fn prepare_request(
    head: &mut RequestHead,
    peer: &Peer,
    trusted: Option<&TrustedProxies>,
) -> Result<Option<Offer>, ProxyError> {
    validate(head)?;
    if let Some(host) = head.authority().map(|(_, host)| host.to_vec()) {
        head.set_host(&host);
    }
    let headers = &mut head.headers;
    let offer = renew_hop_by_hop(headers, head.version);
    if head.version == Version::HTTP_2 && headers.all(COOKIE).nth(1).is_some() {
        headers.join(COOKIE, b"; ", None);
    }
    // After the hop-by-hop headers, or a client could name ours in `Connection` and have them removed.
    if let Some(trusted) = trusted {
        trusted.check_claims(peer, headers);
    }
    if headers.get(FORWARDED).is_none_or(<[u8]>::is_empty)
        && let Some(forwarded) = forwarded::build(headers)
    {
        headers.set(FORWARDED, &forwarded);
    }
    headers.join(X_FORWARDED_FOR, b", ", Some(&peer.ip_text));
    Ok(offer)
}

/// Replaces a request's hop-by-hop headers with those of the next hop.
fn renew_hop_by_hop(headers: &mut Headers, version: Version) -> Option<Offer> {
    // A tunnel to the app's h2c would carry requests past the breaker, so that offer is declined by ignoring it.
    let offer = headers.get(UPGRADE).filter(|_| {
        version == Version::HTTP_11 && headers.lists(CONNECTION, "upgrade") && !headers.lists(UPGRADE, "h2c")
    });
    let offer = offer.map(Offer::from);
    let takes_trailers = headers.lists(TE, "trailers");
    strip_but_for_upgrade(headers, offer.as_deref());
    if takes_trailers {
        headers.append(TE, b"trailers");
    }
    offer
}

fn strip_but_for_upgrade(headers: &mut Headers, protocols: Option<&[u8]>) {
    headers.strip_hop_by_hop();
    if let Some(protocols) = protocols {
        headers.append(CONNECTION, b"Upgrade");
        headers.append(UPGRADE, protocols);
    }
}

/// A 426 has to name the protocols that it asks for (RFC 9110, section 15.5.22).
pub fn prepare_response(head: &mut ResponseHead) {
    let is_asking = head.status == StatusCode::UPGRADE_REQUIRED && head.headers.contains(UPGRADE);
    let protocols = is_asking.then(|| head.headers.all(UPGRADE).collect::<Vec<_>>().join(&b", "[..]));
    strip_but_for_upgrade(&mut head.headers, protocols.as_deref());
}

/// For a 101, which has to choose one of the protocols that the client offered.
pub(super) fn prepare_switch(headers: &mut Headers, offer: Option<&Offer>) -> Result<(), ProxyError> {
    let mut offered = offer.into_iter().flat_map(|offer| list_items(offer));
    let chosen = headers.get(UPGRADE).filter(|chosen| offered.any(|it| it.eq_ignore_ascii_case(chosen)));
    let chosen = chosen.ok_or(ProxyError::BadResponse("it switches to a protocol that the client did not ask for"))?;
    let chosen = chosen.to_vec();
    strip_but_for_upgrade(headers, Some(&chosen));
    Ok(())
}
