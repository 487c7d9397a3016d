//! The admin port: status, metrics, and in `run` the deploy and rollback commands.

mod access;
pub mod documents;

use std::sync::Arc;

use bytes::Bytes;
use http::{
    HeaderValue, Method, Response, StatusCode,
    header::{ACCEPT, ACCESS_CONTROL_ALLOW_ORIGIN, ALLOW, CACHE_CONTROL, CONTENT_TYPE, ORIGIN},
};
use prometheus::proto::MetricFamily;
use serde::Serialize;
use tokio::sync::{broadcast::error::RecvError, mpsc};

pub use self::access::PageAccess;
use self::{
    access::{OUTPUT_PATH, Viewer},
    documents::{DeployEvent, Outcome, Status},
};
use crate::{
    health::Verdict,
    proxy::{Handler, ProxyRequest, ProxyResponse, document, not_found, plain_text},
    revision::{Control, Deployment, StatusStore},
    telemetry::metrics::{self, metrics},
    upstream::Router,
};

/// A client that accepts this gets a deploy's progress, not only its outcome.
pub const EVENT_STREAM: &str = "application/x-ndjson";

pub struct Admin {
    pub store: &'static StatusStore,
    pub router: &'static Router,
    /// `None` when anteroom does not run the app.
    pub control: Option<Control>,
    /// `None` when no error page needs the output from here.
    pub page_access: Option<PageAccess>,
}

impl Admin {
    pub fn handler(&'static self) -> Handler {
        Arc::new(move |call| Box::pin(async move { Ok(self.serve(call).await) }))
    }

    pub fn gather(&self) -> Vec<MetricFamily> {
        metrics().gather(self.router.waiting(), self.router.running(), &self.store.snapshot().current.conditions)
    }

    async fn serve(&self, call: ProxyRequest) -> ProxyResponse {
        let viewer = Viewer::of(&call);
        let may_command = viewer == Viewer::Local && !call.request.headers().contains_key(ORIGIN);
        let is_read = matches!(*call.request.method(), Method::GET | Method::HEAD);
        let response = match (call.request.uri().path(), &self.control) {
            ("/status", _) if is_read => json(StatusCode::OK, &Status::new(&self.store.snapshot(), viewer)),
            ("/metrics", _) if is_read => document(metrics::TEXT_CONTENT_TYPE, metrics::encode(&self.gather())),
            (OUTPUT_PATH, _) if is_read => self.output_for_page(&call, viewer),
            ("/status" | "/metrics" | OUTPUT_PATH, _) => only("GET, HEAD"),
            ("/deploy" | "/rollback", _) if call.request.method() != Method::POST => only("POST"),
            ("/deploy" | "/rollback", _) if !may_command => plain_text(
                StatusCode::FORBIDDEN,
                "commands are taken only from this machine, on a loopback --admin address, and never from a browser\n",
            ),
            ("/deploy" | "/rollback", None) => {
                plain_text(StatusCode::NOT_FOUND, "there are no revisions, because anteroom does not start this app\n")
            }
            ("/deploy", Some(control)) => match control.deploy().await {
                Some(deployment) => return deploy(call, deployment).await,
                None => shutting_down(),
            },
            ("/rollback", Some(control)) => match control.rollback().await {
                Some(Ok(name)) => json(StatusCode::OK, &Outcome::new(name, Some(Verdict::holds()))),
                Some(Err(why)) => plain_text(StatusCode::CONFLICT, format!("{why}\n")),
                None => shutting_down(),
            },
            _ => not_found(),
        };
        call.answer(response)
    }

    fn output_for_page(&self, call: &ProxyRequest, viewer: Viewer) -> Response<Bytes> {
        let access = self.page_access.as_ref().filter(|_| viewer == Viewer::Local);
        let Some(origin) = access.and_then(|access| access.allowed_origin(&call.request)) else {
            return plain_text(StatusCode::FORBIDDEN, "this is for anteroom's error page; use /status\n");
        };
        let mut response = plain_text(StatusCode::OK, self.store.snapshot().output());
        response.headers_mut().insert(ACCESS_CONTROL_ALLOW_ORIGIN, origin.clone());
        response.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
        response
    }
}

async fn deploy(call: ProxyRequest, deployment: Deployment) -> ProxyResponse {
    if call.request.headers().get(ACCEPT).is_none_or(|accept| accept != EVENT_STREAM) {
        let outcome = Outcome::new(deployment.name, deployment.verdict.await.ok());
        return call
            .answer(json(if outcome.routed { StatusCode::OK } else { StatusCode::UNPROCESSABLE_ENTITY }, &outcome));
    }
    let (events, stream) = mpsc::channel(16);
    tokio::spawn(narrate(deployment, events));
    let mut response = Response::new(stream);
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(EVENT_STREAM));
    call.exchange.stream(response)
}

/// Ends early when the client leaves. The deploy itself goes on.
async fn narrate(deployment: Deployment, events: mpsc::Sender<Bytes>) -> Option<()> {
    let Deployment { name, displaces, mut output, mut verdict } = deployment;
    let send = async |event: DeployEvent| {
        events.send([serde_json::to_vec(&event).ok()?, b"\n".into()].concat().into()).await.ok()
    };
    let printed = |bytes: Bytes| DeployEvent::Output(String::from_utf8_lossy(&bytes).into());
    send(DeployEvent::Started { revision: name.clone(), displaces }).await?;
    let mut is_printing = true;
    let verdict = loop {
        tokio::select! {
            biased;
            verdict = &mut verdict => break verdict.ok(),
            () = events.closed() => return None,
            piece = output.recv(), if is_printing => match piece {
                Ok(bytes) => send(printed(bytes)).await?,
                Err(RecvError::Lagged(_)) => send(printed("\n[some output was skipped]\n".into())).await?,
                Err(RecvError::Closed) => is_printing = false,
            },
        }
    };
    for _ in 0..output.len() {
        if let Ok(bytes) = output.try_recv() {
            send(printed(bytes)).await?;
        }
    }
    send(DeployEvent::Outcome(Outcome::new(name, verdict))).await
}

fn json(status: StatusCode, body: &impl Serialize) -> Response<Bytes> {
    let mut response = document("application/json", serde_json::to_string_pretty(body).unwrap_or_default() + "\n");
    *response.status_mut() = status;
    response
}

fn only(methods: &'static str) -> Response<Bytes> {
    let mut response = plain_text(StatusCode::METHOD_NOT_ALLOWED, format!("use {methods}\n"));
    response.headers_mut().insert(ALLOW, HeaderValue::from_static(methods));
    response
}

fn shutting_down() -> Response<Bytes> {
    plain_text(StatusCode::SERVICE_UNAVAILABLE, "shutting down\n")
}
