//! A response body on its way to the client. The request's accounts, slot and connection ride in it, and end with it.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use http::{Response, StatusCode};
use http_body_util::BodyExt;
use hyper::body::{Body as _, Frame, SizeHint};
use tracing::{debug, warn};

use super::{Exchange, OnDisconnect, state::RequestState, tunnel::Tunnel};
use crate::{
    net::body::{Body, BodyError, Chunk},
    telemetry::metrics::Outcome,
    upstream::{Lease, Slot},
};

pub type ProxyResponse = Response<ResponseBody>;

pub struct ResponseBody {
    content: Content,
    /// `None` once a tunnel has taken it.
    exchange: Option<Box<Exchange>>,
}

pub(super) enum Content {
    Own(Body),
    App(AppBody),
    /// The app's body broke off. The client is told once it has been sent what came before.
    Cut,
    Tunnel(Option<Box<Tunnel>>),
}

#[derive(Debug, thiserror::Error)]
#[error("the app's response broke off")]
pub struct Cut;

impl ResponseBody {
    pub(super) fn new(content: Content, exchange: Box<Exchange>) -> Self {
        Self { content, exchange: Some(exchange) }
    }

    /// Leaves an empty body, as the 101 has.
    pub(super) fn take_tunnel(&mut self) -> Option<(Box<Tunnel>, Box<Exchange>)> {
        let Content::Tunnel(tunnel) = &mut self.content else { return None };
        tunnel.take().zip(self.exchange.take())
    }

    fn body(&self) -> Option<&Body> {
        match &self.content {
            Content::Own(body) => Some(body),
            Content::App(AppBody(open)) => open.as_ref().map(|open| &open.body),
            Content::Cut | Content::Tunnel(_) => None,
        }
    }
}

impl hyper::body::Body for ResponseBody {
    type Data = Chunk;
    type Error = Cut;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Chunk>, Cut>>> {
        let Self { content, exchange: Some(exchange) } = &mut *self else { return Poll::Ready(None) };
        let next = match content {
            Content::Own(body) => ready!(Pin::new(body).poll_frame(cx)),
            Content::App(body) => ready!(body.poll_frame(cx)),
            Content::Cut => return exchange.state.buffers.response.poll_written(cx).map(|()| Some(Err(Cut))),
            Content::Tunnel(_) => None,
        };
        match next.transpose() {
            Ok(frame) => {
                exchange.state.activity();
                Poll::Ready(frame.map(Ok))
            }
            Err(error) => {
                if !exchange.state.buffers.request.is_broken() {
                    exchange.record.outcome = Outcome::BadGateway;
                    warn!("the app's response broke off: {:#}", anyhow::Error::new(error));
                }
                *content = Content::Cut;
                // A writer drops what it has queued when its body fails. This gives it a turn to send the head.
                cx.waker().wake_by_ref();
                Poll::Pending
            }
        }
    }

    fn is_end_stream(&self) -> bool {
        self.body().map_or(matches!(self.content, Content::Tunnel(_)), Body::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        self.body().map(Body::size_hint).unwrap_or_default()
    }
}

impl Drop for ResponseBody {
    fn drop(&mut self) {
        // hyper drops a body that has ended without polling it again, so this is where the end is known.
        if matches!(self.content, Content::App(_))
            && self.is_end_stream()
            && let Some(exchange) = &mut self.exchange
        {
            exchange.record.outcome = Outcome::Proxied;
        }
    }
}

/// The app's body, which holds the slot and the connection until it ends.
pub(super) struct AppBody(Option<Box<OpenResponse>>);

pub(super) struct OpenResponse {
    pub status: StatusCode,
    pub body: Body,
    pub lease: Lease,
    pub slot: Slot,
    pub state: Arc<RequestState>,
    pub on_disconnect: OnDisconnect,
}

impl AppBody {
    pub fn new(open: OpenResponse) -> Self {
        Self(Some(Box::new(open)))
    }

    fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Chunk>, BodyError>>> {
        let Some(open) = &mut self.0 else { return Poll::Ready(None) };
        let next = ready!(Pin::new(&mut open.body).poll_frame(cx));
        if let Some(open) = self.0.take_if(|_| matches!(next, Some(Err(_)))) {
            open.close();
        }
        Poll::Ready(next)
    }
}

impl Drop for AppBody {
    fn drop(&mut self) {
        match self.0.take() {
            Some(open) if open.on_disconnect == OnDisconnect::Finish && !open.body.is_end_stream() => {
                tokio::spawn(open.discard());
            }
            Some(open) => open.close(),
            None => {}
        }
    }
}

impl OpenResponse {
    fn close(self) {
        let Self { status, body, lease, slot, .. } = self;
        if body.is_end_stream() {
            // The connection goes back first, so that whoever gets the slot finds it.
            slot.replica().recycle(lease, status);
        } else if body.flow().is_broken() {
            slot.release_after_check();
        }
    }

    /// Lets the app finish after its client has left, within the request's timeouts.
    async fn discard(mut self: Box<Self>) {
        let Self { body, state, .. } = &mut *self;
        let reading = async {
            while body.frame().await.transpose()?.is_some() {
                state.activity();
            }
            Ok::<_, BodyError>(())
        };
        match state.within_deadlines(reading).await {
            Ok(Ok(())) => {}
            Ok(Err(error)) => debug!("a response that nobody waits for broke off: {error}"),
            Err(timeout) => debug!("a response that nobody waits for ran into {timeout}"),
        }
        self.close();
    }
}
