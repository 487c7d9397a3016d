//! OpenTelemetry's HTTP conventions as the Go sidecar applies them, shared by metrics and spans.

use http::Method;

use crate::{proxy::Record, telemetry::metrics::Outcome};

/// An instrumentation scope. Queries may select by it, so these are the Go sidecar's.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Scope {
    pub name: &'static str,
    pub version: &'static str,
}

pub const KNATIVE: Scope = Scope { name: "knative.dev/serving/pkg/queue", version: "" };
pub const HTTP: Scope =
    Scope { name: "go.opentelemetry.io/contrib/instrumentation/net/http/otelhttp", version: "0.69.0" };

pub const OTHER: &str = "_OTHER";

impl Scope {
    pub fn to_otlp(self) -> opentelemetry_proto::tonic::common::v1::InstrumentationScope {
        let name = self.name.into();
        let version = self.version.into();
        opentelemetry_proto::tonic::common::v1::InstrumentationScope { name, version, ..Default::default() }
    }
}

pub fn method(method: &Method) -> &'static str {
    const KNOWN: [&str; 9] = ["GET", "POST", "PUT", "DELETE", "HEAD", "OPTIONS", "PATCH", "CONNECT", "TRACE"];
    KNOWN.into_iter().find(|known| method == known).unwrap_or(OTHER)
}

pub fn split_host(authority: &str) -> (&str, Option<u16>) {
    let split = authority.rsplit_once(':').and_then(|(host, port)| Some((host, Some(port.parse().ok()?))));
    let (host, port) = split.unwrap_or((authority, None));
    (host.trim_matches(['[', ']']), port)
}

/// How the hop to the app went.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hop {
    NotMade,
    Answered,
    /// With its `error.type`.
    Failed(&'static str),
}

impl Hop {
    pub fn of(record: &Record) -> Self {
        match (record.admitted, record.responded, record.outcome) {
            (None, ..) => Self::NotMade,
            (_, Some(_), _) => Self::Answered,
            (_, None, Outcome::Timeout) => Self::Failed("timeout"),
            (_, None, Outcome::ClientLeft | Outcome::ClientStalled) => Self::Failed("canceled"),
            (_, None, _) => Self::Failed("connection_error"),
        }
    }
}
