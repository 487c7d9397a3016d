//! The request log, written from an operator's Go template.

use std::collections::HashMap;

use gtmpl_ng::{Context, FuncError, Template, Value, funcs};
use http::{
    HeaderMap, HeaderName,
    header::{FORWARDED, HOST, REFERER, TRANSFER_ENCODING, USER_AGENT},
};
use hyper::body::Body;
use percent_encoding::percent_decode_str;

use super::{Identity, header, headers::ORIGINAL_HOST, host, protocol_version, text, traces::TRACEPARENT};
use crate::{
    proxy::{Observer, ProxyRequest, Record, Stage, Step, forwarded},
    telemetry::{Sink, logs::without_credentials, metrics::Dropped},
};

/// Knative's default, for a configuration that names none.
pub const DEFAULT_TEMPLATE: &str = concat!(
    r#"{"httpRequest": {"requestMethod": "{{.Request.Method}}", "requestUrl": "{{js .Request.RequestURI}}", "#,
    r#""requestSize": "{{.Request.ContentLength}}", "status": {{.Response.Code}}, "responseSize": "{{.Response.Size}}", "#,
    r#""userAgent": "{{js .Request.UserAgent}}", "remoteIp": "{{js .Request.RemoteAddr}}", "serverIp": "{{.Revision.PodIP}}", "#,
    r#""referer": "{{js .Request.Referer}}", "latency": "{{.Response.Latency}}s", "protocol": "{{.Request.Proto}}"}, "#,
    r#""traceId": "{{.TraceID}}"}"#,
);
const B3_TRACE_ID: HeaderName = HeaderName::from_static("x-b3-traceid");

pub struct RequestLog {
    template: Template,
    revision: Value,
    /// Copying every header is most of the cost, and few templates want them.
    uses_headers: bool,
}

fn object<const N: usize>(fields: [(&str, Value); N]) -> Value {
    Value::Object(fields.into_iter().map(|(name, value)| (name.to_owned(), value)).collect())
}

impl RequestLog {
    /// A template that does not parse switches the log off, as it does in Knative.
    pub fn new(source: &str, identity: &Identity) -> Option<&'static Self> {
        let mut template = Template::default();
        template.add_funcs(&[("js", js as gtmpl_ng::Func), ("index", index), ("headerGet", header_get)]);
        if let Err(error) = template.parse(adapt(source)) {
            tracing::error!("the request log is off, because its template is not valid: {error}");
            return None;
        }
        let Identity { namespace, service, configuration, revision, pod, pod_ip } = identity.clone();
        let revision = object([
            ("Name", revision.into()),
            ("Namespace", namespace.into()),
            ("Service", service.into()),
            ("Configuration", configuration.into()),
            ("PodName", pod.into()),
            ("PodIP", pod_ip.into()),
        ]);
        Some(crate::forever(Self { template, revision, uses_headers: source.contains("Header") }))
    }
}

/// Rewrites what needs Go's methods, which the template engine lacks.
fn adapt(source: &str) -> String {
    // Knative 1.20's default prints this header unescaped, inside a JSON string.
    let source = source
        .replace(r#"{{index .Request.Header "X-B3-Traceid"}}"#, r#"{{js (index .Request.Header "X-B3-Traceid")}}"#);
    let adapt_action = |piece: &str| match piece.split_once("{{") {
        Some((text, action)) => format!("{text}{{{{{}", adapt_names(action)),
        None => piece.to_owned(),
    };
    source.split_inclusive("}}").map(adapt_action).collect()
}

fn adapt_names(action: &str) -> String {
    let ends_name = |character: char| !character.is_alphanumeric() && !"$._".contains(character);
    let words = action.split_inclusive(ends_name).map(|word| {
        let (name, rest) = word.split_at(word.find(ends_name).unwrap_or(word.len()));
        match name.strip_suffix(".Get") {
            Some("") => format!("headerGet .{rest}"),
            Some(receiver) => format!("headerGet {receiver}{rest}"),
            None if name.ends_with(".URL") => format!("{name}.String{rest}"),
            None => word.to_owned(),
        }
    });
    words.collect()
}

/// Go's writes `\'`, and five-digit escapes beyond the basic plane. JSON has neither.
fn js(arguments: &[Value]) -> Result<Value, FuncError> {
    let (text, mut escaped) = (funcs::print(arguments)?.to_string(), String::new());
    let is_astral = |character| character > '\u{ffff}';
    for piece in text.split_inclusive(is_astral) {
        let basic = piece.trim_end_matches(is_astral);
        escaped += &funcs::js(&[basic.into()])?.to_string().replace(r"\'", r"\u0027");
        escaped += &piece[basic.len()..];
    }
    Ok(escaped.into())
}

/// In Go a missing header is an empty list.
fn index(arguments: &[Value]) -> Result<Value, FuncError> {
    Ok(match funcs::index(arguments)? {
        Value::NoValue | Value::Nil => Value::Array(Vec::new()),
        found => found,
    })
}

fn header_get(arguments: &[Value]) -> Result<Value, FuncError> {
    let [Value::Map(headers), Value::String(name)] = arguments else {
        return Err(FuncError::Generic("Header.Get takes one header name".into()));
    };
    Ok(match headers.get(&canonical(name)) {
        Some(Value::Array(values)) => values.first().cloned(),
        _ => None,
    }
    .unwrap_or_else(|| "".into()))
}

/// `x-b3-traceid` becomes `X-B3-Traceid`.
fn canonical(name: &str) -> String {
    let starts_word = std::iter::once('-').chain(name.chars()).map(|previous| previous == '-');
    name.chars()
        .zip(starts_word)
        .map(|(letter, starts)| if starts { letter.to_ascii_uppercase() } else { letter.to_ascii_lowercase() })
        .collect()
}

fn header_map(headers: &HeaderMap) -> Value {
    let names = headers.keys().filter(|name| ![HOST, TRANSFER_ENCODING, ORIGINAL_HOST].contains(name));
    let values = |name| Value::Array(headers.get_all(name).iter().map(|value| text(value.as_bytes()).into()).collect());
    let mut map: HashMap<_, _> = names.map(|name| (canonical(name.as_str()), values(name))).collect();
    if header(headers, &FORWARDED).is_empty() {
        map.extend(
            forwarded::build(headers)
                .map(|value| ("Forwarded".into(), Value::Array(vec![text(value.as_bytes()).into()]))),
        );
    }
    Value::Map(map)
}

/// The default templates print it unescaped, so anything but an id's characters is left out.
fn trace_id(headers: &HeaderMap) -> String {
    let id = header(headers, &TRACEPARENT).split(|&byte| byte == b'-').nth(1).unwrap_or(header(headers, &B3_TRACE_ID));
    id.iter()
        .filter(|byte| byte.is_ascii_alphanumeric() || b"-_.:".contains(byte))
        .map(|&byte| char::from(byte))
        .collect()
}

impl Stage for RequestLog {
    fn enter(&'static self, mut call: ProxyRequest) -> Step {
        let (request, headers, uri) = (&call.request, call.request.headers(), call.request.uri());
        let target = match request.version() {
            http::Version::HTTP_2 => uri.path_and_query().map(ToString::to_string).unwrap_or_default(),
            _ if uri.authority().is_some_and(|it| it.as_str().contains('@')) => without_credentials(&uri.to_string()),
            _ => uri.to_string(),
        };
        // Decoding must not let a client start a line of its own.
        let path = percent_decode_str(uri.path()).decode_utf8_lossy().replace(char::is_control, "\u{fffd}");
        let url = object([
            ("Path", path.into()),
            ("EscapedPath", uri.path().into()),
            ("RawQuery", uri.query().unwrap_or_default().into()),
            ("RequestURI", target.clone().into()),
            ("String", target.clone().into()),
        ]);
        let data = object([
            ("Method", request.method().as_str().into()),
            ("RequestURI", target.clone().into()),
            ("URL", url),
            ("Host", text(host(request)).into()),
            ("Proto", format!("HTTP/{}", protocol_version(request.version())).into()),
            ("RemoteAddr", call.exchange.peer().address.to_string().into()),
            ("ContentLength", request.body().size_hint().exact().map_or(-1, |length| length as i64).into()),
            ("UserAgent", text(header(headers, &USER_AGENT)).into()),
            ("Referer", text(header(headers, &REFERER)).into()),
            ("Header", if self.uses_headers { header_map(headers) } else { Value::Nil }),
        ]);
        let entry =
            Entry { log: self, request: data, trace_id: trace_id(headers), method: request.method().clone(), target };
        call.exchange.observe(entry);
        Step::Next(call)
    }
}

struct Entry {
    log: &'static RequestLog,
    request: Value,
    trace_id: String,
    method: http::Method,
    target: String,
}

impl Observer for Entry {
    fn finished(self: Box<Self>, record: &Record) {
        let Self { log, request, trace_id, method, target } = *self;
        let (code, latency) = (record.status_code(), record.duration().as_secs_f64());
        let response =
            object([("Code", code.into()), ("Size", record.response_bytes.into()), ("Latency", latency.into())]);
        let data = object([
            ("Request", request),
            ("Response", response),
            ("Revision", log.revision.clone()),
            ("TraceID", trace_id.into()),
        ]);
        let mut line = log.template.render(&Context::from(data)).unwrap_or_else(|_| {
            format!("Invalid request log template: method: {method}, response code: {code}, latency: {latency}, url: {target}")
        });
        if !line.ends_with('\n') {
            line.push('\n');
        }
        Sink::stdout().write(line.as_bytes(), Dropped::RequestLog);
    }
}
