//! One request from its head to the end of its response. Dropping it is that end, so accounts close exactly once.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use http::StatusCode;
use tokio::time::Instant;

use super::{
    StallTimeouts, Timeout, Timeouts,
    state::{Progress, RequestState},
};
use crate::{
    budget::{Budget, Charge},
    message::Name,
    net::Peer,
    telemetry::metrics::{Outcome, metrics},
    upstream::{Request, RevisionId, Router},
};

/// What a request takes from its start to its end: its accounts, and its part of a task.
const EXCHANGE_BYTES: usize = 1792;
/// What it takes beside its head until the response begins, mostly for the future that serves it.
const ATTEMPT_BYTES: usize = 1536;
/// What it takes to follow whether a stream still delivers data, with a timer.
const WATCH_BYTES: usize = 320;

/// What a port allows each of its requests.
#[derive(Clone, Copy)]
pub struct RequestLimits {
    pub timeouts: Timeouts,
    pub stall_timeouts: &'static StallTimeouts,
    pub budget: &'static Budget,
}

pub struct ProxyRequest {
    /// Both fields are boxed, because they move through every stage.
    pub request: Box<Request>,
    pub exchange: Box<Exchange>,
}

impl ProxyRequest {
    pub fn begin(
        request: Request,
        peer: &Arc<Peer>,
        RequestLimits { timeouts, stall_timeouts, budget }: RequestLimits,
    ) -> Self {
        let started = Instant::now();
        let state = RequestState::new(timeouts, stall_timeouts, request.body.progress().cloned(), budget, started);
        let request_bytes = ATTEMPT_BYTES + request.head.headers.footprint();
        let record = Record {
            started,
            received: Some(started),
            ready: started,
            admitted: None,
            responded: None,
            buffered: None,
            ended: started,
            app: None,
            revision: None,
            status: None,
            outcome: Outcome::ClientLeft,
            request_bytes: 0,
            response_bytes: 0,
        };
        peer.request_began();
        let exchange = Exchange {
            peer: Arc::clone(peer),
            state,
            record,
            is_traffic: false,
            waits_at: None,
            observers: Vec::new(),
            charge: budget.charge(EXCHANGE_BYTES + request_bytes),
            request_bytes,
        };
        Self { request: Box::new(request), exchange: Box::new(exchange) }
    }

    /// The first value of a header that the client sent.
    pub fn header(&self, name: Name) -> Option<&[u8]> {
        self.request.head.headers.get(name)
    }
}

/// What became of a request.
pub struct Record {
    pub started: Instant,
    /// When its body had been buffered; `started` if it was not, and `None` if that never ended.
    pub received: Option<Instant>,
    /// When it stopped waiting for readiness; `received` if it never did.
    pub ready: Instant,
    /// When it got its slot.
    pub admitted: Option<Instant>,
    /// When the app's response head came.
    pub responded: Option<Instant>,
    /// When the app was done, if its response then went on from a buffer.
    pub buffered: Option<Instant>,
    pub ended: Instant,
    /// Where it was sent.
    pub app: Option<SocketAddr>,
    pub revision: Option<RevisionId>,
    pub status: Option<StatusCode>,
    pub outcome: Outcome,
    pub request_bytes: u64,
    pub response_bytes: u64,
}

impl Record {
    pub fn duration(&self) -> Duration {
        self.ended - self.started
    }

    /// For readiness and for a slot.
    pub fn waited(&self) -> Duration {
        self.admitted.unwrap_or(self.ended) - self.received.unwrap_or(self.ended)
    }

    /// With nginx's 499 for a client that left before any response.
    pub fn status_code(&self) -> u16 {
        let left_first = self.outcome == Outcome::ClientLeft && self.responded.is_none();
        self.status.filter(|_| !left_first).map_or(499, |status| status.as_u16())
    }
}

pub trait Observer: Send {
    fn finished(self: Box<Self>, record: &Record);
}

pub struct Exchange {
    peer: Arc<Peer>,
    pub(super) state: Arc<RequestState>,
    pub(super) record: Record,
    /// As against a probe or a scrape.
    is_traffic: bool,
    pub(super) waits_at: Option<&'static Router>,
    observers: Vec<Box<dyn Observer>>,
    charge: Charge,
    /// The part of the charge that ends when the response begins.
    request_bytes: usize,
}

impl Exchange {
    pub fn peer(&self) -> &Peer {
        &self.peer
    }

    pub fn shared_peer(&self) -> Arc<Peer> {
        Arc::clone(&self.peer)
    }

    pub fn shared_state(&self) -> Arc<RequestState> {
        Arc::clone(&self.state)
    }

    pub(super) fn budget(&self) -> &'static Budget {
        self.charge.budget()
    }

    /// Counts memory that is held until the exchange ends.
    pub fn charge_for(&mut self, bytes: usize) {
        self.charge.set(self.charge.bytes() + bytes);
    }

    /// Counts the head as it is after its edits, and says whether the budget has a place for the request.
    pub(super) fn fits(&mut self, request: &Request) -> bool {
        let before = std::mem::replace(&mut self.request_bytes, ATTEMPT_BYTES + request.head.headers.footprint());
        self.charge.set(self.charge.bytes() - before + self.request_bytes);
        self.charge.budget().may_hold(self.charge.bytes())
    }

    pub fn started(&self) -> Instant {
        self.record.started
    }

    pub(super) fn count_as_traffic(&mut self) {
        self.is_traffic = true;
        self.state.advance(Progress::Receiving);
    }

    pub fn observe(&mut self, observer: impl Observer + 'static) {
        self.observers.push(Box::new(observer));
    }

    /// The request's head is no longer held from here on. `is_watched` is for a stream that has a `StreamWatch`.
    pub(super) fn begin_response(&mut self, status: StatusCode, is_watched: bool) {
        self.record.status = Some(status);
        self.state.advance(Progress::Responding);
        self.state.activity();
        let watch_bytes = if is_watched { WATCH_BYTES } else { 0 };
        self.charge.set(self.charge.bytes() - self.request_bytes + watch_bytes);
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        let Self { peer, state, record, .. } = self;
        state.advance(Progress::Finished);
        peer.request_ended();
        record.ended = Instant::now();
        record.request_bytes = state.uploaded_bytes();
        if record.admitted.is_none() && self.waits_at.is_some_and(|router| !router.is_serving()) {
            record.ready = record.ended;
        }
        match state.timed_out() {
            None => {}
            Some(Timeout::Stall) => {
                record.outcome = Outcome::ClientStalled;
                tracing::warn!("a request was cut after {:.1?}, since its client has stalled", record.duration());
            }
            Some(timeout) => {
                record.outcome = Outcome::Timeout;
                tracing::warn!("a request ran into {timeout} after {:.1?}", record.duration());
            }
        }
        if self.is_traffic {
            count(record, self.waits_at.is_some());
        }
        for observer in self.observers.drain(..) {
            observer.finished(record);
        }
    }
}

/// Refusals are quick and come in floods, so they would hide the latency of the requests that are served.
fn count(record: &Record, has_queued: bool) {
    use Outcome::{BadRequest, NotReady, Overloaded, QueueFull};
    let metrics = metrics();
    metrics.outcome(record.outcome);
    if let Some(status) = record.status {
        metrics.response(status);
    }
    if has_queued || record.admitted.is_some() {
        metrics.waited(record.waited());
    }
    if record.responded.is_some() || !matches!(record.outcome, QueueFull | NotReady | Overloaded | BadRequest) {
        metrics.took(record.duration());
    }
}
