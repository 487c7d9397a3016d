//! Growing the window of uploads that the app keeps reading.
//!
//! A window is what a stream can move in one round trip, and also what it holds when it stalls. h2 has one size for all
//! streams of a connection, so that size is raised while an upload flows, and is shared out among the open streams.

use std::{
    sync::Arc,
    task::{Context, Poll, ready},
};

use crate::{
    budget::Budget,
    message::{Body, BodyError, Frame},
    transport::http2::{MAX_STREAM_WINDOW, Received, STREAM_WINDOW},
};

/// For all of a connection's streams together, unless the usual window gives them more.
const SHARED_BYTES: usize = 2 * MAX_STREAM_WINDOW as usize;

pub struct Window {
    size: u32,
    /// Each upload that flows holds a reference.
    flowing: Arc<()>,
}

impl Window {
    pub fn new() -> Self {
        Self { size: STREAM_WINDOW, flowing: Arc::default() }
    }

    pub fn upload(&self, body: Received) -> Upload {
        Upload { body, passed_on: 0, connection: Arc::downgrade(&self.flowing), flowing: None }
    }

    /// `announce` fails while the client has not acknowledged the last size. That answer brings the next call.
    pub fn adjust(&mut self, streams: usize, budget: &Budget, announce: impl FnOnce(u32) -> Result<(), h2::Error>) {
        // A window can fill at any moment, so it has to be small beside the memory that is left.
        let share = || 1 << (SHARED_BYTES.min(budget.free_of_half() / 4) / streams.max(1)).max(1).ilog2();
        let is_wanted = Arc::strong_count(&self.flowing) > 1 && budget.is_ample();
        let size =
            if is_wanted && share() > STREAM_WINDOW + 1 { share().min(MAX_STREAM_WINDOW) } else { STREAM_WINDOW };
        if size != self.size {
            match announce(size) {
                Ok(()) => self.size = size,
                Err(error) => tracing::debug!("the window stays at {} for now: {error}", self.size),
            }
        }
    }
}

pub struct Upload {
    body: Received,
    passed_on: usize,
    connection: std::sync::Weak<()>,
    flowing: Option<Arc<()>>,
}

impl Body for Upload {
    fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Frame>, BodyError>> {
        // A frame is asked for only when the last is written. Past one window, that shows that the app is reading.
        if self.passed_on > STREAM_WINDOW as usize && self.flowing.is_none() {
            self.flowing = self.connection.upgrade();
        }
        let frame = ready!(self.body.poll_frame(cx))?;
        self.passed_on = self.passed_on.saturating_add(frame.as_ref().map_or(0, Frame::data_len));
        self.flowing.take_if(|_| self.body.is_end());
        Poll::Ready(Ok(frame))
    }

    fn drive(&mut self, cx: &mut Context<'_>) {
        self.body.drive(cx);
    }

    fn is_given_up(&self) -> bool {
        self.body.is_given_up()
    }

    fn is_end(&self) -> bool {
        self.body.is_end()
    }

    fn length(&self) -> Option<u64> {
        self.body.length()
    }
}
