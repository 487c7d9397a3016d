//! A response on its way to the client. The request's accounts, slot and connection ride in its body, and end with it.

use std::{
    future::poll_fn,
    sync::Arc,
    task::{Context, Poll, ready},
};

use http::StatusCode;
use tracing::{debug, warn};

use super::{
    Exchange, OnDisconnect,
    state::RequestState,
    tunnel::{AppEnd, Tunnel},
};
use crate::{
    message::{Body, BodyError, Frame, ResponseHead},
    telemetry::metrics::Outcome,
    upstream::{Lease, Slot},
};

pub struct ProxyResponse {
    pub head: ResponseHead,
    pub body: ResponseBody,
    /// It says that the app did not act on the request. HTTP/2 has a way of its own to say that.
    pub is_unprocessed: bool,
}

pub struct ResponseBody {
    content: Content,
    /// `None` once a tunnel has taken it.
    exchange: Option<Box<Exchange>>,
}

pub(super) enum Content {
    Own(Box<dyn Body>),
    App(Box<OpenResponse>),
    Tunnel(Box<AppEnd>),
    /// It broke off, or has been handed on.
    Gone,
}

/// The app's body, which holds the slot and the connection until it ends.
pub(super) struct OpenResponse {
    pub status: StatusCode,
    pub lease: Lease,
    pub slot: Slot,
    pub state: Arc<RequestState>,
    pub on_disconnect: OnDisconnect,
}

impl ResponseBody {
    pub(super) fn new(content: Content, exchange: Box<Exchange>) -> Self {
        Self { content, exchange: Some(exchange) }
    }

    /// Leaves an empty body, as the 101 has.
    pub fn take_tunnel(&mut self) -> Option<Box<Tunnel>> {
        let exchange = self.exchange.take_if(|_| matches!(self.content, Content::Tunnel(_)))?;
        let Content::Tunnel(app) = std::mem::replace(&mut self.content, Content::Gone) else { return None };
        Some(Box::new(Tunnel { app: *app, exchange }))
    }

    fn broke_off(&mut self, error: &BodyError) {
        let Some(exchange) = &mut self.exchange else { return };
        let Content::App(open) = std::mem::replace(&mut self.content, Content::Gone) else { return };
        if let BodyError::OutOfMemory = error {
            exchange.record.outcome = Outcome::Overloaded;
            return warn!("a response was cut, since its client reads slowly and the memory budget is full");
        }
        if open.state.upload_fault().is_none() {
            exchange.record.outcome = Outcome::BadGateway;
            warn!("the app's response broke off: {error}");
        }
        open.slot.release_after_check();
    }
}

impl Body for ResponseBody {
    fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Frame>, BodyError>> {
        let polled = match &mut self.content {
            Content::Own(body) => body.poll_frame(cx),
            Content::App(open) => open.lease.poll_frame(cx),
            Content::Tunnel(_) | Content::Gone => Poll::Ready(Ok(None)),
        };
        let frame = ready!(polled).inspect_err(|error| self.broke_off(error))?;
        if let Some(exchange) = &mut self.exchange {
            exchange.state.activity();
            exchange.record.response_bytes += frame.as_ref().map_or(0, Frame::data_len) as u64;
        }
        Poll::Ready(Ok(frame))
    }

    fn drive(&mut self, cx: &mut Context<'_>) {
        if let Content::App(open) = &mut self.content {
            open.lease.drive(cx);
        }
    }

    fn is_given_up(&self) -> bool {
        matches!(&self.content, Content::App(open) if open.lease.is_given_up())
    }

    fn is_end(&self) -> bool {
        match &self.content {
            Content::Own(body) => body.is_end(),
            Content::App(open) => open.lease.is_end(),
            Content::Tunnel(_) | Content::Gone => true,
        }
    }

    fn length(&self) -> Option<u64> {
        match &self.content {
            Content::Own(body) => body.length(),
            Content::App(open) => open.lease.length(),
            Content::Tunnel(_) | Content::Gone => Some(0),
        }
    }
}

impl Drop for ResponseBody {
    fn drop(&mut self) {
        let content = std::mem::replace(&mut self.content, Content::Gone);
        if let (Content::App(open), Some(exchange)) = (&content, &mut self.exchange)
            && open.lease.is_end()
        {
            exchange.record.outcome = Outcome::Proxied;
        }
        content.abandon();
    }
}

impl Content {
    /// The client takes no more of it, because it has ended or because the client has left.
    pub fn abandon(self) {
        match self {
            Self::App(open) if open.lease.is_end() => open.close(),
            Self::App(open) if open.on_disconnect == OnDisconnect::Finish => drop(tokio::spawn(open.discard())),
            _ => {}
        }
    }
}

impl OpenResponse {
    /// The connection goes back first, so that whoever gets the slot finds it.
    fn close(self) {
        self.slot.replica().recycle(self.lease, self.status);
    }

    /// Lets the app finish after its client has left, within the request's timeouts.
    async fn discard(mut self: Box<Self>) {
        let Self { lease, state, .. } = &mut *self;
        let reading = async {
            while poll_fn(|cx| lease.poll_frame(cx)).await?.is_some() {
                state.activity();
            }
            Ok::<_, BodyError>(())
        };
        match state.within_deadlines(reading).await {
            Ok(Ok(())) => self.close(),
            Ok(Err(error)) => {
                debug!("a response that nobody waits for broke off: {error}");
                self.slot.release_after_check();
            }
            Err(timeout) => debug!("a response that nobody waits for ran into {timeout}"),
        }
    }
}
