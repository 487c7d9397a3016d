//! Which user has the other end of a loopback connection.

use std::{
    io::{self, Read, Write},
    net::{IpAddr, SocketAddr},
};

use procfs::net::TcpNetEntry;
use rustix::process::Uid;
use socket2::{Domain, Socket, Type};

/// From sock_diag(7).
const SOCK_DIAG_BY_FAMILY: u16 = 20;
const REQUEST_BYTES: u32 = 72;
const ANSWER_BYTES: usize = 88;
const TCP_LISTEN: u8 = 10;

struct Entry {
    user: u32,
    inode: u64,
}

/// The user who made the client's socket. It may block on the kernel.
pub fn client_user(client: SocketAddr, server: SocketAddr) -> Option<Uid> {
    // Sandboxes and emulators lack sock_diag. The table has the same facts, but takes as long as there are sockets.
    let entry = ask(client, server).map(Some).unwrap_or_else(|error| {
        tracing::debug!("sock_diag does not know the socket at {client}: {error}");
        search_table(client, server)
    })?;
    // A socket that its process has closed has no inode, and may show root as its user.
    (entry.inode != 0).then(|| Uid::from_raw(entry.user))
}

fn ask(client: SocketAddr, server: SocketAddr) -> io::Result<Entry> {
    let mut kernel = Socket::new(Domain::from(libc::AF_NETLINK), Type::DGRAM, Some(libc::NETLINK_SOCK_DIAG.into()))?;
    // The answer is queued before the write returns.
    kernel.set_nonblocking(true)?;
    kernel.write_all(&request(client, server))?;
    let mut answer = [0; ANSWER_BYTES];
    let length = kernel.read(&mut answer)?;
    // A `nlmsghdr`, and then an `inet_diag_msg`, which ends with the user and the inode.
    let kind = u16::from_ne_bytes([answer[4], answer[5]]);
    let state = answer[17];
    let [.., u0, u1, u2, u3, i0, i1, i2, i3] = answer;
    // With no such connection, the kernel describes a listener that has the client's address.
    if length < ANSWER_BYTES || kind != SOCK_DIAG_BY_FAMILY || state == TCP_LISTEN {
        return Err(io::ErrorKind::NotFound.into());
    }
    Ok(Entry { user: u32::from_ne_bytes([u0, u1, u2, u3]), inode: u32::from_ne_bytes([i0, i1, i2, i3]).into() })
}

/// A `nlmsghdr`, and an `inet_diag_req_v2` for one socket.
fn request(client: SocketAddr, server: SocketAddr) -> Vec<u8> {
    let padded = |address: SocketAddr| match address.ip() {
        IpAddr::V4(ip) => [&ip.octets()[..], &[0; 12]].concat(),
        IpAddr::V6(ip) => ip.octets().into(),
    };
    let family = if client.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 };
    let (sequence_and_sender, every_state, any_interface, any_cookie) = ([0; 8], [0xff; 4], [0; 4], [0xff; 8]);
    [
        &REQUEST_BYTES.to_ne_bytes()[..],
        &SOCK_DIAG_BY_FAMILY.to_ne_bytes(),
        &(libc::NLM_F_REQUEST as u16).to_ne_bytes(),
        &sequence_and_sender,
        &[family as u8, libc::IPPROTO_TCP as u8, 0, 0],
        &every_state,
        &client.port().to_be_bytes(),
        &server.port().to_be_bytes(),
        &padded(client),
        &padded(server),
        &any_interface,
        &any_cookie,
    ]
    .concat()
}

fn search_table(client: SocketAddr, server: SocketAddr) -> Option<Entry> {
    let canonical = |address: SocketAddr| SocketAddr::new(address.ip().to_canonical(), address.port());
    let is_the_clients =
        |socket: &TcpNetEntry| (canonical(socket.local_address), canonical(socket.remote_address)) == (client, server);
    super::sockets::all().find(is_the_clients).map(|socket| Entry { user: socket.uid, inode: socket.inode })
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn a_client_is_its_makers_until_it_closes_and_then_nobodys() {
        let us = rustix::process::geteuid();
        for (listen, dial) in [("127.0.0.1", "127.0.0.1"), ("::1", "::1"), ("127.0.0.1", "::ffff:127.0.0.1")] {
            let listener = TcpListener::bind((listen, 0)).unwrap();
            let server = listener.local_addr().unwrap();
            let stream = TcpStream::connect((dial, server.port())).unwrap();
            let (_accepted, client) = listener.accept().unwrap();
            assert_eq!(client_user(client, server), Some(us));
            let listed = search_table(client, server).unwrap();
            assert_eq!(listed.user, us.as_raw());
            if let Ok(asked) = ask(client, server) {
                assert_eq!((asked.user, asked.inode), (listed.user, listed.inode));
            }
            drop(stream);
            assert_eq!(client_user(client, server), None);
            assert_eq!(client_user(server, SocketAddr::new(server.ip(), 1)), None, "a listener is no client");
        }
    }
}
