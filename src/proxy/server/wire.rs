//! A client's connection, with the bytes that were read from it before hyper was ready for them.

use std::{
    io::{self, IoSlice},
    mem::MaybeUninit,
    pin::Pin,
    task::{Context, Poll, ready},
};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::net::Stream;

/// Holds a usual request head.
pub const PEEK: usize = 4096;

pub struct Wire {
    pub stream: Stream,
    pub unread: Vec<u8>,
}

impl Wire {
    /// Reads some more into `unread`. False means that the connection has ended.
    pub fn poll_fill(&mut self, cx: &mut Context<'_>) -> Poll<bool> {
        let mut storage = [MaybeUninit::uninit(); PEEK];
        let mut piece = ReadBuf::uninit(&mut storage);
        let more = ready!(Pin::new(&mut self.stream).poll_read(cx, &mut piece)).is_ok() && !piece.filled().is_empty();
        self.unread.extend_from_slice(piece.filled());
        Poll::Ready(more)
    }

    /// Takes back what hyper read and did not use. The copy lets go of hyper's buffer.
    pub fn rewind(&mut self, unused: &[u8]) {
        if !unused.is_empty() {
            self.unread = [unused, &self.unread].concat();
        }
    }
}

impl AsyncRead for Wire {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        if self.unread.is_empty() {
            return Pin::new(&mut self.stream).poll_read(cx, buf);
        }
        let (piece, rest) = self.unread.split_at(self.unread.len().min(buf.remaining()));
        buf.put_slice(piece);
        self.unread = rest.to_vec();
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Wire {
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
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
