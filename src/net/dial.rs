//! Connecting to the app. Probes and traffic share one dialer, so they always reach the same address.

use std::{
    collections::HashMap,
    io,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use rustix::io::Errno;
use socket2::{Domain, Socket, Type};
use tokio::{net::TcpStream, time::timeout};

/// A full accept queue drops our SYN, and the kernel would wait a whole second before sending another.
const FIRST_PATIENCE: Duration = Duration::from_millis(50);
const MOST_PATIENCE: Duration = Duration::from_secs(1);
/// About half a minute in all.
const ATTEMPTS: u32 = 35;

pub fn loopbacks(port: u16) -> Vec<SocketAddr> {
    vec![(Ipv4Addr::LOCALHOST, port).into(), (Ipv6Addr::LOCALHOST, port).into()]
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum DialError {
    #[error("nothing is listening on port {0} (connection refused)")]
    Closed(u16),
    #[error("port {0} did not take the connection in time")]
    TimedOut(u16),
    /// Says nothing about the app.
    #[error("anteroom is out of sockets")]
    Exhausted,
}

pub struct Dialer {
    /// The one that answered last comes first.
    candidates: Mutex<Arc<[SocketAddr]>>,
    /// Sockets that were refused. Making and closing them is a third of the cost of fast probing.
    spare: Mutex<HashMap<SocketAddr, Socket>>,
}

impl Dialer {
    pub fn new(candidates: Vec<SocketAddr>) -> Self {
        Self { candidates: Mutex::new(candidates.into()), spare: Mutex::default() }
    }

    pub fn retarget(&self, candidates: Vec<SocketAddr>) {
        *self.candidates.lock() = candidates.into();
        self.spare.lock().clear();
    }

    pub fn address(&self) -> SocketAddr {
        self.candidates.lock().first().copied().unwrap_or((Ipv4Addr::LOCALHOST, 0).into())
    }

    /// The same hosts on another port.
    pub fn with_port(&self, port: u16) -> Self {
        Self::new(self.candidates.lock().iter().map(|address| SocketAddr::new(address.ip(), port)).collect())
    }

    pub async fn connect(&self) -> Result<TcpStream, DialError> {
        let mut patience = FIRST_PATIENCE;
        for _ in 1..ATTEMPTS {
            match self.try_each(patience).await {
                Err(DialError::TimedOut(_)) => patience = MOST_PATIENCE.min(patience * 3 / 2),
                result => return result,
            }
        }
        self.try_each(patience).await
    }

    async fn try_each(&self, patience: Duration) -> Result<TcpStream, DialError> {
        let candidates = Arc::clone(&self.candidates.lock());
        let mut failure = DialError::Closed(candidates.first().map_or(0, SocketAddr::port));
        for (index, &address) in candidates.iter().enumerate() {
            match self.try_one(address, patience).await {
                Ok(stream) => {
                    self.prefer(&candidates, index);
                    self.spare.lock().clear();
                    return Ok(stream);
                }
                Err(error) => match Errno::from_io_error(&error) {
                    Some(Errno::MFILE | Errno::NFILE | Errno::NOBUFS | Errno::NOMEM) => {
                        return Err(DialError::Exhausted);
                    }
                    // For IPv6 this usually means that the machine has no such address.
                    Some(Errno::ADDRNOTAVAIL) if address.is_ipv4() => return Err(DialError::Exhausted),
                    _ if error.kind() == io::ErrorKind::TimedOut => {
                        failure = DialError::TimedOut(address.port());
                        // A busy listener is there, and the other loopback address could be another program's.
                        if address.ip().is_loopback() {
                            break;
                        }
                    }
                    _ => {}
                },
            }
        }
        Err(failure)
    }

    fn prefer(&self, tried: &Arc<[SocketAddr]>, index: usize) {
        let mut current = self.candidates.lock();
        if index > 0 && Arc::ptr_eq(&current, tried) {
            let mut reordered = tried.to_vec();
            reordered.swap(0, index);
            *current = reordered.into();
        }
    }

    async fn try_one(&self, address: SocketAddr, patience: Duration) -> io::Result<TcpStream> {
        let spare = self.spare.lock().remove(&address);
        let socket =
            spare.map_or_else(|| Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None), Ok)?;
        // On loopback the outcome is known at once. A second call reports it, and leaves a refused socket fit for reuse.
        let dial = || rustix::net::connect(&socket, &address);
        match dial().or_else(|errno| if errno == Errno::INPROGRESS { dial() } else { Err(errno) }) {
            Ok(()) | Err(Errno::ALREADY | Errno::INPROGRESS | Errno::ISCONN) => {
                finish_connecting(socket, address, patience).await
            }
            Err(errno) => {
                self.spare.lock().extend((errno == Errno::CONNREFUSED).then_some((address, socket)));
                Err(errno.into())
            }
        }
    }
}

async fn finish_connecting(socket: Socket, address: SocketAddr, patience: Duration) -> io::Result<TcpStream> {
    let stream = TcpStream::from_std(socket.into())?;
    timeout(patience, stream.writable()).await??;
    stream.take_error()?.map_or(Ok(()), Err)?;
    // Dialling a closed port in the ephemeral range can connect the socket to itself.
    if stream.local_addr()? == address {
        stream.set_zero_linger()?;
        return Err(io::ErrorKind::ConnectionRefused.into());
    }
    stream.set_nodelay(true)?;
    Ok(stream)
}
