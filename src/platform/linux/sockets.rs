//! What Linux offers for a TCP socket of ours.

use std::{
    io,
    net::SocketAddr,
    os::fd::{AsFd, AsRawFd},
};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use socket2::{Domain, Socket, Type};
use tokio::{io::Interest, net::TcpStream};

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

/// What has been written to a TCP socket and not yet confirmed by the peer's kernel. A failed socket has nothing left.
#[expect(unsafe_code, reason = "SIOCOUTQ has no safe wrapper")]
pub fn unacknowledged_bytes(socket: &impl AsFd) -> Option<usize> {
    let mut bytes: libc::c_int = 0;
    // SAFETY: the descriptor is open for the length of the borrow, and this request writes one int to the pointer.
    let result = unsafe { libc::ioctl(socket.as_fd().as_raw_fd(), libc::TIOCOUTQ, &raw mut bytes) };
    usize::try_from(bytes).ok().filter(|_| result == 0)
}
