//! The seam between the server and what it serves: tower services over [`ProxyRequest`]s.
//!
//! Stages live as long as the process and are held by reference, so a whole stack is copied for free.

use std::{
    convert::Infallible,
    sync::Arc,
    task::{Context, Poll},
};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::Response;
use tower::{Layer, Service};

use super::{ProxyRequest, ProxyResponse, not_found};

pub type ResponseFuture = BoxFuture<'static, Result<ProxyResponse, Infallible>>;

pub type Handler = Arc<dyn Fn(ProxyRequest) -> ResponseFuture + Send + Sync>;

/// Our services are always ready: waiting is the proxy's own job, where it is ordered, bounded and counted.
pub fn handler<S>(service: S) -> Handler
where
    S: Service<ProxyRequest, Future = ResponseFuture> + Clone + Send + Sync + 'static,
{
    Arc::new(move |call| service.clone().call(call))
}

/// A port that serves one path, whatever the method.
pub fn one_route(path: &'static str, respond: impl Fn() -> Response<Bytes> + Send + Sync + 'static) -> Handler {
    Arc::new(move |call| {
        let response = if call.request.head.path() == path.as_bytes() { respond() } else { not_found() };
        Box::pin(std::future::ready(Ok(call.answer(response))))
    })
}

/// Looks at a request before the proxy does. To see how it ends, a stage adds an observer to its exchange.
pub trait Stage: Sync + 'static {
    fn enter(&'static self, call: ProxyRequest) -> Step;
}

pub enum Step {
    Next(ProxyRequest),
    /// The same, and the function makes the response out of the one that comes back.
    NextAndEdit(ProxyRequest, Box<dyn FnOnce(ResponseFuture) -> ResponseFuture>),
    Answer(ResponseFuture),
}

impl Step {
    pub fn answer(reply: ProxyResponse) -> Self {
        Self::Answer(Box::pin(std::future::ready(Ok(reply))))
    }
}

/// A stage as a tower layer. `None` is a stage that is switched off.
pub struct StageLayer<T: 'static>(Option<&'static T>);

impl<T> StageLayer<T> {
    pub fn new(stage: impl Into<Option<&'static T>>) -> Self {
        Self(stage.into())
    }
}

impl<T, S> Layer<S> for StageLayer<T> {
    type Service = Staged<T, S>;

    fn layer(&self, inner: S) -> Staged<T, S> {
        Staged { stage: self.0, inner }
    }
}

pub struct Staged<T: 'static, S> {
    stage: Option<&'static T>,
    inner: S,
}

impl<T, S: Clone> Clone for Staged<T, S> {
    fn clone(&self) -> Self {
        Self { stage: self.stage, inner: self.inner.clone() }
    }
}

impl<T: Stage, S: Service<ProxyRequest, Future = ResponseFuture, Response = ProxyResponse, Error = Infallible>>
    Service<ProxyRequest> for Staged<T, S>
{
    type Response = ProxyResponse;
    type Error = Infallible;
    type Future = ResponseFuture;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, call: ProxyRequest) -> ResponseFuture {
        let Some(stage) = self.stage else { return self.inner.call(call) };
        match stage.enter(call) {
            Step::Next(call) => self.inner.call(call),
            Step::NextAndEdit(call, edit) => edit(self.inner.call(call)),
            Step::Answer(answering) => answering,
        }
    }
}
