//! Accepting connections and serving HTTP/1 and HTTP/2 on them. Every port of anteroom runs on this.

mod http1;
mod http2;
mod phase;
mod tap;
pub mod target;
mod turnstile;
mod wire;

use std::{collections::VecDeque, net::SocketAddr, sync::Arc, time::Duration};

use http::HeaderValue;
use tokio::{
    net::{TcpListener, TcpStream},
    task::AbortHandle,
    time::{sleep, timeout},
};
use tokio_rustls::TlsAcceptor;
use tokio_util::task::TaskTracker;

use self::{
    phase::{Phase, Phases},
    turnstile::Turnstile,
};
use super::{Handler, Timeouts, lane::Peer};
use crate::{
    net::{Descriptor, Descriptors, Socket, Stream},
    upstream::HeaderCase,
};

/// From the first byte of a head, or of a TLS handshake, to its end. An idle connection has no limit.
pub const DEFAULT_HEAD_TIMEOUT: Duration = Duration::from_secs(60);
/// Connections over the limit get one answer each, which keeps probes working. The oldest makes way for the newest.
const MAX_SURPLUS: usize = 8;
const ACCEPT_RETRY: Duration = Duration::from_millis(20);

#[derive(Clone, Copy)]
pub struct Settings {
    pub timeouts: Timeouts,
    pub head_timeout: Duration,
    pub header_case: HeaderCase,
}

impl Default for Settings {
    fn default() -> Self {
        Self { timeouts: Timeouts::default(), head_timeout: DEFAULT_HEAD_TIMEOUT, header_case: HeaderCase::Title }
    }
}

pub struct Server {
    handler: Handler,
    settings: Settings,
    phases: Phases,
    turnstile: &'static Turnstile,
    tasks: TaskTracker,
}

impl Server {
    pub fn new(handler: Handler, settings: Settings) -> &'static Self {
        crate::forever(Self {
            handler,
            settings,
            phases: Phases::default(),
            turnstile: Turnstile::start(),
            tasks: TaskTracker::new(),
        })
    }

    pub fn serve(&'static self, listener: TcpListener, tls: Option<TlsAcceptor>) {
        self.tasks.spawn(self.accept(listener, tls));
    }

    /// Keeps serving, but asks clients not to reuse their connections.
    pub fn discourage_reuse(&self) {
        self.phases.advance(Phase::Draining);
    }

    /// Stops accepting and closes idle connections.
    pub fn close(&self) {
        self.phases.advance(Phase::Closing);
        self.tasks.close();
    }

    /// After `close`: resolves when every connection has ended, tunnels too.
    pub async fn closed(&self) {
        self.tasks.wait().await;
    }

    async fn accept(&'static self, listener: TcpListener, tls: Option<TlsAcceptor>) {
        let Ok(address) = listener.local_addr() else { return };
        let mut surplus = VecDeque::<AbortHandle>::new();
        let mut phase = self.phases.watch();
        loop {
            let accepted = tokio::select! {
                // Connections that the kernel has already taken are served before the listener closes.
                biased;
                accepted = listener.accept() => accepted,
                () = phase.closing() => return,
            };
            let Ok((stream, client)) = accepted else {
                sleep(ACCEPT_RETRY).await;
                if self.phases.get() == Phase::Closing {
                    return;
                }
                continue;
            };
            let descriptor = Descriptors::get().for_client();
            let is_surplus = descriptor.is_none();
            let peer = peer(stream, client, address, tls.is_some(), is_surplus);
            let task = self.tasks.spawn(self.connection(peer, tls.clone(), descriptor));
            if is_surplus {
                surplus.retain(|task| !task.is_finished());
                surplus.push_back(task.abort_handle());
                if surplus.len() > MAX_SURPLUS {
                    surplus.pop_front().inspect(AbortHandle::abort);
                }
                // Lets this one be answered, and the evicted one be closed, before the next is taken.
                tokio::task::yield_now().await;
            }
        }
    }

    async fn connection(&'static self, peer: Arc<Peer>, tls: Option<TlsAcceptor>, _descriptor: Option<Descriptor>) {
        crate::platform::memory::note_activity();
        let socket = peer.socket.clone();
        let stream: Stream = match tls {
            None => Box::new(socket),
            Some(tls) => match Box::pin(self.handshake(tls, socket)).await {
                Some(stream) => stream,
                None => return,
            },
        };
        if let Some(wire) = http1::serve(self, &peer, stream).await {
            Box::pin(http2::serve(self, peer, wire)).await;
        }
        crate::platform::memory::note_activity();
    }

    async fn handshake(&'static self, tls: TlsAcceptor, socket: Socket) -> Option<Stream> {
        let mut phase = self.phases.watch();
        tokio::select! {
            secured = timeout(self.settings.head_timeout, tls.accept(socket)) => Some(Box::new(secured.ok()?.ok()?)),
            () = phase.closing() => None,
        }
    }
}

fn peer(stream: TcpStream, client: SocketAddr, listener: SocketAddr, is_tls: bool, is_surplus: bool) -> Arc<Peer> {
    // A dual-stack listener sees IPv4 clients as `::ffff:a.b.c.d`.
    let address = SocketAddr::new(client.ip().to_canonical(), client.port());
    let ip_text = HeaderValue::try_from(address.ip().to_string()).unwrap_or(HeaderValue::from_static("unknown"));
    Arc::new(Peer { address, ip_text, listener, is_tls, is_surplus, socket: Socket::new(stream) })
}
