//! Where OTLP goes, by Knative's setting and the `OTEL_EXPORTER_OTLP_*` variables that win over it.

use anyhow::{Context, anyhow, ensure};
use base64::{Engine, engine::general_purpose::STANDARD};
use http::{HeaderMap, HeaderName, HeaderValue, Uri, header::AUTHORIZATION, uri::Scheme};
use percent_encoding::percent_decode_str;

use super::reader::Reader;
use crate::telemetry::otlp::{Collector, Transport};

#[derive(Clone, Copy)]
pub enum Signal {
    Metrics,
    Traces,
}

/// `configured` is the endpoint in Knative's own setting, which may be empty.
pub fn collector(
    signal: Signal,
    transport: Transport,
    configured: &str,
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
    let configured = Some(configured.trim()).filter(|endpoint| !endpoint.is_empty()).unwrap_or(default);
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
    // The endpoint is never quoted, since a mistake in it may be a password that needed escaping.
    let invalid = || format!("{source}: the endpoint is not host:port or a URL");
    let (credentials, place) = split_credentials(place);
    let base: Uri = format!("{scheme}://{place}").parse().with_context(invalid)?;
    ensure!(base.authority().is_some_and(|it| it.port().is_some() || it.as_str() == it.host()), invalid());
    let [own_variable, general_variable] = names("ENDPOINT");
    let path = match (transport, base.path().trim_end_matches('/')) {
        (Transport::Grpc, _) => grpc_method.into(),
        (Transport::Http, prefix) if source == general_variable => format!("{prefix}{http_path}"),
        (Transport::Http, "") if source != own_variable => http_path.into(),
        (Transport::Http, _) => base.path().into(),
    };
    let query = base.query().filter(|_| source == own_variable && transport == Transport::Http);
    let target = query.map_or(path.clone(), |query| format!("{path}?{query}"));
    let mut url = base.into_parts();
    url.path_and_query = Some(target.parse().with_context(invalid)?);

    let mut headers = HeaderMap::new();
    if let Some(credentials) = credentials {
        headers.insert(AUTHORIZATION, basic_authorization(credentials)?);
    }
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

/// Splits `user:password@host/path`. The credentials go into a header, so that no message can quote them with the URL.
fn split_credentials(place: &str) -> (Option<&str>, &str) {
    let authority = place.split(['/', '?']).next().unwrap_or_default();
    match authority.rfind('@') {
        Some(at) => (Some(&place[..at]), &place[at + 1..]),
        None => (None, place),
    }
}

fn basic_authorization(credentials: &str) -> anyhow::Result<HeaderValue> {
    let (user, password) = credentials.split_once(':').unwrap_or((credentials, ""));
    let decoded: Vec<u8> = percent_decode_str(&format!("{user}:{password}")).collect();
    Ok(format!("Basic {}", STANDARD.encode(decoded)).try_into()?)
}

/// `a=1,b=two%20words`
pub fn pairs(list: &str) -> impl Iterator<Item = (String, String)> {
    let pairs = list.split(',').filter_map(|pair| pair.split_once('='));
    pairs.map(|(key, value)| (key.trim().into(), percent_decode_str(value.trim()).decode_utf8_lossy().into()))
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
            ("http://c", ("OTEL_EXPORTER_OTLP_METRICS_ENDPOINT", "http://d:4318"), "http://d:4318/"),
            ("http://c", ("OTEL_EXPORTER_OTLP_METRICS_ENDPOINT", "http://d/own/?k=1"), "http://d/own/?k=1"),
            ("http://me:pw@c", ("", ""), "http://c/v1/metrics"),
            ("me:p@w@[::1]:4318/a@b", ("", ""), "https://[::1]:4318/a@b"),
        ] {
            let mut reader = Reader { variables: &[variable].into_iter().collect(), warnings: &mut Vec::new() };
            let collector = collector(Signal::Metrics, Transport::Http, endpoint, &mut reader);
            assert_eq!(collector.unwrap().url, expected);
        }
    }

    #[test]
    fn credentials_go_into_a_header_and_never_into_an_error() {
        let read = |endpoint: &str| {
            let mut reader = Reader { variables: &[("", "")].into_iter().collect(), warnings: &mut Vec::new() };
            collector(Signal::Traces, Transport::Grpc, endpoint, &mut reader)
        };
        assert_eq!(read("https://me:p%40ss@c:4317").unwrap().headers[AUTHORIZATION], "Basic bWU6cEBzcw==");
        for endpoint in ["me:hunter2@a b", "https://me:hunter2/x@c:4317", "http://me:hunter2#@"] {
            let error = format!("{:#}", read(endpoint).unwrap_err());
            assert!(error.contains("is not host:port") && !error.contains("hunter2"), "{error}");
        }
    }
}
