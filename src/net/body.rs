//! A body on its way from one hop to the other, in either direction and from either protocol.
//!
//! hyper and h2 would each queue hundreds of kilobytes for a reader that has stalled. So a body hands out more only when
//! most of what it has handed out is written, which it learns when the writer drops each [`Chunk`]. The writer is
//! therefore never full, and keeps polling the body however slow its peer is.

use std::{
    pin::Pin,
    sync::{
        Arc,
        atomic::{
            AtomicBool, AtomicU64, AtomicUsize,
            Ordering::{Relaxed, SeqCst},
        },
    },
    task::{Context, Poll, ready},
};

use bytes::{Buf, Bytes};
use futures_util::task::AtomicWaker;
use hyper::body::{Body as _, Frame, Incoming, SizeHint};
use tokio::sync::mpsc;

use super::{
    budget::{BUDGET, BulkBody, Charge},
    http2::Received,
};

const MAX_UNWRITTEN: usize = 8 * 1024;
/// Each chunk counts as at least this much, which bounds their number as well.
const MIN_CHUNK_WEIGHT: usize = 1024;

/// What one request holds in memory. It lives until the last chunk is written, and so does its charge.
pub struct Buffers {
    pub charge: Charge,
    pub request: Flow,
    pub response: Flow,
}

#[derive(Clone, Copy)]
pub enum Direction {
    Request,
    Response,
}

impl Buffers {
    pub fn new() -> Arc<Self> {
        Arc::new(Self { charge: BUDGET.charge(), request: Flow::default(), response: Flow::default() })
    }

    fn flow(&self, direction: Direction) -> &Flow {
        match direction {
            Direction::Request => &self.request,
            Direction::Response => &self.response,
        }
    }
}

/// What the rest of a request can see of a body that another task reads.
#[derive(Default)]
pub struct Flow {
    bytes: AtomicU64,
    is_unfinished: AtomicBool,
    is_broken: AtomicBool,
    unwritten: AtomicUsize,
    written: AtomicWaker,
}

impl Flow {
    pub fn bytes(&self) -> u64 {
        self.bytes.load(Relaxed)
    }

    /// Whether there is a body that has not been read to its end.
    pub fn is_unfinished(&self) -> bool {
        self.is_unfinished.load(Relaxed)
    }

    /// Whether its sender cut it or framed it wrongly.
    pub fn is_broken(&self) -> bool {
        self.is_broken.load(Relaxed)
    }

    /// Whether it waits for its reader.
    pub fn is_blocked(&self) -> bool {
        self.unwritten.load(SeqCst) >= MAX_UNWRITTEN
    }

    /// Ready once every chunk so far is written.
    pub fn poll_written(&self, cx: &mut Context<'_>) -> Poll<()> {
        self.poll_below(cx, 1)
    }

    fn poll_below(&self, cx: &mut Context<'_>, limit: usize) -> Poll<()> {
        if self.unwritten.load(SeqCst) >= limit {
            self.written.register(cx.waker());
        }
        if self.unwritten.load(SeqCst) >= limit { Poll::Pending } else { Poll::Ready(()) }
    }
}

/// Bytes of a body, which tell it when they have been written, or copied into a connection's own small buffer.
#[derive(Default)]
pub struct Chunk {
    bytes: Bytes,
    weight: usize,
    owner: Option<(Arc<Buffers>, Direction)>,
}

impl Buf for Chunk {
    fn remaining(&self) -> usize {
        self.bytes.len()
    }

    fn chunk(&self) -> &[u8] {
        &self.bytes
    }

    fn advance(&mut self, count: usize) {
        self.bytes.advance(count);
    }
}

impl Drop for Chunk {
    fn drop(&mut self) {
        let Some((buffers, direction)) = &self.owner else { return };
        let flow = buffers.flow(*direction);
        flow.unwritten.fetch_sub(self.weight, SeqCst);
        flow.written.wake();
    }
}

pub enum Source {
    Http1(Incoming),
    Http2(Box<Received>),
    /// anteroom's own answers.
    Whole(Bytes),
    Channel(mpsc::Receiver<Bytes>),
}

impl Source {
    pub fn is_end_stream(&self) -> bool {
        match self {
            Self::Http1(body) => body.is_end_stream(),
            Self::Http2(body) => body.is_end_stream(),
            Self::Whole(bytes) => bytes.is_empty(),
            Self::Channel(_) => false,
        }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum BodyError {
    #[error(transparent)]
    Http1(#[from] hyper::Error),
    #[error(transparent)]
    Http2(#[from] h2::Error),
}

pub struct Body {
    source: Source,
    buffers: Arc<Buffers>,
    direction: Direction,
    bulk: Option<BulkBody>,
}

impl Body {
    pub fn new(source: Source, buffers: Arc<Buffers>, direction: Direction) -> Self {
        buffers.flow(direction).is_unfinished.store(!source.is_end_stream(), Relaxed);
        Self { source, buffers, direction, bulk: None }
    }

    pub fn flow(&self) -> &Flow {
        self.buffers.flow(self.direction)
    }

    /// Has to be called for as long as nobody polls the body. See [`Received`].
    pub fn read_ahead(&mut self, cx: &mut Context<'_>) {
        if let Source::Http2(body) = &mut self.source {
            body.read_ahead(cx);
        }
    }

    pub fn chunk(&self, bytes: Bytes) -> Chunk {
        let weight = bytes.len().max(MIN_CHUNK_WEIGHT);
        self.flow().unwritten.fetch_add(weight, SeqCst);
        Chunk { bytes, weight, owner: Some((Arc::clone(&self.buffers), self.direction)) }
    }

    fn poll_source(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, BodyError>>> {
        self.read_ahead(cx);
        ready!(self.flow().poll_below(cx, MAX_UNWRITTEN));
        match &mut self.source {
            Source::Http1(body) => Pin::new(body).poll_frame(cx).map_err(Into::into),
            Source::Http2(body) => body.take_frame().map_err(Into::into),
            Source::Whole(bytes) => Poll::Ready(Some(Ok(Frame::data(std::mem::take(bytes))))),
            Source::Channel(pieces) => pieces.poll_recv(cx).map(|piece| piece.map(Frame::data).map(Ok)),
        }
    }
}

impl hyper::body::Body for Body {
    type Data = Chunk;
    type Error = BodyError;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Chunk>, BodyError>>> {
        if self.is_end_stream() {
            return Poll::Ready(None);
        }
        let frame =
            ready!(self.poll_source(cx)).transpose().inspect_err(|_| self.flow().is_broken.store(true, Relaxed))?;
        let length = frame.as_ref().and_then(Frame::data_ref).map(Bytes::len);
        self.flow().bytes.fetch_add(length.unwrap_or(0) as u64, Relaxed);
        if length.is_none() || self.source.is_end_stream() {
            self.flow().is_unfinished.store(false, Relaxed);
        } else if length >= Some(MAX_UNWRITTEN) {
            self.bulk.get_or_insert_with(|| BUDGET.bulk_body());
        }
        Poll::Ready(frame.map(|frame| Ok(frame.map_data(|bytes| self.chunk(bytes)))))
    }

    fn is_end_stream(&self) -> bool {
        !self.flow().is_unfinished()
    }

    fn size_hint(&self) -> SizeHint {
        match &self.source {
            Source::Http1(body) => body.size_hint(),
            Source::Http2(body) => body.size_hint(),
            Source::Whole(bytes) => SizeHint::with_exact(bytes.len() as u64),
            Source::Channel(_) => SizeHint::default(),
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use http_body_util::BodyExt;

    use super::*;

    #[test]
    fn a_stalled_writer_gets_one_large_chunk_or_a_few_small_ones() {
        for (size, expected) in [(64 * 1024, 1), (10, 8)] {
            let (pieces, source) = mpsc::channel(100);
            while pieces.try_send(vec![0; size].into()).is_ok() {}
            let mut body = Body::new(Source::Channel(source), Buffers::new(), Direction::Response);
            let mut unwritten: Vec<_> = std::iter::from_fn(|| body.frame().now_or_never()).collect();
            assert_eq!((unwritten.len(), body.flow().is_blocked()), (expected, true));
            unwritten.pop();
            assert!(body.frame().now_or_never().is_some());
        }
    }
}
