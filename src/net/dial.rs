//! Connecting to the app. Probes and traffic share one dialer, so they always reach the same address.

use std::{
    collections::HashMap,
    io,
    net::{Ipv4Addr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use rustix::io::Errno;
use socket2::Socket;
use tokio::{
    net::TcpStream,
    task::JoinHandle,
    time::{Instant, timeout},
};
use tracing::{debug, info};

use super::AppAddress;
use crate::platform;

/// A full accept queue drops our SYN, and the kernel would wait a whole second before sending another.
const FIRST_TIMEOUT: Duration = Duration::from_millis(50);
const MAX_TIMEOUT: Duration = Duration::from_secs(1);
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);
/// A closed port is dialled every few milliseconds, and a name server should not notice that.
const RESOLVE_INTERVAL: Duration = Duration::from_secs(1);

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
    candidates: Arc<Mutex<Arc<[SocketAddr]>>>,
    /// Where the candidates came from, if that is a host name.
    name: Option<AppAddress>,
    last_lookup: Mutex<Option<(Instant, JoinHandle<()>)>>,
    /// Sockets that were refused. Making and closing them is a third of the cost of fast probing.
    spare: Mutex<HashMap<SocketAddr, Socket>>,
}

impl Dialer {
    pub fn new(candidates: Vec<SocketAddr>) -> Self {
        let candidates = Arc::new(Mutex::new(candidates.into()));
        Self { candidates, name: None, last_lookup: Mutex::default(), spare: Mutex::default() }
    }

    /// A host name is resolved now, and again whenever dialling fails.
    pub fn resolving(address: AppAddress) -> io::Result<Self> {
        Ok(Self { name: address.is_named().then(|| address.clone()), ..Self::new(address.resolve()?) })
    }

    pub fn candidates(&self) -> Arc<[SocketAddr]> {
        Arc::clone(&self.candidates.lock())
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
        let candidates = self.candidates().iter().map(|address| SocketAddr::new(address.ip(), port)).collect();
        Self { name: self.name.as_ref().map(|name| name.with_port(port)), ..Self::new(candidates) }
    }

    pub async fn connect(&self) -> Result<TcpStream, DialError> {
        self.connect_within(DEFAULT_TIMEOUT).await
    }

    /// The attempt that is under way at the timeout is finished, which takes up to a second.
    pub async fn connect_within(&self, timeout: Duration) -> Result<TcpStream, DialError> {
        let began = Instant::now();
        let mut limit = FIRST_TIMEOUT;
        loop {
            match self.try_each(limit).await {
                Err(DialError::TimedOut(_)) if began.elapsed() < timeout => limit = MAX_TIMEOUT.min(limit * 3 / 2),
                result => return result,
            }
        }
    }

    async fn try_each(&self, limit: Duration) -> Result<TcpStream, DialError> {
        let candidates = self.candidates();
        let mut failure = DialError::Closed(candidates.first().map_or(0, SocketAddr::port));
        for (index, &address) in candidates.iter().enumerate() {
            match self.try_one(address, limit).await {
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
        self.resolve_again();
        Err(failure)
    }

    /// In the background, so that a slow name server holds up no probe. A later attempt finds the result.
    fn resolve_again(&self) {
        let Some(name) = &self.name else { return };
        let mut last = self.last_lookup.lock();
        if last.as_ref().is_some_and(|(began, lookup)| began.elapsed() < RESOLVE_INTERVAL || !lookup.is_finished()) {
            return;
        }
        let name = name.clone();
        let candidates = Arc::clone(&self.candidates);
        let lookup = tokio::task::spawn_blocking(move || match name.resolve() {
            Ok(found) => {
                let known = std::mem::replace(&mut *candidates.lock(), found.as_slice().into());
                if found.iter().any(|address| !known.contains(address)) {
                    info!("--upstream now resolves to {found:?}");
                }
            }
            Err(error) => debug!("cannot resolve --upstream again, so its addresses stay: {error}"),
        });
        *last = Some((Instant::now(), lookup));
        self.spare.lock().clear();
    }

    fn prefer(&self, tried: &Arc<[SocketAddr]>, index: usize) {
        let mut current = self.candidates.lock();
        if index > 0 && Arc::ptr_eq(&current, tried) {
            let mut reordered = tried.to_vec();
            reordered.swap(0, index);
            *current = reordered.into();
        }
    }

    async fn try_one(&self, address: SocketAddr, limit: Duration) -> io::Result<TcpStream> {
        let spare = self.spare.lock().remove(&address);
        let socket = spare.map_or_else(|| platform::tcp_socket(address), Ok)?;
        // On loopback the outcome is known at once. A second call reports it, and leaves a refused socket fit for reuse.
        let dial = || rustix::net::connect(&socket, &address);
        match dial().or_else(|errno| if errno == Errno::INPROGRESS { dial() } else { Err(errno) }) {
            Ok(()) | Err(Errno::ALREADY | Errno::INPROGRESS | Errno::ISCONN) => {
                finish_connecting(socket, address, limit).await
            }
            Err(errno) => {
                if errno == Errno::CONNREFUSED && platform::REFUSED_SOCKETS_ARE_REUSABLE {
                    self.spare.lock().insert(address, socket);
                }
                Err(errno.into())
            }
        }
    }
}

async fn finish_connecting(socket: Socket, address: SocketAddr, limit: Duration) -> io::Result<TcpStream> {
    let stream = TcpStream::from_std(socket.into())?;
    timeout(limit, stream.writable()).await??;
    stream.take_error()?.map_or(Ok(()), Err)?;
    // Dialling a closed port in the ephemeral range can connect the socket to itself.
    if stream.local_addr()? == address {
        stream.set_zero_linger()?;
        return Err(io::ErrorKind::ConnectionRefused.into());
    }
    stream.set_nodelay(true)?;
    Ok(stream)
}
