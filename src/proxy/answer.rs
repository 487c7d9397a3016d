//! The ways to turn a request into its response, whose body then carries the exchange.

use bytes::Bytes;
use http::Response;
use tokio::io::DuplexStream;

use super::{
    Exchange, ProxyError, ProxyRequest, ProxyResponse,
    body::{Content, ResponseBody},
    tunnel::FarEnd,
};
use crate::{
    message::{Body, ResponseHead},
    net::Buffered,
    telemetry::metrics::Outcome,
};

impl ProxyRequest {
    /// Answers without the app.
    pub fn answer(self, response: Response<Bytes>) -> ProxyResponse {
        self.exchange.answer(response)
    }
}

impl Exchange {
    pub fn answer(mut self: Box<Self>, response: Response<Bytes>) -> ProxyResponse {
        self.record.outcome = Outcome::Proxied;
        self.stream(response)
    }

    pub fn refuse(self: Box<Self>, error: ProxyError) -> ProxyResponse {
        self.fail(&error, error.response())
    }

    pub(super) fn fail(mut self: Box<Self>, error: &ProxyError, response: Response<Bytes>) -> ProxyResponse {
        tracing::debug!("{}: answering {}: {}", self.peer().address, response.status().as_u16(), error.text());
        self.count_as_traffic();
        error.count_overload();
        // A client that has closed in the middle of its body has left, though it is answered in case it still listens.
        let has_left = *error == ProxyError::BODY_BROKEN && self.peer().socket.as_ref().is_some_and(|it| !it.is_open());
        self.record.outcome = if has_left { Outcome::ClientLeft } else { error.outcome() };
        ProxyResponse { is_unprocessed: *error == ProxyError::NotProcessed, ..self.stream(response) }
    }

    /// Answers with a body of any kind.
    pub fn stream(self: Box<Self>, response: Response<impl Body + 'static>) -> ProxyResponse {
        let (parts, body) = response.into_parts();
        self.respond(ResponseHead::from_http2(&parts), Content::Own(Box::new(body)))
    }

    /// For a 101 of anteroom's own. What the client sends from then on comes out of the stream's other end.
    pub fn switch_protocols(self: Box<Self>, head: ResponseHead, stream: DuplexStream) -> ProxyResponse {
        let far_end = FarEnd::Own(Buffered::new(stream, self.budget()));
        self.respond(head, Content::Tunnel(Box::new(far_end)))
    }

    pub(super) fn respond(mut self: Box<Self>, head: ResponseHead, content: Content) -> ProxyResponse {
        let is_watched = matches!(&content, Content::App(body) if body.watch.is_some());
        self.begin_response(head.status, is_watched);
        ProxyResponse { head, body: ResponseBody::new(content, self), is_unprocessed: false }
    }
}
