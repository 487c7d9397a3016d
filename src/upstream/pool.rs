//! Connections to one replica: a stack of idle HTTP/1 ones, and a few shared HTTP/2 ones.

use std::{
    pin::pin,
    sync::{Arc, Weak},
    time::Duration,
};

use anyhow::anyhow;
use http::{Request, Response, StatusCode, Version};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::task::AbortOnDropHandle;
use tracing::debug;

use super::{Replica, RequestBody, http1::H1Connection, http2::H2Connection};
use crate::{
    net::{self, Descriptors, DialError, Socket, body::Source},
    platform::memory,
};

/// Below the shortest keep-alive of common servers (gunicorn's 2 s), so that a POST never races the app's close.
const IDLE_TIMEOUT: Duration = Duration::from_secs(1);
/// How long other requests wait for an HTTP/2 connection that one is opening. It may have reached a worker that hangs.
const OPENING_TURN: Duration = Duration::from_secs(1);
const MAX_IDLE: usize = 8192;
/// How long an upload may go on after its response has ended.
const LATE_UPLOAD_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct Pool {
    open: Mutex<Open>,
    /// A burst of HTTP/2 requests makes one connection, not one each.
    opening: tokio::sync::Mutex<()>,
}

#[derive(Default)]
struct Open {
    /// Newest last, so that a light load keeps few connections warm.
    idle: Vec<(H1Connection, Instant)>,
    /// Each with the time when it was last known to be in use.
    shared: Vec<(Arc<H2Connection>, Instant)>,
    has_sweeper: bool,
}

/// The use of a connection for one request. Dropping it cancels the request.
pub struct Lease {
    connection: Connection,
    is_reused: bool,
}

enum Connection {
    Http1(H1Connection),
    Http2 { shared: Arc<H2Connection>, upload: Option<AbortOnDropHandle<()>> },
}

#[derive(Debug, thiserror::Error)]
pub enum ConnectError {
    #[error(transparent)]
    Dial(#[from] DialError),
    #[error("the app closed a new connection at once: {0}")]
    Closed(anyhow::Error),
    #[error(transparent)]
    NotHttp2(anyhow::Error),
}

/// Whether a request may be sent again even if the app has seen it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Repeat {
    Allowed,
    Never,
}

pub enum SendError {
    /// No byte was written, and the request is as it was.
    Unsent(anyhow::Error),
    /// The app says that it did not process the request, which is as it was.
    Refused(anyhow::Error),
    /// The same, but more of the body has gone out than was kept.
    RefusedLate(anyhow::Error),
    /// The app may have seen the request, and it cannot be sent again: its stream was reset, or its copy is unusable.
    Reset(anyhow::Error),
    Malformed(anyhow::Error),
    /// The app has answered with a TLS alert.
    Tls(anyhow::Error),
    /// The connection or the request body failed. With `Repeat::Allowed`, the request is back, but without its
    /// `on_informational` callback.
    Broken(anyhow::Error),
}

impl Pool {
    pub fn clear(&self) {
        let mut open = self.open.lock();
        (open.idle, open.shared) = (Vec::new(), Vec::new());
    }
}

impl Replica {
    /// An open connection in the request's version.
    pub fn reuse(&self, request: &Request<RequestBody>) -> Option<Lease> {
        let (now, mut open) = (Instant::now(), self.pool.open.lock());
        let connection = if request.version() == Version::HTTP_2 {
            open.shared.retain(|(connection, _)| !connection.is_retired());
            let (shared, used) = open.shared.iter_mut().find(|(shared, _)| shared.has_room_for(request.body(), now))?;
            *used = now;
            Connection::Http2 { shared: Arc::clone(shared), upload: None }
        } else {
            let mut newest_first = std::iter::from_fn(|| open.idle.pop());
            Connection::Http1(newest_first.find(|(it, since)| now < *since + IDLE_TIMEOUT && it.is_idle())?.0)
        };
        Some(Lease { connection, is_reused: true })
    }

    /// For HTTP/2, a connection that another request opened meanwhile serves as well.
    pub async fn connect(self: &Arc<Self>, request: &mut Request<RequestBody>) -> Result<Lease, ConnectError> {
        if request.version() != Version::HTTP_2 {
            return self.connect_anew(request).await;
        }
        let turn = request.body_mut().reading_ahead(self.pool.opening.lock()).await;
        if let Some(lease) = self.reuse(request) {
            return Ok(lease);
        }
        if self.falls_back(request) && self.speaks_http2() == Some(false) {
            return Err(ConnectError::NotHttp2(anyhow!("another request has just found that out")));
        }
        let mut opening = pin!(self.connect_anew(request));
        if let Ok(opened) = timeout(OPENING_TURN, &mut opening).await {
            return opened;
        }
        drop(turn);
        opening.await
    }

    pub async fn connect_anew(self: &Arc<Self>, request: &mut Request<RequestBody>) -> Result<Lease, ConnectError> {
        let opening = self.open(request.version());
        Ok(Lease { connection: request.body_mut().reading_ahead(opening).await?, is_reused: false })
    }

    async fn open(self: &Arc<Self>, version: Version) -> Result<Connection, ConnectError> {
        let descriptor = Descriptors::get().for_app().ok_or(DialError::Exhausted)?;
        let (socket, app) = (Socket::new(self.dial().await?), self.dialer.address());
        net::keep_alive(&socket).map_err(|error| ConnectError::Closed(error.into()))?;
        if version != Version::HTTP_2 {
            let opened = H1Connection::open(socket, app, self.settings.header_case, descriptor).await;
            return opened.map(Connection::Http1).map_err(|error| ConnectError::Closed(error.into()));
        }
        let shared = match H2Connection::open(socket, app, descriptor).await {
            Ok(connection) => Arc::new(connection),
            Err(error) if error.is_library() => {
                self.note_http2(Some(false));
                return Err(ConnectError::NotHttp2(error.into()));
            }
            Err(error) => return Err(ConnectError::Closed(error.into())),
        };
        self.note_http2(Some(true));
        self.keep(|open| open.shared.push((Arc::clone(&shared), Instant::now())));
        Ok(Connection::Http2 { shared, upload: None })
    }

    /// Takes back a lease whose response was read to its end. An upload that is still under way may go on, unless the
    /// response was an error (RFC 9112, section 9.5).
    pub fn recycle(self: &Arc<Self>, lease: Lease, status: StatusCode) {
        match lease.connection {
            Connection::Http1(connection) if connection.is_idle() => self.park(connection),
            _ if status >= StatusCode::BAD_REQUEST => {}
            Connection::Http1(mut connection) => {
                let replica = Arc::clone(self);
                tokio::spawn(async move {
                    match timeout(LATE_UPLOAD_TIMEOUT, connection.becomes_idle()).await {
                        Ok(true) => replica.park(connection),
                        Ok(false) => {}
                        Err(_) => debug!("closing a connection to {}: its upload is overdue", replica.dialer.address()),
                    }
                });
            }
            Connection::Http2 { shared, upload: Some(upload) } if !upload.is_finished() => {
                tokio::spawn(async move {
                    if timeout(LATE_UPLOAD_TIMEOUT, upload).await.is_err() {
                        debug!("resetting a stream to the app: its upload is overdue");
                    }
                    drop(shared);
                });
            }
            Connection::Http2 { .. } => {}
        }
    }

    fn park(self: &Arc<Self>, connection: H1Connection) {
        if !connection.is_reusable() {
            return;
        }
        self.keep(|open| {
            if open.idle.len() < MAX_IDLE {
                open.idle.push((connection, Instant::now()));
            }
        });
    }

    fn keep(self: &Arc<Self>, add: impl FnOnce(&mut Open)) {
        let mut open = self.pool.open.lock();
        add(&mut open);
        if !std::mem::replace(&mut open.has_sweeper, true) {
            tokio::spawn(sweep(Arc::downgrade(self)));
        }
    }
}

/// Runs only while there are connections, so an idle proxy does not wake.
async fn sweep(replica: Weak<Replica>) {
    loop {
        sleep(IDLE_TIMEOUT / 2).await;
        let Some(replica) = replica.upgrade() else { return };
        let mut open = replica.pool.open.lock();
        let before = open.idle.len() + open.shared.len();
        open.idle.retain(|(_, since)| since.elapsed() < IDLE_TIMEOUT);
        open.shared.retain_mut(|(connection, used)| {
            if Arc::strong_count(connection) > 1 {
                *used = Instant::now();
            }
            used.elapsed() < IDLE_TIMEOUT
        });
        let left = open.idle.len() + open.shared.len();
        if left < before {
            debug!("closing {} idle connection(s) to the app at {}", before - left, replica.dialer.address());
            memory::note_activity();
        }
        if left == 0 {
            *open = Open::default();
            return;
        }
    }
}

impl Lease {
    pub fn is_reused(&self) -> bool {
        self.is_reused
    }

    /// For an HTTP/1 connection.
    pub fn exclusive_socket(&self) -> Option<&Socket> {
        match &self.connection {
            Connection::Http1(connection) => Some(&connection.socket),
            Connection::Http2 { .. } => None,
        }
    }

    /// Before a request that cannot be sent again: asks the kernel whether the app has ended the connection.
    pub fn confirm(&self) -> bool {
        match &self.connection {
            Connection::Http1(connection) => connection.socket.is_quiet(),
            Connection::Http2 { shared, .. } => {
                if !shared.socket.is_open() {
                    shared.retire();
                }
                !shared.is_retired()
            }
        }
    }

    /// Resolves with the response's head.
    pub async fn send(
        &mut self,
        request: &mut Request<RequestBody>,
        repeat: Repeat,
    ) -> Result<Response<Source>, SendError> {
        match &mut self.connection {
            Connection::Http1(connection) => connection.send(request, repeat).await,
            Connection::Http2 { shared, upload } => {
                let response;
                (response, *upload) = shared.send(request).await?;
                Ok(response)
            }
        }
    }
}
