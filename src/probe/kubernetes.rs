//! Probes in Kubernetes' schema: strictly from a file that a person wrote, leniently from Knative's controller.

use std::{fs::File, io::Read, path::Path, time::Duration};

use anyhow::{Context, anyhow, bail, ensure};
use http::{HeaderMap, HeaderName, HeaderValue};
use serde::{Deserialize, de::IgnoredAny};
use serde_json::Value;

use super::spec::{Handler, HttpGet, Mode, Probe, Scheme, Timing, parse_path};

const MAX_FILE_BYTES: u64 = 64 * 1024;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
struct Document {
    readiness_probe: Option<Box<Document>>,
    http_get: Option<HttpAction>,
    tcp_socket: Option<TcpAction>,
    grpc: Option<GrpcAction>,
    exec: Option<IgnoredAny>,
    initial_delay_seconds: Option<Count>,
    period_seconds: Option<Count>,
    timeout_seconds: Option<Count>,
    success_threshold: Option<Count>,
    failure_threshold: Option<Count>,
    #[serde(rename = "terminationGracePeriodSeconds")]
    _termination_grace: Option<IgnoredAny>,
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

impl Document {
    fn into_probe(self) -> anyhow::Result<Probe> {
        let seconds = |seconds: u32| Duration::from_secs(seconds.into());
        let mode = given(self.period_seconds).map_or(Mode::Aggressive, |period| Mode::Standard {
            period: seconds(period),
            timeout: seconds(given(self.timeout_seconds).unwrap_or(1)),
            failure_threshold: given(self.failure_threshold).unwrap_or(3),
        });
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

pub fn read_file(path: &Path) -> anyhow::Result<Probe> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_FILE_BYTES, "it is larger than {} KiB", MAX_FILE_BYTES / 1024);
    parse_file(&bytes)
}

/// YAML or JSON, bare or under `readinessProbe`.
pub fn parse_file(bytes: &[u8]) -> anyhow::Result<Probe> {
    // What is copied from a web page has no-break spaces, and YAML takes those for letters.
    let plain_spaces =
        |chunk: std::str::Utf8Chunk<'_>| [chunk.valid().replace('\u{a0}', " ").as_bytes(), chunk.invalid()].concat();
    let bytes: Vec<u8> = bytes.utf8_chunks().flat_map(plain_spaces).collect();
    let mut document: Document =
        serde_saphyr::from_reader(&*bytes).map_err(|error| anyhow!("{}", error.without_snippet()))?;
    if let Some(inner) = document.readiness_probe.take() {
        let outer = document.into_probe()?;
        ensure!(
            outer == Document::default().into_probe()? && inner.readiness_probe.is_none(),
            "some fields stand beside readinessProbe; indent them under it"
        );
        document = *inner;
    }
    let period_only = [("timeoutSeconds", document.timeout_seconds), ("failureThreshold", document.failure_threshold)];
    for (field, value) in period_only {
        ensure!(
            given(value).is_none() || given(document.period_seconds).is_some(),
            "{field} is disallowed when periodSeconds is zero: set periodSeconds too, or remove {field}"
        );
    }
    let probe = document.into_probe()?;
    if let Handler::Unusable(why) = probe.handler {
        bail!("{why}: give one of httpGet, tcpSocket and grpc");
    }
    Ok(probe)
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
mod tests {
    use serde_json::json;

    use super::*;

    const CLEAN: &str = "httpGet:\n  path: /healthz\n  port: 8080\nperiodSeconds: 5\n";

    fn error(text: &str) -> String {
        format!("{:#}", parse_file(text.as_bytes()).unwrap_err())
    }

    #[test]
    fn a_pasted_probe_reads_like_a_clean_one() {
        let clean = parse_file(CLEAN.as_bytes()).unwrap();
        let (period, timeout) = (Duration::from_secs(5), Duration::from_secs(1));
        assert_eq!(
            (clean.port, clean.timing.mode),
            (Some(8080), Mode::Standard { period, timeout, failure_threshold: 3 })
        );
        let utf16 = format!("\u{feff}{CLEAN}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        for pasted in [
            CLEAN.replace('\n', "\r\n").into_bytes(),
            format!("\u{feff}---\n# mine\n{CLEAN}").into_bytes(),
            CLEAN.replace("8080", "\"8080\"").replace("/healthz", "healthz").into_bytes(),
            format!("        readinessProbe:\n          {}", CLEAN.replace('\n', "\n          ")).into_bytes(),
            b"{\n\t\"readinessProbe\": {\"httpGet\": {\"path\": \"/healthz\", \"port\": 8080},\n\t\"periodSeconds\": 5}}".into(),
            CLEAN.replace(' ', "\u{a0}").replace('5', "'5'").into_bytes(),
            utf16,
        ] {
            assert_eq!(parse_file(&pasted).unwrap(), clean, "{}", String::from_utf8_lossy(&pasted));
        }
        assert_eq!(parse_file(CLEAN.replace("8080", "http").as_bytes()).unwrap().port, None);
    }

    #[test]
    fn a_bad_file_names_the_field_and_the_fix() {
        let typo = error("httpGet:\n  path: /\n  prot: 80\n");
        assert!(typo.contains("prot") && typo.contains("line 3") && !typo.contains('\n'), "{typo}");
        assert!(error("tcpSocket: {}\ntimeoutSeconds: 2").contains("set periodSeconds too, or remove timeoutSeconds"));
        assert!(error("tcpSocket: {}\nfailureThreshold: 2").starts_with("failureThreshold is disallowed"));
        assert!(
            error("tcpSocket: {}\nperiodSeconds: 5s").starts_with("expected a whole number with no unit, found \"5s\"")
        );
        assert!(error("exec:\n  command: [ls]").starts_with("exec probe not supported"));
        assert!(error("tcpSocket: {}\ngrpc: {}").contains("only one of"));
        assert!(error("tcpSocket: {port: 70000}").contains("70000"));
        assert!(error("readinessProbe:\n  tcpSocket: {}\nperiodSeconds: 1").contains("indent them"));
    }

    #[test]
    fn the_controller_may_use_unknown_keys_and_any_case() {
        let newer = json!({"HTTPGET": {"Path": "/healthz", "port": "8080", "x": 1}, "periodseconds": 5, "y": {}});
        assert_eq!(from_controller(newer).unwrap(), parse_file(CLEAN.as_bytes()).unwrap());
        assert_eq!(from_controller(json!({"tcp_socket": {}})).unwrap().handler, Handler::Unusable("no probe found"));
    }
}
