//! The byte tunnel that follows a 101.

use std::{
    future::poll_fn,
    io,
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use tokio::{
    io::{AsyncRead, AsyncWrite, DuplexStream},
    time::Instant,
};
use tracing::debug;

use super::{Exchange, StallWatch, deadline::Alarm};
use crate::{
    net::{self, Buffered, Io, Stream},
    telemetry::metrics::Outcome,
    upstream::{H1Connection, Slot},
};

/// After one side has closed, how long the other may stay silent before its slot is taken back.
const HALF_CLOSED_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Tunnel {
    pub(super) far_end: FarEnd,
    pub(super) exchange: Box<Exchange>,
}

/// Who is at the other end from the client.
pub(super) enum FarEnd {
    App {
        connection: Box<H1Connection>,
        _slot: Slot,
    },
    /// A task of anteroom's.
    Own(Buffered<DuplexStream>),
}

impl Tunnel {
    /// What either side has sent behind its head is still unread, and goes first.
    pub async fn run(&mut self, client: &mut Buffered<Stream>) {
        match &mut self.far_end {
            FarEnd::App { connection, .. } => Self::relay(client, &mut connection.io, &mut self.exchange).await,
            FarEnd::Own(stream) => Self::relay(client, stream, &mut self.exchange).await,
        }
    }

    async fn relay(client: &mut Buffered<Stream>, app: &mut Buffered<impl Io>, exchange: &mut Exchange) {
        let mut up = Pump::default();
        let mut down = Pump::default();
        let mut half_closed = Alarm::default();
        let mut last_moved = Instant::now();
        let mut stall = StallWatch::default();
        exchange.record.outcome = Outcome::Proxied;
        let state = &exchange.state;
        let peer = exchange.peer();

        let pumping = poll_fn(|cx| {
            let before = (up.moved, down.moved, up.ended, down.ended);
            let sent = match up.poll(cx, client, app) {
                // The app's last words, such as a close frame with its reason, are still to be read.
                Poll::Ready(Err(error)) if net::is_closed_by_peer(&error) && !client.unread.is_empty() => {
                    debug!("{}: the app takes no more through a tunnel: {error}", peer.address);
                    client.consume(client.unread.len());
                    up.closed = true;
                    Poll::Ready(())
                }
                sent => sent?,
            };
            let results = [sent, down.poll(cx, app, client)?];
            if (up.moved, down.moved, up.ended, down.ended) != before {
                state.activity();
                last_moved = Instant::now();
            }
            if state.poll_stalled(cx, &mut stall, down.is_blocked, || peer.bytes_moved()).is_ready() {
                return Poll::Ready(Err(io::ErrorKind::TimedOut.into()));
            }
            match results {
                [Poll::Ready(()), Poll::Ready(())] => Poll::Ready(io::Result::Ok(())),
                [Poll::Pending, Poll::Pending] => Poll::Pending,
                // A reader that is slow has not fallen silent.
                _ if !client.unread.is_empty() || !app.unread.is_empty() => Poll::Pending,
                _ => half_closed.poll_until(cx, last_moved + HALF_CLOSED_TIMEOUT).map(Ok),
            }
        });
        tokio::select! {
            biased;
            result = pumping => result.unwrap_or_else(|error| debug!("{}: a tunnel has failed: {error}", peer.address)),
            // Neither pump touches the client while the app does not read.
            () = peer.failed() => debug!("{}: the client of a tunnel is gone", peer.address),
            _ = state.expired() => {}
        }
        exchange.record.response_bytes = down.moved;
    }
}

/// One direction.
#[derive(Default)]
struct Pump {
    moved: u64,
    ended: bool,
    closed: bool,
    /// The pump waits for its reader.
    is_blocked: bool,
}

impl Pump {
    fn poll(
        &mut self,
        cx: &mut Context<'_>,
        from: &mut Buffered<impl AsyncRead + Unpin>,
        to: &mut (impl AsyncWrite + Unpin),
    ) -> Poll<io::Result<()>> {
        self.is_blocked = true;
        while !self.closed {
            if !from.unread.is_empty() {
                let written = ready!(Pin::new(&mut *to).poll_write(cx, &from.unread))?;
                from.consume(written);
                self.moved += written as u64;
            } else if self.ended {
                ready!(Pin::new(&mut *to).poll_shutdown(cx))?;
                self.closed = true;
            } else if let Poll::Ready(is_open) = from.poll_fill(cx)? {
                self.ended = !is_open;
            } else {
                ready!(Pin::new(&mut *to).poll_flush(cx))?;
                self.is_blocked = false;
                return Poll::Pending;
            }
        }
        self.is_blocked = false;
        Poll::Ready(Ok(()))
    }
}
