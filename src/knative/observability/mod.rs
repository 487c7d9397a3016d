//! The telemetry that the operator has asked for, in the variables of whichever Knative release runs the pod.
//!
//! These settings are cluster-wide, so a mistake in one must not stop a pod. It gives a warning, and either a default or
//! no such telemetry.

mod collector;
mod opencensus;
mod opentelemetry;

use std::{collections::BTreeMap, net::IpAddr, time::Duration};

use super::{Identity, Variables, environment::Release, kserve, traces::Sampler};
use crate::{net::tls, telemetry::otlp::Collector};

const PROMETHEUS_PORT: u16 = 9091;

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

impl Observability {
    pub fn read(variables: &Variables, identity: &Identity, warnings: &mut Vec<String>) -> Self {
        let mut reader = Reader { variables, warnings };
        let settings = match variables.release() {
            Release::Before1_19 => opencensus::read(&mut reader),
            Release::Current => opentelemetry::read(identity, &mut reader),
        };
        let merged_metrics = reader.or_off("KServe's merged metrics", kserve::MergedPort::read(variables));
        Self { merged_metrics, ..settings }
    }
}

/// Turns each mistake into a warning.
struct Reader<'a> {
    variables: &'a Variables,
    warnings: &'a mut Vec<String>,
}

impl Reader<'_> {
    fn or_ignored<T: Default>(&mut self, value: anyhow::Result<T>) -> T {
        value.map_err(|error| self.warnings.push(format!("{error:#}; it is ignored"))).unwrap_or_default()
    }

    fn or_off<T>(&mut self, what: &str, value: anyhow::Result<Option<T>>) -> Option<T> {
        value.map_err(|error| self.warnings.push(format!("{what} are off: {error:#}"))).unwrap_or_default()
    }

    fn parse<T: std::str::FromStr<Err: std::fmt::Display>>(&mut self, name: &str) -> Option<T> {
        self.or_ignored(self.variables.parse(name))
    }

    fn flag(&mut self, name: &str) -> bool {
        self.or_ignored(self.variables.flag(name))
    }

    fn warn_of_profiling(&mut self, setting: &str) {
        self.warnings.push(format!("{setting} is enabled, but anteroom has no pprof port"));
    }
}
