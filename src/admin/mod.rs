//! One set of routes, on the admin port and on the owner's control socket: status, metrics, output and commands.

mod access;
mod commands;
pub mod documents;
pub mod instances;
mod json;
mod logs;
pub mod messages;
mod progress;
mod socket;
mod usage;

use std::sync::Arc;

use bytes::Bytes;
use http::{
    HeaderValue, Method, Response, StatusCode,
    header::{ACCESS_CONTROL_ALLOW_ORIGIN, ALLOW, CACHE_CONTROL},
};
use prometheus::proto::MetricFamily;
use tracing::debug;

pub use self::{
    access::PageAccess,
    commands::{Command, EVENT_STREAM, Entrance},
    logs::{LogsQuery, Part},
    socket::ControlSocket,
};
use self::{
    access::{OUTPUT_PATH, Viewer},
    documents::{Description, Instance, Status},
    json::json,
    logs::LOGS_PATH,
};
use crate::{
    budget::Budget,
    health::Verdict,
    message::names::ORIGIN,
    proxy::{Buffers, Diagnosis, Handler, Pages, ProxyRequest, ProxyResponse, document, not_found, plain_text},
    revision::{Control, StatusStore},
    telemetry::{
        metrics::{self, Load, metrics},
        revisions,
    },
    upstream::Router,
};

const NO_REVISIONS: &str = "there are no revisions, because anteroom does not start this app";
const NOT_THE_OWNER: &str = "commands are taken only from root and the user who started anteroom, on a loopback --admin \
                             address, and never from a browser\n";

pub const STOP_PATH: &str = "/stop";
const INSTANCE_PATH: &str = "/instance";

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
    pub fn handler(&'static self, entrance: Entrance) -> Handler {
        let entrance = crate::forever(entrance);
        Arc::new(move |call| Box::pin(async move { Ok(self.serve(call, entrance).await) }))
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

    async fn serve(&'static self, call: ProxyRequest, entrance: &Entrance) -> ProxyResponse {
        let path = String::from_utf8_lossy(call.request.head.path()).into_owned();
        let command = Command::at(&path);
        let method = &call.request.head.method;
        let is_read = matches!(*method, Method::GET | Method::HEAD);
        let is_post = method == Method::POST;
        let response = match (path.as_str(), entrance) {
            ("/status" | "/metrics" | OUTPUT_PATH | LOGS_PATH, _) if !is_read => only("GET, HEAD"),
            ("/status", _) => self.status(Viewer::of(&call).await).await,
            ("/metrics", _) => self.metrics().await,
            (OUTPUT_PATH, _) => {
                let viewer = Viewer::of(&call).await;
                self.output_for_page(&call, viewer)
            }
            (INSTANCE_PATH, Entrance::Socket { .. }) => {
                json(StatusCode::OK, &self.instance.as_ref().map(|it| Description::new(it, &self.store.snapshot())))
            }
            (STOP_PATH, Entrance::Socket { stop }) if is_post => return commands::stop(call, stop),
            _ if command.is_none() && path != LOGS_PATH => not_found(),
            _ if command.is_some() && !is_post => only("POST"),
            _ if call.header(ORIGIN).is_some() || Viewer::of(&call).await != Viewer::Owner => {
                plain_text(StatusCode::FORBIDDEN, NOT_THE_OWNER)
            }
            _ => match (&self.control, command) {
                (None, _) => plain_text(StatusCode::NOT_FOUND, format!("{NO_REVISIONS}\n")),
                (Some(control), Some(command)) => return command.obey(call, control, entrance).await,
                (Some(_), None) => return logs::serve(call, self.store),
            },
        };
        call.answer(response)
    }

    async fn status(&self, viewer: Viewer) -> Response<Bytes> {
        let snapshot = self.store.snapshot();
        let usage = usage::measure(&snapshot, self.router).await;
        json(StatusCode::OK, &Status::new(&snapshot, self.load(), &usage, self.instance.as_ref(), viewer))
    }

    async fn metrics(&self) -> Response<Bytes> {
        let usage = usage::measure(&self.store.snapshot(), self.router).await;
        let by_revision = revisions::gather(&Vec::from_iter(usage.values()));
        let by_revision =
            by_revision.inspect_err(|error| debug!("no metrics by revision: {error}")).unwrap_or_default();
        document(metrics::TEXT_CONTENT_TYPE, metrics::encode(&[self.gather(), by_revision].concat()))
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

fn only(methods: &'static str) -> Response<Bytes> {
    let mut response = plain_text(StatusCode::METHOD_NOT_ALLOWED, format!("use {methods}\n"));
    response.headers_mut().insert(ALLOW, HeaderValue::from_static(methods));
    response
}
