//! What carries one request at a time: an HTTP/1 connection or an HTTP/2 stream.
//!
//! Timeouts are enforced by the task that drives the lane, not by the response body. hyper does not poll a body
//! while the client is not reading, and that is just when a timeout has to fire.

use std::{
    net::SocketAddr,
    sync::Arc,
    task::{Context, Poll},
};

use parking_lot::Mutex;
use tokio::time::Instant;

use super::timeouts::{Alarm, Clocks, Timeout, Timeouts};
use crate::{net::Socket, upstream::Progress};

/// The client's connection.
pub struct Peer {
    pub address: SocketAddr,
    /// The address as `X-Forwarded-For` has it, formatted once for all of the connection's requests.
    pub ip_text: http::HeaderValue,
    pub listener: SocketAddr,
    pub is_tls: bool,
    /// Accepted over the connection limit, only so that probes get their answer.
    pub is_surplus: bool,
    pub(super) socket: Socket,
}

pub struct Lane {
    pub peer: Arc<Peer>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    request: Option<Running>,
    upload: Option<Arc<Progress>>,
    finished: u64,
}

struct Running {
    clocks: Clocks,
    responding: bool,
    expired: Option<Timeout>,
}

/// What the driver of a lane has to do about time.
pub enum Watch {
    Idle,
    InTime,
    /// Poll the request again: it will answer 504.
    Expired,
    /// The response is under way, so the only honest signal left is to abort it.
    Abort,
}

impl Lane {
    pub fn new(peer: Arc<Peer>) -> Arc<Self> {
        Arc::new(Self { peer, state: Mutex::default() })
    }

    pub fn begin(&self, timeouts: Timeouts, upload: Option<Arc<Progress>>, now: Instant) {
        let mut state = self.state.lock();
        state.request = Some(Running { clocks: Clocks::start(timeouts, now), responding: false, expired: None });
        state.upload = upload;
    }

    /// The final head is on its way to the client.
    pub fn respond(&self) {
        if let Some(request) = &mut self.state.lock().request {
            request.responding = true;
            request.clocks.activity(Instant::now);
        }
    }

    pub fn activity(&self) {
        if let Some(request) = &mut self.state.lock().request {
            request.clocks.activity(Instant::now);
        }
    }

    /// Returns the timeout that ended the request, if one did.
    pub fn finish(&self) -> Option<Timeout> {
        let mut state = self.state.lock();
        state.finished += 1;
        state.request.take()?.expired
    }

    pub fn expired(&self) -> Option<Timeout> {
        self.state.lock().request.as_ref()?.expired
    }

    pub fn clocks(&self) -> Option<Clocks> {
        Some(self.state.lock().request.as_ref()?.clocks)
    }

    /// The number of requests so far, unless one is still under way in either direction.
    pub fn at_rest(&self) -> Option<u64> {
        let state = self.state.lock();
        (state.request.is_none() && state.upload.as_ref().is_none_or(|upload| upload.is_complete()))
            .then_some(state.finished)
    }

    pub fn finished(&self) -> u64 {
        self.state.lock().finished
    }

    pub fn watch(&self, cx: &mut Context<'_>, alarm: &mut Alarm) -> Watch {
        let mut state = self.state.lock();
        let Some(request) = &mut state.request else { return Watch::Idle };
        match request.clocks.next() {
            Some((deadline, timeout))
                if request.expired.is_none() && alarm.poll_until(cx, deadline) == Poll::Ready(()) =>
            {
                request.expired = Some(timeout);
                if request.responding { Watch::Abort } else { Watch::Expired }
            }
            _ => Watch::InTime,
        }
    }
}
