//! Knative's spans. A request carries only its ids; the spans are made from its record when it ends.

mod context;
mod export;
mod printed;

use std::{net::SocketAddr, time::SystemTime};

pub use context::{Sampler, TRACEPARENT, TraceParent};
use http::Version;
use opentelemetry_proto::tonic::{
    common::v1::KeyValue,
    trace::v1::{Span, Status, span::SpanKind, status::StatusCode},
};
use tokio::{sync::mpsc, time::Instant};
use tokio_util::sync::CancellationToken;

use super::{
    header,
    headers::RouteTag,
    observability::{Resource, Tracing},
    protocol_version,
    semantics::{self, Hop, split_host},
};
use crate::{
    message::{
        Name,
        names::{USER_AGENT, X_FORWARDED_FOR},
    },
    proxy::{Observer, ProxyRequest, Record, Stage, Step},
    telemetry::{
        metrics::{Dropped, metrics},
        otlp::{integer, text, unix_nanos},
    },
};

const TRACESTATE: Name = Name::new("Tracestate");
/// Requests whose spans wait for the exporter.
const QUEUE: usize = 1024;
/// With the queue's length, this bounds its memory.
const MAX_ATTRIBUTE_BYTES: usize = 1024;

pub struct Tracer {
    sampler: Sampler,
    has_breaker: bool,
    queue: mpsc::Sender<Vec<Span>>,
}

impl Tracer {
    /// The future exports, and after `stop` resolves once it has flushed.
    pub fn start(
        settings: Tracing,
        resource: Resource,
        has_breaker: bool,
        stop: CancellationToken,
    ) -> (&'static Self, impl Future<Output = ()>) {
        let (queue, spans) = mpsc::channel(QUEUE);
        (
            crate::forever(Self { sampler: settings.sampler, has_breaker, queue }),
            export::run(settings, resource, spans, stop),
        )
    }
}

impl Stage for Tracer {
    fn enter(&'static self, mut call: ProxyRequest) -> Step {
        let parent = TraceParent::parse(header(&call.request.head.headers, TRACEPARENT));
        let outgoing = self.sampler.child_of(parent);
        if parent.is_none() {
            call.request.head.headers.remove(TRACESTATE);
        }
        call.request.head.headers.set(TRACEPARENT, outgoing.header().as_bytes());
        if outgoing.sampled {
            let traced = Traced::new(self, &call, parent, outgoing);
            call.exchange.charge_for(traced.footprint());
            call.exchange.observe(traced);
        }
        Step::Next(call)
    }
}

struct Traced {
    tracer: &'static Tracer,
    parent: Option<TraceParent>,
    /// What the app is sent. Its span id is the client span's.
    outgoing: TraceParent,
    state: String,
    began: SystemTime,
    method: &'static str,
    version: Version,
    target: String,
    attributes: Vec<KeyValue>,
}

fn bounded(bytes: &[u8]) -> String {
    super::text(&bytes[..bytes.len().min(MAX_ATTRIBUTE_BYTES)])
}

impl Traced {
    fn new(tracer: &'static Tracer, call: &ProxyRequest, parent: Option<TraceParent>, outgoing: TraceParent) -> Self {
        let request = &call.request.head;
        let peer = call.exchange.peer();
        let headers = &request.headers;
        let host = bounded(request.host().unwrap_or_default());
        let method = semantics::method(&request.method);
        let (address, port) = split_host(&host);
        let client = headers.items(X_FORWARDED_FOR).next().unwrap_or(peer.ip_text.as_bytes());
        let mut attributes = vec![
            text("http.request.method", method),
            text("url.scheme", if peer.is_tls { "https" } else { "http" }),
            text("url.path", bounded(request.path())),
            text("server.address", address),
            text("client.address", bounded(client)),
            text("network.peer.address", peer.address.ip().to_string()),
            integer("network.peer.port", peer.address.port()),
            text("network.protocol.version", protocol_version(request.version)),
            text("kn.route.tag", bounded(RouteTag::of(call).attribute())),
        ];
        attributes.extend(port.map(|port| integer("server.port", port)));
        attributes.extend(headers.get(USER_AGENT).map(|agent| text("user_agent.original", bounded(agent))));
        let target = bounded(request.path_and_query());
        let state = bounded(header(headers, TRACESTATE));
        Self {
            tracer,
            parent,
            outgoing,
            state,
            began: SystemTime::now(),
            method,
            version: request.version,
            target,
            attributes,
        }
    }

    /// About what it takes in memory.
    fn footprint(&self) -> usize {
        let attributes: usize =
            self.attributes.iter().map(|it| size_of::<KeyValue>() + prost::Message::encoded_len(it)).sum();
        size_of::<Self>() + self.state.len() + self.target.len() + attributes
    }

    fn client_attributes(&self, record: &Record, app: SocketAddr) -> Vec<KeyValue> {
        vec![
            text("http.request.method", self.method),
            text("url.full", format!("http://{app}{}", self.target)),
            text("server.address", app.ip().to_string()),
            integer("server.port", app.port()),
            text("network.protocol.version", protocol_version(self.version)),
            match Hop::of(record) {
                Hop::Failed(error) => text("error.type", error),
                _ => integer("http.response.status_code", record.status_code()),
            },
        ]
    }

    fn spans(mut self, record: &Record) -> Vec<Span> {
        let mut attributes = std::mem::take(&mut self.attributes);
        attributes.push(integer("http.response.status_code", record.status_code()));
        let sizes =
            [("http.request.body.size", record.request_bytes), ("http.response.body.size", record.response_bytes)];
        attributes.extend(sizes.into_iter().filter(|(_, size)| *size > 0).map(|(key, size)| integer(key, size as i64)));

        let time = |instant: Instant| unix_nanos(self.began + (instant - record.started));
        let span = |name: &str, kind: SpanKind, parent: &[u8], from, to| Span {
            trace_id: self.outgoing.trace.to_be_bytes().into(),
            span_id: context::new_span_id().to_be_bytes().into(),
            parent_span_id: parent.into(),
            trace_state: self.state.clone(),
            name: name.into(),
            kind: kind.into(),
            start_time_unix_nano: time(from),
            end_time_unix_nano: time(to),
            ..Span::default()
        };
        let failed_from = |status| {
            (record.status_code() >= status).then(|| Status { code: StatusCode::Error.into(), ..Status::default() })
        };
        let remote = self.parent.map(|parent| parent.span.to_be_bytes().to_vec()).unwrap_or_default();
        let name = if self.method == semantics::OTHER { "HTTP" } else { self.method };
        let server = Span {
            attributes,
            status: failed_from(500),
            ..span(name, SpanKind::Server, &remote, record.started, record.ended)
        };
        let proxy = span("kn.queueproxy.proxy", SpanKind::Internal, &server.span_id, record.started, record.ended);

        let mut spans = Vec::new();
        if let Some(received) = record.received.filter(|&received| record.ready > received) {
            spans.push(span("anteroom.hold", SpanKind::Internal, &proxy.span_id, received, record.ready));
        }
        let mut innermost = proxy.span_id.clone();
        if self.tracer.has_breaker {
            let until = record.admitted.unwrap_or(record.ended);
            let wait = span("kn.queueproxy.wait", SpanKind::Internal, &proxy.span_id, record.ready, until);
            innermost.clone_from(&wait.span_id);
            spans.push(wait);
        }
        if let Some((admitted, app)) = record.admitted.zip(record.app) {
            spans.push(Span {
                span_id: self.outgoing.span.to_be_bytes().into(),
                attributes: self.client_attributes(record, app),
                status: failed_from(400),
                ..span(&format!("HTTP {}", self.method), SpanKind::Client, &innermost, admitted, record.ended)
            });
        }
        spans.extend([proxy, server]);
        spans
    }
}

impl Observer for Traced {
    fn finished(self: Box<Self>, record: &Record) {
        if let Err(refused) = self.tracer.queue.try_send(self.spans(record)) {
            metrics().dropped(Dropped::Span, refused.into_inner().len());
        }
    }
}
