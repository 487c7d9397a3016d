//! Connections to one replica: a stack of idle HTTP/1 ones, and a few shared HTTP/2 ones.

use std::{
    pin::pin,
    sync::{Arc, Weak},
    time::Duration,
};

use anyhow::anyhow;
use http::{StatusCode, Version};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};
use tracing::debug;

use super::{Lease, Replica, Request, RequestBody, http1::H1Connection, http2::H2Connection, lease::Connection};
use crate::{
    net::{self, Descriptors, DialError, Socket},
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
    idle: Vec<(Box<H1Connection>, Instant)>,
    /// Each with the time when it was last known to be in use.
    shared: Vec<(Arc<H2Connection>, Instant)>,
    has_sweeper: bool,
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

impl Pool {
    pub fn clear(&self) {
        let mut open = self.open.lock();
        (open.idle, open.shared) = (Vec::new(), Vec::new());
    }
}

impl Replica {
    /// An open connection in this version.
    pub fn reuse(&self, version: Version, body: &RequestBody) -> Option<Lease> {
        let (now, mut open) = (Instant::now(), self.pool.open.lock());
        let connection = if version == Version::HTTP_2 {
            open.shared.retain(|(connection, _)| !connection.is_retired());
            let (shared, used) = open.shared.iter_mut().find(|(shared, _)| shared.has_room_for(body, now))?;
            *used = now;
            Connection::Http2(Arc::clone(shared), None)
        } else {
            // Nothing reads an idle connection, so this is where its close, or a stray byte, is noticed.
            let mut newest_first = std::iter::from_fn(|| open.idle.pop());
            Connection::Http1(
                newest_first.find(|(it, since)| now < *since + IDLE_TIMEOUT && it.io.stream.seems_quiet())?.0,
            )
        };
        Some(Lease { connection, is_reused: true })
    }

    /// For HTTP/2, a connection that another request opened meanwhile serves as well.
    pub async fn connect(self: &Arc<Self>, version: Version, request: &mut Request) -> Result<Lease, ConnectError> {
        let Request { head, body } = request;
        if version != Version::HTTP_2 {
            return self.connect_anew(version, body).await;
        }
        let turn = body.reading_ahead(self.pool.opening.lock()).await;
        if let Some(lease) = self.reuse(version, body) {
            return Ok(lease);
        }
        if self.falls_back(head) && self.speaks_http2() == Some(false) {
            return Err(ConnectError::NotHttp2(anyhow!("another request has just found that out")));
        }
        let mut opening = pin!(self.connect_anew(version, body));
        if let Ok(opened) = timeout(OPENING_TURN, &mut opening).await {
            return opened;
        }
        drop(turn);
        opening.await
    }

    pub async fn connect_anew(
        self: &Arc<Self>,
        version: Version,
        body: &mut RequestBody,
    ) -> Result<Lease, ConnectError> {
        let opening = self.open(version);
        Ok(Lease { connection: body.reading_ahead(opening).await?, is_reused: false })
    }

    async fn open(self: &Arc<Self>, version: Version) -> Result<Connection, ConnectError> {
        let descriptor = Descriptors::get().for_app().ok_or(DialError::Exhausted)?;
        let (socket, app) = (Socket::new(self.dial().await?), self.dialer.address());
        net::keep_alive(&socket).map_err(|error| ConnectError::Closed(error.into()))?;
        if version != Version::HTTP_2 {
            return Ok(Connection::Http1(H1Connection::new(
                socket,
                self.settings.header_case,
                descriptor,
                self.settings.budget,
            )));
        }
        let shared = match Box::pin(H2Connection::open(socket, app, descriptor, self.settings.budget)).await {
            Ok(connection) => Arc::new(connection),
            Err(error) if error.is_library() => {
                self.note_http2(Some(false));
                return Err(ConnectError::NotHttp2(error.into()));
            }
            Err(error) => return Err(ConnectError::Closed(error.into())),
        };
        self.note_http2(Some(true));
        self.keep(|open| open.shared.push((Arc::clone(&shared), Instant::now())));
        Ok(Connection::Http2(shared, None))
    }

    /// Takes back a lease whose response was read to its end. An upload that is still under way may go on, unless the
    /// response was an error (RFC 9112, section 9.5).
    pub fn recycle(self: &Arc<Self>, lease: Lease, status: StatusCode) {
        match lease.connection {
            Connection::Http1(connection) if !connection.is_uploading() => self.park(connection),
            _ if status >= StatusCode::BAD_REQUEST => {}
            Connection::Http1(mut connection) => {
                let replica = Arc::clone(self);
                tokio::spawn(async move {
                    match timeout(LATE_UPLOAD_TIMEOUT, connection.finish_upload()).await {
                        Ok(()) => replica.park(connection),
                        Err(_) => debug!("closing a connection to {}: its upload is overdue", replica.dialer.address()),
                    }
                });
            }
            Connection::Http2(shared, Some(mut stream)) if stream.is_uploading() => {
                tokio::spawn(async move {
                    if timeout(LATE_UPLOAD_TIMEOUT, stream.finish_upload()).await.is_err() {
                        debug!("resetting a stream to the app: its upload is overdue");
                    }
                    drop(shared);
                });
            }
            Connection::Http2(..) => {}
        }
    }

    fn park(self: &Arc<Self>, connection: Box<H1Connection>) {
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
