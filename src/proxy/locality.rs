//! Whether a caller looks like a person or program on this machine.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use super::ProxyRequest;
use crate::{
    message::{Headers, names::HOST},
    net::is_loopback_name,
};

/// This can rule a caller out, but never in: a proxy in front may rewrite `Host` and add no header, and then every
/// visitor passes. Nothing on the serving port may be granted by it. Ask before any header has been rewritten.
pub fn looks_local(call: &ProxyRequest) -> bool {
    let peer = call.exchange.peer();
    let head = &call.request.head;
    let names = head.headers.all(HOST).chain(head.authority().map(|(_, host)| host));
    let mut names = names.map(|name| str::from_utf8(name).unwrap_or_default()).peekable();
    // A page from elsewhere can make a browser call us under a name of its own (DNS rebinding).
    let named_locally = names.peek().is_some() && names.all(is_loopback_name);
    peer.listener.ip().is_loopback()
        && is_this_machine(peer.address.ip())
        && named_locally
        && !was_forwarded(&head.headers)
}

/// Not the whole loopback range: a mesh makes remote callers come from 127.0.0.6.
fn is_this_machine(ip: IpAddr) -> bool {
    ip == Ipv4Addr::LOCALHOST || ip == Ipv6Addr::LOCALHOST
}

fn was_forwarded(headers: &Headers) -> bool {
    const MARKS: &[&str] =
        &["forwarded", "via", "x-real-ip", "cf-connecting-ip", "true-client-ip", "k-original-host", "k-proxy-request"];
    let mut names = headers.iter().map(|(name, _)| String::from_utf8_lossy(name).to_ascii_lowercase());
    names.any(|name| name.starts_with("x-forwarded-") || MARKS.contains(&name.as_str()))
}
