//! Accepting connections and serving HTTP/1 and HTTP/2 on them. Every port of anteroom runs on this.

mod connections;
mod http1;
mod http2;
mod linger;
mod phase;
mod settings;
mod shared;
mod surplus;
mod tls;

use std::{future::poll_fn, sync::Arc, time::Duration};

use tokio::{
    net::TcpListener,
    time::{Instant, sleep, timeout},
};
use tokio_rustls::TlsAcceptor;
use tokio_util::task::TaskTracker;
use tracing::{debug, warn};

pub use self::settings::{DEFAULT_HEAD_TIMEOUT, ServerSettings};
use self::{
    connections::{Candidates, Connections, Place},
    http1::{ClientConnection, Next},
    linger::Input,
    phase::{Generation, Phase, Phases},
    shared::Shared,
    surplus::Surplus,
};
use crate::{
    net::{Descriptor, Descriptors, Peer, Socket, Stream},
    platform::memory,
    proxy::Handler,
    revision::PrivateListener,
};

const ACCEPT_RETRY: Duration = Duration::from_millis(20);
/// What an idle connection takes: its task, its peer, and what the runtime keeps for its socket.
const CONNECTION_BYTES: usize = 1536;

pub struct Server {
    shared: Shared,
    connections: Connections,
    tasks: TaskTracker,
}

/// What a connection holds for as long as it is open. The last two are for those over the limit.
enum Claim {
    Place { _place: Place },
    Borrowed { _descriptor: Descriptor },
    Reserve,
}

#[derive(Clone, Copy)]
enum Port {
    Public(Option<&'static TlsAcceptor>),
    Private,
}

impl Server {
    pub fn new(handler: Handler, settings: ServerSettings) -> &'static Self {
        // Connections may take half of the memory budget, or they could leave none for their requests.
        let connections = Connections::new(settings.budget.limit() / 2 / CONNECTION_BYTES);
        let shared = Shared { handler, settings, phases: Phases::default() };
        crate::forever(Self { shared, connections, tasks: TaskTracker::new() })
    }

    pub fn serve(&'static self, listener: TcpListener, tls: Option<TlsAcceptor>) {
        self.tasks.spawn(self.accept(listener, Port::Public(tls.map(crate::forever))));
    }

    /// For a port that leads to one revision. The connections that are open when it closes go on.
    pub fn serve_private(&'static self, PrivateListener { listener, closed }: PrivateListener) {
        self.tasks.spawn(closed.run_until_cancelled_owned(self.accept(listener, Port::Private)));
    }

    /// For a connection that is not TCP. Whoever has accepted it bounds their number.
    pub async fn serve_stream(&'static self, stream: Stream, peer: Peer) {
        let client = ClientConnection::new(stream, self.shared.settings.budget);
        self.serve_connection(&client, &Arc::new(peer), self.shared.phases.generation()).await;
    }

    /// From now on a stalled client gets only the stop timeout.
    pub fn begin_draining(&self) {
        self.shared.settings.stall_timeouts.begin_draining();
    }

    /// Asks the clients of the connections that are open now not to reuse them. New connections are served as usual.
    pub fn discourage_reuse(&self) {
        self.shared.phases.next_generation();
    }

    /// Stops accepting and closes idle connections.
    pub fn close(&self) {
        self.shared.phases.advance(Phase::Closing);
        self.tasks.close();
    }

    /// After `close`: cuts the requests and tunnels that still run. Finished responses still reach their clients.
    pub fn abort_requests(&self) {
        self.shared.phases.advance(Phase::Aborting);
    }

    /// After `close`: resolves when every connection has ended, tunnels too.
    pub async fn closed(&self) {
        self.tasks.wait().await;
    }

    async fn accept(&'static self, listener: TcpListener, port: Port) {
        let tls = if let Port::Public(tls) = port { tls } else { None };
        let address = match listener.local_addr() {
            Ok(address) => address,
            Err(error) => return warn!("cannot serve on a port: {error}"),
        };
        let mut surplus = Surplus::default();
        let mut candidates = Candidates::default();
        let mut phase = self.shared.phases.watch();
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
                Err(_) if self.shared.phases.get() >= Phase::Closing => return,
                Err(error) => {
                    warn!("cannot accept a connection on {address}: {error}");
                    sleep(ACCEPT_RETRY).await;
                    continue;
                }
            };
            let descriptor = self.connections.make_room(&mut candidates, queue_was_empty).await;
            let mut peer = Peer::new(client, address, Some(Socket::new(stream)));
            peer.is_tls = tls.is_some();
            peer.is_surplus = descriptor.is_none();
            peer.is_private = matches!(port, Port::Private);
            let peer = Arc::new(peer);
            let claim = match descriptor {
                Some(descriptor) => Claim::Place { _place: self.connections.add(&peer, descriptor) },
                None if self.connections.is_full() => Claim::Reserve,
                None => Descriptors::get()
                    .for_surplus()
                    .map_or(Claim::Reserve, |_descriptor| Claim::Borrowed { _descriptor }),
            };
            let on_reserve = matches!(claim, Claim::Reserve).then(|| Arc::downgrade(&peer));
            let task = self.tasks.spawn(self.connection(peer, self.shared.phases.generation(), tls, claim));
            if let Some(peer) = on_reserve {
                surplus.add(peer, task, queue_was_empty).await;
            }
        }
    }

    /// What is rare or brief is boxed, so that an idle connection's task stays small.
    fn connection(
        &'static self,
        peer: Arc<Peer>,
        generation: Generation,
        tls: Option<&'static TlsAcceptor>,
        claim: Claim,
    ) -> impl Future<Output = ()> {
        let charge = self.shared.settings.budget.charge(CONNECTION_BYTES);
        async move {
            let stream = match tls {
                None => peer.socket.clone().map(|socket| Box::new(socket) as Stream),
                Some(tls) => Box::pin(surplus::stay(&peer, self.handshake(tls, &peer))).await.flatten(),
            };
            match stream.map(|stream| ClientConnection::new(stream, self.shared.settings.budget)) {
                Some(client) if peer.is_surplus => Box::pin(self.serve_surplus(&client, &peer, generation)).await,
                Some(client) => self.serve_connection(&client, &peer, generation).await,
                None => {}
            }
            drop((peer, charge, claim));
            memory::note_activity();
        }
    }

    async fn serve_surplus(&'static self, client: &ClientConnection, peer: &Arc<Peer>, generation: Generation) {
        let written = peer.bytes_written();
        let served = surplus::stay(peer, self.serve_connection(client, peer, generation)).await;
        if served.is_none() && peer.bytes_written() == written {
            surplus::refuse_unasked(client, peer);
        }
    }

    async fn handshake(&'static self, tls: &TlsAcceptor, peer: &Peer) -> Option<Stream> {
        let mut phase = self.shared.phases.watch();
        let socket = peer.socket.clone()?;
        let ServerSettings { head_timeout, budget, .. } = self.shared.settings;
        let secured = tokio::select! {
            secured = timeout(head_timeout, tls::accept(tls, socket, peer, budget)) => {
                secured.unwrap_or_else(|elapsed| Err(elapsed.into()))
            }
            () = phase.reaches(Phase::Closing) => Err(anyhow::anyhow!("anteroom is shutting down")),
        };
        secured.inspect_err(|error| debug!("{}: the TLS handshake failed: {error:#}", peer.address)).ok()
    }

    /// Serves a connection of any kind to its end.
    async fn serve_connection(&'static self, client: &ClientConnection, peer: &Arc<Peer>, generation: Generation) {
        let serving = async {
            let next = http1::Connection::new(&self.shared, peer, generation, client).serve().await;
            Box::pin(self.go_on(next, client, peer, generation)).await;
        };
        let holds_up_the_shutdown = async {
            self.shared.phases.watch().reaches(Phase::Closing).await;
            let stall_timeout = self.shared.settings.stall_timeouts.stop.min(linger::STALL_TIMEOUT);
            Box::pin(linger::abandoned(peer, stall_timeout, linger::MAX_DELIVERY)).await;
        };
        tokio::select! {
            biased;
            () = serving => {}
            () = holds_up_the_shutdown => debug!("{}: closing, since the client takes no more", peer.address),
        }
    }

    /// After HTTP/1.
    async fn go_on(&'static self, next: Next, client: &ClientConnection, peer: &Arc<Peer>, generation: Generation) {
        let mut io = client.take();
        let input = match next {
            Next::Abort => return,
            Next::Close(input) => input,
            Next::Http2 => {
                Box::pin(http2::serve(&self.shared, peer, generation, &mut io)).await;
                Input::Frames
            }
            Next::Tunnel(mut tunnel) => {
                let mut phase = self.shared.phases.watch();
                tokio::select! {
                    () = tunnel.run(&mut io) => Input::Frames,
                    () = phase.reaches(Phase::Aborting) => return,
                }
            }
        };
        Box::pin(linger::close(io, peer, input)).await;
    }
}

#[cfg(test)]
mod tests;
