//! A request on its way to the app. Its body can be sent again: whole if it was buffered, or else from a bounded copy.

use std::{
    collections::VecDeque,
    future::poll_fn,
    pin::pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use tracing::warn;

use super::upload::{ClientBody, UploadFault, UploadProgress};
use crate::{
    budget::{Budget, Charge, USUAL_READ},
    message::{Body, BodyError, Frame, RequestHead},
    spool::Spool,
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

/// The frames come from `returned`, then from `spool`, and then from `upload`.
struct Inner {
    upload: ClientBody,
    /// Whether the client stated it. Trailers then do not make the length unknown.
    has_length: bool,
    budget: &'static Budget,
    spool: Option<Spool>,
    /// Whether all of the body was in the spool before any was sent.
    is_complete: bool,
    /// Whether a complete body stays whole even after it has gone out.
    is_kept: bool,
    /// What `rewind` has put back.
    returned: VecDeque<Frame>,
    copy: Option<Copy>,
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
    /// The copy is dropped at the first write, and until then holds only what waits for that.
    FirstWrite,
    /// The copy is kept until the response comes, so for a large body only while memory is ample.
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
            let has_length = source.length().is_some();
            Box::new(Inner {
                upload: ClientBody::new(source),
                has_length,
                budget,
                spool: None,
                is_complete: false,
                is_kept: false,
                returned: VecDeque::default(),
                copy: None,
            })
        }))
    }

    pub fn is_absent(&self) -> bool {
        self.0.is_none()
    }

    /// Whether it is absent, or was buffered whole.
    pub fn is_complete(&self) -> bool {
        self.0.as_ref().is_none_or(|inner| inner.is_complete)
    }

    /// For a request that may be sent again even if the app has seen it.
    pub fn keep_if_complete(&mut self) {
        if let Some(inner) = &mut self.0 {
            inner.is_kept = inner.is_complete;
        }
    }

    /// Whether all of it is known to fit in one stream's window.
    pub fn is_small(&self) -> bool {
        self.length().is_some_and(|size| size <= u64::from(STREAM_WINDOW) + 1)
    }

    pub fn progress(&self) -> Option<&Arc<UploadProgress>> {
        self.0.as_ref().map(|inner| &inner.upload.progress)
    }

    pub fn limit_to(&mut self, max_bytes: u64) {
        if let Some(inner) = &mut self.0 {
            inner.upload.max_bytes = Some(max_bytes);
        }
    }

    pub fn buffer_in(&mut self, spool: Spool) {
        if let Some(inner) = &mut self.0 {
            inner.spool = Some(spool);
        }
    }

    /// After `buffer_in`: ready when the body is complete, or when there is no room for more of it.
    pub fn poll_buffered(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), UploadFault>> {
        let Some(Inner { upload, spool: Some(spool), is_complete, .. }) = self.0.as_deref_mut() else {
            return Poll::Ready(Ok(()));
        };
        if let Err(error) = ready!(spool.poll_fill(cx, upload)) {
            tracing::debug!("a request body broke off while it was being buffered: {error}");
        }
        *is_complete = upload.is_end();
        upload.progress.note_passed_on(*is_complete && spool.is_empty());
        Poll::Ready(upload.progress.fault().map_or(Ok(()), Err))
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
        let Some(inner) = &mut self.0 else { return };
        match inner.complete() {
            Some(spool) => spool.mark(),
            None => {
                inner.copy =
                    Some(Copy { frames: Vec::new(), bytes: 0, is_small, bound, charge: inner.budget.charge(0) })
            }
        }
    }

    pub(super) fn drop_copy(&mut self) {
        let Some(inner) = self.0.as_mut().filter(|inner| !inner.is_kept) else { return };
        match inner.complete() {
            Some(spool) => spool.unmark(),
            None => inner.copy = None,
        }
    }

    /// Goes back to where `keep_copy` was called. Returns false if the copy has outgrown its bound.
    pub fn rewind(&mut self) -> bool {
        let Some(inner) = &mut self.0 else { return true };
        inner.upload.progress.note_passed_on(false);
        if let Some(spool) = inner.complete() {
            return spool.rewind();
        }
        let Some(copy) = inner.copy.take() else { return false };
        for frame in copy.frames.into_iter().rev() {
            inner.returned.push_front(frame);
        }
        true
    }
}

impl Inner {
    fn complete(&mut self) -> Option<&mut Spool> {
        self.spool.as_mut().filter(|_| self.is_complete)
    }

    fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Frame>, BodyError>> {
        if self.upload.is_given_up() {
            return self.upload.poll_frame(cx);
        }
        if let Some(frame) = self.returned.pop_front() {
            return Poll::Ready(Ok(Some(frame)));
        }
        if let Some(spool) = &mut self.spool {
            let buffered = ready!(spool.poll_frame(cx)).map_err(|error| {
                warn!("cannot read a buffered request body back: {error}");
                self.upload.progress.note_fault(UploadFault::Unreadable);
                BodyError::broken(error)
            })?;
            if buffered.is_some() || self.is_complete {
                return Poll::Ready(Ok(buffered));
            }
            self.spool = None;
        }
        self.upload.poll_frame(cx)
    }

    fn is_end(&self) -> bool {
        self.returned.is_empty() && self.spool.as_ref().is_none_or(Spool::is_empty) && self.upload.is_end()
    }
}

impl Body for RequestBody {
    fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Frame>, BodyError>> {
        let Some(inner) = &mut self.0 else { return Poll::Ready(Ok(None)) };
        let mut next = ready!(inner.poll_next(cx))?;
        // One large read would outgrow the copy, though no more than a window of it can go out.
        if let (Some(Frame::Data(data)), Some(Copy { bound: CopyBound::Window, .. })) = (&mut next, &inner.copy)
            && data.len() > USUAL_READ
        {
            inner.returned.push_front(Frame::Data(data.split_off(USUAL_READ)));
        }
        if let Some(frame) = &next {
            inner.copy.take_if(|copy| !copy.add(frame));
        }
        inner.upload.progress.note_passed_on(inner.is_end());
        Poll::Ready(Ok(next))
    }

    fn drive(&mut self, cx: &mut Context<'_>) {
        if let Some(inner) = &mut self.0 {
            inner.upload.drive(cx);
        }
    }

    fn is_given_up(&self) -> bool {
        self.0.as_ref().is_some_and(|inner| inner.upload.is_given_up())
    }

    fn is_end(&self) -> bool {
        self.0.as_ref().is_none_or(|inner| inner.is_end())
    }

    fn length(&self) -> Option<u64> {
        let Some(inner) = &self.0 else { return Some(0) };
        let unread = match &inner.spool {
            // HTTP/1 can carry trailers only behind chunks.
            Some(spool) if inner.is_complete => (inner.has_length || !spool.has_trailers()).then_some(0),
            _ => inner.upload.length(),
        };
        let returned = inner.returned.iter().map(Frame::data_len).sum::<usize>() as u64;
        unread?.checked_add(returned + inner.spool.as_ref().map_or(0, Spool::len))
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
