//! Addresses as people type them.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs},
    str::FromStr,
};

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum AddressError {
    #[error("expected a port, host:port or http://host:port")]
    Shape,
    #[error("the port must be a number up to 65535")]
    Port,
    #[error("only plain HTTP is spoken on this hop; drop the scheme or use http://")]
    Scheme,
    #[error("an address cannot have a path")]
    Path,
    #[error("expected an IP address or localhost before the port")]
    Host,
}

/// Splits `3000`, `:3000`, `host:3000`, `[::1]:3000`, `host` or `http://host:3000/`.
fn split(text: &str) -> Result<(Option<&str>, Option<u16>), AddressError> {
    let (text, default_port) = match text.trim().split_once("://") {
        Some((scheme, rest)) if scheme.eq_ignore_ascii_case("http") => (rest.trim_end_matches('/'), Some(80)),
        Some(_) => return Err(AddressError::Scheme),
        None => (text.trim().trim_end_matches('/'), None),
    };
    let (host, port) = match text.rsplit_once(':') {
        _ if text.is_empty() => return Err(AddressError::Shape),
        _ if text.contains('/') => return Err(AddressError::Path),
        _ if text.ends_with(']') || text.parse::<IpAddr>().is_ok() => (text, None),
        Some((host, port)) => (host, Some(port)),
        None if text.bytes().all(|byte| byte.is_ascii_digit()) => ("", Some(text)),
        None => (text, None),
    };
    let port = port.map(|port| port.parse().map_err(|_| AddressError::Port)).transpose()?;
    let host = host.trim_start_matches('[').trim_end_matches(']');
    Ok(((!host.is_empty()).then_some(host), port.or(default_port)))
}

/// Where to listen. The user of the address supplies whichever half is missing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ListenAddress {
    pub ip: Option<IpAddr>,
    pub port: Option<u16>,
}

impl ListenAddress {
    pub fn or_loopback(self, port: u16) -> SocketAddr {
        SocketAddr::new(self.ip.unwrap_or(Ipv4Addr::LOCALHOST.into()), self.port.unwrap_or(port))
    }
}

impl FromStr for ListenAddress {
    type Err = AddressError;

    fn from_str(text: &str) -> Result<Self, AddressError> {
        let (host, port) = split(text)?;
        let ip = host.map(|host| match host.parse() {
            Ok(ip) => Ok(ip),
            Err(_) if host.eq_ignore_ascii_case("localhost") => Ok(Ipv4Addr::LOCALHOST.into()),
            Err(_) => Err(AddressError::Host),
        });
        Ok(Self { ip: ip.transpose()?, port })
    }
}

/// An app that something else runs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AppAddress {
    /// `None` is this machine, on either loopback address.
    host: Option<String>,
    port: u16,
}

impl AppAddress {
    /// Whether it has a name, whose addresses can change.
    pub(super) fn is_named(&self) -> bool {
        self.host.as_ref().is_some_and(|host| host.parse::<IpAddr>().is_err())
    }

    pub(super) fn with_port(&self, port: u16) -> Self {
        Self { host: self.host.clone(), port }
    }

    /// Blocks on the system's resolver.
    pub fn resolve(&self) -> io::Result<Vec<SocketAddr>> {
        match &self.host {
            None => Ok(loopbacks(self.port)),
            Some(host) => Ok((host.as_str(), self.port).to_socket_addrs()?.collect()),
        }
    }
}

impl FromStr for AppAddress {
    type Err = AddressError;

    fn from_str(text: &str) -> Result<Self, AddressError> {
        let (host, port) = split(text)?;
        // Servers print their wildcard address, and people paste it.
        let is_here = |host: &str| {
            host.eq_ignore_ascii_case("localhost") || host.parse().is_ok_and(|ip: IpAddr| ip.is_unspecified())
        };
        let port = port.filter(|&port| port != 0).ok_or(AddressError::Shape)?;
        Ok(Self { host: host.filter(|host| !is_here(host)).map(str::to_owned), port })
    }
}

pub fn loopbacks(port: u16) -> Vec<SocketAddr> {
    vec![(Ipv4Addr::LOCALHOST, port).into(), (Ipv6Addr::LOCALHOST, port).into()]
}

/// Whether a `Host` value can only mean this machine (RFC 6761, section 6.3).
pub fn is_loopback_name(authority: &str) -> bool {
    let Ok(authority) = authority.parse::<http::uri::Authority>() else { return false };
    let host = authority.host().trim_matches(['[', ']']).to_ascii_lowercase();
    !authority.as_str().contains('@')
        && (host == "localhost"
            || host.ends_with(".localhost")
            || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_a_local_app_means_both_loopbacks() {
        for text in ["3000", ":3000", " 3000\r\n", "localhost:3000", "HTTP://LocalHost:3000/", "http://0.0.0.0:3000"] {
            assert_eq!(text.parse::<AppAddress>().unwrap().resolve().unwrap(), loopbacks(3000), "{text:?}");
        }
        assert_eq!("[::1]:80".parse::<AppAddress>().unwrap().resolve().unwrap(), ["[::1]:80".parse().unwrap()]);
    }

    #[test]
    fn a_bad_address_names_its_fault() {
        use AddressError::*;
        for (text, error) in [("", Shape), ("app", Shape), ("70000", Port), ("https://a:1", Scheme), ("a:1/b", Path)] {
            assert_eq!(text.parse::<AppAddress>(), Err(error), "{text:?}");
        }
        assert_eq!("example.com:80".parse::<ListenAddress>(), Err(Host));
    }

    #[test]
    fn only_names_of_this_machine_are_loopback_names() {
        for name in ["localhost", "LOCALHOST:8012", "app.localhost", "127.0.0.1:1", "[::1]:8022"] {
            assert!(is_loopback_name(name), "{name}");
        }
        for name in ["", "localhost.example.com", "127.0.0.1.example.com", "a@localhost", "10.0.0.1", "0.0.0.0"] {
            assert!(!is_loopback_name(name), "{name}");
        }
    }
}
