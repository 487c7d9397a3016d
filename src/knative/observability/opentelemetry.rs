//! `OBSERVABILITY_CONFIG`, which Knative sets since 1.19, and the standard `OTEL_*` variables that win over it.

use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use http::{HeaderMap, HeaderName, HeaderValue, Uri, uri::Scheme};
use percent_encoding::percent_decode_str;
use serde::Deserialize;

use super::{Metrics, Observability, PROMETHEUS_PORT, PrometheusPort, Reader, RequestLogging, Resource, Tracing};
use crate::{
    knative::{Identity, Variables, request_log, traces::Sampler},
    net::{ListenAddress, tls},
    telemetry::otlp::{Collector, Transport},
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

#[derive(Clone, Copy)]
enum Signal {
    Metrics,
    Traces,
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
    Ok(Some(Metrics::Push { collector: collector(Signal::Metrics, transport, section, reader)?, interval }))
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
        "grpc" => Some(collector(Signal::Traces, Transport::Grpc, section, reader)?),
        "http/protobuf" => Some(collector(Signal::Traces, Transport::Http, section, reader)?),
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

fn collector(
    signal: Signal,
    transport: Transport,
    section: &Section,
    reader: &mut Reader<'_>,
) -> anyhow::Result<Collector> {
    let variables = reader.variables;
    let (name, http_path, grpc_method) = match signal {
        Signal::Metrics => {
            ("METRICS", "/v1/metrics", "/opentelemetry.proto.collector.metrics.v1.MetricsService/Export")
        }
        Signal::Traces => ("TRACES", "/v1/traces", "/opentelemetry.proto.collector.trace.v1.TraceService/Export"),
    };
    // The variable for this signal, else the general one.
    let names = |setting| [format!("OTEL_EXPORTER_OTLP_{name}_{setting}"), format!("OTEL_EXPORTER_OTLP_{setting}")];
    let setting = |setting| names(setting).into_iter().find_map(|name| Some((variables.get(&name)?, name)));

    let default = if transport == Transport::Grpc { "localhost:4317" } else { "localhost:4318" };
    let configured = Some(section.endpoint.trim()).filter(|endpoint| !endpoint.is_empty()).unwrap_or(default);
    let (endpoint, source) = setting("ENDPOINT").unwrap_or((configured, "OBSERVABILITY_CONFIG".into()));
    let is_insecure = setting("INSECURE").is_some_and(|(_, name)| reader.flag(&name));
    // Go's exporters take any scheme. In Knative's setting all but https mean plain text, and in a variable only http does.
    let (scheme, place) = match endpoint.split_once("://") {
        None if is_insecure => (Scheme::HTTP, endpoint),
        Some((scheme, place)) if scheme.eq_ignore_ascii_case("http") => (Scheme::HTTP, place),
        Some((scheme, place)) if endpoint == configured && !scheme.eq_ignore_ascii_case("https") => {
            (Scheme::HTTP, place)
        }
        Some((_, place)) => (Scheme::HTTPS, place),
        None => (Scheme::HTTPS, endpoint),
    };
    let invalid = || format!("{source}: {endpoint:?} is not host:port or a URL");
    let base: Uri = format!("{scheme}://{place}").parse().with_context(invalid)?;
    let path = match (transport, base.path().trim_end_matches('/')) {
        (Transport::Grpc, _) => grpc_method.into(),
        // The general variable names a base for all signals.
        (Transport::Http, prefix) if prefix.is_empty() || source == names("ENDPOINT")[1] => {
            format!("{prefix}{http_path}")
        }
        (Transport::Http, _) => base.path().into(),
    };
    let mut url = base.into_parts();
    url.path_and_query = Some(path.parse().with_context(invalid)?);

    let mut headers = HeaderMap::new();
    if let Some((list, name)) = setting("HEADERS") {
        for (key, value) in pairs(list) {
            let header = HeaderName::try_from(&key).ok().zip(HeaderValue::try_from(value).ok());
            let header = header.map(Some).ok_or_else(|| anyhow!("{name}: {key:?} is not a valid header"));
            headers.extend(reader.or_ignored(header));
        }
    }
    let authorities = setting("CERTIFICATE").map(|(path, _)| path).or(variables.get("SSL_CERT_FILE")).map(Into::into);
    Ok(Collector { transport, url: Uri::from_parts(url)?, headers, authorities })
}

/// `a=1,b=two%20words`
fn pairs(list: &str) -> impl Iterator<Item = (String, String)> {
    let pairs = list.split(',').filter_map(|pair| pair.split_once('='));
    pairs.map(|(key, value)| (key.trim().into(), percent_decode_str(value.trim()).decode_utf8_lossy().into()))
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn endpoints_are_completed_as_the_go_exporters_do() {
        let general = "OTEL_EXPORTER_OTLP_ENDPOINT";
        for (endpoint, variable, expected) in [
            ("c:4318", ("", ""), "https://c:4318/v1/metrics"),
            ("c:4318", ("OTEL_EXPORTER_OTLP_INSECURE", "true"), "http://c:4318/v1/metrics"),
            ("http://c:9090/api/v1/otlp/v1/metrics", ("", ""), "http://c:9090/api/v1/otlp/v1/metrics"),
            ("grpc://c:4318 ", ("", ""), "http://c:4318/v1/metrics"),
            ("HTTPS://c", ("", ""), "https://c/v1/metrics"),
            ("http://c", (general, "grpc://d"), "https://d/v1/metrics"),
            ("http://c", (general, "http://d/base/"), "http://d/base/v1/metrics"),
            ("http://c", ("OTEL_EXPORTER_OTLP_METRICS_ENDPOINT", "http://d/own"), "http://d/own"),
        ] {
            let section = Section { endpoint: endpoint.into(), ..Section::default() };
            let mut reader = Reader { variables: &[variable].into_iter().collect(), warnings: &mut Vec::new() };
            let collector = collector(Signal::Metrics, Transport::Http, &section, &mut reader);
            assert_eq!(collector.unwrap().url, expected);
        }
    }
}
