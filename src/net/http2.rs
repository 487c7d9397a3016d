//! What the two hops share on HTTP/2: the settings, and bodies in and out.
//!
//! anteroom uses h2 without hyper here. hyper gives window back as soon as a frame is read, and has no setting for h2's
//! allowance of small frames, so a slow peer could neither be held to a bound nor kept from failing its neighbours.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use h2::{Reason, RecvStream, SendStream};
use http::{HeaderMap, header::CONTENT_LENGTH};
use hyper::body::{Body, Frame, SizeHint};

use super::{body::Chunk, protocol::MAX_HEAD_BYTES};

/// On one connection; Knative's number.
pub const MAX_STREAMS: u32 = 250;
/// The most that a stalled stream holds. It is the protocol's default, which a peer may use before it has our settings.
pub const STREAM_WINDOW: u32 = 65_535;
/// h2 gives connection window back in halves. With twice every stream's window, stalled streams cannot starve the rest.
pub const CONNECTION_WINDOW: u32 = 2 * MAX_STREAMS * STREAM_WINDOW;
/// Past its own limit h2 may end the whole connection, so heads are checked against ours after it has read them.
pub const MAX_HEADER_LIST_BYTES: u32 = 4 * MAX_HEAD_BYTES as u32;
/// h2 charges up to 256 for each small frame that waits. Ours wait for one turn of the runtime, so this is only a backstop.
pub const DATA_FRAME_BUDGET: usize = 32 * 1024 * 1024;
/// A peer may honestly cancel all that it has open, and we may do the same to it.
pub const MAX_RESET_STREAMS: usize = 4 * MAX_STREAMS as usize;
/// What an open connection is charged for h2's buffers and tables.
pub const CONNECTION_BYTES: usize = 48 * 1024;

/// An incoming body. Frames are taken from h2 as they come and merged, since a small one costs h2 many times its size.
/// Their window is given back only once they have been passed on, so the buffer cannot outgrow `STREAM_WINDOW`.
pub struct Received {
    stream: RecvStream,
    buffer: Vec<u8>,
    /// Handed out, with the window not yet given back.
    taken: usize,
    remaining: Option<u64>,
    /// The trailers, if any, or why there will be no more.
    end: Option<Result<Option<HeaderMap>, h2::Error>>,
}

impl Received {
    pub fn new(stream: RecvStream, headers: &HeaderMap) -> Box<Self> {
        let stated = || headers.get(CONTENT_LENGTH)?.to_str().ok()?.parse().ok();
        let remaining = if stream.is_end_stream() { Some(0) } else { stated() };
        Box::new(Self { stream, buffer: Vec::new(), taken: 0, remaining, end: None })
    }

    pub(super) fn read_ahead(&mut self, cx: &mut Context<'_>) {
        while self.end.is_none() {
            match self.stream.poll_data(cx) {
                Poll::Ready(Some(Ok(data))) => self.buffer.extend_from_slice(&data),
                Poll::Ready(Some(Err(error))) => self.end = Some(Err(error)),
                Poll::Ready(None) => match self.stream.poll_trailers(cx) {
                    Poll::Ready(trailers) => self.end = Some(trailers),
                    Poll::Pending => return,
                },
                Poll::Pending => return,
            }
        }
    }

    /// Call it after `read_ahead`, which arranges the wake-up, and once the previous frame has been passed on.
    pub(super) fn take_frame(&mut self) -> Poll<Option<Result<Frame<Bytes>, h2::Error>>> {
        if self.taken > 0 && self.end.is_none() {
            self.stream.flow_control().release_capacity(std::mem::take(&mut self.taken))?;
        }
        if !self.buffer.is_empty() {
            self.taken = self.buffer.len();
            self.remaining = self.remaining.map(|remaining| remaining.saturating_sub(self.taken as u64));
            return Poll::Ready(Some(Ok(Frame::data(std::mem::take(&mut self.buffer).into()))));
        }
        self.end.take().map_or(Poll::Pending, |end| Poll::Ready(end.map(|it| it.map(Frame::trailers)).transpose()))
    }

    pub(super) fn is_end_stream(&self) -> bool {
        self.buffer.is_empty()
            && self.end.as_ref().map_or_else(|| self.stream.is_end_stream(), |end| matches!(end, Ok(None)))
    }

    pub(super) fn size_hint(&self) -> SizeHint {
        self.remaining.map(SizeHint::with_exact).unwrap_or_default()
    }
}

#[derive(Debug, thiserror::Error)]
pub enum SendBodyError<E> {
    /// The stream has been reset, so that the body cannot look complete.
    #[error("the body broke off: {0}")]
    Body(E),
    #[error("the peer took no more: {0}")]
    Peer(#[from] h2::Error),
}

/// Ready when all of the body has been handed to h2. The body paces itself, so there is no waiting for window here.
pub fn poll_send_body<B: Body<Data = Chunk> + Unpin>(
    cx: &mut Context<'_>,
    body: &mut B,
    stream: &mut SendStream<Chunk>,
) -> Poll<Result<(), SendBodyError<B::Error>>> {
    // Asked first, because a reset drops the queued chunks, and the body would take that as a call for more.
    if let Poll::Ready(reason) = stream.poll_reset(cx) {
        return Poll::Ready(Err(h2::Error::from(reason?).into()));
    }
    loop {
        match ready!(Pin::new(&mut *body).poll_frame(cx)).transpose().map(|frame| frame.map(Frame::into_data)) {
            Ok(Some(Ok(chunk))) if !body.is_end_stream() => {
                stream.send_data(chunk, false)?;
                continue;
            }
            Ok(Some(Ok(chunk))) => stream.send_data(chunk, true)?,
            Ok(Some(Err(frame))) => stream.send_trailers(frame.into_trailers().unwrap_or_default())?,
            Ok(None) => stream.send_data(Chunk::default(), true)?,
            Err(error) => {
                stream.send_reset(Reason::INTERNAL_ERROR);
                return Poll::Ready(Err(SendBodyError::Body(error)));
            }
        }
        return Poll::Ready(Ok(()));
    }
}
