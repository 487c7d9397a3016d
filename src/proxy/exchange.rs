//! One request from its head to the end of its response. Dropping it is that end, so accounts close exactly once.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use bytes::Bytes;
use http::{HeaderName, HeaderValue, Request, Response, StatusCode};
use tokio::{sync::mpsc, time::Instant};

use super::{
    ProxyError, ProxyResponse, Timeouts,
    body::{Content, ResponseBody},
    server::Peer,
    state::{Progress, RequestState},
};
use crate::{
    net::body::{Body, Direction, Source},
    telemetry::metrics::{Outcome, metrics},
    upstream::{RequestBody, RevisionId, Router},
};

pub struct ProxyRequest {
    pub request: Request<RequestBody>,
    /// Boxed, because it moves on into the response.
    pub exchange: Box<Exchange>,
}

impl ProxyRequest {
    pub(super) fn begin(request: Request<Source>, peer: &Arc<Peer>, timeouts: Timeouts) -> Self {
        let started = Instant::now();
        let state = RequestState::new(timeouts, started);
        let request = request.map(|source| RequestBody::new(source, &state.buffers));
        let record = Record {
            started,
            ready: started,
            admitted: None,
            responded: None,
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
        };
        Self { request, exchange: Box::new(exchange) }
    }

    /// The first value of a header that the client sent.
    pub fn header(&self, name: &HeaderName) -> Option<&[u8]> {
        self.request.headers().get(name).map(HeaderValue::as_bytes)
    }

    /// Answers without the app.
    pub fn answer(self, response: Response<Bytes>) -> ProxyResponse {
        self.exchange.answer(response)
    }
}

/// What became of a request.
pub struct Record {
    pub started: Instant,
    /// When it stopped waiting for readiness; `started` if it never did.
    pub ready: Instant,
    /// When it got its slot.
    pub admitted: Option<Instant>,
    /// When the app's response head came.
    pub responded: Option<Instant>,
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
}

impl Exchange {
    pub fn peer(&self) -> &Peer {
        &self.peer
    }

    pub fn shared_peer(&self) -> Arc<Peer> {
        Arc::clone(&self.peer)
    }

    pub fn started(&self) -> Instant {
        self.record.started
    }

    pub(super) fn count_as_traffic(&mut self) {
        if !std::mem::replace(&mut self.is_traffic, true) {
            self.state.expect_outcome();
        }
    }

    pub fn observe(&mut self, observer: impl Observer + 'static) {
        self.observers.push(Box::new(observer));
    }

    pub fn answer(mut self: Box<Self>, response: Response<Bytes>) -> ProxyResponse {
        self.record.outcome = Outcome::Proxied;
        self.respond_itself(response.map(Source::Whole))
    }

    /// Answers with pieces that come from a channel.
    pub fn stream(self: Box<Self>, response: Response<mpsc::Receiver<Bytes>>) -> ProxyResponse {
        self.respond_itself(response.map(Source::Channel))
    }

    pub fn refuse(self: Box<Self>, error: ProxyError) -> ProxyResponse {
        self.fail(&error, error.response())
    }

    pub(super) fn fail(mut self: Box<Self>, error: &ProxyError, response: Response<Bytes>) -> ProxyResponse {
        tracing::debug!("{}: answering {}: {}", self.peer.address, response.status().as_u16(), error.text());
        self.count_as_traffic();
        self.record.outcome = error.outcome();
        self.respond_itself(response.map(Source::Whole))
    }

    fn respond_itself(self: Box<Self>, response: Response<Source>) -> ProxyResponse {
        let buffers = Arc::clone(&self.state.buffers);
        self.respond(response.map(|source| Content::Own(Body::new(source, buffers, Direction::Response))))
    }

    pub(super) fn respond(mut self: Box<Self>, response: Response<Content>) -> ProxyResponse {
        self.record.status = Some(response.status());
        self.state.advance(Progress::Responding);
        self.state.activity();
        response.map(|content| ResponseBody::new(content, self))
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        let Self { peer, state, record, .. } = self;
        state.advance(Progress::Finished);
        peer.request_ended();
        record.ended = Instant::now();
        record.request_bytes += state.buffers.request.bytes();
        record.response_bytes += state.buffers.response.bytes();
        if record.admitted.is_none() && self.waits_at.is_some_and(|router| !router.is_serving()) {
            record.ready = record.ended;
        }
        if let Some(timeout) = state.timed_out() {
            record.outcome = Outcome::Timeout;
            tracing::warn!("a request ran into {timeout} after {:.1?}", record.duration());
        }
        if self.is_traffic {
            let waited = record.admitted.unwrap_or(record.ended) - record.started;
            state.count_outcome(record.outcome);
            metrics().request(record.status, waited, record.duration());
        }
        for observer in self.observers.drain(..) {
            observer.finished(record);
        }
    }
}
