//! What carries one request at a time: an HTTP/1 connection or an HTTP/2 stream.
//!
//! Timeouts are enforced by the task that drives the lane, not by the response body. hyper does not poll a body
//! while the client is not reading, and that is just when a timeout has to fire.

use std::{
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    task::{Context, Poll},
};

use parking_lot::Mutex;
use tokio::time::Instant;

use super::deadline::{Alarm, Clocks, Timeout, Timeouts};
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
    timeouts: Timeouts,
    state: Mutex<State>,
    // These two are read on every poll, and so are kept outside the lock.
    finished: AtomicU64,
    has_expired: AtomicBool,
}

#[derive(Default)]
struct State {
    request: Option<Running>,
    upload: Option<Arc<Progress>>,
}

impl State {
    fn is_uploading(&self) -> bool {
        self.upload.as_ref().is_some_and(|upload| !upload.is_complete())
    }
}

struct Running {
    clocks: Clocks,
    responding: bool,
    expired: Option<Timeout>,
}

/// What the driver of a lane has to do about time.
pub enum Watch {
    /// No request is under way in either direction.
    AtRest,
    /// The response has ended, but not the request's body.
    Uploading,
    InTime,
    /// Poll the request again: it will answer 504.
    Expired,
    /// The response is under way, so the only honest signal left is to abort it.
    Abort,
}

impl Lane {
    pub fn new(peer: Arc<Peer>, timeouts: Timeouts) -> Arc<Self> {
        Arc::new(Self {
            peer,
            timeouts,
            state: Mutex::default(),
            finished: AtomicU64::new(0),
            has_expired: AtomicBool::new(false),
        })
    }

    pub fn begin(&self, upload: Option<Arc<Progress>>, now: Instant) {
        let mut state = self.state.lock();
        state.request = Some(Running { clocks: Clocks::start(self.timeouts, now), responding: false, expired: None });
        state.upload = upload;
    }

    /// The final head is on its way to the client.
    pub fn respond(&self) {
        if let Some(request) = &mut self.state.lock().request {
            request.responding = true;
            request.clocks.activity(Instant::now);
        }
    }

    pub fn minds_activity(&self) -> bool {
        self.timeouts.response_start.is_some() || self.timeouts.idle.is_some()
    }

    pub fn activity(&self) {
        if self.minds_activity()
            && let Some(request) = &mut self.state.lock().request
        {
            request.clocks.activity(Instant::now);
        }
    }

    /// Returns the timeout that ended the request, if one did.
    pub fn finish(&self) -> Option<Timeout> {
        let mut state = self.state.lock();
        self.finished.store(self.finished() + 1, Relaxed);
        self.has_expired.store(false, Relaxed);
        state.request.take()?.expired
    }

    pub fn expired(&self) -> Option<Timeout> {
        self.has_expired.load(Relaxed).then(|| self.state.lock().request.as_ref()?.expired)?
    }

    pub fn clocks(&self) -> Option<Clocks> {
        Some(self.state.lock().request.as_ref()?.clocks)
    }

    pub fn is_uploading(&self) -> bool {
        self.state.lock().is_uploading()
    }

    /// The number of requests that have ended.
    pub fn finished(&self) -> u64 {
        self.finished.load(Relaxed)
    }

    pub fn watch(&self, cx: &mut Context<'_>, alarm: &mut Alarm) -> Watch {
        let mut state = self.state.lock();
        let Some(request) = &mut state.request else {
            return if state.is_uploading() { Watch::Uploading } else { Watch::AtRest };
        };
        match request.clocks.next() {
            Some((deadline, timeout))
                if request.expired.is_none() && alarm.poll_until(cx, deadline) == Poll::Ready(()) =>
            {
                request.expired = Some(timeout);
                self.has_expired.store(true, Relaxed);
                if request.responding { Watch::Abort } else { Watch::Expired }
            }
            _ => Watch::InTime,
        }
    }
}
