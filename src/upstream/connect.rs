//! Getting a connection to a replica, and giving it back.

use std::{
    pin::pin,
    sync::{Arc, Weak},
    time::Duration,
};

use anyhow::anyhow;
use http::{StatusCode, Version};
use tokio::time::{sleep, timeout};
use tracing::debug;

use super::{
    Lease, Replica, Request, RequestBody,
    http1::H1Connection,
    http2::H2Connection,
    lease::Connection,
    pool::{IDLE_TIMEOUT, Swept},
};
use crate::{
    net::{self, Descriptors, DialError, Socket},
    platform::memory,
};

/// How long other requests wait for an HTTP/2 connection that one is opening. It may have reached a worker that hangs.
const OPENING_TURN: Duration = Duration::from_secs(1);
/// How long an upload may go on after its response has ended.
const LATE_UPLOAD_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Debug, thiserror::Error)]
pub enum ConnectError {
    #[error(transparent)]
    Dial(#[from] DialError),
    #[error("the app closed a new connection at once: {0}")]
    Closed(anyhow::Error),
    #[error(transparent)]
    NotHttp2(anyhow::Error),
}

impl Replica {
    /// An open connection in this version.
    pub fn reuse(&self, version: Version, body: &RequestBody) -> Option<Lease> {
        self.pool.reuse(version, body)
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
        let socket = Socket::new(self.dial().await?);
        let app = self.dialer.address();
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
        self.keep(Connection::Http2(Arc::clone(&shared), None));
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
        if connection.is_reusable() {
            self.keep(Connection::Http1(connection));
        }
    }

    fn keep(self: &Arc<Self>, connection: Connection) {
        let needs_sweeper = self.pool.add(connection);
        if needs_sweeper {
            tokio::spawn(sweep(Arc::downgrade(self)));
        }
    }
}

/// Runs only while there are connections, so an idle proxy does not wake.
async fn sweep(replica: Weak<Replica>) {
    loop {
        sleep(IDLE_TIMEOUT / 2).await;
        let Some(replica) = replica.upgrade() else { return };
        let Swept { closed, left } = replica.pool.sweep();
        if closed > 0 {
            debug!("closing {closed} idle connection(s) to the app at {}", replica.dialer.address());
            memory::note_activity();
        }
        if left == 0 {
            return;
        }
    }
}
