//! One request, from top to bottom: admit it, send it, perhaps wait and send it again, and respond.

use std::{
    convert::Infallible,
    str::FromStr,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use futures_util::FutureExt;
use http::{HeaderValue, Method, Request, Response, StatusCode, Version, header::CONTENT_TYPE, uri::PathAndQuery};
use hyper::body::Body as _;
use tokio::time::Instant;

use super::{
    Exchange, Pages, ProxyError, ProxyRequest, ProxyResponse, ResponseFuture, TrustedProxies,
    body::{AppBody, Content, OpenResponse},
    headers,
    page::Visitor,
    retry,
    state::{Progress, RequestState},
    tunnel::Tunnel,
    wait::{self, Footprint},
};
use crate::{
    net::body::{Body, Direction, Source},
    upstream::{Arrival, Class, Lease, Queueing, RequestBody, Router, Slot},
};

/// An app that takes connections and drops them unread would otherwise keep a request circling for ever.
const MAX_RETURNS: u32 = 32;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum OnDisconnect {
    /// Cancel the request and free its slot
    #[default]
    Cancel,
    /// Keep the slot until the app is done
    Finish,
}

pub struct Settings {
    pub on_disconnect: OnDisconnect,
    pub pages: Option<&'static Pages>,
    pub bypass: Vec<BypassPath>,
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
    settings: Settings,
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
        Box::pin(self.serve(call).map(Ok))
    }
}

impl Proxy {
    pub fn new(router: &'static Router, settings: Settings) -> &'static Self {
        crate::forever(Self { router, settings })
    }

    async fn serve(&'static self, mut call: ProxyRequest) -> ProxyResponse {
        let visitor = self.settings.pages.map(|pages| pages.visitor(&call));
        let state = Arc::clone(&call.exchange.state);
        let result = tokio::select! {
            biased;
            result = self.forward(&mut call.request, &mut call.exchange, visitor) => result,
            timeout = state.expired() => Err(ProxyError::Timeout(timeout)),
        };
        match (result, visitor) {
            (Ok(response), _) => call.exchange.respond(response),
            (Err(error), Some(visitor)) => call.exchange.fail(&error, visitor.explain(&error)),
            (Err(error), None) => call.exchange.refuse(error),
        }
    }

    async fn forward(
        &'static self,
        request: &mut Request<RequestBody>,
        exchange: &mut Exchange,
        visitor: Option<Visitor>,
    ) -> Result<Response<Content>, ProxyError> {
        if exchange.peer().is_surplus {
            return Err(ProxyError::OUT_OF_CONNECTIONS);
        }
        let upgrade = headers::prepare_request(request, exchange.peer(), self.settings.trusted_proxies)?;
        let footprint = Footprint::charge_arrival(request, &exchange.state)?;
        if let Some(visitor) = visitor {
            visitor.await_edit().await?;
        }
        let patience = visitor.and_then(Visitor::patience);
        let bypasses = self.settings.bypass.iter().any(|BypassPath(path)| path.path() == request.uri().path());
        let queueing = if bypasses { Queueing::Bypass } else { Queueing::InTurn };

        let mut arrival = self.router.arrive(queueing, exchange.record.started);
        for _ in 0..MAX_RETURNS {
            let (slot, admitted) = match arrival {
                Arrival::Admitted(slot) => (slot, exchange.record.started),
                Arrival::Refused(refusal) => return Err(ProxyError::Refused(refusal)),
                Arrival::Waiting(waiter) => {
                    (exchange.record.admitted, exchange.waits_at) = (None, Some(self.router));
                    let waiting = wait::for_slot(waiter, &footprint, request.body_mut(), self.router, patience);
                    (Box::pin(waiting).await?, Instant::now())
                }
            };
            wait::for_memory(&footprint, slot.replica().version_for(request), request.body_mut(), &exchange.state)
                .await?;
            exchange.state.advance(Progress::Sending);
            exchange.record.admitted = Some(admitted);
            exchange.record.ready = slot.ready_since().max(exchange.record.started);
            exchange.record.revision = Some(slot.replica().revision);
            exchange.record.app = Some(slot.replica().dialer.address());

            let attempt = Attempt {
                slot,
                state: Arc::clone(&exchange.state),
                method: request.method().clone(),
                upgrade: upgrade.clone(),
                on_disconnect: self.settings.on_disconnect,
            };
            let sent = match self.settings.on_disconnect {
                OnDisconnect::Cancel => attempt.send(request, patience).await?,
                OnDisconnect::Finish => attempt.send_detached(request).await?,
            };
            match sent {
                Sent::Answered(response) => {
                    exchange.record.responded = Some(Instant::now());
                    return Ok(response);
                }
                Sent::NotReached(slot) => arrival = Arrival::Waiting(Box::pin(slot.wait_again()).await),
            }
        }
        tracing::warn!("502: the app closed {MAX_RETURNS} connections in a row before a request could be sent");
        Err(ProxyError::AppClosed)
    }
}

/// A request's turn at one replica.
struct Attempt {
    slot: Slot,
    state: Arc<RequestState>,
    method: Method,
    /// The protocols that the client offered to switch to.
    upgrade: Option<HeaderValue>,
    on_disconnect: OnDisconnect,
}

enum Sent {
    Answered(Response<Content>),
    /// The request provably never reached the app, and is as it was.
    NotReached(Slot),
}

impl Attempt {
    async fn send(self, request: &mut Request<RequestBody>, patience: Option<Duration>) -> Result<Sent, ProxyError> {
        match retry::send(self.slot.replica(), request, &self.state, patience).await {
            Ok(Some((response, lease))) => self.respond(response, lease).map(Sent::Answered),
            Ok(None) => Ok(Sent::NotReached(self.slot)),
            Err(ProxyError::AppClosed) => {
                self.slot.release_after_check();
                Err(ProxyError::AppClosed)
            }
            Err(error) => Err(error),
        }
    }

    /// Sends from a task of its own, which outlives a client that leaves, but not the request's timeouts.
    async fn send_detached(self, request: &mut Request<RequestBody>) -> Result<Sent, ProxyError> {
        let (state, mut moved) = (Arc::clone(&self.state), Box::new(std::mem::take(request)));
        let task = tokio::spawn(async move {
            let sent = state.within_deadlines(self.send(&mut moved, None)).await.map_err(ProxyError::Timeout)??;
            Ok((sent, moved))
        });
        let (sent, moved) = task.await.unwrap_or(Err(ProxyError::AppClosed))?;
        *request = *moved;
        Ok(sent)
    }

    fn respond(self, mut response: Response<Source>, lease: Lease) -> Result<Response<Content>, ProxyError> {
        let Self { mut slot, state, method, upgrade, mut on_disconnect } = self;
        // The server lowers this for an HTTP/1.0 client, and ignores it on HTTP/2.
        *response.version_mut() = Version::HTTP_11;
        let status = response.status();
        if status == StatusCode::SWITCHING_PROTOCOLS {
            headers::prepare_switch(response.headers_mut(), upgrade.as_ref())?;
            slot.reclassify(Class::Endless);
            let tunnel = Box::new(Tunnel { app: hyper::upgrade::on(&mut response), lease, slot });
            return Ok(response.map(|_| Content::Tunnel(Some(tunnel))));
        }
        headers::prepare_response(response.headers_mut())?;
        let response = response.map(|source| Body::new(source, Arc::clone(&state.buffers), Direction::Response));
        let is_uploading = state.buffers.request.is_unfinished();
        if is_uploading {
            // Both directions can stall now.
            state.buffers.charge.set(2 * state.buffers.charge.bytes());
        }
        if response.body().size_hint().exact().is_none() {
            let kind = StreamKind::of(response.headers().get(CONTENT_TYPE));
            let class = kind.class(&method, is_uploading);
            slot.reclassify(class);
            // Such a stream is done only when its client is, so it would keep its slot for ever.
            if class == Class::Endless || kind == StreamKind::Rpc {
                on_disconnect = OnDisconnect::Cancel;
                state.advance(Progress::Subscribed);
            }
        }
        Ok(response
            .map(|body| Content::App(AppBody::new(OpenResponse { status, body, lease, slot, state, on_disconnect }))))
    }
}

/// What a response of unknown length carries.
#[derive(Clone, Copy, PartialEq, Eq)]
enum StreamKind {
    Events,
    Rpc,
    Other,
}

impl StreamKind {
    fn of(content_type: Option<&HeaderValue>) -> Self {
        let media_type = content_type.map_or(&[][..], HeaderValue::as_bytes);
        let is =
            |prefix: &str| media_type.get(..prefix.len()).is_some_and(|it| it.eq_ignore_ascii_case(prefix.as_bytes()));
        if is("text/event-stream") {
            Self::Events
        } else if is("application/grpc") || is("application/connect+") {
            Self::Rpc
        } else {
            Self::Other
        }
    }

    /// A browser subscribes with a GET. The answer to a POST, such as a model's tokens, is a result and has an end. An RPC
    /// is always a POST, so there the method says nothing.
    fn class(self, method: &Method, is_uploading: bool) -> Class {
        match (self, method == Method::GET) {
            (Self::Events, true) => Class::Endless,
            (Self::Events, false) => Class::Ordinary,
            (Self::Other, false) if !is_uploading => Class::Ordinary,
            _ => Class::Streaming,
        }
    }
}
