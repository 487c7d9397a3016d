//! An HTTP/1 connection as a series of requests. The connection's task reads each head, and hyper then reads that
//! request and no byte beyond it. Between requests hyper therefore holds nothing, and can be let go.

use std::{
    io::{self, IoSlice},
    pin::Pin,
    task::{Context, Poll, ready},
};

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::{
    framing::{self, Remaining},
    rewind::{READ_AHEAD, Rewind},
};
use crate::{
    net::{
        budget::{BUDGET, Charge, Priority},
        protocol::MAX_HEAD_BYTES,
    },
    proxy::ProxyError,
};

const HTTP2_PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";

pub struct RequestStream<'a> {
    io: &'a mut Rewind,
    remaining: Remaining,
    /// How much of an unfinished head has been looked at.
    checked: usize,
    /// For a long head, while it is unfinished.
    charge: Charge,
    /// How much of the current request hyper has been given.
    given: usize,
    is_first: bool,
    hyper_wants_next: bool,
    is_flushed: bool,
}

pub enum Head {
    Request {
        headers: usize,
    },
    Http2Preface,
    Refused(ProxyError),
    /// The client has closed its side.
    End,
}

impl<'a> RequestStream<'a> {
    pub fn new(io: &'a mut Rewind) -> Self {
        let (remaining, charge) = (Remaining::default(), BUDGET.charge());
        Self { io, remaining, checked: 0, charge, given: 0, is_first: true, hyper_wants_next: false, is_flushed: true }
    }

    pub fn poll_head(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<Head>> {
        loop {
            if let Some(head) = self.check_head().unwrap_or_else(|error| Some(Head::Refused(error))) {
                (self.checked, self.given, self.is_first, self.hyper_wants_next) = (0, 0, false, false);
                self.charge.set(0);
                return Poll::Ready(Ok(head));
            }
            if ready!(self.io.poll_fill(cx))? == 0 {
                return Poll::Ready(Ok(Head::End));
            }
        }
    }

    fn check_head(&mut self) -> Result<Option<Head>, ProxyError> {
        // RFC 9112, section 2.2: some clients send an empty line after a body.
        self.io.consume(self.io.unread.iter().take_while(|byte| b"\r\n".contains(byte)).count());
        let unread = &mut self.io.unread;
        if self.is_first && unread.starts_with(HTTP2_PREFACE) {
            return Ok(Some(Head::Http2Preface));
        }
        if unread.is_empty() || (self.is_first && HTTP2_PREFACE.starts_with(unread)) {
            return Ok(None);
        }
        // Parsing only at a line's end bounds the work for a head that trickles in.
        if (self.checked == 0 || unread[self.checked..].contains(&b'\n') || unread.len() >= MAX_HEAD_BYTES)
            && let Some(head) = framing::parse_head(unread)?
        {
            self.remaining = head.remaining;
            return Ok(Some(Head::Request { headers: head.headers }));
        }
        self.checked = unread.len();
        // A short head is let through even so, since it may be a probe's. A long one needs room in hyper's buffer too.
        if unread.len() > READ_AHEAD {
            self.charge.try_grow(2 * unread.capacity(), Priority::Low).map_err(|_| ProxyError::OUT_OF_MEMORY)?;
        }
        Ok(None)
    }

    /// Whether hyper has written a whole response and asked for the next request.
    pub fn is_between_requests(&self) -> bool {
        self.hyper_wants_next && self.is_flushed
    }

    /// Whether the client has sent something that hyper has not been given.
    pub fn has_unread(&self) -> bool {
        !self.io.unread.is_empty()
    }

    /// Whether another request has begun behind this one. An empty line after a body is none.
    pub fn has_next_request(&self) -> bool {
        !self.is_mid_request() && !self.io.unread.trim_ascii_start().is_empty()
    }

    pub fn request_bytes(&self) -> usize {
        self.given
    }

    pub fn is_mid_request(&self) -> bool {
        !self.remaining.is_empty()
    }
}

/// hyper's handle on the stream. The lock is never contended, since one task polls both.
pub struct Lent<'a, 'b>(pub &'a Mutex<RequestStream<'b>>);

impl AsyncRead for Lent<'_, '_> {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let RequestStream { io, remaining, given, hyper_wants_next, .. } = &mut *self.0.lock();
        if remaining.is_empty() {
            // No waker is needed: the task that polls hyper sees this, reads the next head, and polls hyper again.
            *hyper_wants_next = true;
            return Poll::Pending;
        }
        io.poll_read_part(cx, buf, |bytes| {
            let count = remaining.advance(bytes);
            *given = given.saturating_add(count);
            count
        })
    }
}

impl AsyncWrite for Lent<'_, '_> {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(buf)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let mut stream = self.0.lock();
        stream.is_flushed = false;
        Pin::new(&mut *stream.io).poll_write_vectored(cx, bufs)
    }

    /// Otherwise hyper would copy chunks into a buffer of its own, and they would seem written.
    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut stream = self.0.lock();
        ready!(Pin::new(&mut *stream.io).poll_flush(cx))?;
        stream.is_flushed = true;
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut *self.0.lock().io).poll_shutdown(cx)
    }
}
