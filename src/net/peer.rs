//! The client's end of a connection.

use std::{
    future::pending,
    net::SocketAddr,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
};

use parking_lot::Mutex;
use rustix::process::Uid;
use tokio::{sync::Notify, time::Instant};

use super::Socket;
use crate::platform;

pub struct Peer {
    pub address: SocketAddr,
    /// The address as `X-Forwarded-For` has it, formatted once for all of the connection's requests.
    pub ip_text: Box<str>,
    pub listener: SocketAddr,
    pub is_tls: bool,
    /// The connection came by the private port of one revision.
    pub is_private: bool,
    /// Whose connection it is, once the admin port has asked the kernel.
    pub user: OnceLock<Uid>,
    /// Accepted over the connection limit, only so that it gets an answer.
    pub is_surplus: bool,
    /// What lies under the connection, unless that is not TCP. A departure is then noticed only by reading or writing.
    pub socket: Option<Socket>,
    requests: AtomicUsize,
    usage: Mutex<Usage>,
    /// Tells a connection over the limit to make room for the next.
    pub evicted: Notify,
    is_reuse_discouraged: AtomicBool,
}

struct Usage {
    count: u32,
    /// When the connection was accepted, or its last use ended.
    idle_since: Instant,
    has_given_way: bool,
}

/// Keeps a connection from counting as idle. It lasts longer than a request: from its head to the last byte written.
pub struct InUse(Arc<Peer>);

impl InUse {
    pub fn peer(&self) -> &Arc<Peer> {
        &self.0
    }
}

impl Drop for InUse {
    fn drop(&mut self) {
        let mut usage = self.0.usage.lock();
        usage.count -= 1;
        usage.idle_since = Instant::now();
    }
}

impl Peer {
    pub fn new(client: SocketAddr, listener: SocketAddr, socket: Option<Socket>) -> Self {
        let address = platform::canonical(client);
        let ip_text = address.ip().to_string().into();
        let usage = Mutex::new(Usage { count: 0, idle_since: Instant::now(), has_given_way: false });
        Self {
            address,
            ip_text,
            listener,
            is_tls: false,
            is_private: false,
            user: OnceLock::default(),
            is_surplus: false,
            socket,
            requests: AtomicUsize::default(),
            usage,
            evicted: Notify::default(),
            is_reuse_discouraged: AtomicBool::default(),
        }
    }

    /// For a connection that holds a reserve which others need too.
    pub fn discourage_reuse(&self) {
        self.is_reuse_discouraged.store(true, Relaxed);
    }

    /// Whether the client is asked to close once it has been served.
    pub fn is_for_one_request(&self) -> bool {
        self.is_surplus || self.is_reuse_discouraged.load(Relaxed)
    }

    pub fn request_began(&self) {
        self.requests.fetch_add(1, Relaxed);
    }

    pub fn request_ended(&self) {
        self.requests.fetch_sub(1, Relaxed);
    }

    /// `None` once it has given way. A request that came just too late must not reach the app, as it gets no answer.
    pub fn begin_use(self: &Arc<Self>) -> Option<InUse> {
        let mut usage = self.usage.lock();
        if usage.has_given_way {
            return None;
        }
        usage.count += 1;
        Some(InUse(Arc::clone(self)))
    }

    /// `None` while it is in use or carries a tunnel, and once it has given way.
    pub fn idle_since(&self) -> Option<Instant> {
        let usage = self.usage.lock();
        (usage.count == 0 && !usage.has_given_way && !self.has_requests()).then_some(usage.idle_since)
    }

    /// Returns false if it has been used since it was found idle.
    pub fn give_way(&self, idle_since: Instant) -> bool {
        let mut usage = self.usage.lock();
        usage.has_given_way |= usage.count == 0 && usage.idle_since == idle_since;
        usage.has_given_way
    }

    pub fn has_requests(&self) -> bool {
        self.requests.load(Relaxed) > 0
    }

    pub fn bytes_written(&self) -> u64 {
        self.socket.as_ref().map_or(0, Socket::bytes_written)
    }

    /// In both directions together.
    pub fn bytes_moved(&self) -> u64 {
        self.socket.as_ref().map_or(0, |socket| socket.bytes_read() + socket.bytes_delivered())
    }

    /// Resolves once the client has closed at least its sending side.
    pub async fn hung_up(&self) {
        match &self.socket {
            Some(socket) => socket.hung_up().await,
            None => pending().await,
        }
    }

    /// Resolves once nothing can reach the client any more.
    pub async fn failed(&self) {
        match &self.socket {
            Some(socket) => socket.failed().await,
            None => pending().await,
        }
    }
}
