//! `OBSERVABILITY_CONFIG`, which Knative sets since 1.19, and the standard `OTEL_*` variables that win over it.

use std::time::Duration;

use anyhow::{Context, bail};
use serde::Deserialize;

use super::{
    Metrics, Observability, PrometheusPort, RequestLogging, Resource, Tracing,
    collector::{Signal, collector, pairs},
    reader::Reader,
    settings::PROMETHEUS_PORT,
};
use crate::{
    knative::{Identity, Variables, request_log, traces::Sampler},
    net::{ListenAddress, tls},
    telemetry::otlp::Transport,
};

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Document {
    tracing: Option<Section>,
    request_metrics: Option<Section>,
    runtime: Option<Runtime>,
    enable_request_log: bool,
    enable_probe_request_log: bool,
    request_log_template: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Section {
    protocol: String,
    endpoint: String,
    sampling_rate: f64,
    /// Nanoseconds.
    export_interval: i64,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Runtime {
    profiling: String,
}

pub fn read(identity: &Identity, reader: &mut Reader<'_>) -> Observability {
    let json = reader.variables.get("OBSERVABILITY_CONFIG").unwrap_or("{}");
    let document = serde_json::from_str(json).context("OBSERVABILITY_CONFIG");
    let document: Document = reader.or_off("metrics, traces and request logs", document).unwrap_or_default();
    if document.runtime.is_some_and(|runtime| runtime.profiling == "enabled") {
        reader.warn_of_profiling("runtime.profiling");
    }
    let metrics = read_metrics(&document.request_metrics.unwrap_or_default(), reader);
    let tracing = read_tracing(&document.tracing.unwrap_or_default(), reader);
    let template = document.request_log_template.unwrap_or_else(|| request_log::DEFAULT_TEMPLATE.into());
    Observability {
        metrics: reader.or_off("request metrics", metrics),
        tracing: reader.or_off("traces", tracing),
        request_log: (document.enable_request_log && !template.is_empty())
            .then_some(RequestLogging { template, includes_probes: document.enable_probe_request_log }),
        merged_metrics: None,
        resource: resource(reader.variables, identity),
    }
}

fn read_metrics(section: &Section, reader: &mut Reader<'_>) -> anyhow::Result<Option<Metrics>> {
    let transport = match section.protocol.trim() {
        "" | "none" => return Ok(None),
        "prometheus" => return Ok(Some(Metrics::Prometheus(prometheus(section, reader)?))),
        "grpc" => Transport::Grpc,
        "http/protobuf" => Transport::Http,
        other => bail!(
            "OBSERVABILITY_CONFIG: requestMetrics.protocol {other:?} is not none, prometheus, grpc or http/protobuf"
        ),
    };
    let configured = Duration::from_nanos(section.export_interval.try_into().unwrap_or(0));
    let interval = reader.parse("OTEL_METRIC_EXPORT_INTERVAL").map_or(configured, Duration::from_millis);
    let interval = if interval.is_zero() { Duration::from_secs(60) } else { interval };
    Ok(Some(Metrics::Push { collector: collector(Signal::Metrics, transport, &section.endpoint, reader)?, interval }))
}

fn prometheus(section: &Section, reader: &mut Reader<'_>) -> anyhow::Result<PrometheusPort> {
    let endpoint = Some(&section.endpoint).filter(|endpoint| !endpoint.is_empty()).map(|endpoint| endpoint.parse());
    let endpoint: ListenAddress =
        endpoint.transpose().context("OBSERVABILITY_CONFIG: requestMetrics.endpoint")?.unwrap_or_default();
    let host = reader.parse::<ListenAddress>("METRICS_PROMETHEUS_HOST").and_then(|host| host.ip);
    let port = reader.parse("METRICS_PROMETHEUS_PORT").or(endpoint.port).unwrap_or(PROMETHEUS_PORT);

    let setting = |name| reader.variables.get(&format!("METRICS_PROMETHEUS_TLS_{name}"));
    let client_auth = match (setting("CLIENT_AUTH").map(str::to_ascii_lowercase).as_deref(), setting("CLIENT_CA_FILE"))
    {
        (None | Some("none"), None) => tls::ClientAuth::None,
        (Some("optional"), Some(file)) => tls::ClientAuth::Optional(file.into()),
        (Some("require"), Some(file)) => tls::ClientAuth::Required(file.into()),
        _ => bail!(
            "METRICS_PROMETHEUS_TLS_CLIENT_AUTH must be none, or optional or require with METRICS_PROMETHEUS_TLS_CLIENT_CA_FILE"
        ),
    };
    let tls = match (setting("CERT"), setting("KEY"), client_auth) {
        (Some(certificate), Some(key), auth) => {
            Some((tls::Identity { certificate: certificate.into(), key: key.into() }, auth))
        }
        (None, None, tls::ClientAuth::None) => None,
        _ => bail!("METRICS_PROMETHEUS_TLS_CERT and METRICS_PROMETHEUS_TLS_KEY must both be set"),
    };
    Ok(PrometheusPort { ip: host.or(endpoint.ip), port, tls })
}

fn read_tracing(section: &Section, reader: &mut Reader<'_>) -> anyhow::Result<Option<Tracing>> {
    let collector = match section.protocol.trim() {
        "" | "none" => return Ok(None),
        "stdout" => None,
        "grpc" => Some(collector(Signal::Traces, Transport::Grpc, &section.endpoint, reader)?),
        "http/protobuf" => Some(collector(Signal::Traces, Transport::Http, &section.endpoint, reader)?),
        other => bail!("OBSERVABILITY_CONFIG: tracing.protocol {other:?} is not none, grpc, http/protobuf or stdout"),
    };
    let argument: Option<f64> = reader.parse("OTEL_TRACES_SAMPLER_ARG");
    let sampler = match reader.variables.get("OTEL_TRACES_SAMPLER") {
        None if collector.is_none() => Sampler::Ratio(1.),
        None => match argument.unwrap_or(section.sampling_rate) {
            rate if 0. < rate && rate < 1. => Sampler::ParentOr(rate),
            rate => Sampler::Ratio(rate),
        },
        Some(name) => named_sampler(name, argument).unwrap_or_else(|| {
            reader
                .warnings
                .push(format!("OTEL_TRACES_SAMPLER: {name:?} is not known, so parentbased_always_on is used"));
            Sampler::ParentOr(1.)
        }),
    };
    let batch_delay = Duration::from_millis(reader.parse("OTEL_BSP_SCHEDULE_DELAY").unwrap_or(1000));
    Ok(Some(Tracing { collector, sampler, batch_delay }))
}

fn named_sampler(name: &str, argument: Option<f64>) -> Option<Sampler> {
    let name = name.to_ascii_lowercase();
    let root = name.strip_prefix("parentbased_");
    let rate = match root.unwrap_or(&name) {
        "always_on" => 1.,
        "always_off" => 0.,
        "traceidratio" => argument.unwrap_or(1.),
        _ => return None,
    };
    Some(if root.is_some() { Sampler::ParentOr(rate) } else { Sampler::Ratio(rate) })
}

fn resource(variables: &Variables, identity: &Identity) -> Resource {
    let Identity { namespace, service, configuration, revision, pod, .. } = identity;
    let pod_name = variables.get("POD_NAME").or(variables.get("HOSTNAME")).unwrap_or(pod);
    let names = [variables.get("OTEL_SERVICE_NAME").unwrap_or_default(), service, configuration, revision, pod_name];
    let own = [
        ("container.name", "queue-proxy"),
        ("k8s.namespace.name", namespace),
        ("k8s.pod.name", pod_name),
        ("kn.service.name", service),
        ("kn.configuration.name", configuration),
        ("kn.revision.name", revision),
        ("service.name", names.into_iter().find(|name| !name.is_empty()).unwrap_or_default()),
        ("service.instance.id", pod_name),
        ("service.version", env!("CARGO_PKG_VERSION")),
        ("telemetry.sdk.language", "rust"),
        ("telemetry.sdk.name", "anteroom"),
        ("telemetry.sdk.version", env!("CARGO_PKG_VERSION")),
    ];
    let own = own.into_iter().filter(|(_, value)| !value.is_empty()).map(|(key, value)| (key.into(), value.into()));
    pairs(variables.get("OTEL_RESOURCE_ATTRIBUTES").unwrap_or_default()).chain(own).collect()
}
