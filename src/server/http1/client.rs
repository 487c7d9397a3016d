//! A client's connection, whose reading side is lent to each request's body in turn.
//!
//! The body travels through the stages and may end up in another task. So the connection is behind a lock, which is
//! hardly ever contended.

use std::{
    io::{self, IoSlice},
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, Waker, ready},
};

use parking_lot::{Mutex, MutexGuard};
use tokio::io::AsyncWrite;

use crate::{
    budget::Budget,
    http1::Framing,
    message::{Body, BodyError, Frame},
    net::{Buffered, Stream},
    transport::http1::BodyReader,
    upstream::RequestBody,
};

#[derive(Clone)]
pub struct ClientConnection(Arc<Mutex<Inner>>);

pub struct Inner {
    pub io: Buffered<Stream>,
    reading: Reading,
    /// The last write had to wait for the client.
    is_blocked: bool,
    /// The first byte of the next write has been sent already.
    is_ahead: bool,
}

enum Reading {
    /// The next byte belongs to a head.
    Heads,
    /// With the task that waits to get it back.
    Lent(Option<Waker>),
    /// The body was dropped before its end.
    Abandoned(Box<BodyReader>),
}

impl ClientConnection {
    pub fn new(stream: Stream, budget: &'static Budget) -> Self {
        Self(Arc::new(Mutex::new(Inner {
            io: Buffered::new(stream, budget),
            reading: Reading::Heads,
            is_blocked: false,
            is_ahead: false,
        })))
    }

    pub fn lock(&self) -> MutexGuard<'_, Inner> {
        self.0.lock()
    }

    /// For another protocol, or for closing. A body that is still out finds the connection closed.
    pub fn take(&self) -> Buffered<Stream> {
        let io = &mut self.lock().io;
        std::mem::replace(io, Buffered::new(Box::new(tokio::io::empty()), io.budget))
    }

    pub fn lend(&self, framing: Framing, budget: &'static Budget) -> RequestBody {
        if framing == Framing::Length(0) {
            return RequestBody::default();
        }
        self.lock().reading = Reading::Lent(None);
        RequestBody::new(Incoming { client: self.clone(), reader: Some(BodyReader::new(framing, budget)) }, budget)
    }
}

/// The lock is held for one write only, since polling a response's body may read its request's.
impl AsyncWrite for &ClientConnection {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        self.lock().write(|io| io.poll_write(cx, buf))
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.lock().write(|io| io.poll_write_vectored(cx, bufs))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.lock().watch(|io| io.poll_flush(cx))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.lock().io).poll_shutdown(cx)
    }
}

impl Inner {
    pub fn is_blocked(&self) -> bool {
        self.is_blocked
    }

    /// Sends the `H` with which every response begins. A client that has only closed its sending side notices nothing,
    /// and the kernel of one that has left answers with a reset. No response may be partly written.
    pub fn send_ahead(&mut self, cx: &mut Context<'_>) -> io::Result<()> {
        if !self.is_blocked && !self.is_ahead {
            self.is_ahead = Pin::new(&mut self.io).poll_write(cx, b"H")? == Poll::Ready(1);
            let _is_flushed = Pin::new(&mut self.io).poll_flush(cx)?;
        }
        Ok(())
    }

    fn write(
        &mut self,
        write: impl FnOnce(Pin<&mut Buffered<Stream>>) -> Poll<io::Result<usize>>,
    ) -> Poll<io::Result<usize>> {
        if std::mem::take(&mut self.is_ahead) { Poll::Ready(Ok(1)) } else { self.watch(write) }
    }

    fn watch<T>(&mut self, operation: impl FnOnce(Pin<&mut Buffered<Stream>>) -> Poll<T>) -> Poll<T> {
        let polled = operation(Pin::new(&mut self.io));
        self.is_blocked = polled.is_pending();
        polled
    }

    /// Whether some of a request's body has not been read.
    pub fn is_mid_request(&self) -> bool {
        !matches!(self.reading, Reading::Heads)
    }

    pub fn is_lent(&self) -> bool {
        matches!(self.reading, Reading::Lent(_))
    }

    /// Whether another request has begun behind this one. An empty line after a body is none.
    pub fn has_next_request(&self) -> bool {
        !self.is_mid_request() && !self.io.unread.trim_ascii_start().is_empty()
    }

    /// Ready once the body has ended or was dropped.
    pub fn poll_returned(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let Reading::Lent(waker) = &mut self.reading else { return Poll::Ready(()) };
        *waker = Some(cx.waker().clone());
        Poll::Pending
    }

    /// Reads past a body that nobody wants.
    pub fn poll_discard(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), BodyError>> {
        if let Reading::Abandoned(reader) = &mut self.reading {
            while ready!(reader.poll_frame(cx, &mut self.io))?.is_some() {}
            self.reading = Reading::Heads;
        }
        Poll::Ready(Ok(()))
    }

    fn give_back(&mut self, reader: BodyReader) {
        let next = if reader.decoder.is_end() { Reading::Heads } else { Reading::Abandoned(Box::new(reader)) };
        if let Reading::Lent(Some(waker)) = std::mem::replace(&mut self.reading, next) {
            waker.wake();
        }
    }
}

struct Incoming {
    client: ClientConnection,
    /// `None` from the body's end on, so that it can never read into the next request.
    reader: Option<BodyReader>,
}

impl Body for Incoming {
    fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Frame>, BodyError>> {
        let Some(reader) = &mut self.reader else { return Poll::Ready(Ok(None)) };
        let mut client = self.client.lock();
        let frame = reader.poll_frame(cx, &mut client.io);
        if let Some(reader) = self.reader.take_if(|reader| reader.decoder.is_end()) {
            client.give_back(reader);
        }
        frame
    }

    fn is_end(&self) -> bool {
        self.reader.is_none()
    }

    fn length(&self) -> Option<u64> {
        self.reader.as_ref().map_or(Some(0), |reader| reader.decoder.length())
    }
}

impl Drop for Incoming {
    fn drop(&mut self) {
        if let Some(reader) = self.reader.take() {
            self.client.lock().give_back(reader);
        }
    }
}
