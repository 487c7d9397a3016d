//! `OBSERVABILITY_CONFIG`, and the standard `OTEL_*` variables that win over it.

use std::{collections::BTreeMap, net::IpAddr, time::Duration};

use anyhow::{Context, bail, ensure};
use http::{HeaderMap, HeaderName, HeaderValue, Uri};
use percent_encoding::percent_decode_str;
use serde::Deserialize;

use super::{Identity, Variables, request_log, traces::Sampler};
use crate::{
    net::{ListenAddress, tls},
    telemetry::otlp::{Collector, Transport},
};

const PROMETHEUS_PORT: u16 = 9091;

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
    export_interval: u64,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Runtime {
    profiling: String,
}

pub struct Observability {
    pub metrics: Option<MetricsExport>,
    pub tracing: Option<Tracing>,
    pub request_log: Option<RequestLogging>,
    pub wants_profiling: bool,
    pub resource: Resource,
}

/// OpenTelemetry's attributes of this process.
pub type Resource = BTreeMap<String, String>;

pub enum MetricsExport {
    Prometheus { ip: Option<IpAddr>, port: u16, tls: Option<(tls::Identity, tls::ClientAuth)> },
    Push { collector: Collector, interval: Duration },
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

#[derive(Clone, Copy)]
enum Signal {
    Metrics,
    Traces,
}

impl Observability {
    pub fn read(variables: &Variables, identity: &Identity) -> anyhow::Result<Self> {
        let json = variables.get("OBSERVABILITY_CONFIG").unwrap_or("{}");
        let document: Document =
            serde_json::from_str::<Option<_>>(json).context("OBSERVABILITY_CONFIG")?.unwrap_or_default();
        let (metrics, tracing) = (document.request_metrics.unwrap_or_default(), document.tracing.unwrap_or_default());
        let template = document.request_log_template.unwrap_or_else(|| request_log::DEFAULT_TEMPLATE.into());
        Ok(Self {
            metrics: metrics_export(&metrics, variables)?,
            tracing: read_tracing(&tracing, variables)?,
            request_log: (document.enable_request_log && !template.is_empty())
                .then_some(RequestLogging { template, includes_probes: document.enable_probe_request_log }),
            wants_profiling: document.runtime.is_some_and(|runtime| runtime.profiling == "enabled"),
            resource: resource(variables, identity),
        })
    }
}

fn metrics_export(section: &Section, variables: &Variables) -> anyhow::Result<Option<MetricsExport>> {
    let transport = match section.protocol.as_str() {
        "" | "none" => return Ok(None),
        "prometheus" => return prometheus(section, variables).map(Some),
        "grpc" => Transport::Grpc,
        "http/protobuf" => Transport::Http,
        other => bail!(
            "OBSERVABILITY_CONFIG: requestMetrics.protocol {other:?} is not none, prometheus, grpc or http/protobuf"
        ),
    };
    let interval = variables
        .parse("OTEL_METRIC_EXPORT_INTERVAL")?
        .map_or(Duration::from_nanos(section.export_interval), Duration::from_millis);
    let interval = if interval.is_zero() { Duration::from_secs(60) } else { interval };
    Ok(Some(MetricsExport::Push { collector: collector(Signal::Metrics, transport, section, variables)?, interval }))
}

fn prometheus(section: &Section, variables: &Variables) -> anyhow::Result<MetricsExport> {
    let endpoint = Some(&section.endpoint).filter(|endpoint| !endpoint.is_empty()).map(|endpoint| endpoint.parse());
    let endpoint: ListenAddress =
        endpoint.transpose().context("OBSERVABILITY_CONFIG: requestMetrics.endpoint")?.unwrap_or_default();
    let host = variables.parse::<ListenAddress>("METRICS_PROMETHEUS_HOST")?.and_then(|host| host.ip);
    let port = variables.parse("METRICS_PROMETHEUS_PORT")?.or(endpoint.port).unwrap_or(PROMETHEUS_PORT);

    let setting = |name| variables.get(&format!("METRICS_PROMETHEUS_TLS_{name}"));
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
    Ok(MetricsExport::Prometheus { ip: host.or(endpoint.ip), port, tls })
}

fn read_tracing(section: &Section, variables: &Variables) -> anyhow::Result<Option<Tracing>> {
    let collector = match section.protocol.as_str() {
        "" | "none" => return Ok(None),
        "stdout" => None,
        "grpc" => Some(collector(Signal::Traces, Transport::Grpc, section, variables)?),
        "http/protobuf" => Some(collector(Signal::Traces, Transport::Http, section, variables)?),
        other => bail!("OBSERVABILITY_CONFIG: tracing.protocol {other:?} is not none, grpc, http/protobuf or stdout"),
    };
    let argument: Option<f64> = variables.parse("OTEL_TRACES_SAMPLER_ARG")?;
    let sampler = match variables.get("OTEL_TRACES_SAMPLER") {
        None if collector.is_none() => Sampler::Ratio(1.),
        None => match argument.unwrap_or(section.sampling_rate) {
            rate if 0. < rate && rate < 1. => Sampler::ParentOr(rate),
            rate => Sampler::Ratio(rate),
        },
        Some(name) => {
            let rate = match name.trim_start_matches("parentbased_") {
                "always_on" => 1.,
                "always_off" => 0.,
                "traceidratio" => argument.unwrap_or(1.),
                _ => bail!("OTEL_TRACES_SAMPLER: {name:?} is not a known sampler"),
            };
            if name.starts_with("parentbased_") { Sampler::ParentOr(rate) } else { Sampler::Ratio(rate) }
        }
    };
    let batch_delay = Duration::from_millis(variables.parse("OTEL_BSP_SCHEDULE_DELAY")?.unwrap_or(1000));
    Ok(Some(Tracing { collector, sampler, batch_delay }))
}

fn collector(
    signal: Signal,
    transport: Transport,
    section: &Section,
    variables: &Variables,
) -> anyhow::Result<Collector> {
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
    let configured = if section.endpoint.is_empty() { default } else { &section.endpoint };
    let (endpoint, source) = setting("ENDPOINT").unwrap_or((configured, "OBSERVABILITY_CONFIG".into()));
    let is_insecure = setting("INSECURE").map_or(Ok(false), |(_, name)| variables.flag(&name))?;
    let scheme = if endpoint.contains("://") {
        ""
    } else if is_insecure {
        "http://"
    } else {
        "https://"
    };
    let invalid = || format!("{source}: {endpoint:?} is not host:port or an http or https URL");
    let base: Uri = format!("{scheme}{endpoint}").parse().with_context(invalid)?;
    ensure!(matches!(base.scheme_str(), Some("http" | "https")), invalid());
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
            headers.extend([header.with_context(|| format!("{name}: {key:?} is not a valid header"))?]);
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
            ("http://c", (general, "http://d/base/"), "http://d/base/v1/metrics"),
            ("http://c", ("OTEL_EXPORTER_OTLP_METRICS_ENDPOINT", "http://d/own"), "http://d/own"),
        ] {
            let section = Section { endpoint: endpoint.into(), ..Section::default() };
            let collector = collector(Signal::Metrics, Transport::Http, &section, &[variable].into_iter().collect());
            assert_eq!(collector.unwrap().url, expected);
        }
    }
}
