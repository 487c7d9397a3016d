//! A client's connection, with the bytes that have been read from it but not yet used.

use std::{
    io::{self, IoSlice},
    mem::MaybeUninit,
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::{Buf, BytesMut};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::net::Stream;

/// Holds a usual request head, and a small body behind it.
pub const READ_AHEAD: usize = 8192;

pub struct Rewind {
    stream: Stream,
    /// It has no allocation while it is empty, which keeps an idle connection cheap.
    pub unread: BytesMut,
}

impl Rewind {
    pub fn new(stream: Stream) -> Self {
        Self { stream, unread: BytesMut::new() }
    }

    /// Reads some more into `unread`, and returns how much. Nothing means that the client has closed its side.
    pub fn poll_fill(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<usize>> {
        let mut storage = [MaybeUninit::uninit(); READ_AHEAD];
        let mut piece = ReadBuf::uninit(&mut storage);
        ready!(Pin::new(&mut self.stream).poll_read(cx, &mut piece))?;
        self.unread.extend_from_slice(piece.filled());
        Poll::Ready(Ok(piece.filled().len()))
    }

    pub fn consume(&mut self, count: usize) {
        self.unread.advance(count);
        if self.unread.is_empty() {
            self.unread = BytesMut::new();
        }
    }

    /// Reads only as many of the next bytes as `wanted` says when it is shown them. The rest stay unread.
    pub fn poll_read_part(
        &mut self,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
        wanted: impl FnOnce(&[u8]) -> usize,
    ) -> Poll<io::Result<()>> {
        if self.unread.is_empty() {
            let start = buf.filled().len();
            ready!(Pin::new(&mut self.stream).poll_read(cx, buf))?;
            let end = start + wanted(&buf.filled()[start..]);
            self.unread.extend_from_slice(&buf.filled()[end..]);
            buf.set_filled(end);
        } else {
            let count = wanted(&self.unread[..self.unread.len().min(buf.remaining())]);
            buf.put_slice(&self.unread[..count]);
            self.consume(count);
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncRead for Rewind {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        self.poll_read_part(cx, buf, <[u8]>::len)
    }
}

impl AsyncWrite for Rewind {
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
