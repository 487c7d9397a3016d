//! The time and the memory that an HTTP/2 connection may take apart from its requests.

use std::{
    task::{Context, Poll, ready},
    time::Duration,
};

use h2::Reason;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{header_blocks::HeaderBlocks, rewind::READ_AHEAD};
use crate::{
    net::{
        budget::{BUDGET, Charge, Priority},
        http2::{CONNECTION_BYTES, MAX_HEADER_LIST_BYTES},
        protocol::HEADER_OVERHEAD,
    },
    proxy::{ProxyError, deadline::Alarm},
};

/// h2 cannot let go of its buffers as hyper can. So while memory is short, a connection may be idle only this long.
const IDLE_WHEN_SHORT: Duration = Duration::from_secs(1);
/// h2 counts 32 bytes for each header towards its limit, and keeps none beyond it.
const MAX_DECODED_BYTES: usize = MAX_HEADER_LIST_BYTES as usize / 32 * HEADER_OVERHEAD;

pub struct Limits<'a> {
    blocks: &'a Mutex<HeaderBlocks>,
    head_timeout: Duration,
    charge: Charge,
    idle_check: Option<Instant>,
    alarm: Alarm,
}

/// Why the connection has to end, and what its GOAWAY says.
pub struct Exceeded(pub ProxyError, pub Reason);

impl<'a> Limits<'a> {
    /// A connection is let in whatever the budget, since it may bring a probe.
    pub fn new(blocks: &'a Mutex<HeaderBlocks>, head_timeout: Duration) -> Self {
        let mut limits =
            Self { blocks, head_timeout, charge: BUDGET.charge(), idle_check: None, alarm: Alarm::default() };
        limits.charge.set(CONNECTION_BYTES);
        limits.note_stream();
        limits
    }

    pub fn note_stream(&mut self) {
        // With no room at all, a crowd of new connections must not stay for a whole second.
        let allowed = if BUDGET.used() > BUDGET.limit() { IDLE_WHEN_SHORT / 10 } else { IDLE_WHEN_SHORT };
        self.idle_check = Some(Instant::now() + allowed);
    }

    pub fn poll_exceeded(&mut self, cx: &mut Context<'_>, has_streams: bool) -> Poll<Exceeded> {
        let unfinished = self.blocks.lock().unfinished();
        let held = unfinished.map_or(0, |head| head.bytes + (head.decoded * HEADER_OVERHEAD).min(MAX_DECODED_BYTES));
        if held <= READ_AHEAD {
            self.charge.set(CONNECTION_BYTES);
        } else if self.charge.try_grow(CONNECTION_BYTES + held, Priority::Low).is_err() {
            return Poll::Ready(Exceeded(ProxyError::OUT_OF_MEMORY, Reason::ENHANCE_YOUR_CALM));
        }
        let head_due = unfinished.map(|head| head.since + self.head_timeout);
        while let Some(due) = head_due.into_iter().chain(self.idle_check).min() {
            ready!(self.alarm.poll_until(cx, due));
            if Some(due) == head_due {
                return Poll::Ready(Exceeded(ProxyError::HEAD_TOO_SLOW, Reason::ENHANCE_YOUR_CALM));
            }
            match (BUDGET.is_ample(), has_streams) {
                (true, _) => self.idle_check = None,
                (false, true) => self.idle_check = Some(Instant::now() + IDLE_WHEN_SHORT),
                (false, false) => return Poll::Ready(Exceeded(ProxyError::OUT_OF_MEMORY, Reason::NO_ERROR)),
            }
        }
        Poll::Pending
    }
}
