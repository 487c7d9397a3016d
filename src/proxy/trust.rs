//! Who may see the app's output and give commands.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use http::{HeaderMap, header::HOST};

use super::Call;
use crate::net::is_loopback_name;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Viewer {
    /// Provably a person or program on this machine.
    Local,
    Other,
}

impl Viewer {
    /// Ask before any header has been rewritten.
    pub fn of(call: &Call) -> Self {
        let (peer, request) = (call.exchange.peer(), &call.request);
        let hosts = request.headers().get_all(HOST).iter().map(|host| host.to_str().unwrap_or_default());
        let mut names = hosts.chain(request.uri().authority().map(|authority| authority.as_str())).peekable();
        // A page from elsewhere can make a browser call us under a name of its own (DNS rebinding).
        let named_locally = names.peek().is_some() && names.all(is_loopback_name);
        let local = peer.listener.ip().is_loopback() && is_this_machine(peer.address.ip());
        if local && named_locally && !was_forwarded(request.headers()) { Self::Local } else { Self::Other }
    }
}

/// Not the whole loopback range: a mesh makes remote callers come from 127.0.0.6.
fn is_this_machine(ip: IpAddr) -> bool {
    ip == Ipv4Addr::LOCALHOST || ip == Ipv6Addr::LOCALHOST
}

fn was_forwarded(headers: &HeaderMap) -> bool {
    const MARKS: &[&str] =
        &["forwarded", "via", "x-real-ip", "cf-connecting-ip", "true-client-ip", "k-original-host", "k-proxy-request"];
    headers.keys().any(|name| name.as_str().starts_with("x-forwarded-") || MARKS.contains(&name.as_str()))
}
