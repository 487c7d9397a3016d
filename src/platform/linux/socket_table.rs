//! Which TCP sockets there are, and who holds them. Every function may block on the kernel.
//!
//! Sandboxes and emulators lack sock_diag. `/proc/net/tcp` has the same facts, but the kernel writes out every
//! connection for it, and walks a hash table that takes milliseconds even when it is empty.

use std::{collections::HashSet, net::SocketAddr};

use procfs::net::{self, TcpNetEntry, TcpState};
use rustix::process::Uid;
use tracing::debug;

use super::sock_diag::{self, Entry};
use crate::platform::{Listener, Process, canonical};

/// The listeners that these very processes hold.
pub fn listeners(processes: &[Process]) -> Vec<Listener> {
    let inodes: HashSet<u64> = processes.iter().flat_map(Process::socket_inodes).collect();
    if inodes.is_empty() {
        return Vec::new();
    }
    let held = all_listeners().into_iter().filter(|entry| inodes.contains(&entry.inode));
    held.map(|entry| Listener { address: entry.local, identity: entry.inode }).collect()
}

/// Of every listener in our network, whoever holds it.
pub fn listening_addresses() -> Vec<SocketAddr> {
    all_listeners().into_iter().map(|entry| entry.local).collect()
}

/// Whether the server has accepted the client's connection.
pub fn is_accepted(client: SocketAddr, server: SocketAddr) -> Option<bool> {
    connection(server, client).filter(|entry| entry.state == TcpState::Established).map(|entry| entry.inode != 0)
}

/// The user who made the client's socket.
pub fn client_user(client: SocketAddr, server: SocketAddr) -> Option<Uid> {
    // A socket that its process has closed may show root as its user.
    connection(client, server).filter(|entry| entry.inode != 0).map(|entry| Uid::from_raw(entry.user))
}

fn all_listeners() -> Vec<Entry> {
    sock_diag::listeners().unwrap_or_else(|error| {
        debug!("sock_diag lists no listeners: {error}");
        listeners_in_proc()
    })
}

fn connection(local: SocketAddr, remote: SocketAddr) -> Option<Entry> {
    sock_diag::connection(local, remote).map(Some).unwrap_or_else(|error| {
        debug!("sock_diag does not know the socket at {local}: {error}");
        connection_in_proc(local, remote)
    })
}

fn listeners_in_proc() -> Vec<Entry> {
    proc_table().filter(|row| row.state == TcpState::Listen).map(entry).collect()
}

fn connection_in_proc(local: SocketAddr, remote: SocketAddr) -> Option<Entry> {
    let ends = (canonical(local), canonical(remote));
    proc_table().find(|row| (canonical(row.local_address), canonical(row.remote_address)) == ends).map(entry)
}

/// A kernel without IPv6 has no second table.
fn proc_table() -> impl Iterator<Item = TcpNetEntry> {
    [net::tcp, net::tcp6].into_iter().flat_map(|table| table().unwrap_or_default())
}

fn entry(row: TcpNetEntry) -> Entry {
    Entry { local: canonical(row.local_address), state: row.state, user: row.uid, inode: row.inode }
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    /// What to listen on, and what to dial.
    const PAIRS: [(&str, &str); 4] = [
        ("127.0.0.1", "127.0.0.1"),
        ("::1", "::1"),
        ("127.0.0.1", "::ffff:127.0.0.1"),
        ("::ffff:127.0.0.1", "127.0.0.1"),
    ];

    fn has_sock_diag() -> bool {
        let protocol = Some(libc::NETLINK_SOCK_DIAG.into());
        socket2::Socket::new(libc::AF_NETLINK.into(), socket2::Type::DGRAM, protocol).is_ok()
    }

    #[test]
    fn a_real_backlog_is_read_back() {
        for (listen, dial) in PAIRS {
            let listener = TcpListener::bind((listen, 0)).unwrap();
            let stream = TcpStream::connect((dial, listener.local_addr().unwrap().port())).unwrap();
            let (client, server) = (stream.local_addr().unwrap(), stream.peer_addr().unwrap());
            assert_eq!(is_accepted(client, server), Some(false));
            let accepted = listener.accept().unwrap();
            assert_eq!(is_accepted(client, server), Some(true));
            drop(accepted);
            assert_eq!(is_accepted(client, server), None, "a closed socket is in no backlog");
        }
    }

    #[test]
    fn a_client_is_its_makers_until_it_closes_and_then_nobodys() {
        let us = rustix::process::geteuid();
        for (listen, dial) in PAIRS {
            let listener = TcpListener::bind((listen, 0)).unwrap();
            let server = listener.local_addr().unwrap();
            let stream = TcpStream::connect((dial, server.port())).unwrap();
            let (_accepted, client) = listener.accept().unwrap();
            assert_eq!(client_user(client, server), Some(us));
            let listed = connection_in_proc(client, server).unwrap();
            assert_eq!(listed.user, us.as_raw());
            if has_sock_diag() {
                assert_eq!(sock_diag::connection(client, server).unwrap(), listed);
            }
            drop(stream);
            assert_eq!(client_user(client, server), None);
            assert_eq!(client_user(server, SocketAddr::new(server.ip(), 1)), None, "a listener is no client");
        }
    }

    #[test]
    fn more_listeners_than_one_datagram_holds_are_all_found_and_no_connection_is() {
        let bind = |&(ip, _): &(&str, &str)| TcpListener::bind((ip, 0)).unwrap();
        let open: Vec<_> = PAIRS.iter().cycle().take(200).map(bind).collect();
        let _client = TcpStream::connect(open[0].local_addr().unwrap()).unwrap();
        let ours: HashSet<_> = open.iter().map(|listener| canonical(listener.local_addr().unwrap())).collect();
        let check = |found: Vec<Entry>| {
            assert!(found.iter().all(|entry| entry.state == TcpState::Listen));
            assert!(ours.is_subset(&found.iter().map(|entry| entry.local).collect()));
        };
        check(listeners_in_proc());
        if has_sock_diag() {
            check(sock_diag::listeners().unwrap());
        }
    }
}
