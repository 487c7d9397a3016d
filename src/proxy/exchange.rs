//! One request from its head to the end of its response. Dropping it is that end, so accounts close exactly once.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use bytes::Bytes;
use http::{HeaderName, HeaderValue, Request, Response, StatusCode};
use hyper::body::Incoming;
use tokio::time::Instant;

use super::{
    ProxyError, ProxyResponse,
    body::Content,
    lane::{Lane, Peer},
    names::Names,
};
use crate::{
    telemetry::metrics::{Outcome, metrics},
    upstream::{Progress, RequestBody, Router},
};

/// It is handed from stage to stage, so its large parts are boxed.
pub struct ProxyRequest {
    pub request: Box<Request<RequestBody>>,
    pub exchange: Box<Exchange>,
    pub(super) names: Names,
}

impl ProxyRequest {
    pub(super) fn begin(request: Request<Incoming>, lane: &Arc<Lane>) -> Self {
        let request = Box::new(request.map(RequestBody::new));
        let (started, upload) = (Instant::now(), request.body().progress().cloned());
        lane.begin(upload.clone(), started);
        let record = Record {
            started,
            ready: started,
            admitted: None,
            responded: None,
            ended: started,
            app: None,
            status: None,
            outcome: Outcome::ClientLeft,
            request_bytes: 0,
            response_bytes: 0,
        };
        let exchange = Exchange {
            lane: Arc::clone(lane),
            upload,
            record,
            counted: false,
            detailed: false,
            waits_at: None,
            observers: Vec::new(),
        };
        Self { names: Names::of(request.headers()), request, exchange: Box::new(exchange) }
    }

    /// The first value of a header that the client sent.
    #[inline]
    pub fn header(&self, name: &HeaderName) -> Option<&[u8]> {
        self.names.may_hold(name).then(|| self.request.headers().get(name))?.map(HeaderValue::as_bytes)
    }

    #[inline]
    pub fn remove_header(&mut self, name: &HeaderName) -> Option<HeaderValue> {
        self.names.may_hold(name).then(|| self.request.headers_mut().remove(name))?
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
    /// When the app's response head came. Only noted for an observer that wants details.
    pub responded: Option<Instant>,
    pub ended: Instant,
    /// Where it was sent. Only noted for an observer that wants details.
    pub app: Option<SocketAddr>,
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
    /// Whether it reads the record's `app`, `responded` or `status_code`.
    fn wants_details(&self) -> bool {
        true
    }

    fn finished(self: Box<Self>, record: &Record);
}

pub struct Exchange {
    pub(super) lane: Arc<Lane>,
    pub(super) upload: Option<Arc<Progress>>,
    pub(super) record: Record,
    /// Whether it is traffic, as against a probe or a scrape.
    pub(super) counted: bool,
    pub(super) waits_at: Option<&'static Router>,
    /// Whether an observer wants the details of the hop to the app, which cost a lock and a look at the clock.
    pub(super) detailed: bool,
    observers: Vec<Box<dyn Observer>>,
}

impl Exchange {
    pub fn peer(&self) -> &Peer {
        &self.lane.peer
    }

    pub fn started(&self) -> Instant {
        self.record.started
    }

    pub fn observe(&mut self, observer: impl Observer + 'static) {
        self.detailed |= observer.wants_details();
        self.observers.push(Box::new(observer));
    }

    pub fn answer(mut self: Box<Self>, response: Response<Bytes>) -> ProxyResponse {
        self.record.outcome = Outcome::Proxied;
        self.reply(response.map(Content::Whole))
    }

    /// Answers with pieces that come from a channel.
    pub fn stream(self: Box<Self>, response: Response<tokio::sync::mpsc::Receiver<Bytes>>) -> ProxyResponse {
        self.reply(response.map(Content::Pieces))
    }

    pub fn refuse(self: Box<Self>, failure: ProxyError) -> ProxyResponse {
        self.fail(&failure, failure.response())
    }

    pub(super) fn fail(mut self: Box<Self>, failure: &ProxyError, response: Response<Bytes>) -> ProxyResponse {
        self.counted = true;
        self.record.outcome = failure.outcome();
        self.reply(response.map(Content::Whole))
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        let record = &mut self.record;
        record.ended = Instant::now();
        record.request_bytes = self.upload.as_ref().map_or(0, |upload| upload.bytes());
        if record.admitted.is_none() && self.waits_at.is_some_and(|router| !router.is_serving()) {
            record.ready = record.ended;
        }
        if let Some(timeout) = self.lane.finish() {
            record.outcome = Outcome::Timeout;
            tracing::warn!("a request ran into {timeout} after {:.1?}", record.duration());
        }
        if self.counted {
            let waited = record.admitted.unwrap_or(record.ended) - record.started;
            metrics().request(record.outcome, record.status, waited, record.duration());
        }
        for observer in self.observers.drain(..) {
            observer.finished(record);
        }
    }
}
