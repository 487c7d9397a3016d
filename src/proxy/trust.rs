//! Whose word `run` takes on where a request came from.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    str::FromStr,
};

use ipnet::IpNet;

use super::forwarded;
use crate::{
    message::{
        Headers,
        names::{FORWARDED, X_FORWARDED_FOR, X_FORWARDED_PROTO},
    },
    net::Peer,
};

/// Beside `X-Forwarded-*`, the headers from which common frameworks take the client's address or scheme.
const CLAIMS: &[&str] = &[
    "cf-connecting-ip",
    "client-ip",
    "fastly-client-ip",
    "forwarded",
    "forwarded-for",
    "front-end-https",
    "true-client-ip",
    "x-client-ip",
    "x-cluster-client-ip",
    "x-forwarded",
    "x-original-forwarded-for",
    "x-real-ip",
    "x-scheme",
    "x-url-scheme",
];

/// One value of `--trusted-proxy`. `none` is a way to replace the default with nothing.
#[derive(Clone, Copy)]
pub struct TrustedProxy(Option<IpNet>);

impl FromStr for TrustedProxy {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim();
        if text.eq_ignore_ascii_case("none") {
            return Ok(Self(None));
        }
        let single = || text.parse::<IpAddr>().map(|ip| ip.to_canonical().into());
        let network = text.parse().or_else(|_| single());
        network
            .map(|network| Self(Some(network)))
            .map_err(|_| "expected an address, a range such as 10.0.0.0/8, or none")
    }
}

pub struct TrustedProxies(Vec<IpNet>);

impl FromIterator<TrustedProxy> for TrustedProxies {
    fn from_iter<I: IntoIterator<Item = TrustedProxy>>(given: I) -> Self {
        Self(given.into_iter().filter_map(|TrustedProxy(network)| network).collect())
    }
}

impl TrustedProxies {
    pub fn loopback() -> Self {
        Self(vec![IpNet::new_assert(Ipv4Addr::LOCALHOST.into(), 8), IpAddr::from(Ipv6Addr::LOCALHOST).into()])
    }

    fn contains(&self, ip: IpAddr) -> bool {
        self.0.iter().any(|network| network.contains(&ip))
    }

    /// Each proxy adds its own client to `X-Forwarded-For`. So the last address that is no trusted proxy's is the real
    /// client, and whatever stands before it is that client's claim.
    pub fn client(&self, peer: IpAddr, headers: &Headers) -> IpAddr {
        let mut client = peer;
        let mut earlier = headers.items(X_FORWARDED_FOR).rev();
        while self.contains(client)
            && let Some(address) = earlier.next().and_then(parse_address)
        {
            client = address;
        }
        client
    }

    /// Replaces what an untrusted peer says of itself with what anteroom knows.
    pub(super) fn check_claims(&self, peer: &Peer, headers: &mut Headers) {
        let scheme = if peer.is_tls { "https" } else { "http" };
        if self.contains(peer.address.ip()) {
            if peer.is_tls && !headers.contains(X_FORWARDED_PROTO) {
                headers.append(X_FORWARDED_PROTO, scheme.as_bytes());
            }
            return;
        }
        headers.retain(|name| !is_claim(name));
        headers.append(X_FORWARDED_PROTO, scheme.as_bytes());
        headers.append(FORWARDED, &forwarded::first_hop(&peer.ip_text, scheme));
    }
}

/// Some proxies add the port.
fn parse_address(item: &[u8]) -> Option<IpAddr> {
    let text = str::from_utf8(item).ok()?;
    let with_port = || text.parse().map(|address: SocketAddr| address.ip());
    Some(text.trim_matches(['[', ']']).parse().or_else(|_| with_port()).ok()?.to_canonical())
}

/// CGI and WSGI servers give `X_Real_IP` and `X-Real-IP` to the app under one name.
fn is_claim(name: &[u8]) -> bool {
    let plain = |&byte: &u8| if byte == b'_' { b'-' } else { byte.to_ascii_lowercase() };
    let is = |name: &[u8], claim: &str| name.len() == claim.len() && name.iter().map(plain).eq(claim.bytes());
    const PREFIX: &str = "x-forwarded-";
    name.get(..PREFIX.len()).is_some_and(|start| is(start, PREFIX)) || CLAIMS.iter().any(|claim| is(name, claim))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_client_is_the_last_address_that_is_no_trusted_proxy() {
        let trusted: TrustedProxies = ["10.0.0.0/8", " ::1 "].iter().map(|text| text.parse().unwrap()).collect();
        for (peer, lines, expected) in [
            ("192.0.2.1", &["203.0.113.7"][..], "192.0.2.1"),
            ("10.0.0.1", &[], "10.0.0.1"),
            ("10.0.0.1", &["6.6.6.6, 203.0.113.7", "10.1.1.1"], "203.0.113.7"),
            ("::1", &["10.2.2.2, 10.1.1.1"], "10.2.2.2"),
            ("10.0.0.1", &["203.0.113.7:4711"], "203.0.113.7"),
            ("10.0.0.1", &["[2001:db8::1]:4711, ::ffff:10.1.1.1"], "2001:db8::1"),
            ("10.0.0.1", &["6.6.6.6, unknown"], "10.0.0.1"),
        ] {
            let headers = lines.iter().map(|line| (X_FORWARDED_FOR, line)).collect();
            assert_eq!(trusted.client(peer.parse().unwrap(), &headers).to_string(), expected, "{lines:?}");
        }
    }
}
