//! OTLP: its values, and sending it to a collector.

mod exporter;
mod retry;

use opentelemetry_proto::tonic::{
    common::v1::{AnyValue, KeyValue, any_value::Value},
    resource::v1::Resource,
};

pub use self::exporter::{Collector, Delivery, Exporter, Transport};

pub fn text(key: &str, value: impl Into<String>) -> KeyValue {
    attribute(key, Value::StringValue(value.into()))
}

pub fn integer(key: &str, value: impl Into<i64>) -> KeyValue {
    attribute(key, Value::IntValue(value.into()))
}

fn attribute(key: &str, value: Value) -> KeyValue {
    KeyValue { key: key.into(), value: Some(AnyValue { value: Some(value) }), ..KeyValue::default() }
}

pub fn unix_nanos(time: std::time::SystemTime) -> u64 {
    time.duration_since(std::time::UNIX_EPOCH).unwrap_or_default().as_nanos() as u64
}

pub fn resource(attributes: &std::collections::BTreeMap<String, String>) -> Resource {
    Resource { attributes: attributes.iter().map(|(key, value)| text(key, value)).collect(), ..Resource::default() }
}
