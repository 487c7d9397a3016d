//! The time and the memory that an HTTP/2 connection may take apart from its requests.

use std::{
    task::{Context, Poll, ready},
    time::Duration,
};

use futures_util::{FutureExt, future::BoxFuture};
use h2::Reason;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{cork::CORK_BYTES, frames::Frames};
use crate::{
    budget::{Budget, Charge, USUAL_READ},
    proxy::{Alarm, ProxyError},
    transport::http2::{self, MAX_HEADER_LIST_BYTES},
};

/// What a decoded header takes beside its text. One byte on the wire can be a whole header.
const HEADER_OVERHEAD: usize = 128;
const CONNECTION_BYTES: usize = http2::CONNECTION_BYTES + CORK_BYTES;
/// h2 cannot let go of its buffers, so while memory is short, a connection may be idle only this long.
const IDLE_WHEN_SHORT: Duration = Duration::from_secs(1);
/// h2 counts 32 bytes for each header towards its limit, and keeps none beyond it.
const MAX_DECODED_BYTES: usize = MAX_HEADER_LIST_BYTES as usize / 32 * HEADER_OVERHEAD;

pub struct Limits<'a> {
    frames: &'a Mutex<Frames>,
    head_timeout: Duration,
    charge: Charge,
    idle_check: IdleCheck,
    alarm: Alarm,
}

/// When to look whether the connection has to give way.
enum IdleCheck {
    At(Instant),
    OnShortage(BoxFuture<'static, ()>),
}

/// Why the connection has to end, and what its GOAWAY says.
pub struct Exceeded(pub ProxyError, pub Reason);

impl<'a> Limits<'a> {
    /// A connection is let in whatever the budget, since it may bring a probe.
    pub fn new(frames: &'a Mutex<Frames>, head_timeout: Duration, budget: &'static Budget) -> Self {
        let charge = budget.charge(CONNECTION_BYTES);
        Self { frames, head_timeout, charge, idle_check: IdleCheck::soon(budget), alarm: Alarm::default() }
    }

    /// A stream has begun or ended.
    pub fn note_stream(&mut self) {
        self.idle_check = IdleCheck::soon(self.charge.budget());
    }

    pub fn poll_exceeded(&mut self, cx: &mut Context<'_>, has_streams: bool) -> Poll<Exceeded> {
        let unfinished = self.frames.lock().unfinished();
        let held = unfinished.map_or(0, |head| head.bytes + (head.decoded * HEADER_OVERHEAD).min(MAX_DECODED_BYTES));
        let budget = self.charge.budget();
        self.charge.set(CONNECTION_BYTES + held);
        if held > USUAL_READ && !budget.has_room() {
            return Poll::Ready(Exceeded(ProxyError::OUT_OF_MEMORY, Reason::ENHANCE_YOUR_CALM));
        }
        let head_due = unfinished.map(|head| head.since + self.head_timeout);
        loop {
            if let IdleCheck::OnShortage(shortage) = &mut self.idle_check
                && shortage.poll_unpin(cx).is_ready()
            {
                self.idle_check = IdleCheck::At(Instant::now());
            }
            let idle_due = if let IdleCheck::At(at) = self.idle_check { Some(at) } else { None };
            let Some(due) = head_due.into_iter().chain(idle_due).min() else { return Poll::Pending };
            ready!(self.alarm.poll_until(cx, due));
            if Some(due) == head_due {
                return Poll::Ready(Exceeded(ProxyError::HEAD_TOO_SLOW, Reason::ENHANCE_YOUR_CALM));
            }
            self.idle_check = match (budget.has_room(), has_streams) {
                (true, _) => IdleCheck::OnShortage(budget.shortage().boxed()),
                (false, true) => IdleCheck::At(Instant::now() + IDLE_WHEN_SHORT),
                (false, false) => return Poll::Ready(Exceeded(ProxyError::OUT_OF_MEMORY, Reason::NO_ERROR)),
            };
        }
    }
}

impl IdleCheck {
    fn soon(budget: &Budget) -> Self {
        // With no room at all, a crowd of new connections must not stay for a whole second.
        let allowed = if budget.is_full() { IDLE_WHEN_SHORT / 10 } else { IDLE_WHEN_SHORT };
        Self::At(Instant::now() + allowed)
    }
}
