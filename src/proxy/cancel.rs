//! Cancelling a request at an app that may not notice.
//!
//! Many apps work on after their connection has closed. If the slot were free at once, each client that leaves would let
//! one more request past the concurrency limit. An HTTP/2 stream needs none of this: once reset, it can show nothing.

use std::{future::poll_fn, io, sync::Arc};

use http::Method;
use tokio::time::timeout;
use tracing::debug;

use super::{RequestState, deadline::Timeout};
use crate::{
    budget::Budget,
    http1::ResponseParser,
    net::{Buffered, Socket},
    upstream::{Lease, Slot},
};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum OnDisconnect {
    /// Tell the app, and free the slot when it has answered or closed
    #[default]
    Cancel,
    /// Do not tell the app, and keep the slot until it is done
    Finish,
}

/// On drop it tells the app that the request is cancelled, and keeps the slot until the app has answered or closed.
pub struct CancelGuard<'a> {
    /// `None` where closing the connection is all there is to do.
    socket: Option<Socket>,
    written_before: u64,
    slot: &'a Slot,
    state: &'a Arc<RequestState>,
}

impl<'a> CancelGuard<'a> {
    /// For a request that is about to be sent.
    pub fn new(lease: &Lease, slot: &'a Slot, state: &'a Arc<RequestState>) -> Self {
        let socket = lease.exclusive_socket().filter(|_| slot.is_limited()).cloned();
        Self { written_before: socket.as_ref().map_or(0, Socket::bytes_written), socket, slot, state }
    }

    /// For a response that has begun.
    pub fn cancel_now(lease: &Lease, slot: &'a Slot, state: &'a Arc<RequestState>) {
        let mut guard = Self::new(lease, slot, state);
        // The request has been written already.
        guard.written_before = 0;
        drop(guard);
    }

    pub fn disarm(mut self) {
        self.socket = None;
    }
}

impl Drop for CancelGuard<'_> {
    fn drop(&mut self) {
        let Some(socket) = self.socket.take().filter(|socket| socket.bytes_written() > self.written_before) else {
            return;
        };
        // The request timeouts are how an operator takes a slot back from an app that hangs.
        if self.state.timed_out().is_some_and(|timeout| timeout != Timeout::Stall) {
            return;
        }
        let slot = self.slot.prolong();
        let state = Arc::clone(self.state);
        tokio::spawn(async move {
            let limit = state.stall_timeouts.usual.unwrap_or(std::time::Duration::MAX);
            match timeout(limit, state.within_deadlines(answered(socket, state.budget))).await {
                Ok(Ok(Ok(()))) => {}
                Ok(Ok(Err(error))) => debug!("the connection of a cancelled request has failed: {error}"),
                Ok(Err(_)) | Err(_) => debug!("freeing the slot of a cancelled request that the app has not answered"),
            }
            drop(slot);
        });
    }
}

/// Any bytes count but those of a 1xx response. The rest is not read, since some apps stop only when a write fails.
async fn answered(socket: Socket, budget: &'static Budget) -> io::Result<()> {
    socket.close_sending_side()?;
    let mut io = Buffered::new(socket, budget);
    let is_interim = |input: &mut &[u8]| {
        let parsed = ResponseParser::default().read(input, &Method::GET);
        matches!(parsed, Ok(Some(response)) if response.head.is_interim())
    };
    while poll_fn(|cx| io.poll_take(cx, is_interim)).await? == Some(true) {}
    Ok(())
}
