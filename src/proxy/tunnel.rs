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
use hyper_util::rt::TokioIo;
use tokio::{io::ReadBuf, time::Instant};

use super::{Exchange, deadline::Alarm, lane::Watch};
use crate::{
    net::{Descriptors, Io, Socket},
    telemetry::metrics::Outcome,
    upstream::{Lease, Slot},
};

/// After one side has closed, how long the other may stay silent before its slot is taken back.
const HALF_CLOSED_TIMEOUT: Duration = Duration::from_secs(5);
const PIECE: usize = 32 * 1024;

pub struct Tunnel {
    pub app: OnUpgrade,
    pub lease: Lease,
    pub slot: Slot,
}

impl Tunnel {
    /// `early` is what the client sent behind its request head.
    pub async fn run(self, mut exchange: Box<Exchange>, client: &mut dyn Io, early: Bytes, alarm: &mut Alarm) {
        let Self { app, lease, slot } = self;
        // Taking the socket out of hyper's wrapper frees the buffers of the HTTP connection.
        let Some(app) = app.await.ok().and_then(|upgraded| upgraded.downcast::<TokioIo<Socket>>().ok()) else {
            exchange.record.outcome = Outcome::BadGateway;
            return;
        };
        // The HTTP connection gave its share back when it ended.
        let _descriptor = Descriptors::get().for_app();
        let (mut up, mut down) = (Pump::after(&early), Pump::after(&app.read_buf));
        drop((lease, early, app.read_buf));
        let mut app = app.io.into_inner();
        let (mut half_closed, mut last_moved) = (Alarm::default(), Instant::now());
        exchange.record.outcome = Outcome::Proxied;

        poll_fn(|cx| {
            let before = (up.moved, down.moved, up.ended, down.ended);
            let results = [up.poll(cx, client, &mut app), down.poll(cx, &mut app, client)];
            if (up.moved, down.moved, up.ended, down.ended) != before {
                exchange.lane.activity();
                last_moved = Instant::now();
            }
            let over = match results {
                [Poll::Ready(Err(_)), _] | [_, Poll::Ready(Err(_))] | [Poll::Ready(_), Poll::Ready(_)] => true,
                [Poll::Pending, Poll::Pending] => false,
                _ => half_closed.poll_until(cx, last_moved + HALF_CLOSED_TIMEOUT).is_ready(),
            };
            if over || matches!(exchange.lane.watch(cx, alarm), Watch::Abort) { Poll::Ready(()) } else { Poll::Pending }
        })
        .await;
        exchange.record.response_bytes = down.moved;
        drop(slot);
    }
}

/// One direction. It holds memory only while its reader is slower than its writer.
struct Pump {
    unsent: Bytes,
    moved: u64,
    ended: bool,
    closed: bool,
}

impl Pump {
    fn after(early: &[u8]) -> Self {
        Self { unsent: Bytes::copy_from_slice(early), moved: 0, ended: false, closed: false }
    }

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
