//! The admin port: status, metrics, and in `run` deploys and rollbacks that take no arguments. Commands that can run
//! other code go by the control socket.

mod access;
pub mod documents;
pub mod instances;
mod progress;
mod socket;

use std::sync::Arc;

use bytes::Bytes;
use http::{
    HeaderValue, Method, Response, StatusCode,
    header::{ACCESS_CONTROL_ALLOW_ORIGIN, ALLOW, CACHE_CONTROL, CONTENT_TYPE},
};
use prometheus::proto::MetricFamily;
use serde::Serialize;

pub use self::{access::PageAccess, socket::ControlSocket};
use self::{
    access::{OUTPUT_PATH, Viewer},
    documents::{Instance, Status},
};
use crate::{
    budget::Budget,
    health::Verdict,
    message::names::{ACCEPT, ORIGIN},
    process::SpecChanges,
    proxy::{Buffers, Diagnosis, Handler, Pages, ProxyRequest, ProxyResponse, document, not_found, plain_text},
    revision::{Control, Deployment, Refused, StatusStore},
    telemetry::metrics::{self, Load, metrics},
    upstream::Router,
};

const NO_REVISIONS: &str = "there are no revisions, because anteroom does not start this app";
const NOT_THE_OWNER: &str = "commands are taken only from root and the user who started anteroom, on a loopback --admin \
                             address, and never from a browser\n";
/// A client that accepts this gets a deploy's progress, not only its outcome.
pub const EVENT_STREAM: &str = "application/x-ndjson";

pub struct Admin {
    pub store: &'static StatusStore,
    pub router: &'static Router,
    pub budget: &'static Budget,
    pub buffers: &'static Buffers,
    /// `None` when anteroom does not run the app.
    pub control: Option<Control>,
    /// These two are `None` in a sidecar.
    pub pages: Option<(&'static Pages, PageAccess)>,
    pub instance: Option<Instance>,
}

impl Admin {
    pub fn handler(&'static self) -> Handler {
        Arc::new(move |call| Box::pin(async move { Ok(self.serve(call).await) }))
    }

    pub fn gather(&self) -> Vec<MetricFamily> {
        metrics().gather(self.load(), self.budget, &self.store.snapshot().current.conditions)
    }

    fn load(&self) -> Load {
        let Self { router, buffers, .. } = self;
        Load {
            buffering: router.receiving(),
            waiting: router.waiting(),
            running: router.running(),
            file_bytes: buffers.file_bytes(),
        }
    }

    async fn serve(&self, call: ProxyRequest) -> ProxyResponse {
        let is_read = matches!(call.request.head.method, Method::GET | Method::HEAD);
        let (path, is_from_a_page) =
            (String::from_utf8_lossy(call.request.head.path()).into_owned(), call.header(ORIGIN).is_some());
        let response = match (path.as_str(), &self.control) {
            ("/status", _) if is_read => {
                let viewer = Viewer::of(&call).await;
                json(StatusCode::OK, &Status::new(&self.store.snapshot(), self.load(), self.instance.as_ref(), viewer))
            }
            ("/metrics", _) if is_read => document(metrics::TEXT_CONTENT_TYPE, metrics::encode(&self.gather())),
            (OUTPUT_PATH, _) if is_read => {
                let viewer = Viewer::of(&call).await;
                self.output_for_page(&call, viewer)
            }
            ("/status" | "/metrics" | OUTPUT_PATH, _) => only("GET, HEAD"),
            ("/deploy" | "/rollback", _) if call.request.head.method != Method::POST => only("POST"),
            ("/deploy" | "/rollback", _) if is_from_a_page || Viewer::of(&call).await != Viewer::Owner => {
                plain_text(StatusCode::FORBIDDEN, NOT_THE_OWNER)
            }
            ("/deploy" | "/rollback", None) => plain_text(StatusCode::NOT_FOUND, format!("{NO_REVISIONS}\n")),
            ("/deploy", Some(control)) => {
                return report(call, control.deploy(SpecChanges::default()).await, Failure::Json).await;
            }
            ("/rollback", Some(control)) => return report(call, control.rollback(None).await, Failure::Text).await,
            _ => not_found(),
        };
        call.answer(response)
    }

    fn output_for_page(&self, call: &ProxyRequest, viewer: Viewer) -> Response<Bytes> {
        let pages = self.pages.as_ref().filter(|_| viewer == Viewer::Owner);
        let Some((pages, origin)) =
            pages.and_then(|(pages, access)| Some((pages, access.allowed_origin(&call.request.head)?)))
        else {
            return plain_text(StatusCode::FORBIDDEN, "this is for anteroom's error page; use /status\n");
        };
        let Diagnosis { ready: Verdict { message, .. }, output, .. } = pages.diagnose();
        // An app that could not be started has printed nothing, and the page itself leaves out which program that was.
        let has_more_to_say = output.is_empty() && message.summary() != message.public_summary();
        let mut response = plain_text(StatusCode::OK, if has_more_to_say { message.summary().into() } else { output });
        response.headers_mut().insert(ACCESS_CONTROL_ALLOW_ORIGIN, origin);
        response.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
        response
    }
}

/// How a route answers when its revision gets no traffic.
enum Failure {
    /// 422, with the outcome.
    Json,
    /// 409, with the reason.
    Text,
}

async fn report(call: ProxyRequest, begun: Result<Deployment, Refused>, failure: Failure) -> ProxyResponse {
    if let Err(Refused::ShuttingDown) = begun {
        return call.answer(plain_text(StatusCode::SERVICE_UNAVAILABLE, "shutting down\n"));
    }
    if call.header(ACCEPT) == Some(EVENT_STREAM.as_bytes()) {
        let mut response = Response::new(progress::events(begun));
        response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(EVENT_STREAM));
        return call.exchange.stream(response);
    }
    let outcome = progress::outcome(begun).await;
    call.answer(match failure {
        _ if outcome.routed => json(StatusCode::OK, &outcome),
        Failure::Json => json(StatusCode::UNPROCESSABLE_ENTITY, &outcome),
        Failure::Text => plain_text(StatusCode::CONFLICT, format!("{}\n", outcome.summary)),
    })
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
