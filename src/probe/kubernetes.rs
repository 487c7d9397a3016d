//! Probes in Kubernetes' schema: strictly from a file that a person wrote, leniently from Knative's controller.

use std::{fs::File, io::Read, path::Path, time::Duration};

use anyhow::{Context, anyhow, bail, ensure};
use http::{HeaderMap, HeaderName, HeaderValue};
use serde::{Deserialize, de::IgnoredAny};
use serde_json::Value;

use super::spec::{Begins, Handler, HttpGet, Mode, Probe, Probes, RestartProbe, Scheme, Timing, parse_path};

const MAX_FILE_BYTES: u64 = 64 * 1024;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
struct Document {
    readiness_probe: Option<Box<Document>>,
    liveness_probe: Option<Box<Document>>,
    startup_probe: Option<Box<Document>>,
    http_get: Option<HttpAction>,
    tcp_socket: Option<TcpAction>,
    grpc: Option<GrpcAction>,
    exec: Option<IgnoredAny>,
    initial_delay_seconds: Option<Count>,
    period_seconds: Option<Count>,
    timeout_seconds: Option<Count>,
    success_threshold: Option<Count>,
    failure_threshold: Option<Count>,
    termination_grace_period_seconds: Option<Count>,
}

// Knative overwrites `host` with the app's own address, and so does anteroom.

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
struct HttpAction {
    path: Option<String>,
    port: Option<Port>,
    #[serde(rename = "host")]
    _host: Option<IgnoredAny>,
    scheme: Option<String>,
    http_headers: Option<Vec<Header>>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct TcpAction {
    port: Option<Port>,
    #[serde(rename = "host")]
    _host: Option<IgnoredAny>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct GrpcAction {
    port: Option<Port>,
    service: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Header {
    name: String,
    #[serde(default)]
    value: String,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "port must be a number or a name")]
enum Port {
    Number(i64),
    Text(String),
}

/// Templating tools quote numbers.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "Value")]
struct Count(u32);

impl TryFrom<Value> for Count {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        let count = value.to_string().trim_matches('"').parse();
        count.map(Self).map_err(|_| format!("expected a whole number with no unit, found {value}"))
    }
}

impl Port {
    /// A name, like 0, means the app's own port.
    fn number(self) -> anyhow::Result<Option<u16>> {
        let number = match self {
            Self::Number(number) => number,
            Self::Text(text) => text.trim().parse().unwrap_or(0),
        };
        let port = u16::try_from(number).map_err(|_| anyhow!("port {number} is not between 1 and 65535"))?;
        Ok((port != 0).then_some(port))
    }
}

impl HttpAction {
    fn handler(&self) -> anyhow::Result<Handler> {
        let scheme = match self.scheme.as_deref().unwrap_or_default().to_ascii_uppercase().as_str() {
            "" | "HTTP" => Scheme::Http,
            "HTTPS" => Scheme::Https,
            other => bail!("scheme {other:?} is not HTTP or HTTPS"),
        };
        let mut headers = HeaderMap::new();
        for Header { name, value } in self.http_headers.iter().flatten() {
            let invalid = || format!("httpHeaders: {name:?} has an invalid name or value");
            let name = HeaderName::try_from(name).with_context(invalid)?;
            headers.try_append(name, HeaderValue::try_from(value).with_context(invalid)?)?;
        }
        let path = parse_path(self.path.as_deref().unwrap_or_default()).map_err(anyhow::Error::msg)?;
        Ok(Handler::Http(HttpGet { scheme, path, headers }))
    }
}

/// Kubernetes omits zero fields, so zero and absent mean the same.
fn given(field: Option<Count>) -> Option<u32> {
    field.map(|count| count.0).filter(|&count| count != 0)
}

fn seconds(seconds: u32) -> Duration {
    Duration::from_secs(seconds.into())
}

impl Document {
    fn into_usable_probe(self) -> anyhow::Result<Probe> {
        let nested = [&self.readiness_probe, &self.liveness_probe, &self.startup_probe];
        ensure!(nested.iter().all(|probe| probe.is_none()), "another probe stands inside it; indent them all alike");
        let probe = self.into_probe()?;
        if let Handler::Unusable(why) = probe.handler {
            bail!("{why}: give one of httpGet, tcpSocket and grpc");
        }
        Ok(probe)
    }

    /// With Kubernetes' defaults.
    fn into_restart_probe(self) -> anyhow::Result<RestartProbe> {
        ensure!(given(self.success_threshold).is_none_or(|count| count == 1), "successThreshold must be 1");
        let period = seconds(given(self.period_seconds).unwrap_or(10));
        let timeout = seconds(given(self.timeout_seconds).unwrap_or(1));
        let failure_threshold = given(self.failure_threshold).unwrap_or(3);
        let grace = given(self.termination_grace_period_seconds).map(seconds);
        let Probe { handler, port, timing } = self.into_usable_probe()?;
        Ok(RestartProbe {
            handler,
            port,
            begins: Begins::After(timing.initial_delay),
            period,
            timeout,
            failure_threshold,
            grace,
        })
    }

    fn into_probe(self) -> anyhow::Result<Probe> {
        let timeout = given(self.timeout_seconds).map(seconds);
        let failure_threshold = given(self.failure_threshold);
        // As in Knative, a probe with no period is an aggressive one.
        let mode = match given(self.period_seconds) {
            None => Mode::Aggressive { timeout, failure_threshold },
            Some(period) => Mode::Standard {
                period: seconds(period),
                timeout: timeout.unwrap_or(seconds(1)),
                failure_threshold: failure_threshold.unwrap_or(3),
            },
        };
        let timing = Timing {
            mode,
            initial_delay: seconds(given(self.initial_delay_seconds).unwrap_or(0)),
            success_threshold: given(self.success_threshold).unwrap_or(1),
        };
        let (handler, port) = match (self.http_get, self.tcp_socket, self.grpc, self.exec) {
            (Some(get), None, None, None) => (get.handler()?, get.port),
            (None, Some(tcp), None, None) => (Handler::Tcp, tcp.port),
            (None, None, Some(grpc), None) => (Handler::Grpc { service: grpc.service.unwrap_or_default() }, grpc.port),
            (None, None, None, Some(_)) => (Handler::Unusable("exec probe not supported"), None),
            (None, None, None, None) => (Handler::Unusable("no probe found"), None),
            _ => bail!("a probe takes only one of httpGet, tcpSocket and grpc"),
        };
        Ok(Probe { handler, port: port.map(Port::number).transpose()?.flatten(), timing })
    }
}

pub fn read_file(path: &Path) -> anyhow::Result<Probes> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_FILE_BYTES, "it is larger than {} KiB", MAX_FILE_BYTES / 1024);
    parse_file(&bytes)
}

/// YAML or JSON: a bare readiness probe, or any of a container's three under their keys.
pub fn parse_file(bytes: &[u8]) -> anyhow::Result<Probes> {
    // What is copied from a web page has no-break spaces, and YAML takes those for letters.
    let plain_spaces =
        |chunk: std::str::Utf8Chunk<'_>| [chunk.valid().replace('\u{a0}', " ").as_bytes(), chunk.invalid()].concat();
    let bytes: Vec<u8> = bytes.utf8_chunks().flat_map(plain_spaces).collect();
    let mut document: Document =
        serde_saphyr::from_reader(&*bytes).map_err(|error| anyhow!("{}", error.without_snippet()))?;
    let keyed = [document.readiness_probe.take(), document.liveness_probe.take(), document.startup_probe.take()];
    if keyed.iter().all(Option::is_none) {
        return Ok(Probes { readiness: Some(document.into_usable_probe()?), ..Probes::default() });
    }
    ensure!(
        document.termination_grace_period_seconds.is_none()
            && document.into_probe()? == Document::default().into_probe()?,
        "some fields stand beside readinessProbe, livenessProbe or startupProbe; indent them under it"
    );
    let [readiness, liveness, startup] = keyed;
    Ok(Probes {
        readiness: readiness.map(|probe| probe.into_usable_probe()).transpose().context("readinessProbe")?,
        liveness: liveness.map(|probe| probe.into_restart_probe()).transpose().context("livenessProbe")?,
        startup: startup.map(|probe| probe.into_restart_probe()).transpose().context("startupProbe")?,
    })
}

/// One probe as the controller encodes it.
pub fn from_controller(value: Value) -> anyhow::Result<Probe> {
    serde_json::from_value::<Document>(known_keys("", value))?.into_probe()
}

/// Matches keys in any letter case, as Go does, and drops those that a newer controller may add.
fn known_keys(parent: &str, value: Value) -> Value {
    let known: &[&str] = match parent {
        "" => &[
            "httpGet",
            "tcpSocket",
            "grpc",
            "exec",
            "initialDelaySeconds",
            "periodSeconds",
            "timeoutSeconds",
            "successThreshold",
            "failureThreshold",
        ],
        "httpGet" => &["path", "port", "scheme", "httpHeaders"],
        "httpHeaders" => &["name", "value"],
        "tcpSocket" => &["port"],
        "grpc" => &["port", "service"],
        _ => &[],
    };
    match value {
        Value::Array(items) => items.into_iter().map(|item| known_keys(parent, item)).collect(),
        Value::Object(fields) => (fields.into_iter())
            .filter_map(|(key, value)| {
                let key = *known.iter().find(|name| name.eq_ignore_ascii_case(&key))?;
                Some((key, known_keys(key, value)))
            })
            .collect(),
        scalar => scalar,
    }
}

#[cfg(test)]
mod tests;
