//! Accepting connections and serving HTTP/1 and HTTP/2 on them. Every port of anteroom runs on this.

mod cork;
mod frames;
pub mod framing;
mod go_away;
mod http1;
mod http2;
mod http2_limits;
mod linger;
mod peer;
mod phase;
mod request_stream;
mod rewind;
mod surplus;
mod target;
mod tls;

use std::{future::poll_fn, sync::Arc, time::Duration};

use tokio::{
    net::TcpListener,
    time::{Instant, sleep, timeout},
};
use tokio_rustls::TlsAcceptor;
use tokio_util::task::TaskTracker;
use tracing::{debug, warn};

pub use self::peer::Peer;
use self::{
    linger::Input,
    phase::{Phase, Phases},
    rewind::Rewind,
    surplus::Surplus,
    tls::{Memory, TlsPort},
};
use super::{Handler, OnDisconnect, Timeouts};
use crate::{
    net::{Descriptor, Descriptors, Socket, Stream},
    platform::memory,
    upstream::HeaderCase,
};

/// From the first byte of a head, or of a TLS handshake, to its end. An idle connection has no limit.
pub const DEFAULT_HEAD_TIMEOUT: Duration = Duration::from_secs(60);
const ACCEPT_RETRY: Duration = Duration::from_millis(20);

#[derive(Clone, Copy)]
pub struct Settings {
    pub timeouts: Timeouts,
    pub head_timeout: Duration,
    pub header_case: HeaderCase,
    pub on_disconnect: OnDisconnect,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            timeouts: Timeouts::default(),
            head_timeout: DEFAULT_HEAD_TIMEOUT,
            header_case: HeaderCase::Title,
            on_disconnect: OnDisconnect::Cancel,
        }
    }
}

pub struct Server {
    handler: Handler,
    settings: Settings,
    phases: Phases,
    tasks: TaskTracker,
}

/// What follows when a protocol is done with a connection.
enum Next {
    Http2,
    Close(Input),
    /// The client is gone, or must see that its response was cut.
    Abort,
}

impl Server {
    pub fn new(handler: Handler, settings: Settings) -> &'static Self {
        crate::forever(Self { handler, settings, phases: Phases::default(), tasks: TaskTracker::new() })
    }

    pub fn serve(&'static self, listener: TcpListener, tls: Option<TlsAcceptor>) {
        self.tasks.spawn(self.accept(listener, tls.map(|tls| crate::forever(TlsPort::new(tls)))));
    }

    /// Asks the clients of the connections that are open now not to reuse them. New connections are served as usual.
    pub fn discourage_reuse(&self) {
        self.phases.next_generation();
    }

    /// Stops accepting and closes idle connections.
    pub fn close(&self) {
        self.phases.advance(Phase::Closing);
        self.tasks.close();
    }

    /// After `close`: cuts the requests and tunnels that still run. Finished responses still reach their clients.
    pub fn abort_requests(&self) {
        self.phases.advance(Phase::Aborting);
    }

    /// After `close`: resolves when every connection has ended, tunnels too.
    pub async fn closed(&self) {
        self.tasks.wait().await;
    }

    /// Whether the client is to be told, by `Connection: close` or GOAWAY, to send no more on its connection.
    fn is_done_with(&self, peer: &Peer) -> bool {
        self.phases.get() >= Phase::Closing || peer.generation != self.phases.generation()
    }

    async fn accept(&'static self, listener: TcpListener, tls: Option<&'static TlsPort>) {
        let address = match listener.local_addr() {
            Ok(address) => address,
            Err(error) => return warn!("cannot serve on a port: {error}"),
        };
        let (mut surplus, mut phase) = (Surplus::default(), self.phases.watch());
        // The earliest that the next connection can have come: it may have been in the kernel's queue since then.
        let mut queue_was_empty = Instant::now();
        loop {
            let mut has_waited = false;
            let accepting = poll_fn(|cx| {
                let accepted = listener.poll_accept(cx);
                has_waited |= accepted.is_pending();
                accepted
            });
            let accepted = tokio::select! {
                // Connections that the kernel has already taken are served before the listener closes.
                biased;
                accepted = accepting => accepted,
                () = phase.reaches(Phase::Closing) => return,
            };
            if has_waited {
                queue_was_empty = Instant::now();
            }
            let (stream, client) = match accepted {
                Ok(accepted) => accepted,
                Err(_) if self.phases.get() >= Phase::Closing => return,
                Err(error) => {
                    warn!("cannot accept a connection on {address}: {error}");
                    sleep(ACCEPT_RETRY).await;
                    continue;
                }
            };
            let (socket, descriptor) = (Socket::new(stream), Descriptors::get().for_client());
            let peer = Peer {
                is_tls: tls.is_some(),
                is_surplus: descriptor.is_none(),
                generation: self.phases.generation(),
                ..Peer::new(client, address, Some(socket.clone()))
            };
            let peer = Arc::new(peer);
            if peer.is_surplus {
                warn!("there are too many connections, so new requests get 503; raise the limit on open files");
            }
            let descriptor = descriptor.or_else(|| Descriptors::get().for_surplus());
            let on_reserve = descriptor.is_none().then(|| Arc::downgrade(&peer));
            let task = self.tasks.spawn(self.connection(socket, peer, tls, descriptor));
            if let Some(peer) = on_reserve {
                surplus.add(peer, task, queue_was_empty).await;
            }
        }
    }

    async fn connection(
        &'static self,
        socket: Socket,
        peer: Arc<Peer>,
        tls: Option<&'static TlsPort>,
        _: Option<Descriptor>,
    ) {
        let secured = match tls {
            None => Some((Box::new(socket) as Stream, None)),
            Some(tls) => {
                let secured = Box::pin(surplus::stay(&peer, self.handshake(tls, socket, &peer))).await;
                secured.flatten().map(|(stream, memory)| (stream, Some(memory)))
            }
        };
        if let Some((stream, tls)) = secured {
            let mut stream = Rewind::new(stream);
            if peer.is_surplus {
                let written = peer.bytes_written();
                if Box::pin(surplus::stay(&peer, self.serve_connection(&mut stream, tls, &peer))).await.is_none()
                    && peer.bytes_written() == written
                {
                    surplus::refuse_unasked(&mut stream, &peer);
                }
            } else {
                self.serve_connection(&mut stream, tls, &peer).await;
            }
        }
        memory::note_activity();
    }

    async fn handshake(&'static self, tls: &'static TlsPort, socket: Socket, peer: &Peer) -> Option<(Stream, Memory)> {
        let mut phase = self.phases.watch();
        let secured = tokio::select! {
            secured = timeout(self.settings.head_timeout, tls.accept(socket, peer)) => {
                secured.unwrap_or_else(|elapsed| Err(elapsed.into()))
            }
            () = phase.reaches(Phase::Closing) => Err(anyhow::anyhow!("anteroom is shutting down")),
        };
        secured.inspect_err(|error| debug!("{}: the TLS handshake failed: {error:#}", peer.address)).ok()
    }

    /// Serves a connection of any kind to its end.
    async fn serve_connection(&'static self, stream: &mut Rewind, tls: Option<Memory>, peer: &Arc<Peer>) {
        let serving = async {
            let mut next = http1::serve(self, peer, stream).await;
            if let Next::Http2 = next {
                next = Box::pin(http2::serve(self, peer, stream)).await;
            }
            if let Next::Close(input) = next {
                Box::pin(linger::close(stream, tls, peer, input)).await;
            }
        };
        let holds_up_the_shutdown = async {
            self.phases.watch().reaches(Phase::Closing).await;
            Box::pin(linger::abandoned(peer, linger::MAX_DELIVERY)).await;
        };
        tokio::select! {
            biased;
            () = serving => {}
            () = holds_up_the_shutdown => debug!("{}: closing, since the client takes no more", peer.address),
        }
    }
}

#[cfg(test)]
mod tests;
