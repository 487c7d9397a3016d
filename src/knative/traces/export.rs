//! Sending spans in batches, to a collector or to standard output.

use std::time::Duration;

use opentelemetry_proto::tonic::{
    collector::trace::v1::ExportTraceServiceRequest,
    trace::v1::{ResourceSpans, ScopeSpans, Span, span::SpanKind},
};
use tokio::{
    sync::mpsc,
    time::{Instant, sleep_until},
};
use tokio_util::sync::CancellationToken;

use super::printed;
use crate::{
    knative::{
        observability::{Resource, Tracing},
        semantics::{HTTP, KNATIVE, Scope},
    },
    telemetry::{
        Sink,
        metrics::{Dropped, metrics},
        otlp::{self, Delivery, Exporter},
    },
};

const BATCH: usize = 512;

pub async fn run(settings: Tracing, resource: Resource, mut queue: mpsc::Receiver<Vec<Span>>, stop: CancellationToken) {
    let resource = otlp::resource(&resource);
    let mut exporter = settings.collector.map(|collector| Exporter::new(collector, Duration::MAX, stop.clone()));
    while let Some(mut batch) = next_batch(&mut queue, settings.batch_delay, &stop).await {
        let Some(exporter) = &mut exporter else {
            for line in batch.iter().flat_map(|span| printed::line(span, scope(span), &resource.attributes)) {
                Sink::stdout().write(line.as_bytes(), Dropped::Span);
            }
            continue;
        };
        let count = batch.len();
        let scopes = [HTTP, KNATIVE].map(|it| {
            let spans = batch.extract_if(.., |span| scope(span) == it).collect();
            ScopeSpans { scope: Some(it.to_otlp()), spans, ..Default::default() }
        });
        let spans =
            ResourceSpans { resource: Some(resource.clone()), scope_spans: scopes.into(), ..Default::default() };
        match exporter.export(&ExportTraceServiceRequest { resource_spans: vec![spans] }).await {
            Delivery::Whole => {}
            Delivery::Partial(rejected) => metrics().dropped(Dropped::Span, rejected.min(count)),
            Delivery::Failed => metrics().dropped(Dropped::Span, count),
        }
    }
}

/// `None` once stopped and empty.
async fn next_batch(
    queue: &mut mpsc::Receiver<Vec<Span>>,
    delay: Duration,
    stop: &CancellationToken,
) -> Option<Vec<Span>> {
    let mut batch = Vec::new();
    let mut due = None;
    while batch.len() < BATCH {
        tokio::select! {
            biased;
            Some(spans) = queue.recv() => batch.extend(spans),
            () = stop.cancelled() => break,
            () = sleep_until(due.unwrap_or_else(Instant::now)), if due.is_some() => break,
        }
        due = due.or_else(|| Instant::now().checked_add(delay));
    }
    (!batch.is_empty()).then_some(batch)
}

fn scope(span: &Span) -> Scope {
    if span.kind() == SpanKind::Internal { KNATIVE } else { HTTP }
}
