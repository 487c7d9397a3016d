//! What the two hops share on HTTP/2: the settings, and bodies in and out.
//!
//! anteroom uses h2 without hyper here. hyper gives window back as soon as a frame is read, and has no setting for h2's
//! allowance of small frames, so a slow peer could neither be held to a bound nor kept from failing its neighbours.

use std::{
    pin::Pin,
    sync::{
        Arc,
        atomic::{
            AtomicU64, AtomicUsize,
            Ordering::{Relaxed, SeqCst},
        },
    },
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::{Buf, Bytes};
use futures_util::task::AtomicWaker;
use h2::{Reason, RecvStream, SendStream};
use http::HeaderMap;
use tokio::time::{Instant, Sleep, sleep};

use super::SendBodyError;
use crate::{
    budget::{Budget, Buffer, Charge, MIN_READ},
    message::{Body, BodyError, Frame, Headers, MAX_HEAD_BYTES},
};

/// On one connection; Knative's number.
pub const MAX_STREAMS: u32 = 250;
/// A stream's window unless it has grown. It is the protocol's default, which a peer may use before it has our settings.
pub const STREAM_WINDOW: u32 = 65_535;
/// What a stream's window can grow to while its upload flows.
pub const MAX_STREAM_WINDOW: u32 = 2 * 1024 * 1024;
/// h2 gives connection window back in halves. With twice every stream's window, stalled streams cannot starve the rest.
pub const CONNECTION_WINDOW: u32 = 2 * MAX_STREAMS * MAX_STREAM_WINDOW;
/// Past its own limit h2 may end the whole connection, so heads are checked against ours after it has read them.
pub const MAX_HEADER_LIST_BYTES: u32 = 4 * MAX_HEAD_BYTES as u32;
/// h2 charges up to 256 for each small frame that waits. Ours wait for one turn of the runtime, so this is only a backstop.
pub const DATA_FRAME_BUDGET: usize = 32 * 1024 * 1024;
/// A peer may honestly cancel all that it has open, and we may do the same to it.
pub const MAX_RESET_STREAMS: usize = 4 * MAX_STREAMS as usize;
/// What h2 holds for an open connection, in its buffers and tables.
pub const CONNECTION_BYTES: usize = 48 * 1024;
/// What h2 holds for an open stream.
pub const STREAM_BYTES: usize = 1344;

/// h2 would queue any amount for a peer that has stalled, so it gets more only when most of what it has is written.
const MAX_UNWRITTEN: usize = 8 * 1024;
/// Each chunk counts as at least this much, which bounds their number as well.
const MIN_CHUNK_WEIGHT: usize = 1024;
/// A sender that is silent this long may be waiting for window, though it has not used all of it for data.
const MAX_WITHHELD: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Sender {
    Client,
    App,
}

/// An incoming body. Frames are taken from h2 as they come and merged, since a small one costs h2 many times its size.
/// Their window is given back only once they have been passed on, so the buffer cannot outgrow the window.
pub struct Received {
    stream: RecvStream,
    sender: Sender,
    /// For the trailers.
    charge: Charge,
    buffer: Option<Buffer>,
    /// Handed out, with the window not yet given back.
    taken: usize,
    withheld: Option<Box<Withheld>>,
    remaining: Option<u64>,
    is_given_up: bool,
    /// The trailers, if any, or why there will be no more.
    end: Option<Result<Option<Box<Headers>>, BodyError>>,
}

/// Window that has been freed and not yet given back.
struct Withheld {
    bytes: usize,
    silence: Pin<Box<Sleep>>,
}

impl Withheld {
    /// How much to give back now.
    fn add(&mut self, cx: &mut Context<'_>, bytes: usize) -> usize {
        if bytes > 0 {
            self.bytes += bytes;
            self.silence.as_mut().reset(Instant::now() + MAX_WITHHELD);
        }
        let is_due = self.bytes >= STREAM_WINDOW as usize || self.silence.as_mut().poll(cx).is_ready();
        if is_due { std::mem::take(&mut self.bytes) } else { 0 }
    }
}

impl Received {
    pub fn new(stream: RecvStream, headers: &Headers, sender: Sender, budget: &'static Budget) -> Self {
        // h2 has checked the length, and holds the frames to it.
        let (remaining, end) = if stream.is_end_stream() {
            (Some(0), Some(Ok(None)))
        } else {
            (headers.stated_length().unwrap_or_default(), None)
        };
        Self {
            stream,
            sender,
            charge: budget.charge(0),
            buffer: None,
            taken: 0,
            withheld: None,
            remaining,
            is_given_up: false,
            end,
        }
    }

    /// Whether the next poll would give window back as usual.
    pub fn is_returning_window(&self) -> bool {
        self.taken > 0 && self.end.is_none() && self.withheld.is_none()
    }

    /// From now on the sender gets window only when it cannot go on without. That is for one which will close as soon as
    /// it has written its last byte: its kernel answers any further frame with a reset, and drops what is still unsent.
    pub fn withhold_window(&mut self) {
        self.withheld = Some(Box::new(Withheld { bytes: 0, silence: Box::pin(sleep(MAX_WITHHELD)) }));
    }

    fn keep(&mut self, data: &[u8]) {
        let buffer = self.buffer.get_or_insert_with(|| self.charge.budget().lend(0));
        buffer.extend(data);
        let held = buffer.len() + self.taken;
        if !self.may_hold(held) {
            self.give_up(BodyError::OutOfMemory);
        }
    }

    fn keep_trailers(&mut self, map: &HeaderMap) {
        if !Headers::fit(map) {
            return self.give_up(BodyError::broken(anyhow::anyhow!("the trailers are too large")));
        }
        let trailers = Box::new(Headers::from_map(map).into_trailers());
        self.charge.set(trailers.footprint());
        if self.may_hold(trailers.footprint()) {
            self.end = Some(Ok(Some(trailers)));
        } else {
            self.give_up(BodyError::OutOfMemory);
        }
    }

    fn give_up(&mut self, error: BodyError) {
        self.buffer = None;
        self.end = Some(Err(error));
        self.is_given_up = true;
        self.charge.set(0);
    }

    /// What is within the window comes unasked, so the only way to keep to the budget is to give the stream up. An
    /// upload is given up before a response is, since the app has not yet done its work.
    fn may_hold(&self, bytes: usize) -> bool {
        let budget = self.charge.budget();
        bytes <= MIN_READ || if self.sender == Sender::Client { budget.may_hold(bytes) } else { !budget.is_full() }
    }
}

impl Body for Received {
    fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Frame>, BodyError>> {
        let mut passed_on = std::mem::take(&mut self.taken);
        self.drive(cx);
        if let Some(withheld) = &mut self.withheld {
            passed_on = withheld.add(cx, passed_on);
        }
        if passed_on > 0 && self.end.is_none() {
            self.stream.flow_control().release_capacity(passed_on).map_err(BodyError::broken)?;
        }
        if let Some(buffer) = self.buffer.take() {
            self.taken = buffer.len();
            self.remaining = self.remaining.map(|remaining| remaining.saturating_sub(buffer.len() as u64));
            return Poll::Ready(Ok(Some(Frame::Data(buffer.freeze()))));
        }
        let Some(end) = &mut self.end else { return Poll::Pending };
        // A failure stays one, however often it is asked for.
        let again = if end.is_ok() { Ok(None) } else { Err(BodyError::broken(h2::Error::from(Reason::CANCEL))) };
        Poll::Ready(std::mem::replace(end, again).map(|trailers| trailers.map(Frame::Trailers)))
    }

    fn drive(&mut self, cx: &mut Context<'_>) {
        while self.end.is_none() {
            match self.stream.poll_data(cx) {
                Poll::Ready(Some(Ok(data))) if data.is_empty() => {}
                Poll::Ready(Some(Ok(data))) => self.keep(&data),
                Poll::Ready(Some(Err(error))) => self.end = Some(Err(BodyError::broken(error))),
                Poll::Ready(None) => match self.stream.poll_trailers(cx) {
                    Poll::Ready(Ok(Some(map))) => self.keep_trailers(&map),
                    Poll::Ready(end) => self.end = Some(end.map(|_| None).map_err(BodyError::broken)),
                    Poll::Pending => return,
                },
                Poll::Pending => return,
            }
        }
    }

    fn is_given_up(&self) -> bool {
        self.is_given_up
    }

    fn is_end(&self) -> bool {
        self.buffer.is_none() && matches!(self.end, Some(Ok(None)))
    }

    fn length(&self) -> Option<u64> {
        self.remaining
    }
}

/// An outgoing body.
pub struct Sending {
    pub stream: SendStream<Chunk>,
    unwritten: Arc<Unwritten>,
}

#[derive(Default)]
struct Unwritten {
    bytes: AtomicUsize,
    written: AtomicWaker,
    /// Since the start of the body.
    bytes_written: AtomicU64,
}

impl Sending {
    pub fn new(stream: SendStream<Chunk>) -> Self {
        Self { stream, unwritten: Arc::default() }
    }

    /// Ready when all of the body has been handed to h2.
    pub fn poll_send(
        &mut self,
        cx: &mut Context<'_>,
        body: &mut impl Body,
    ) -> Poll<Result<(), SendBodyError<h2::Error>>> {
        // Asked first, because a reset drops the queued chunks, which would look like a call for more.
        if let Poll::Ready(reason) = self.stream.poll_reset(cx) {
            return Poll::Ready(Err(h2::Error::from(reason?).into()));
        }
        loop {
            if self.poll_below(cx, MAX_UNWRITTEN).is_pending() {
                body.drive(cx);
                if !body.is_given_up() {
                    return Poll::Pending;
                }
            }
            match ready!(body.poll_frame(cx)).map_err(SendBodyError::Body)? {
                Some(Frame::Data(data)) => {
                    self.stream.send_data(self.chunk(data), body.is_end())?;
                    if !body.is_end() {
                        continue;
                    }
                }
                Some(Frame::Trailers(trailers)) => {
                    let trailers = trailers.to_map().map_err(|error| SendBodyError::Body(BodyError::broken(error)))?;
                    self.stream.send_trailers(trailers)?;
                }
                None => self.stream.send_data(Chunk::default(), true)?,
            }
            return Poll::Ready(Ok(()));
        }
    }

    /// Whether it waits for its reader.
    pub fn is_blocked(&self) -> bool {
        self.unwritten.bytes.load(SeqCst) >= MAX_UNWRITTEN
    }

    pub fn has_unwritten(&self) -> bool {
        self.unwritten.bytes.load(SeqCst) > 0
    }

    pub fn bytes_written(&self) -> u64 {
        self.unwritten.bytes_written.load(Relaxed)
    }

    /// Ready once every chunk so far is written.
    pub fn poll_written(&self, cx: &mut Context<'_>) -> Poll<()> {
        self.poll_below(cx, 1)
    }

    fn poll_below(&self, cx: &mut Context<'_>, limit: usize) -> Poll<()> {
        if self.unwritten.bytes.load(SeqCst) >= limit {
            self.unwritten.written.register(cx.waker());
        }
        if self.unwritten.bytes.load(SeqCst) >= limit { Poll::Pending } else { Poll::Ready(()) }
    }

    fn chunk(&self, bytes: Bytes) -> Chunk {
        let weight = bytes.len().max(MIN_CHUNK_WEIGHT);
        self.unwritten.bytes.fetch_add(weight, SeqCst);
        Chunk { bytes, weight, owner: Some(Arc::clone(&self.unwritten)) }
    }
}

/// Bytes of a body, which tell their sender when h2 has written them, or copied them into its own small buffer.
#[derive(Default)]
pub struct Chunk {
    bytes: Bytes,
    weight: usize,
    owner: Option<Arc<Unwritten>>,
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
        if let Some(unwritten) = &self.owner {
            unwritten.bytes_written.fetch_add(count as u64, Relaxed);
        }
    }
}

impl Drop for Chunk {
    fn drop(&mut self) {
        if let Some(unwritten) = &self.owner {
            unwritten.bytes.fetch_sub(self.weight, SeqCst);
            unwritten.written.wake();
        }
    }
}
