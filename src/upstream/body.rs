//! A request on its way to the app. Its body can be sent again from a bounded copy.

use std::{
    collections::VecDeque,
    future::poll_fn,
    pin::pin,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    task::{Context, Poll, ready},
};

use crate::{
    budget::{Budget, Charge, USUAL_READ},
    message::{Body, BodyError, Frame, RequestHead},
    transport::http2::STREAM_WINDOW,
};

/// An app that ignores a stream grants it no window. With the default one, less than this has gone out by then, even if
/// the app has granted it once more.
const MAX_COPY_BYTES: usize = 144 * 1024;
/// A piece of a copy takes about this much beside its data.
const PIECE_BYTES: usize = 128;

#[derive(Default)]
pub struct Request {
    pub head: RequestHead,
    pub body: RequestBody,
}

/// Most requests have no body, and cost no allocation here.
#[derive(Default)]
pub struct RequestBody(Option<Box<Inner>>);

struct Inner {
    source: Box<dyn Body>,
    progress: Arc<UploadProgress>,
    budget: &'static Budget,
    /// What `rewind` has put back.
    returned: VecDeque<Frame>,
    copy: Option<Copy>,
}

/// What the rest of a request can see of its body, which another task may be reading.
#[derive(Default)]
pub struct UploadProgress {
    bytes: AtomicU64,
    is_finished: AtomicBool,
    fault: OnceLock<UploadFault>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum UploadFault {
    /// The client cut it or framed it wrongly.
    Broken,
    OutOfMemory,
}

impl UploadProgress {
    pub fn bytes(&self) -> u64 {
        self.bytes.load(Relaxed)
    }

    /// Whether it has been read to its end.
    pub fn is_finished(&self) -> bool {
        self.is_finished.load(Relaxed)
    }

    pub fn fault(&self) -> Option<UploadFault> {
        self.fault.get().copied()
    }
}

/// All that has been read since `keep_copy`. It shares the buffers of what was sent.
struct Copy {
    frames: Vec<Frame>,
    bytes: usize,
    is_small: bool,
    bound: CopyBound,
    charge: Charge,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum CopyBound {
    /// It is dropped at the first write, and until then holds only what waits for that.
    FirstWrite,
    /// It is kept until the response comes, so for a large body only while memory is ample.
    Window,
}

impl Copy {
    /// Returns false if it does not fit.
    fn add(&mut self, frame: &Frame) -> bool {
        self.frames.push(frame.clone());
        self.bytes += frame.data_len();
        self.charge.set(self.frames.capacity() * PIECE_BYTES);
        let is_cheap = self.is_small && self.charge.bytes() <= MAX_COPY_BYTES;
        self.bound == CopyBound::FirstWrite
            || (self.bytes <= MAX_COPY_BYTES && (is_cheap || self.charge.budget().is_ample()))
    }
}

impl RequestBody {
    pub fn new(source: impl Body + 'static, budget: &'static Budget) -> Self {
        Self((!source.is_end()).then(|| {
            let (progress, returned, copy) = Default::default();
            Box::new(Inner { source: Box::new(source), progress, budget, returned, copy })
        }))
    }

    pub fn is_absent(&self) -> bool {
        self.0.is_none()
    }

    /// Whether all of it is known to fit in one stream's window.
    pub fn is_small(&self) -> bool {
        self.length().is_some_and(|size| size <= u64::from(STREAM_WINDOW) + 1)
    }

    pub fn progress(&self) -> Option<&Arc<UploadProgress>> {
        self.0.as_ref().map(|inner| &inner.progress)
    }

    /// Waits for something, and meanwhile takes in what an HTTP/2 client sends.
    pub async fn reading_ahead<T>(&mut self, waiting: impl Future<Output = T>) -> T {
        let mut waiting = pin!(waiting);
        poll_fn(|cx| {
            self.drive(cx);
            waiting.as_mut().poll(cx)
        })
        .await
    }

    pub(super) fn keep_copy(&mut self, bound: CopyBound) {
        let is_small = self.is_small();
        if let Some(inner) = &mut self.0 {
            inner.copy = Some(Copy { frames: Vec::new(), bytes: 0, is_small, bound, charge: inner.budget.charge(0) });
        }
    }

    pub(super) fn drop_copy(&mut self) {
        self.0.iter_mut().for_each(|inner| inner.copy = None);
    }

    /// Goes back to where `keep_copy` was called. Returns false if the copy has outgrown its bound.
    pub(super) fn rewind(&mut self) -> bool {
        let Some(inner) = &mut self.0 else { return true };
        let Some(copy) = inner.copy.take() else { return false };
        copy.frames.into_iter().rev().for_each(|frame| inner.returned.push_front(frame));
        true
    }
}

impl Inner {
    fn poll_source(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Frame>, BodyError>> {
        let frame = ready!(self.source.poll_frame(cx)).inspect_err(|error| {
            let is_ours = matches!(error, BodyError::OutOfMemory);
            self.progress.fault.get_or_init(|| if is_ours { UploadFault::OutOfMemory } else { UploadFault::Broken });
        })?;
        if let Some(Frame::Data(data)) = &frame {
            self.progress.bytes.fetch_add(data.len() as u64, Relaxed);
        }
        self.progress.is_finished.store(self.source.is_end(), Relaxed);
        Poll::Ready(Ok(frame))
    }
}

impl Body for RequestBody {
    fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Frame>, BodyError>> {
        let Some(inner) = &mut self.0 else { return Poll::Ready(Ok(None)) };
        let mut next = match inner.returned.pop_front() {
            Some(frame) => Some(frame),
            None => ready!(inner.poll_source(cx))?,
        };
        // One large read would outgrow the copy, though no more than a window of it can go out.
        if let (Some(Frame::Data(data)), Some(Copy { bound: CopyBound::Window, .. })) = (&mut next, &inner.copy)
            && data.len() > USUAL_READ
        {
            inner.returned.push_front(Frame::Data(data.split_off(USUAL_READ)));
        }
        if let Some(frame) = &next {
            inner.copy.take_if(|copy| !copy.add(frame));
        }
        Poll::Ready(Ok(next))
    }

    fn drive(&mut self, cx: &mut Context<'_>) {
        let Some(inner) = &mut self.0 else { return };
        inner.source.drive(cx);
        // The error is the next frame, and the request has to learn of it even while it waits.
        if inner.source.is_given_up() && inner.progress.fault().is_none() {
            let _error = inner.poll_source(cx);
        }
    }

    fn is_given_up(&self) -> bool {
        self.0.as_ref().is_some_and(|inner| inner.source.is_given_up())
    }

    /// By what was read, so that whoever stops at the end has also let the progress show it.
    fn is_end(&self) -> bool {
        self.0.as_ref().is_none_or(|inner| inner.returned.is_empty() && inner.progress.is_finished())
    }

    fn length(&self) -> Option<u64> {
        let Some(inner) = &self.0 else { return Some(0) };
        let returned = inner.returned.iter().map(Frame::data_len);
        inner.source.length()?.checked_add(returned.sum::<usize>() as u64)
    }
}

#[cfg(test)]
mod tests {
    use bytes::Bytes;
    use futures_util::FutureExt;

    use super::*;

    fn take(body: &mut RequestBody, at_least: usize) -> Vec<u8> {
        let mut taken = Vec::new();
        while taken.len() < at_least {
            let Some(Ok(Some(Frame::Data(data)))) = poll_fn(|cx| body.poll_frame(cx)).now_or_never() else { break };
            taken.extend(data);
        }
        taken
    }

    #[test]
    fn a_body_that_came_in_one_large_read_can_be_sent_again() {
        let (sent, budget): (Bytes, _) =
            ((0..1_000_000).map(|index| (index % 251) as u8).collect(), Budget::new(1 << 30));
        for (bound, stalled_bytes, may_rewind) in
            [(CopyBound::Window, 0, true), (CopyBound::Window, 8 << 20, false), (CopyBound::FirstWrite, 8 << 20, true)]
        {
            let (mut body, _stalled) = (RequestBody::new(sent.clone(), budget), budget.lend(stalled_bytes));
            body.keep_copy(bound);
            take(&mut body, 80_000);
            assert_eq!(body.rewind(), may_rewind);
            assert_eq!(body.length() == Some(1_000_000) && take(&mut body, usize::MAX) == sent, may_rewind);
        }
    }
}
