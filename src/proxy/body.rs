//! A response on its way to the client. The request's accounts, slot and connection ride in its body, and end with it.

use std::task::{Context, Poll, ready};

use tokio::time::Instant;
use tokio_util::task::task_tracker::TaskTrackerToken;
use tracing::{debug, warn};

use super::{
    Exchange,
    app_body::AppBody,
    tunnel::{FarEnd, Tunnel},
};
use crate::{
    message::{Body, BodyError, Frame, ResponseHead},
    spool::Spool,
    telemetry::metrics::Outcome,
    upstream::RevisionId,
};

pub struct ProxyResponse {
    pub head: ResponseHead,
    pub body: ResponseBody,
    /// The response says that the app did not act on the request. HTTP/2 has a way of its own to say that.
    pub is_unprocessed: bool,
}

pub struct ResponseBody {
    /// What has been read ahead of a slow client. It comes before the content.
    ahead: Option<Box<ReadAhead>>,
    content: Content,
    /// `None` once a tunnel has taken it, and where the content is another `ResponseBody`.
    exchange: Option<Box<Exchange>>,
}

struct ReadAhead {
    spool: Spool,
    /// From when the app is done.
    _delivery: Option<TaskTrackerToken>,
}

pub(super) enum Content {
    Own(Box<dyn Body>),
    App(Box<AppBody>),
    Tunnel(Box<FarEnd>),
    /// The app's body has been read to its end.
    Ended,
    /// The error is the next frame.
    Broken(BodyError),
    /// The body broke off, or has been handed on.
    Gone,
}

impl ResponseBody {
    pub(super) fn new(content: Content, exchange: Box<Exchange>) -> Self {
        Self { ahead: None, content, exchange: Some(exchange) }
    }

    /// For a body that reads from another `ResponseBody`, which keeps the accounts.
    pub fn wrapping(outer: impl Body + 'static) -> Self {
        Self { ahead: None, content: Content::Own(Box::new(outer)), exchange: None }
    }

    /// The revision whose answer this is, unless it is anteroom's own.
    pub fn revision(&self) -> Option<RevisionId> {
        let Content::App(app) = &self.content else { return None };
        Some(app.slot.replica().revision)
    }

    /// Leaves an empty body, as the 101 has.
    pub fn take_tunnel(&mut self) -> Option<Box<Tunnel>> {
        let exchange = self.exchange.take_if(|_| matches!(self.content, Content::Tunnel(_)))?;
        let Content::Tunnel(far_end) = std::mem::replace(&mut self.content, Content::Gone) else { return None };
        Some(Box::new(Tunnel { far_end: *far_end, exchange }))
    }

    fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Frame>, BodyError>> {
        if self.ahead.is_some()
            && !self.is_given_up()
            && let Some(frame) = ready!(self.poll_ahead(cx))?
        {
            return Poll::Ready(Ok(Some(frame)));
        }
        match &mut self.content {
            Content::Own(body) => body.poll_frame(cx),
            Content::App(app) => app.poll_frame(cx).map_err(|error| self.broke_off(error)),
            ended => Poll::Ready(ended.take_error().map_or(Ok(None), Err)),
        }
    }

    fn poll_ahead(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Frame>, BodyError>> {
        let Some(ahead) = &mut self.ahead else { return Poll::Ready(Ok(None)) };
        let Poll::Ready(read) = ahead.spool.poll_frame(cx) else {
            self.drive(cx);
            return Poll::Pending;
        };
        Poll::Ready(read.map_err(|error| {
            warn!("a response was cut, since its buffer cannot be read back: {error}");
            self.set_outcome(Outcome::Overloaded);
            BodyError::broken(error)
        }))
    }

    /// Frees the slot, and returns the error.
    fn broke_off(&mut self, error: BodyError) -> BodyError {
        let Content::App(app) = std::mem::replace(&mut self.content, Content::Gone) else { return error };
        if let BodyError::OutOfMemory = error {
            self.set_outcome(Outcome::Overloaded);
            warn!("a response was cut, since its client reads slowly and the memory budget is full");
            return error;
        }
        if app.is_meant_to_end_with_the_app() {
            self.set_outcome(Outcome::Proxied);
            debug!("a stream has ended with the app: {error}");
        } else if app.state.upload_fault().is_none() {
            self.set_outcome(Outcome::BadGateway);
            warn!("the app's response broke off: {error}");
        }
        app.release_broken();
        error
    }

    fn set_outcome(&mut self, outcome: Outcome) {
        if let Some(exchange) = &mut self.exchange {
            exchange.record.outcome = outcome;
        }
    }
}

impl Body for ResponseBody {
    fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Frame>, BodyError>> {
        let frame = ready!(self.poll_next(cx))?;
        if let Some(exchange) = &mut self.exchange {
            exchange.state.activity();
            exchange.record.response_bytes += frame.as_ref().map_or(0, Frame::data_len) as u64;
        }
        Poll::Ready(Ok(frame))
    }

    /// A response is buffered only here, while its client takes no more. So a client that keeps up gets each byte at once.
    fn drive(&mut self, cx: &mut Context<'_>) {
        let app = match &mut self.content {
            Content::App(app) => app,
            Content::Own(body) => return body.drive(cx),
            _ => return,
        };
        let Some(buffers) = app.buffers else { return app.drive(cx) };
        let ahead = self.ahead.get_or_insert_with(|| Box::new(ReadAhead { spool: buffers.spool(), _delivery: None }));
        let filled = ahead.spool.poll_fill(cx, &mut **app);
        if app.is_end() || matches!(filled, Poll::Ready(Err(_))) {
            ahead._delivery = Some(buffers.begin_delivery());
            if let Some(exchange) = &mut self.exchange {
                exchange.record.buffered = Some(Instant::now());
            }
            match filled {
                Poll::Ready(Err(error)) => self.content = Content::Broken(self.broke_off(error)),
                _ => std::mem::replace(&mut self.content, Content::Ended).abandon(),
            }
        }
    }

    fn is_given_up(&self) -> bool {
        match &self.content {
            Content::Own(body) => body.is_given_up(),
            Content::App(app) => app.is_given_up(),
            content => matches!(content, Content::Broken(BodyError::OutOfMemory)),
        }
    }

    fn is_end(&self) -> bool {
        let has_ended = match &self.content {
            Content::Own(body) => body.is_end(),
            Content::App(app) => app.is_end(),
            Content::Broken(_) => false,
            Content::Tunnel(_) | Content::Ended | Content::Gone => true,
        };
        has_ended && self.ahead.as_ref().is_none_or(|ahead| ahead.spool.is_empty())
    }

    fn length(&self) -> Option<u64> {
        let unread = match &self.content {
            Content::Own(body) => body.length(),
            Content::App(app) => app.length(),
            Content::Broken(_) => None,
            Content::Tunnel(_) | Content::Ended | Content::Gone => Some(0),
        };
        unread?.checked_add(self.ahead.as_ref().map_or(0, |ahead| ahead.spool.len()))
    }
}

impl Drop for ResponseBody {
    fn drop(&mut self) {
        if matches!(self.content, Content::App(_) | Content::Ended) && self.is_end() {
            self.set_outcome(Outcome::Proxied);
        }
        std::mem::replace(&mut self.content, Content::Gone).abandon();
    }
}

impl Content {
    /// The client takes no more of it, because it has ended or because the client has left.
    pub fn abandon(self) {
        if let Self::App(app) = self {
            app.abandon();
        }
    }

    fn take_error(&mut self) -> Option<BodyError> {
        match std::mem::replace(self, Self::Gone) {
            Self::Broken(error) => Some(error),
            other => {
                *self = other;
                None
            }
        }
    }
}
