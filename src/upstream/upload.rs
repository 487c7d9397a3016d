//! A request's body as it comes from the client: its size limit, and how far it has come.

use std::{
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    task::{Context, Poll, ready},
};

use anyhow::anyhow;

use crate::message::{Body, BodyError, Frame};

/// What the rest of a request can see of its body, which another task may be reading.
#[derive(Default)]
pub struct UploadProgress {
    bytes: AtomicU64,
    is_awaited: AtomicBool,
    is_finished: AtomicBool,
    is_passed_on: AtomicBool,
    fault: OnceLock<UploadFault>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum UploadFault {
    /// The client cut it or framed it wrongly.
    Broken,
    TooLarge,
    OutOfMemory,
    /// The body's temporary file cannot be read.
    Unreadable,
}

impl UploadProgress {
    pub fn bytes(&self) -> u64 {
        self.bytes.load(Relaxed)
    }

    /// Whether more of it is wanted now, so that it is the client who keeps the request waiting.
    pub fn is_awaited(&self) -> bool {
        self.is_awaited.load(Relaxed)
    }

    /// Whether it has been read to its end.
    pub fn is_finished(&self) -> bool {
        self.is_finished.load(Relaxed)
    }

    /// Whether its end has been handed to a connection to the app.
    pub fn is_passed_on(&self) -> bool {
        self.is_passed_on.load(Relaxed)
    }

    pub(super) fn note_passed_on(&self, is_passed_on: bool) {
        self.is_passed_on.store(is_passed_on, Relaxed);
    }

    pub fn fault(&self) -> Option<UploadFault> {
        self.fault.get().copied()
    }

    /// Only the first one counts.
    pub(super) fn note_fault(&self, fault: UploadFault) {
        self.fault.get_or_init(|| fault);
    }
}

pub(super) struct ClientBody {
    source: Box<dyn Body>,
    pub progress: Arc<UploadProgress>,
    pub max_bytes: Option<u64>,
}

impl ClientBody {
    pub fn new(source: impl Body + 'static) -> Self {
        Self { source: Box::new(source), progress: Arc::default(), max_bytes: None }
    }
}

impl Body for ClientBody {
    fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Frame>, BodyError>> {
        let polled = self.source.poll_frame(cx);
        let progress = &self.progress;
        progress.is_awaited.store(polled.is_pending(), Relaxed);
        let frame = ready!(polled).inspect_err(|error| {
            let is_ours = matches!(error, BodyError::OutOfMemory);
            progress.note_fault(if is_ours { UploadFault::OutOfMemory } else { UploadFault::Broken });
        })?;
        let bytes = progress.bytes() + frame.as_ref().map_or(0, Frame::data_len) as u64;
        progress.bytes.store(bytes, Relaxed);
        if self.max_bytes.is_some_and(|max| bytes > max) {
            progress.note_fault(UploadFault::TooLarge);
            return Poll::Ready(Err(BodyError::broken(anyhow!("it is larger than --max-body"))));
        }
        progress.is_finished.store(self.source.is_end(), Relaxed);
        Poll::Ready(Ok(frame))
    }

    fn drive(&mut self, cx: &mut Context<'_>) {
        self.progress.is_awaited.store(false, Relaxed);
        self.source.drive(cx);
        // The error is the next frame, and the request has to learn of it even while it waits.
        if self.source.is_given_up() && self.progress.fault().is_none() {
            let _error = self.poll_frame(cx);
        }
    }

    fn is_given_up(&self) -> bool {
        self.source.is_given_up()
    }

    /// By what was read, so that whoever stops at the end has also let the progress show it.
    fn is_end(&self) -> bool {
        self.progress.is_finished()
    }

    fn length(&self) -> Option<u64> {
        self.source.length()
    }
}
