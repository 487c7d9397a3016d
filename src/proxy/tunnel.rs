//! The byte tunnel that follows a 101.

use std::{
    future::poll_fn,
    io,
    mem::MaybeUninit,
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::{Buf, Bytes};
use hyper::upgrade::OnUpgrade;
use tokio::{io::ReadBuf, time::Instant};
use tracing::debug;

use super::{Exchange, deadline::Alarm};
use crate::{
    net::{self, Descriptors, Io},
    telemetry::metrics::Outcome,
    upstream::{self, Lease, Slot},
};

/// After one side has closed, how long the other may stay silent before its slot is taken back.
const HALF_CLOSED_TIMEOUT: Duration = Duration::from_secs(5);
const PIECE: usize = 32 * 1024;
/// What a tunnel is charged beside the bytes that wait in it.
const OVERHEAD: usize = 8 * 1024;

pub struct Tunnel {
    pub app: OnUpgrade,
    pub lease: Lease,
    pub slot: Slot,
}

impl Tunnel {
    pub async fn run(self, mut exchange: Box<Exchange>, client: &mut dyn Io) {
        let Self { app, lease, slot: _slot } = self;
        let (mut app, early) = match upstream::upgraded(app).await {
            Ok(upgraded) => upgraded,
            Err(error) => {
                exchange.record.outcome = Outcome::BadGateway;
                return debug!("{}: cannot take over the connection to the app: {error:#}", exchange.peer().address);
            }
        };
        // The HTTP connection gave its share back when it ended.
        let _descriptor = Descriptors::get().for_app();
        drop(lease);
        let (mut up, mut down) = (Pump::default(), Pump { unsent: early, ..Pump::default() });
        let (mut half_closed, mut last_moved) = (Alarm::default(), Instant::now());
        exchange.record.outcome = Outcome::Proxied;
        let (state, peer) = (&exchange.state, exchange.peer());

        let pumping = poll_fn(|cx| {
            let before = (up.moved, down.moved, up.ended, down.ended);
            let sent = match up.poll(cx, client, &mut app) {
                // The app's last words, such as a close frame with its reason, are still to be read.
                Poll::Ready(Err(error)) if net::is_closed_by_peer(&error) && !up.unsent.is_empty() => {
                    debug!("{}: the app takes no more through a tunnel: {error}", peer.address);
                    (up.unsent, up.closed) = (Bytes::new(), true);
                    Poll::Ready(())
                }
                sent => sent?,
            };
            let results = [sent, down.poll(cx, &mut app, client)?];
            state.buffers.charge.set(OVERHEAD + up.unsent.len() + down.unsent.len());
            if (up.moved, down.moved, up.ended, down.ended) != before {
                state.activity();
                last_moved = Instant::now();
            }
            match results {
                [Poll::Ready(()), Poll::Ready(())] => Poll::Ready(io::Result::Ok(())),
                [Poll::Pending, Poll::Pending] => Poll::Pending,
                // A reader that is slow has not fallen silent.
                _ if !up.unsent.is_empty() || !down.unsent.is_empty() => Poll::Pending,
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

/// One direction. It holds memory only while its reader is slower than its writer.
#[derive(Default)]
struct Pump {
    unsent: Bytes,
    moved: u64,
    ended: bool,
    closed: bool,
}

impl Pump {
    fn poll(&mut self, cx: &mut Context<'_>, from: &mut dyn Io, to: &mut dyn Io) -> Poll<io::Result<()>> {
        let mut storage = [MaybeUninit::uninit(); PIECE];
        while !self.closed {
            if !self.unsent.is_empty() {
                let written = ready!(Pin::new(&mut *to).poll_write(cx, &self.unsent))?;
                self.unsent.advance(written);
                self.moved += written as u64;
                if self.unsent.is_empty() {
                    self.unsent = Bytes::new();
                }
            } else if self.ended {
                ready!(Pin::new(&mut *to).poll_shutdown(cx))?;
                self.closed = true;
            } else {
                let mut piece = ReadBuf::uninit(&mut storage);
                if Pin::new(&mut *from).poll_read(cx, &mut piece)?.is_pending() {
                    ready!(Pin::new(&mut *to).poll_flush(cx))?;
                    return Poll::Pending;
                }
                self.ended = piece.filled().is_empty();
                self.unsent = Bytes::copy_from_slice(piece.filled());
            }
        }
        Poll::Ready(Ok(()))
    }
}
