//! What a template can print, under Go's names.

use std::{borrow::Cow, net::SocketAddr};

use http::Version;
use percent_encoding::percent_decode;

use crate::{
    knative::{Identity, header, traces::TRACEPARENT},
    message::{
        Body, Name,
        names::{REFERER, USER_AGENT},
    },
    proxy::Record,
    upstream::Request,
};

const B3_TRACE_ID: Name = Name::new("X-B3-Traceid");

pub struct Arrival<'a> {
    pub request: &'a Request,
    pub client: SocketAddr,
}

pub struct Ending {
    pub code: u16,
    pub size: u64,
    pub latency: f64,
}

pub type Field = for<'a> fn(&Arrival<'a>) -> Cow<'a, str>;

/// Below `.Request`.
pub const REQUEST: [(&str, Field); 7] = [
    ("Method", |it| it.request.head.method.as_str().into()),
    ("RequestURI", target),
    ("Host", |it| text(it.request.head.host().unwrap_or_default())),
    ("Proto", protocol),
    ("RemoteAddr", |it| it.client.to_string().into()),
    ("UserAgent", |it| text(header(&it.request.head.headers, USER_AGENT))),
    ("Referer", |it| text(header(&it.request.head.headers, REFERER))),
];

/// Below `.Request.URL`.
pub const URL: [(&str, Field); 5] = [
    ("Path", decoded_path),
    ("EscapedPath", |it| text(it.request.head.path())),
    ("RawQuery", |it| text(it.request.head.query().unwrap_or_default())),
    ("RequestURI", target),
    ("String", target),
];

/// Below `.Revision`.
pub fn revision(identity: &Identity) -> [(&'static str, &str); 6] {
    let Identity { namespace, service, configuration, revision, pod, pod_ip } = identity;
    [
        ("Name", revision),
        ("Namespace", namespace),
        ("Service", service),
        ("Configuration", configuration),
        ("PodName", pod),
        ("PodIP", pod_ip),
    ]
}

pub fn content_length(arrival: &Arrival<'_>) -> i64 {
    arrival.request.body.length().map_or(-1, |length| length as i64)
}

/// The default templates print it unescaped, so anything but an id's characters is left out.
pub fn trace_id<'a>(arrival: &Arrival<'a>) -> Cow<'a, str> {
    let headers = &arrival.request.head.headers;
    let id = header(headers, TRACEPARENT).split(|&byte| byte == b'-').nth(1).unwrap_or(header(headers, B3_TRACE_ID));
    let is_allowed = |byte: &u8| byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'_' | b'.' | b':');
    if id.iter().all(is_allowed) { text(id) } else { id.iter().copied().filter(is_allowed).map(char::from).collect() }
}

/// As the client wrote it, but never with a password.
pub fn target<'a>(arrival: &Arrival<'a>) -> Cow<'a, str> {
    let head = &arrival.request.head;
    match head.authority().filter(|_| head.version != Version::HTTP_2) {
        Some((scheme, host)) => format!("{}://{}{}", text(scheme), text(host), text(head.path_and_query())).into(),
        None => text(head.path_and_query()),
    }
}

fn protocol<'a>(arrival: &Arrival<'a>) -> Cow<'a, str> {
    match arrival.request.head.version {
        Version::HTTP_10 => "HTTP/1.0".into(),
        Version::HTTP_2 => "HTTP/2.0".into(),
        _ => "HTTP/1.1".into(),
    }
}

/// Decoding must not let a client start a line of its own.
fn decoded_path<'a>(arrival: &Arrival<'a>) -> Cow<'a, str> {
    percent_decode(arrival.request.head.path()).decode_utf8_lossy().replace(char::is_control, "\u{fffd}").into()
}

fn text(bytes: &[u8]) -> Cow<'_, str> {
    String::from_utf8_lossy(bytes)
}

impl From<&Record> for Ending {
    fn from(record: &Record) -> Self {
        Self { code: record.status_code(), size: record.response_bytes, latency: record.duration().as_secs_f64() }
    }
}
