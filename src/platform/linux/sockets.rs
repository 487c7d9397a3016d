//! What the kernel knows of TCP sockets.

use std::{
    collections::HashSet,
    io,
    net::SocketAddr,
    os::fd::{AsFd, AsRawFd},
};

use procfs::net::{self, TcpNetEntry, TcpState};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use socket2::{Domain, Socket, Type};
use tokio::{io::Interest, net::TcpStream};

use crate::platform::{Listener, Process};

/// Whether a socket whose connect was refused may be connected again.
pub const REFUSED_SOCKETS_ARE_REUSABLE: bool = true;

/// A socket that does not block.
pub fn tcp_socket(address: SocketAddr) -> io::Result<Socket> {
    Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)
}

/// Resolves once the peer has closed its side or the connection has failed, even behind bytes that nobody has read.
pub async fn hung_up(stream: &TcpStream) -> io::Result<()> {
    // The socket is not registered for priority data, so this interest is met by a hang-up alone.
    stream.ready(Interest::PRIORITY).await.map(drop)
}

pub fn has_peer_closed(stream: &TcpStream) -> bool {
    poll(&mut [PollFd::new(stream, PollFlags::RDHUP)], Some(&Timespec::default())) != Ok(0)
}

/// A kernel without IPv6 has no second table.
pub(super) fn all() -> impl Iterator<Item = TcpNetEntry> {
    [net::tcp, net::tcp6].into_iter().flat_map(|table| table().unwrap_or_default())
}

fn sockets(state: TcpState) -> impl Iterator<Item = TcpNetEntry> {
    all().filter(move |it| it.state == state)
}

/// The listeners that these very processes hold.
pub fn listeners(processes: &[Process]) -> Vec<Listener> {
    let inodes: HashSet<u64> = processes.iter().flat_map(Process::socket_inodes).collect();
    if inodes.is_empty() {
        return Vec::new();
    }
    all_listeners().filter(|listener| inodes.contains(&listener.identity)).collect()
}

fn all_listeners() -> impl Iterator<Item = Listener> {
    sockets(TcpState::Listen).map(|TcpNetEntry { local_address, inode, .. }| Listener {
        address: SocketAddr::new(local_address.ip().to_canonical(), local_address.port()),
        identity: inode,
    })
}

/// Of every listener in our network, whoever holds it.
pub fn listening_addresses() -> Vec<SocketAddr> {
    all_listeners().map(|listener| listener.address).collect()
}

/// Whether the server has accepted our connection. One that is still in its backlog has no inode yet.
pub fn is_accepted(server_port: u16, our_port: u16) -> Option<bool> {
    let is_ours = |it: &TcpNetEntry| (it.local_address.port(), it.remote_address.port()) == (server_port, our_port);
    sockets(TcpState::Established).find(is_ours).map(|socket| socket.inode != 0)
}

/// What has been written to a TCP socket and not yet confirmed by the peer's kernel. A failed socket has nothing left.
#[expect(unsafe_code, reason = "SIOCOUTQ has no safe wrapper")]
pub fn unacknowledged_bytes(socket: &impl AsFd) -> Option<usize> {
    let mut bytes: libc::c_int = 0;
    // SAFETY: the descriptor is open for the length of the borrow, and this request writes one int to the pointer.
    let result = unsafe { libc::ioctl(socket.as_fd().as_raw_fd(), libc::TIOCOUTQ, &raw mut bytes) };
    usize::try_from(bytes).ok().filter(|_| result == 0)
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn a_real_backlog_is_read_back() {
        for address in ["127.0.0.1:0", "[::1]:0"] {
            let listener = TcpListener::bind(address).unwrap();
            let address = listener.local_addr().unwrap();
            let client = TcpStream::connect(address).unwrap();
            let ports = (address.port(), client.local_addr().unwrap().port());
            assert_eq!(is_accepted(ports.0, ports.1), Some(false));
            let _accepted = listener.accept().unwrap();
            assert_eq!(is_accepted(ports.0, ports.1), Some(true));
        }
    }
}
