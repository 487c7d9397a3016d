//! A response on its way to the client. The exchange rides in its body, and ends with it.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use http::{
    HeaderValue, Response, StatusCode,
    header::{CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS},
};
use hyper::body::{Body, Frame, SizeHint};
use tokio::sync::mpsc;

use super::{Exchange, download::Download, tunnel::Tunnel};
use crate::telemetry::metrics::Outcome;

pub type ProxyResponse = Response<ResponseBody>;

pub fn plain_text(status: StatusCode, text: impl Into<Bytes>) -> Response<Bytes> {
    let mut response = document("text/plain; charset=utf-8", text);
    *response.status_mut() = status;
    response.headers_mut().insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response
}

pub fn not_found() -> Response<Bytes> {
    plain_text(StatusCode::NOT_FOUND, "404 page not found\n")
}

/// A 200 with a body of this type.
pub fn document(content_type: &'static str, body: impl Into<Bytes>) -> Response<Bytes> {
    let mut response = Response::new(body.into());
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}

pub struct ResponseBody {
    content: Content,
    /// `None` once a tunnel has taken it.
    exchange: Option<Box<Exchange>>,
}

pub(super) enum Content {
    Whole(Bytes),
    Pieces(mpsc::Receiver<Bytes>),
    App(Download),
    /// The app's body broke off; the client is told on the next poll.
    Cut,
    Tunnel(Box<Tunnel>),
}

#[derive(Debug, thiserror::Error)]
#[error("the app's response broke off")]
pub struct Cut;

impl Exchange {
    pub(super) fn reply(mut self: Box<Self>, response: Response<Content>) -> ProxyResponse {
        self.record.status = Some(response.status());
        self.lane.respond();
        response.map(|content| ResponseBody { content, exchange: Some(self) })
    }
}

impl ResponseBody {
    /// Leaves an empty body, as the 101 has.
    pub(super) fn take_tunnel(&mut self) -> Option<(Box<Tunnel>, Box<Exchange>)> {
        if !matches!(self.content, Content::Tunnel(_)) {
            return None;
        }
        match std::mem::replace(&mut self.content, Content::Whole(Bytes::new())) {
            Content::Tunnel(tunnel) => Some((tunnel, self.exchange.take()?)),
            _ => None,
        }
    }
}

impl Body for ResponseBody {
    type Data = Bytes;
    type Error = Cut;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Cut>>> {
        let Self { content, exchange: Some(exchange) } = &mut *self else { return Poll::Ready(None) };
        let frame = match content {
            Content::Whole(bytes) => (!bytes.is_empty()).then(|| Frame::data(std::mem::take(bytes))),
            Content::Pieces(pieces) => ready!(pieces.poll_recv(cx)).map(Frame::data),
            Content::Tunnel(_) => None,
            Content::Cut => return Poll::Ready(Some(Err(Cut))),
            Content::App(download) => match ready!(download.poll_frame(cx)).transpose() {
                Ok(frame) => frame,
                Err(error) => {
                    if !exchange.upload.as_ref().is_some_and(|upload| upload.is_broken()) {
                        exchange.record.outcome = Outcome::BadGateway;
                        tracing::warn!("the app's response broke off: {error}");
                    }
                    *content = Content::Cut;
                    // hyper drops what it has buffered when a body fails. This gives it a turn to flush.
                    cx.waker().wake_by_ref();
                    return Poll::Pending;
                }
            },
        };
        if let Some(data) = frame.as_ref().and_then(Frame::data_ref) {
            exchange.record.response_bytes += data.len() as u64;
            exchange.lane.activity();
        }
        Poll::Ready(frame.map(Ok))
    }

    fn is_end_stream(&self) -> bool {
        match &self.content {
            Content::Whole(bytes) => bytes.is_empty(),
            Content::App(download) => download.is_complete(),
            Content::Pieces(_) | Content::Cut => false,
            Content::Tunnel(_) => true,
        }
    }

    fn size_hint(&self) -> SizeHint {
        match &self.content {
            Content::Whole(bytes) => SizeHint::with_exact(bytes.len() as u64),
            Content::App(download) => download.size_hint(),
            _ => SizeHint::default(),
        }
    }
}

impl Drop for ResponseBody {
    fn drop(&mut self) {
        // hyper drops a body that has ended without polling it again, so this is where the end is known.
        if let (Content::App(download), Some(exchange)) = (&mut self.content, &mut self.exchange) {
            if download.is_complete() {
                exchange.record.outcome = Outcome::Proxied;
            } else if exchange.lane.expired().is_some() {
                download.cancel();
            }
        }
    }
}
