//! Listening in on hyper's side of an HTTP/1 connection.

use std::{
    io::{self, IoSlice},
    pin::Pin,
    sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    task::{Context, Poll},
};

use http::{HeaderValue, Version, header::CONNECTION};
use hyper::body::Body;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::{target, wire::Wire};
use crate::proxy::{Exchange, ProxyResponse, lane::Lane, tunnel::Tunnel};

const NOT_FLUSHED: u64 = u64::MAX;

/// What the service and the socket observe during one run of hyper, which tells none of it.
#[derive(Default)]
pub struct Seen {
    pub request: AtomicBool,
    has_read: AtomicBool,
    pub wrote: AtomicBool,
    /// The number of finished requests when hyper last had nothing left to write.
    flushed_at: AtomicU64,
    /// The response has neither a length nor chunks, so only a reset can show that it was cut.
    pub ends_by_closing: AtomicBool,
    pub tunnel: Mutex<Option<(Box<Tunnel>, Box<Exchange>)>>,
}

impl Seen {
    pub fn new() -> Self {
        Self { flushed_at: AtomicU64::new(NOT_FLUSHED), ..Self::default() }
    }

    pub fn adapt(&self, mut reply: ProxyResponse, version: Version, is_last: bool) -> ProxyResponse {
        self.ends_by_closing.store(version == Version::HTTP_10 && reply.body().size_hint().exact().is_none(), Relaxed);
        if let Some(tunnel) = reply.body_mut().take_tunnel() {
            *self.tunnel.lock() = Some(tunnel);
        } else if is_last {
            reply.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
        }
        reply
    }

    pub fn is_flushed(&self, lane: &Lane) -> bool {
        self.flushed_at.load(Relaxed) == lane.finished()
    }
}

/// The wire as hyper sees it.
pub struct Tap<'a> {
    pub wire: &'a mut Wire,
    pub lane: &'a Lane,
    pub seen: &'a Seen,
}

impl AsyncRead for Tap<'_> {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let start = buf.filled().len();
        std::task::ready!(Pin::new(&mut *self.wire).poll_read(cx, buf))?;
        if self.seen.has_read.load(Relaxed) {
            return Poll::Ready(Ok(()));
        }
        self.seen.has_read.store(true, Relaxed);
        if let Some(escaped) = target::escape(&buf.filled()[start..]) {
            buf.set_filled(start);
            self.wire.rewind(&escaped);
            std::task::ready!(Pin::new(&mut *self.wire).poll_read(cx, buf))?;
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Tap<'_> {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(buf)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.seen.flushed_at.store(NOT_FLUSHED, Relaxed);
        // With no request to answer, this is hyper's bare 400. Ours gives the cause and `Proxy-Status`.
        if !self.seen.request.load(Relaxed) {
            return Poll::Ready(Ok(bufs.iter().map(|buf| buf.len()).sum()));
        }
        let written = std::task::ready!(Pin::new(&mut *self.wire).poll_write_vectored(cx, bufs));
        self.seen.wrote.store(true, Relaxed);
        Poll::Ready(written)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        std::task::ready!(Pin::new(&mut *self.wire).poll_flush(cx))?;
        self.seen.flushed_at.store(self.lane.finished(), Relaxed);
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.seen.flushed_at.store(NOT_FLUSHED, Relaxed);
        if !self.seen.request.load(Relaxed) {
            return Poll::Ready(Ok(()));
        }
        Pin::new(&mut *self.wire).poll_shutdown(cx)
    }
}
