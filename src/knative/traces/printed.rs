//! A span in the layout of the Go SDK's stdout exporter, for whatever reads those lines today.

use std::time::{Duration, UNIX_EPOCH};

use opentelemetry_proto::tonic::{
    common::v1::{KeyValue, any_value},
    trace::v1::Span,
};
use serde::Serialize;

use crate::knative::semantics::Scope;

pub fn line(span: &Span, scope: Scope, resource: &[KeyValue]) -> serde_json::Result<String> {
    let time = |nanos| humantime::format_rfc3339_nanos(UNIX_EPOCH + Duration::from_nanos(nanos)).to_string();
    let printed = Printed {
        name: &span.name,
        span_context: Context::of(span, &span.span_id),
        parent: Context::of(span, &span.parent_span_id),
        span_kind: span.kind,
        start_time: time(span.start_time_unix_nano),
        end_time: time(span.end_time_unix_nano),
        attributes: span.attributes.iter().map(Attribute::of).collect(),
        status: Status { code: if span.status.is_some() { "Error" } else { "Unset" }, description: "" },
        resource: resource.iter().map(Attribute::of).collect(),
        instrumentation_scope: Library { name: scope.name, version: scope.version },
    };
    Ok(serde_json::to_string(&printed)? + "\n")
}

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct Printed<'a> {
    name: &'a str,
    span_context: Context<'a>,
    parent: Context<'a>,
    span_kind: i32,
    start_time: String,
    end_time: String,
    attributes: Vec<Attribute<'a>>,
    status: Status,
    resource: Vec<Attribute<'a>>,
    instrumentation_scope: Library,
}

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct Context<'a> {
    #[serde(rename = "TraceID")]
    trace_id: String,
    #[serde(rename = "SpanID")]
    span_id: String,
    trace_flags: &'static str,
    trace_state: &'a str,
}

impl<'a> Context<'a> {
    fn of(span: &'a Span, id: &[u8]) -> Self {
        match id {
            [] => Self { trace_id: "0".repeat(32), span_id: "0".repeat(16), trace_flags: "00", trace_state: "" },
            _ => Self {
                trace_id: hex::encode(&span.trace_id),
                span_id: hex::encode(id),
                trace_flags: "01",
                trace_state: &span.trace_state,
            },
        }
    }
}

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct Attribute<'a> {
    key: &'a str,
    value: Option<Value<'a>>,
}

#[derive(Serialize)]
#[serde(tag = "Type", content = "Value", rename_all = "UPPERCASE")]
enum Value<'a> {
    Int64(i64),
    String(&'a str),
}

impl<'a> Attribute<'a> {
    fn of(attribute: &'a KeyValue) -> Self {
        let value = match attribute.value.as_ref().and_then(|any| any.value.as_ref()) {
            Some(any_value::Value::IntValue(number)) => Some(Value::Int64(*number)),
            Some(any_value::Value::StringValue(text)) => Some(Value::String(text)),
            _ => None,
        };
        Self { key: &attribute.key, value }
    }
}

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct Status {
    code: &'static str,
    description: &'static str,
}

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct Library {
    name: &'static str,
    version: &'static str,
}
