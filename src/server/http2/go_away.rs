//! Ending an HTTP/2 connection without losing a request.
//!
//! h2 sends a first GOAWAY with a PING, and at the answer a second GOAWAY that names the last stream. But gRPC's and
//! Go's clients answer the PING ahead of requests that they have already queued. h2 would ignore those, and at a
//! WINDOW_UPDATE for one of them fail the whole connection. So h2 is kept from seeing the answer, and the second GOAWAY
//! waits until no stream is open.

use std::{
    task::{Context, Poll},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::Instant;

use super::frames::Frames;
use crate::proxy::Alarm;

/// How long a client that has read the first GOAWAY may take to send what it had queued. Most close sooner by themselves.
const GRACE: Duration = Duration::from_secs(1);

/// A connection's state from its first GOAWAY on.
pub struct GoAway<'a> {
    frames: &'a Mutex<Frames>,
    grace_ends: Option<Instant>,
    alarm: Alarm,
}

impl<'a> GoAway<'a> {
    pub fn begin(frames: &'a Mutex<Frames>) -> Self {
        // No PING was sent before, so an earlier answer is a stray one.
        frames.lock().take_pong();
        Self { frames, grace_ends: None, alarm: Alarm::default() }
    }

    /// Ready once the client has no excuse left for a new stream.
    pub fn poll_grace(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if self.grace_ends.is_none() {
            self.grace_ends = self.frames.lock().take_pong().map(|answered| answered + GRACE);
        }
        // The answer comes in a read of this same task, so waiting for it needs no waker.
        self.grace_ends.map_or(Poll::Pending, |end| self.alarm.poll_until(cx, end))
    }
}
