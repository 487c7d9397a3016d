//! The HTTP/1 codec at work on a connection.

use std::{
    cell::Cell,
    io::{self, IoSlice},
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use tokio::io::{AsyncRead, AsyncWrite};

use super::SendBodyError;
use crate::{
    budget::{Budget, Charge, MIN_READ, USUAL_READ},
    http1::{Decoder, Encoder, Framing},
    message::{Body, BodyError, Frame},
    net::Buffered,
};

/// Data up to this size is copied behind its head or its neighbours, so that they leave in one plain write.
const MAX_COPIED: usize = 4096;

thread_local! {
    /// Nearly every message is written at once, so one buffer serves all of a thread's, and stays in the CPU's cache.
    static SPARE: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
}

/// A body that is coming in.
pub struct BodyReader {
    pub decoder: Decoder,
    /// For trailers that have not come whole.
    charge: Charge,
}

impl BodyReader {
    pub fn new(framing: Framing, budget: &'static Budget) -> Self {
        Self { decoder: Decoder::new(framing), charge: budget.charge(0) }
    }

    pub fn poll_frame(
        &mut self,
        cx: &mut Context<'_>,
        io: &mut Buffered<impl AsyncRead + Unpin>,
    ) -> Poll<Result<Option<Frame>, BodyError>> {
        while !self.decoder.is_end() {
            if !ready!(io.poll_fill(cx)).map_err(BodyError::broken)? {
                self.decoder.close().map_err(BodyError::broken)?;
                break;
            }
            let frame = self.decoder.decode(&mut io.unread).map_err(BodyError::broken)?;
            io.consume(0);
            self.charge.set(self.decoder.held_bytes());
            if frame.is_some() {
                return Poll::Ready(Ok(frame));
            }
            if self.charge.bytes() > MIN_READ && !io.budget.may_hold(self.charge.bytes()) {
                return Poll::Ready(Err(BodyError::OutOfMemory));
            }
        }
        Poll::Ready(Ok(None))
    }
}

/// A message that is going out. It holds nothing once the peer has taken what there was.
pub struct Writer {
    /// `None` before a head, and once the body has ended.
    encoder: Option<Encoder>,
    /// Heads, framing and small data.
    gathered: Vec<u8>,
    /// One piece of data that is not worth copying, and its place among those.
    large: Bytes,
    large_at: usize,
    /// Of both together.
    written: usize,
    /// TLS may still hold what it has taken.
    needs_flush: bool,
    charge: Charge,
}

impl Writer {
    pub fn new(budget: &'static Budget) -> Self {
        Self {
            encoder: None,
            gathered: Vec::new(),
            large: Bytes::default(),
            large_at: 0,
            written: 0,
            needs_flush: false,
            charge: budget.charge(0),
        }
    }

    /// `encode` writes a head, and returns what frames its body.
    pub fn begin(&mut self, encode: impl FnOnce(&mut Vec<u8>) -> Encoder) -> Framing {
        self.borrow_buffer();
        self.encoder.insert(encode(&mut self.gathered)).framing()
    }

    fn borrow_buffer(&mut self) {
        if self.gathered.capacity() == 0 {
            self.gathered = SPARE.take();
        }
    }

    /// What still has to be written moves to a buffer of its own size.
    fn return_buffer(&mut self) {
        if self.gathered.capacity() > 2 * self.gathered.len() {
            let unwritten = self.gathered.clone();
            let mut spare = std::mem::replace(&mut self.gathered, unwritten);
            spare.clear();
            spare.shrink_to(2 * USUAL_READ);
            SPARE.set(spare);
        }
    }

    /// Ready when all of the body has been taken. Its last part is written by `poll_flush`.
    pub fn poll_send(
        &mut self,
        cx: &mut Context<'_>,
        io: &mut (impl AsyncWrite + Unpin),
        body: &mut impl Body,
    ) -> Poll<Result<(), SendBodyError<io::Error>>> {
        loop {
            let has_more = self.gather(cx, body).map_err(SendBodyError::Body)?.is_ready();
            if self.encoder.is_none() {
                return Poll::Ready(Ok(()));
            }
            if self.poll_flush(cx, io)?.is_pending() {
                body.drive(cx);
                if !body.is_given_up() {
                    return Poll::Pending;
                }
                ready!(body.poll_frame(cx)).map_err(SendBodyError::Body)?;
                return Poll::Ready(Err(SendBodyError::Body(BodyError::OutOfMemory)));
            }
            if !has_more {
                return Poll::Pending;
            }
        }
    }

    /// Takes frames until there is enough for a write. It is pending if the body has no more for now.
    fn gather(&mut self, cx: &mut Context<'_>, body: &mut impl Body) -> Poll<Result<(), BodyError>> {
        self.borrow_buffer();
        while let Some(encoder) = &mut self.encoder {
            let frame = if body.is_end() {
                None
            } else if self.large.is_empty() && self.gathered.len() < self.charge.budget().read_size().min(USUAL_READ) {
                ready!(body.poll_frame(cx))?
            } else {
                break;
            };
            let trailers = match frame {
                Some(Frame::Data(data)) => {
                    let after = encoder.data(data.len(), &mut self.gathered).map_err(BodyError::broken)?;
                    if data.len() <= MAX_COPIED {
                        self.gathered.extend_from_slice(&data);
                    } else {
                        self.large = data;
                        self.large_at = self.gathered.len();
                    }
                    self.gathered.extend_from_slice(after);
                    continue;
                }
                Some(Frame::Trailers(trailers)) => Some(*trailers),
                None => None,
            };
            encoder.end(trailers, &mut self.gathered).map_err(BodyError::broken)?;
            self.encoder = None;
        }
        Poll::Ready(Ok(()))
    }

    pub fn is_flushed(&self) -> bool {
        self.gathered.capacity() == 0 && self.large.is_empty() && !self.needs_flush
    }

    /// Ready when the peer has taken all that there is.
    pub fn poll_flush(&mut self, cx: &mut Context<'_>, io: &mut (impl AsyncWrite + Unpin)) -> Poll<io::Result<()>> {
        let flushed = self.poll_write_all(cx, io);
        self.return_buffer();
        self.charge.set(self.gathered.capacity() + self.encoder.as_ref().map_or(0, Encoder::held_bytes));
        flushed
    }

    fn poll_write_all(&mut self, cx: &mut Context<'_>, io: &mut (impl AsyncWrite + Unpin)) -> Poll<io::Result<()>> {
        while self.written < self.gathered.len() + self.large.len() {
            let count = if self.large.is_empty() {
                ready!(Pin::new(&mut *io).poll_write(cx, &self.gathered[self.written..]))?
            } else {
                let (before, after) = self.gathered.split_at(self.large_at);
                let mut pieces = [before, &self.large, after].map(IoSlice::new);
                let mut pieces = &mut pieces[..];
                IoSlice::advance_slices(&mut pieces, self.written);
                ready!(Pin::new(&mut *io).poll_write_vectored(cx, pieces))?
            };
            if count == 0 {
                return Poll::Ready(Err(io::ErrorKind::WriteZero.into()));
            }
            self.written += count;
            self.needs_flush = true;
        }
        if self.needs_flush {
            self.gathered.clear();
            (self.large, self.written) = Default::default();
            ready!(Pin::new(io).poll_flush(cx))?;
            self.needs_flush = false;
        }
        Poll::Ready(Ok(()))
    }
}
