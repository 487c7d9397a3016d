//! The variables of Knative 1.14 to 1.18.

use super::{Metrics, Observability, PrometheusPort, RequestLogging, reader::Reader, settings::PROMETHEUS_PORT};
use crate::net::ListenAddress;

pub fn read(reader: &mut Reader<'_>) -> Observability {
    let variables = reader.variables;
    let backend = |name| variables.get(name).map(str::to_ascii_lowercase).filter(|backend| backend != "none");
    let metrics = match backend("SERVING_REQUEST_METRICS_BACKEND").as_deref() {
        None => None,
        Some("prometheus") => {
            let ip = reader.parse::<ListenAddress>("METRICS_PROMETHEUS_HOST").and_then(|host| host.ip);
            Some(Metrics::OpenCensus(PrometheusPort { ip, port: PROMETHEUS_PORT, tls: None }))
        }
        Some(other) => {
            reader.warnings.push(format!(
                "request metrics are off: anteroom lacks the {other:.100} back end (SERVING_REQUEST_METRICS_BACKEND); \
                 set metrics.request-metrics-backend-destination to prometheus"
            ));
            None
        }
    };
    if let Some(other) = backend("TRACING_CONFIG_BACKEND") {
        reader.warnings.push(format!(
            "traces are off: anteroom lacks the {other:.100} back end (TRACING_CONFIG_BACKEND); trace headers pass unchanged"
        ));
    }
    if reader.flag("ENABLE_PROFILING") {
        reader.warn_of_profiling("profiling.enable");
    }
    let includes_probes = reader.flag("SERVING_ENABLE_PROBE_REQUEST_LOG");
    let is_logged = reader.flag("SERVING_ENABLE_REQUEST_LOG");
    let template = variables.verbatim("SERVING_REQUEST_LOG_TEMPLATE").filter(|_| is_logged);
    let request_log = template.map(|template| RequestLogging { template: template.into(), includes_probes });
    Observability { metrics, request_log, ..Observability::default() }
}
