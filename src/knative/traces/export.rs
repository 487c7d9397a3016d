//! Sending spans in batches, to a collector or to standard output.

use std::time::{Duration, UNIX_EPOCH};

use opentelemetry_proto::tonic::{
    collector::trace::v1::ExportTraceServiceRequest,
    common::v1::{KeyValue, any_value::Value},
    trace::v1::{ResourceSpans, ScopeSpans, Span, span::SpanKind},
};
use serde_json::json;
use tokio::{
    sync::mpsc,
    time::{Instant, sleep_until},
};
use tokio_util::sync::CancellationToken;

use crate::{
    knative::{
        observability::{Resource, Tracing},
        semantics::{HTTP, KNATIVE, Scope},
    },
    telemetry::{
        Sink,
        metrics::{Dropped, metrics},
        otlp::{self, Exporter},
    },
};

const BATCH: usize = 512;

pub async fn run(settings: Tracing, resource: Resource, mut queue: mpsc::Receiver<Vec<Span>>, stop: CancellationToken) {
    let resource = otlp::resource(&resource);
    let mut exporter = settings.collector.map(Exporter::new);
    while let Some(mut batch) = next_batch(&mut queue, settings.batch_delay, &stop).await {
        let Some(exporter) = &mut exporter else {
            for span in &batch {
                Sink::stdout()
                    .write(format!("{}\n", as_go_prints(span, &resource.attributes)).as_bytes(), Dropped::Span);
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
        if !exporter.export(&ExportTraceServiceRequest { resource_spans: vec![spans] }).await {
            metrics().dropped(Dropped::Span, count);
        }
    }
}

/// `None` once stopped and empty.
async fn next_batch(
    queue: &mut mpsc::Receiver<Vec<Span>>,
    delay: Duration,
    stop: &CancellationToken,
) -> Option<Vec<Span>> {
    let (mut batch, mut due) = (Vec::new(), None);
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

/// The layout of the Go SDK's stdout exporter, for whatever reads those lines today.
fn as_go_prints(span: &Span, resource: &[KeyValue]) -> serde_json::Value {
    let attributes = |attributes: &[KeyValue]| -> Vec<_> {
        let typed = |attribute: &KeyValue| match attribute.value.as_ref().and_then(|any| any.value.as_ref()) {
            Some(Value::IntValue(number)) => json!({"Type": "INT64", "Value": number}),
            Some(Value::StringValue(text)) => json!({"Type": "STRING", "Value": text}),
            _ => json!(null),
        };
        attributes.iter().map(|attribute| json!({"Key": attribute.key, "Value": typed(attribute)})).collect()
    };
    let context = |id: &[u8]| match id {
        [] => json!({"TraceID": "0".repeat(32), "SpanID": "0".repeat(16), "TraceFlags": "00", "TraceState": ""}),
        _ => {
            json!({"TraceID": hex::encode(&span.trace_id), "SpanID": hex::encode(id), "TraceFlags": "01", "TraceState": span.trace_state})
        }
    };
    let time = |nanos| humantime::format_rfc3339_nanos(UNIX_EPOCH + Duration::from_nanos(nanos)).to_string();
    json!({
        "Name": span.name,
        "SpanContext": context(&span.span_id),
        "Parent": context(&span.parent_span_id),
        "SpanKind": span.kind,
        "StartTime": time(span.start_time_unix_nano),
        "EndTime": time(span.end_time_unix_nano),
        "Attributes": attributes(&span.attributes),
        "Status": {"Code": if span.status.is_some() { "Error" } else { "Unset" }, "Description": ""},
        "Resource": attributes(resource),
        "InstrumentationScope": {"Name": scope(span).name, "Version": scope(span).version},
    })
}
