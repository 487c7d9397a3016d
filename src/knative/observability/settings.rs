//! The telemetry settings, in one form for all Knative releases.

use std::{collections::BTreeMap, net::IpAddr, time::Duration};

use crate::{
    knative::{kserve, traces::Sampler},
    net::tls,
    telemetry::otlp::Collector,
};

pub const PROMETHEUS_PORT: u16 = 9091;

#[derive(Default)]
pub struct Observability {
    pub metrics: Option<Metrics>,
    pub tracing: Option<Tracing>,
    pub request_log: Option<RequestLogging>,
    pub merged_metrics: Option<kserve::MergedPort>,
    pub resource: Resource,
}

/// OpenTelemetry's attributes of this process.
pub type Resource = BTreeMap<String, String>;

pub enum Metrics {
    /// Knative 1.14 to 1.18.
    OpenCensus(PrometheusPort),
    Prometheus(PrometheusPort),
    Push {
        collector: Collector,
        interval: Duration,
    },
}

pub struct PrometheusPort {
    pub ip: Option<IpAddr>,
    pub port: u16,
    pub tls: Option<(tls::Identity, tls::ClientAuth)>,
}

pub struct Tracing {
    /// `None` is standard output.
    pub collector: Option<Collector>,
    pub sampler: Sampler,
    pub batch_delay: Duration,
}

pub struct RequestLogging {
    pub template: String,
    pub includes_probes: bool,
}
