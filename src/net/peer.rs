//! The client's end of a connection.

use std::{
    future::pending,
    net::SocketAddr,
    sync::{
        OnceLock,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
};

use parking_lot::Mutex;
use rustix::process::Uid;
use tokio::{sync::Notify, time::Instant};

use super::Socket;

pub struct Peer {
    pub address: SocketAddr,
    /// The address as `X-Forwarded-For` has it, formatted once for all of the connection's requests.
    pub ip_text: Box<str>,
    pub listener: SocketAddr,
    pub is_tls: bool,
    /// Whose connection it is, once the admin port has asked the kernel.
    pub user: OnceLock<Uid>,
    /// Accepted over the connection limit, only so that it gets an answer.
    pub is_surplus: bool,
    /// What lies under the connection, unless that is not TCP. A departure is then noticed only by reading or writing.
    pub socket: Option<Socket>,
    requests: AtomicUsize,
    /// When it was accepted, or its last request ended.
    last_used: Mutex<Instant>,
    /// Tells a connection over the limit to make room for the next.
    pub evicted: Notify,
    is_reuse_discouraged: AtomicBool,
}

impl Peer {
    pub fn new(client: SocketAddr, listener: SocketAddr, socket: Option<Socket>) -> Self {
        // A dual-stack listener sees IPv4 clients as `::ffff:a.b.c.d`.
        let address = SocketAddr::new(client.ip().to_canonical(), client.port());
        let ip_text = address.ip().to_string().into();
        let (is_tls, user, is_surplus, requests, evicted, is_reuse_discouraged) = Default::default();
        let last_used = Mutex::new(Instant::now());
        Self {
            address,
            ip_text,
            listener,
            is_tls,
            user,
            is_surplus,
            socket,
            requests,
            last_used,
            evicted,
            is_reuse_discouraged,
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

    pub fn request_ended(&self, now: Instant) {
        self.restart_idle_time(now);
        self.requests.fetch_sub(1, Relaxed);
    }

    pub fn restart_idle_time(&self, now: Instant) {
        *self.last_used.lock() = now;
    }

    /// `None` while it has a request.
    pub fn idle_since(&self) -> Option<Instant> {
        (!self.has_requests()).then(|| *self.last_used.lock())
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
