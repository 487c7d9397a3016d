//! The telemetry that the operator has asked for, in the variables of whichever Knative release runs the pod.
//!
//! These settings are cluster-wide, so a mistake in one must not stop a pod. It gives a warning, and either a default or
//! no such telemetry.

mod collector;
mod opencensus;
mod opentelemetry;
mod reader;
mod settings;

use self::reader::Reader;
pub use self::settings::{Metrics, Observability, PrometheusPort, RequestLogging, Resource, Tracing};
use super::{Identity, Variables, environment::Release, kserve};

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
