//! Connections to one replica: a stack of idle HTTP/1 ones, and a few shared HTTP/2 ones.

use std::{
    future::poll_fn,
    pin::Pin,
    sync::{
        Arc, Weak,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    task::{Context, Poll},
    time::Duration,
};

use bytes::Bytes;
use futures_util::{TryFutureExt, future::Either};
use http::{Request, Response, Version};
use hyper::{
    body::{Body, Frame, Incoming},
    client::conn::{TrySendError, http2},
};
use hyper_util::rt::{TokioExecutor, TokioIo};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};

use super::{CONNECTION_WINDOW, MAX_HEAD_BYTES, MAX_STREAMS, Replica, RequestBody, STREAM_WINDOW, link::Link};
use crate::{
    net::{Descriptors, DialError, Socket},
    platform::memory,
};

/// Below the shortest keep-alive of common servers (gunicorn's 2 s), so that a POST never races the app's close.
const IDLE_LIFE: Duration = Duration::from_secs(1);
const MAX_IDLE: usize = 8192;
/// How long an upload may go on after its response has ended.
const LATE_UPLOAD: Duration = Duration::from_secs(60);

/// How HTTP/1 header names are spelled on the next hop.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HeaderCase {
    AsReceived,
    /// `Content-Type`, as Go writes them.
    Title,
}

pub(super) struct Pool {
    case: HeaderCase,
    open: Mutex<Open>,
    /// A burst of HTTP/2 requests makes one connection, not one each.
    opening: tokio::sync::Mutex<()>,
}

#[derive(Default)]
struct Open {
    /// Newest last, so that a light load keeps few connections warm.
    idle: Vec<(Link, Instant)>,
    /// Each with the time when it was last known to be in use.
    shared: Vec<(Arc<Multiplexed>, Instant)>,
    swept: bool,
}

/// Each lease holds a reference, so their count is the number of streams.
struct Multiplexed {
    sender: http2::SendRequest<RequestBody>,
    /// The app's own limit, as last seen.
    most_streams: Arc<AtomicUsize>,
}

enum Connection {
    Exclusive(Link),
    Multiplexed(Arc<Multiplexed>),
}

/// The use of a connection for one request. Dropping it cancels the request.
pub struct Lease {
    connection: Connection,
    reused: bool,
}

pub enum SendError {
    /// No byte of the request was written.
    Unsent(Box<Request<RequestBody>>),
    Broken(hyper::Error),
}

impl Pool {
    pub fn new(case: HeaderCase) -> Self {
        Self { case, open: Mutex::default(), opening: tokio::sync::Mutex::new(()) }
    }

    pub fn clear(&self) {
        let mut open = self.open.lock();
        (open.idle, open.shared) = (Vec::new(), Vec::new());
    }
}

impl Replica {
    pub fn reuse(&self, version: Version, now: Instant) -> Option<Lease> {
        let connection = if version == Version::HTTP_2 {
            let shared = &mut self.pool.open.lock().shared;
            shared.retain(|(connection, _)| !connection.sender.is_closed());
            let has_room = |connection: &Arc<Multiplexed>| {
                Arc::strong_count(connection) <= connection.most_streams.load(Relaxed).min(MAX_STREAMS as usize)
            };
            let (connection, used) = shared.iter_mut().find(|(connection, _)| has_room(connection))?;
            *used = now;
            Connection::Multiplexed(Arc::clone(connection))
        } else {
            let stack = &mut self.pool.open.lock().idle;
            let usable =
                |(mut link, since): (Link, Instant)| (now < since + IDLE_LIFE && link.is_idle()).then_some(link);
            Connection::Exclusive(std::iter::from_fn(|| stack.pop()).find_map(usable)?)
        };
        Some(Lease { connection, reused: true })
    }

    /// For HTTP/2, a connection that another request opened meanwhile serves as well.
    pub async fn connect(self: &Arc<Self>, version: Version) -> Result<Lease, DialError> {
        if version != Version::HTTP_2 {
            return self.connect_anew(version).await;
        }
        let _opening = self.pool.opening.lock().await;
        match self.reuse(version, Instant::now()) {
            Some(lease) => Ok(lease),
            None => self.connect_anew(version).await,
        }
    }

    pub async fn connect_anew(self: &Arc<Self>, version: Version) -> Result<Lease, DialError> {
        let descriptor = Descriptors::get().for_app().ok_or(DialError::Exhausted)?;
        let stream = self.dial().await?;
        let ports = (stream.local_addr().map_or(0, |address| address.port()), self.dialer.address().port());
        let socket = Socket::new(stream);
        let closed = |_| DialError::Closed(ports.1);
        let connection = if version == Version::HTTP_2 {
            let (sender, mut connection) = http2::Builder::new(TokioExecutor::new())
                .initial_stream_window_size(STREAM_WINDOW)
                .initial_connection_window_size(CONNECTION_WINDOW)
                .max_header_list_size(MAX_HEAD_BYTES as u32)
                .handshake(TokioIo::new(socket))
                .await
                .map_err(closed)?;
            let most_streams = Arc::new(AtomicUsize::new(connection.current_max_send_streams()));
            let shared = Arc::new(Multiplexed { sender, most_streams: Arc::clone(&most_streams) });
            let driving = poll_fn(move |cx| {
                most_streams.store(connection.current_max_send_streams(), Relaxed);
                Pin::new(&mut connection).poll(cx)
            });
            tokio::spawn(async move { drop((driving.await, descriptor)) });
            self.keep(|open| open.shared.push((Arc::clone(&shared), Instant::now())));
            Connection::Multiplexed(shared)
        } else {
            Connection::Exclusive(Link::open(socket, ports, self.pool.case, descriptor).await.map_err(closed)?)
        };
        Ok(Lease { connection, reused: false })
    }

    /// Takes back a lease whose response was read to its end.
    pub fn recycle(self: &Arc<Self>, lease: Lease, now: Instant) {
        let Connection::Exclusive(mut connection) = lease.connection else { return };
        if connection.is_idle() {
            self.park(connection, now);
        } else if !connection.has_ended() {
            let replica = Arc::clone(self);
            tokio::spawn(async move {
                if let Ok(Ok(())) = timeout(LATE_UPLOAD, connection.idle()).await {
                    replica.park(connection, Instant::now());
                }
            });
        }
    }

    fn park(self: &Arc<Self>, connection: Link, now: Instant) {
        self.keep(|open| {
            if open.idle.len() < MAX_IDLE {
                open.idle.push((connection, now));
            }
        });
    }

    fn keep(self: &Arc<Self>, add: impl FnOnce(&mut Open)) {
        let mut open = self.pool.open.lock();
        add(&mut open);
        if !std::mem::replace(&mut open.swept, true) {
            tokio::spawn(sweep(Arc::downgrade(self)));
        }
    }
}

/// Runs only while there are connections, so an idle proxy does not wake.
async fn sweep(replica: Weak<Replica>) {
    loop {
        sleep(IDLE_LIFE / 2).await;
        let Some(replica) = replica.upgrade() else { return };
        let mut open = replica.pool.open.lock();
        open.idle.retain(|(_, since)| since.elapsed() < IDLE_LIFE);
        open.shared.retain_mut(|(connection, used)| {
            if Arc::strong_count(connection) > 1 {
                *used = Instant::now();
            }
            used.elapsed() < IDLE_LIFE
        });
        if open.idle.is_empty() && open.shared.is_empty() {
            *open = Open::default();
            memory::note_activity();
            return;
        }
    }
}

impl Lease {
    pub fn is_reused(&self) -> bool {
        self.reused
    }

    /// Our port and the app's, for an HTTP/1 connection.
    pub fn ports(&self) -> Option<(u16, u16)> {
        match &self.connection {
            Connection::Exclusive(connection) => Some(connection.ports),
            Connection::Multiplexed(_) => None,
        }
    }

    /// Before a request that cannot be sent again: false if the app has ended the connection. Otherwise the request
    /// will be written at once, so that it fails only if the app fails after that.
    pub fn confirm(&self) -> bool {
        let Connection::Exclusive(link) = &self.connection else { return true };
        link.socket.write_next_at_once();
        link.socket.is_quiet()
    }

    /// Whether some of the request is still to be written, by whoever polls this lease.
    pub fn is_blocked(&self) -> bool {
        matches!(&self.connection, Connection::Exclusive(link) if link.socket.is_blocked())
    }

    /// Resolves with the response's head.
    pub fn send(
        &mut self,
        request: Request<RequestBody>,
    ) -> impl Future<Output = Result<Response<Incoming>, SendError>> {
        let sent = match &mut self.connection {
            Connection::Exclusive(link) => Either::Left(link.send(request)),
            Connection::Multiplexed(connection) => Either::Right(connection.sender.clone().try_send_request(request)),
        };
        sent.map_err(|mut error: TrySendError<_>| match error.take_message() {
            Some(request) => SendError::Unsent(Box::new(request)),
            None => SendError::Broken(error.into_error()),
        })
    }

    /// The only way to read the response's body, unless the lease is detached.
    pub fn poll_frame(
        &mut self,
        cx: &mut Context<'_>,
        body: &mut Incoming,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        match &mut self.connection {
            Connection::Exclusive(link) => link.poll_for(cx, |cx| Pin::new(&mut *body).poll_frame(cx)),
            Connection::Multiplexed(_) => Pin::new(body).poll_frame(cx),
        }
    }

    /// Lets the connection go on while nobody reads the response's body.
    pub fn detach(&mut self) {
        if let Connection::Exclusive(link) = &mut self.connection {
            link.detach();
        }
    }
}
