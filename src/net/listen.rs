//! Listening sockets.

use std::{
    io,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    os::fd::AsFd,
};

use rustix::io::Errno;
use socket2::SockRef;
use tokio::net::TcpListener;

use crate::platform;

/// The kernel lowers this to `net.core.somaxconn`.
const BACKLOG: i32 = 65_535;

pub fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = platform::tcp_socket(address)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.set_reuse_address(true)?;
    socket.bind(&address.into())?;
    tune(&socket)?;
    socket.listen(BACKLOG)?;
    TcpListener::from_std(socket.into())
}

/// Takes over a listener that anteroom was started with.
pub fn adopt(listener: std::net::TcpListener) -> io::Result<TcpListener> {
    listener.set_nonblocking(true)?;
    tune(&listener)?;
    TcpListener::from_std(listener)
}

/// Accepted sockets inherit both settings, which saves system calls on each.
fn tune(listener: &impl AsFd) -> io::Result<()> {
    SockRef::from(listener).set_tcp_nodelay(true)?;
    super::keep_alive(listener)
}

/// Listens on every interface, by IPv6 too unless the kernel was built or booted without it.
pub fn listen_everywhere(port: u16) -> io::Result<TcpListener> {
    match listen((Ipv6Addr::UNSPECIFIED, port).into()) {
        Err(error) if Errno::from_io_error(&error) == Some(Errno::AFNOSUPPORT) => {
            listen((Ipv4Addr::UNSPECIFIED, port).into())
        }
        result => result,
    }
}

/// Whether something listens there. Unlike a connection, the question is not noticed by whoever does.
pub fn is_taken(address: SocketAddr) -> io::Result<bool> {
    // On the BSDs a listener on every address does not stand in the way of one on a single address.
    let wildcards = [Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()];
    let wildcard = (!cfg!(target_os = "linux"))
        .then(|| SocketAddr::new(wildcards[usize::from(address.is_ipv6())], address.port()));
    for address in [address].into_iter().chain(wildcard) {
        let socket = platform::tcp_socket(address)?;
        socket.set_reuse_address(true)?;
        match socket.bind(&address.into()) {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => return Ok(true),
            bound => bound?,
        }
    }
    Ok(false)
}

/// Whether the listener at this address lets another process listen there too, by `SO_REUSEPORT`.
pub fn is_shared(address: SocketAddr) -> bool {
    let binding = || {
        let socket = platform::tcp_socket(address)?;
        socket.set_reuse_port(true)?;
        // A socket that does not listen takes no connection away from the other.
        socket.bind(&address.into())
    };
    binding().is_ok()
}
