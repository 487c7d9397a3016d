//! A connection with the bytes that have been read from it and not yet used. It has no buffer while there are none.

use std::{
    cell::RefCell,
    io::{self, IoSlice},
    mem::MaybeUninit,
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::{Buf, Bytes};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_util::io::poll_read_buf;

use crate::budget::{Budget, USUAL_READ};

pub struct Buffered<S> {
    pub stream: S,
    pub unread: Bytes,
    pub budget: &'static Budget,
    /// The last read was large, so the next goes straight into a large buffer. Others go into the thread's own, and
    /// only what is left of them is kept.
    is_bulk: bool,
}

impl<S: AsyncRead + Unpin> Buffered<S> {
    pub fn new(stream: S, budget: &'static Budget) -> Self {
        Self { stream, unread: Bytes::new(), budget, is_bulk: false }
    }

    /// Shows the next bytes to `take`, which moves its slice past those that it uses. `None` means that the peer has closed.
    #[inline]
    pub fn poll_take<T>(
        &mut self,
        cx: &mut Context<'_>,
        take: impl FnOnce(&mut &[u8]) -> T,
    ) -> Poll<io::Result<Option<T>>> {
        thread_local!(static SCRATCH: RefCell<Box<[MaybeUninit<u8>]>> = RefCell::new(Box::new_uninit_slice(USUAL_READ)));
        SCRATCH.with_borrow_mut(|scratch| {
            let mut piece = ReadBuf::uninit(&mut scratch[..self.budget.read_size().min(USUAL_READ)]);
            let is_fresh = self.unread.is_empty();
            if is_fresh {
                ready!(Pin::new(&mut self.stream).poll_read(cx, &mut piece))?;
                self.is_bulk = piece.filled().len() == USUAL_READ;
            }
            let mut rest = if is_fresh { piece.filled() } else { &self.unread[..] };
            if rest.is_empty() {
                return Poll::Ready(Ok(None));
            }
            let taken = take(&mut rest);
            if is_fresh {
                self.unread = self.budget.copy(rest);
            } else {
                self.consume(self.unread.len() - rest.len());
            }
            Poll::Ready(Ok(Some(taken)))
        })
    }

    /// Reads unless something is unread already. False means that the peer has closed.
    pub fn poll_fill(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<bool>> {
        if !self.unread.is_empty() {
            return Poll::Ready(Ok(true));
        }
        self.consume(0);
        if !self.is_bulk {
            return self.poll_take(cx, |_| ()).map_ok(|taken| taken.is_some());
        }
        let mut buffer = self.budget.lend(self.budget.read_size());
        let read = ready!(poll_read_buf(Pin::new(&mut self.stream), cx, &mut buffer.spare()))?;
        self.is_bulk = read >= USUAL_READ;
        self.unread = if self.is_bulk { buffer.freeze() } else { self.budget.copy(&buffer) };
        Poll::Ready(Ok(read > 0))
    }

    pub fn consume(&mut self, count: usize) {
        self.unread.advance(count);
        // An empty slice would keep its buffer.
        if self.unread.is_empty() {
            self.unread = Bytes::new();
        }
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for Buffered<S> {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        if self.unread.is_empty() {
            return Pin::new(&mut self.stream).poll_read(cx, buf);
        }
        let count = self.unread.len().min(buf.remaining());
        buf.put_slice(&self.unread[..count]);
        self.consume(count);
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Buffered<S> {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(cx, buf)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write_vectored(cx, bufs)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
