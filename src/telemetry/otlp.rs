//! Sending OTLP to a collector, over gRPC or HTTP.

use std::{path::PathBuf, time::Duration};

use anyhow::{Context, ensure};
use http::{HeaderMap, Method, Request, Uri, Version, header::CONTENT_TYPE};
use opentelemetry_proto::tonic::{
    common::v1::{AnyValue, KeyValue, any_value::Value},
    resource::v1::Resource,
};

use crate::net::{client::Client, grpc, tls};

const TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transport {
    Grpc,
    Http,
}

#[derive(Clone, Debug)]
pub struct Collector {
    pub transport: Transport,
    /// Complete, with the gRPC method or the signal's path.
    pub url: Uri,
    pub headers: HeaderMap,
    pub authorities: Option<PathBuf>,
}

pub struct Exporter {
    collector: Collector,
    /// Made again after a failure, which reads a renewed file of authorities.
    client: Option<Client>,
    failing: bool,
}

impl Exporter {
    pub fn new(collector: Collector) -> Self {
        Self { collector, client: None, failing: false }
    }

    /// Returns whether the collector took it. An outage is logged once.
    pub async fn export(&mut self, request: &impl prost::Message) -> bool {
        let sent = tokio::time::timeout(TIMEOUT, self.send(request.encode_to_vec())).await;
        let sent = sent.context("no answer in time").flatten();
        if let (Err(error), false) = (&sent, self.failing) {
            tracing::warn!("cannot export to {}, dropping data until it recovers: {error:#}", self.collector.url);
        }
        self.failing = sent.is_err();
        !self.failing
    }

    async fn send(&mut self, message: Vec<u8>) -> anyhow::Result<()> {
        let Collector { transport, url, headers, authorities } = &self.collector;
        let version = if *transport == Transport::Grpc { Version::HTTP_2 } else { Version::HTTP_11 };
        let client = match self.client.take() {
            Some(client) => client,
            None => Client::new(tls::trusting(authorities.as_deref(), version)?, version),
        };
        let head = headers.iter().fold(Request::builder().uri(url), |head, (name, value)| head.header(name, value));
        if *transport == Transport::Grpc {
            grpc::call(&client, head, &message).await?;
        } else {
            let head = head.method(Method::POST).header(CONTENT_TYPE, "application/x-protobuf");
            let status = client.send(head.body(message.into())?).await?.status();
            ensure!(status.is_success(), "status {status}");
        }
        self.client = Some(client);
        Ok(())
    }
}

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
