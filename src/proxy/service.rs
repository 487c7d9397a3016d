//! One request, from top to bottom: buffer it, have it routed and admitted, send it, perhaps wait and send it again,
//! and respond.

use std::{
    convert::Infallible,
    future::poll_fn,
    pin::pin,
    str::FromStr,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use http::{Method, StatusCode, uri::PathAndQuery};
use tokio::time::{Instant, sleep};

use super::{
    Buffers, Exchange, OnDisconnect, Pages, ProxyError, ProxyRequest, ProxyResponse, ResponseFuture, StickyCookie,
    TrustedProxies,
    app_body::AppBody,
    body::Content,
    headers::{self, Offer},
    page::Visitor,
    response::at_zero,
    retry::Attempts,
    state::{Progress, RequestState},
    streams::StreamKind,
    tunnel::FarEnd,
};
use crate::{
    message::{Body, RequestHead, ResponseHead},
    net::Peer,
    telemetry::answers::Source,
    upstream::{
        Affinity, Arrival, Class, Lease, Queueing, Receiving, Refusal, Replica, Request, RequestBody, Router, Slot,
        Waiter,
    },
};

/// An app that takes connections and drops them unread would otherwise keep a request circling for ever.
const MAX_RETURNS: u32 = 32;

pub struct ProxySettings {
    pub on_disconnect: OnDisconnect,
    pub buffers: &'static Buffers,
    pub pages: Option<&'static Pages>,
    pub bypass: Vec<BypassPath>,
    pub sticky: Option<StickyCookie>,
    /// `None` in a sidecar, whose ingress answers for the forwarding headers.
    pub trusted_proxies: Option<&'static TrustedProxies>,
}

/// A path whose requests skip the concurrency limit. It has to match exactly, so that no other route can be smuggled in.
#[derive(Clone)]
pub struct BypassPath(PathAndQuery);

impl FromStr for BypassPath {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let is_plain = |path: &PathAndQuery| path.as_str().starts_with('/') && !path.as_str().contains(['?', '*']);
        text.trim()
            .parse()
            .ok()
            .filter(is_plain)
            .map(Self)
            .ok_or("expected a path with no query or *, such as /healthz")
    }
}

pub struct Proxy {
    router: &'static Router,
    settings: ProxySettings,
}

impl tower::Service<ProxyRequest> for &'static Proxy {
    type Response = ProxyResponse;
    type Error = Infallible;
    type Future = ResponseFuture;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, mut call: ProxyRequest) -> ResponseFuture {
        call.exchange.count_as_traffic();
        Box::pin(self.serve(call))
    }
}

impl Proxy {
    pub fn new(router: &'static Router, settings: ProxySettings) -> &'static Self {
        crate::forever(Self { router, settings })
    }

    async fn serve(&'static self, call: ProxyRequest) -> Result<ProxyResponse, Infallible> {
        // The pages are about the revision that has the traffic.
        let visitor =
            self.settings.pages.filter(|_| !call.exchange.peer().is_private).map(|pages| pages.visitor(&call));
        let ProxyRequest { mut request, mut exchange } = call;
        let state = exchange.shared_state();
        let result = {
            let mut forwarding = pin!(self.forward(&mut request, &mut exchange, visitor));
            let outcome = poll_fn(|cx| match (forwarding.as_mut().poll(cx), state.upload_fault()) {
                (Poll::Ready(result), _) => Poll::Ready(result),
                // An HTTP/2 body can fail while its request still waits.
                (Poll::Pending, Some(error)) if state.progress() == Progress::Waiting => Poll::Ready(Err(error)),
                // The server notes a deadline that has passed, and polls again.
                (Poll::Pending, _) => {
                    state.timed_out().map_or(Poll::Pending, |timeout| Poll::Ready(Err(ProxyError::Timeout(timeout))))
                }
            });
            outcome.await
        };
        if let Err(error) = &result
            && error.is_the_apps_doing()
            && let Some(replica) = state.replica()
            && exchange.record.admitted.is_some()
            && exchange.record.responded.is_none()
        {
            self.count_answer(&replica, error.status(), &request.head, &exchange);
        }
        Ok(match (result, visitor) {
            (Ok((head, content)), _) => exchange.respond(head, content),
            // The app is as it should be, which is what a monitor wants to know. Any other request has not been carried out.
            (Err(ProxyError::Refused(Refusal::AtZero)), _)
                if matches!(request.head.method, Method::GET | Method::HEAD) =>
            {
                exchange.answer(at_zero())
            }
            (Err(error), Some(visitor)) => exchange.fail(&error, visitor.explain(&error)),
            (Err(error), None) => exchange.refuse(error),
        })
    }

    async fn forward(
        &'static self,
        request: &mut Request,
        exchange: &mut Exchange,
        visitor: Option<Visitor>,
    ) -> Result<(ResponseHead, Content), ProxyError> {
        if exchange.peer().is_surplus {
            return Err(ProxyError::OUT_OF_CONNECTIONS);
        }
        let offer = headers::prepare_request(&mut request.head, exchange.peer(), self.settings.trusted_proxies)?;
        if !exchange.fits(request) {
            return Err(ProxyError::OUT_OF_MEMORY);
        }
        let queueing = if self.is_bypassed(&request.head) { Queueing::Bypass } else { Queueing::InTurn };
        let receiving = self.receive(request, exchange, queueing).await?;
        if let Some(visitor) = visitor {
            visitor.await_edit().await?;
        }
        let page_timeout = visitor.and_then(Visitor::page_timeout);

        let received = exchange.record.ready;
        let mut arrival = match receiving {
            Some(receiving) => receiving.arrive(self.affinity(&request.head, exchange.peer()), received),
            None => self.router.arrive(self.affinity(&request.head, exchange.peer()), queueing, received),
        };
        for _ in 0..MAX_RETURNS {
            let (mut slot, admitted) = match arrival {
                Arrival::Admitted(slot) => (slot, received),
                Arrival::Refused(refusal) => return Err(ProxyError::Refused(refusal)),
                Arrival::Waiting(waiter) => {
                    exchange.state.advance(Progress::Waiting);
                    exchange.record.admitted = None;
                    exchange.waits_at = Some(self.router);
                    (Box::pin(self.wait(waiter, &mut request.body, page_timeout)).await?, Instant::now())
                }
            };
            exchange.state.send_to(slot.replica());
            exchange.record.admitted = Some(admitted);
            exchange.record.ready = slot.ready_since().max(received);
            exchange.record.revision = Some(slot.replica().revision);
            exchange.record.app = Some(slot.replica().dialer.address());

            let sent = match self.settings.on_disconnect {
                OnDisconnect::Cancel => Attempts::new(&slot, request, &exchange.state, page_timeout).send().await,
                OnDisconnect::Finish => {
                    let sent;
                    (sent, slot) = Box::pin(self.send_detached(slot, request, exchange.shared_state())).await?;
                    sent
                }
            };
            match sent {
                Ok(Some((mut head, lease))) => {
                    exchange.record.responded = Some(Instant::now());
                    self.count_answer(slot.replica(), head.status, &request.head, exchange);
                    if let Some(cookie) = self.settings.sticky.as_ref().filter(|_| !exchange.peer().is_private) {
                        cookie.renew(&request.head.headers, &mut head.headers, slot.replica(), exchange.peer().is_tls);
                    }
                    return self.respond((head, lease), slot, exchange.shared_state(), &request.head, offer.as_ref());
                }
                Ok(None) => {}
                Err(ProxyError::AppClosed) => {
                    slot.release_after_check();
                    return Err(ProxyError::AppClosed);
                }
                Err(error) => return Err(error),
            }
            arrival = Arrival::Waiting(Box::pin(slot.wait_again()).await);
        }
        tracing::warn!("502: the app closed {MAX_RETURNS} connections in a row before a request could be sent");
        Err(ProxyError::AppClosed)
    }

    fn is_bypassed(&self, request: &RequestHead) -> bool {
        self.settings.bypass.iter().any(|BypassPath(path)| path.path().as_bytes() == request.path())
    }

    fn affinity(&self, request: &RequestHead, peer: &Peer) -> Affinity {
        match &self.settings.sticky {
            _ if peer.is_private => Affinity::Private(peer.listener.port()),
            Some(cookie) => cookie.affinity(&request.headers),
            None => Affinity::Any,
        }
    }

    /// Counts the status for or against the replica's revision.
    fn count_answer(&self, replica: &Replica, status: StatusCode, request: &RequestHead, exchange: &Exchange) {
        let (Some(answers), Some(trusted)) = (&replica.answers, self.settings.trusted_proxies) else { return };
        let peer = exchange.peer();
        let record = &exchange.record;
        // Neither a tester nor a monitor says how a release serves its visitors.
        let is_visitor = !peer.is_private && !self.is_bypassed(request);
        let source =
            is_visitor.then(|| Source::new(trusted.client(peer.address.ip(), &request.headers), request.path()));
        let now = record.responded.unwrap_or_else(Instant::now);
        answers.add(status, now - record.received.unwrap_or(record.started), source, now);
    }

    /// Buffers the body, if it is one to buffer.
    async fn receive(
        &self,
        request: &mut Request,
        exchange: &mut Exchange,
        queueing: Queueing,
    ) -> Result<Option<Receiving>, ProxyError> {
        let buffers = self.settings.buffers;
        if request.body.is_absent() {
            return Ok(None);
        }
        buffers.limit(request)?;
        if !buffers.holds_request(request) {
            return Ok(None);
        }
        let receiving =
            self.router.receive(self.affinity(&request.head, exchange.peer()), queueing, exchange.started());
        let receiving = receiving.map_err(ProxyError::Refused)?;
        let Exchange { state, record, .. } = exchange;
        record.received = None;
        buffers.receive(request, state).await?;
        record.ready = *record.received.insert(Instant::now());
        Ok(Some(receiving))
    }

    /// `page_timeout` is a browser's: how long it waits for readiness before it gets a page instead.
    async fn wait(
        &self,
        waiter: Waiter,
        body: &mut RequestBody,
        page_timeout: Option<Duration>,
    ) -> Result<Slot, ProxyError> {
        let wants_page = async {
            sleep(page_timeout?).await;
            self.router.holding().wait_for(|&holding| holding).await.ok().map(drop)
        };
        tokio::select! {
            biased;
            result = body.reading_ahead(waiter) => result.map_err(ProxyError::Refused),
            Some(()) = wants_page => Err(ProxyError::Slow),
        }
    }

    /// Sends from a task of its own, which outlives a client that leaves, but not the request's timeouts.
    async fn send_detached(
        &'static self,
        slot: Slot,
        request: &mut Request,
        state: Arc<RequestState>,
    ) -> Result<(Sent, Slot), ProxyError> {
        let mut moved = Box::new(std::mem::take(request));
        let (mut answer, answered) = tokio::sync::oneshot::channel();
        tokio::spawn(async move {
            // A client that has left lets it go on, and one that has stalled does not.
            let has_stalled = async {
                answer.closed().await;
                state.timed_out()
            };
            let sending = async { Attempts::new(&slot, &mut moved, &state, None).send().await };
            let sent = tokio::select! {
                biased;
                sent = state.within_deadlines(sending) => sent.unwrap_or_else(|timeout| Err(ProxyError::Timeout(timeout))),
                Some(timeout) = has_stalled => Err(ProxyError::Timeout(timeout)),
            };
            // What nobody waits for any more ends as it would have for the client.
            match answer.send((sent, slot, moved)) {
                Err((Ok(Some(answered)), slot, moved)) => {
                    if let Ok((_, content)) = self.respond(answered, slot, state, &moved.head, None) {
                        content.abandon();
                    }
                }
                Err((Err(ProxyError::AppClosed), slot, _)) => slot.release_after_check(),
                _ => {}
            }
        });
        let (sent, slot, moved) = answered.await.map_err(|_| ProxyError::AppClosed)?;
        *request = *moved;
        Ok((sent, slot))
    }

    fn respond(
        &self,
        (mut head, lease): (ResponseHead, Lease),
        mut slot: Slot,
        state: Arc<RequestState>,
        request: &RequestHead,
        offer: Option<&Offer>,
    ) -> Result<(ResponseHead, Content), ProxyError> {
        if head.status == StatusCode::SWITCHING_PROTOCOLS {
            headers::prepare_switch(&mut head.headers, offer)?;
            slot.reclassify(Class::Endless);
            let connection = lease.into_upgraded().ok_or(ProxyError::BadResponse("HTTP/2 has no status 101"))?;
            return Ok((head, Content::Tunnel(Box::new(FarEnd::App { connection, _slot: slot }))));
        }
        headers::prepare_response(&mut head);
        // An upload without a length that the response has overtaken is one half of a conversation.
        if state.is_uploading() && request.headers.stated_length() == Ok(None) {
            state.allow_pauses();
        }
        let ProxySettings { buffers, on_disconnect, .. } = self.settings;
        let buffers = buffers.holds_response(request, &head).then_some(buffers);
        let mut body =
            Box::new(AppBody { status: head.status, lease, slot, state, on_disconnect, buffers, watch: None });
        if body.length().is_none() {
            body.follow(StreamKind::of(request, body.state.is_uploading(), &head.headers));
        }
        Ok((head, Content::App(body)))
    }
}

/// `None` if the request provably never reached the app.
type Sent = Result<Option<(ResponseHead, Lease)>, ProxyError>;
