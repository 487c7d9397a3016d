//! Asking the kernel for certain TCP sockets, as `ss` does. The layouts are those of sock_diag(7).

use std::{
    io::{self, Read, Write},
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
};

use bytes::Buf;
use procfs::net::TcpState;
use socket2::{Domain, Socket, Type};

const SOCK_DIAG_BY_FAMILY: u16 = 20;
/// Of a `nlmsghdr`, an `inet_diag_req_v2` and an `inet_diag_msg`.
const HEADER_BYTES: usize = 16;
const REQUEST_BYTES: usize = 56;
const ENTRY_BYTES: usize = 72;
/// The kernel sends no larger datagram.
const DATAGRAM_BYTES: usize = 32 * 1024;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub local: SocketAddr,
    pub state: TcpState,
    pub user: u32,
    /// 0 for a socket that no process holds: one in a backlog, or one that has been closed.
    pub inode: u64,
}

pub fn listeners() -> io::Result<Vec<Entry>> {
    let mut found = Vec::new();
    for any in [IpAddr::from(Ipv4Addr::UNSPECIFIED), Ipv6Addr::UNSPECIFIED.into()] {
        let any = SocketAddr::new(any, 0);
        found.extend(ask(Scope::Listeners, any, any)?);
    }
    Ok(found)
}

/// The end at `local` of the connection between these addresses.
pub fn connection(local: SocketAddr, remote: SocketAddr) -> io::Result<Entry> {
    // With no such connection, the kernel describes a listener that has the local address.
    let found = ask(Scope::OneSocket, local, remote)?.pop().filter(|entry| entry.state != TcpState::Listen);
    found.ok_or(io::ErrorKind::NotFound.into())
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Scope {
    OneSocket,
    /// All of the addresses' family.
    Listeners,
}

fn ask(scope: Scope, local: SocketAddr, remote: SocketAddr) -> io::Result<Vec<Entry>> {
    let mut kernel = Socket::new(Domain::from(libc::AF_NETLINK), Type::DGRAM, Some(libc::NETLINK_SOCK_DIAG.into()))?;
    // Each datagram is queued before the call ahead of it returns.
    kernel.set_nonblocking(true)?;
    kernel.write_all(&request(scope, local, remote))?;
    let mut found = Vec::new();
    let mut datagram = vec![0; DATAGRAM_BYTES];
    let mut rest = &datagram[..0];
    loop {
        if rest.is_empty() {
            let length = kernel.read(&mut datagram)?;
            rest = &datagram[..length];
        }
        match next_message(&mut rest)? {
            Some(entry) if scope == Scope::OneSocket => return Ok(vec![entry]),
            Some(entry) => found.push(entry),
            None => return Ok(found),
        }
    }
}

fn request(scope: Scope, local: SocketAddr, remote: SocketAddr) -> Vec<u8> {
    let padded = |address: SocketAddr| match address.ip() {
        IpAddr::V4(ip) => [&ip.octets()[..], &[0; 12]].concat(),
        IpAddr::V6(ip) => ip.octets().into(),
    };
    let (flags, states) = match scope {
        Scope::OneSocket => (libc::NLM_F_REQUEST, u32::MAX),
        Scope::Listeners => (libc::NLM_F_REQUEST | libc::NLM_F_DUMP, 1 << TcpState::Listen.to_u8()),
    };
    let family = if local.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 };
    let (sequence_and_sender, any_interface, any_cookie) = ([0; 8], [0; 4], [0xff; 8]);
    [
        &((HEADER_BYTES + REQUEST_BYTES) as u32).to_ne_bytes()[..],
        &SOCK_DIAG_BY_FAMILY.to_ne_bytes(),
        &(flags as u16).to_ne_bytes(),
        &sequence_and_sender,
        &[family as u8, libc::IPPROTO_TCP as u8, 0, 0],
        &states.to_ne_bytes(),
        &local.port().to_be_bytes(),
        &remote.port().to_be_bytes(),
        &padded(local),
        &padded(remote),
        &any_interface,
        &any_cookie,
    ]
    .concat()
}

/// Takes one message off the front. `None` is the end of a list.
fn next_message(rest: &mut &[u8]) -> io::Result<Option<Entry>> {
    let mut header = *rest;
    let length = header.try_get_u32_ne()? as usize;
    let kind = header.try_get_u16_ne()?;
    let mut body = rest.get(HEADER_BYTES..length).ok_or(io::ErrorKind::InvalidData)?;
    *rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
    if kind == SOCK_DIAG_BY_FAMILY {
        return Ok(Some(body.first_chunk().and_then(entry).ok_or(io::ErrorKind::InvalidData)?));
    }
    // An error and the end of a list both hold an error number, negated.
    match body.try_get_i32_ne()? {
        0 => Ok(None),
        negated => Err(io::Error::from_raw_os_error(negated.wrapping_neg())),
    }
}

fn entry(message: &[u8; ENTRY_BYTES]) -> Option<Entry> {
    let [family, state, ..] = *message;
    let port = (&message[4..]).get_u16();
    let mut address = &message[8..];
    let ip = match family.into() {
        libc::AF_INET => IpAddr::from(Ipv4Addr::from(address.get_u32())),
        _ => Ipv6Addr::from(address.get_u128()).to_canonical(),
    };
    let mut tail = &message[ENTRY_BYTES - 8..];
    let user = tail.get_u32_ne();
    let inode = tail.get_u32_ne().into();
    Some(Entry { local: SocketAddr::new(ip, port), state: TcpState::from_u8(state)?, user, inode })
}
