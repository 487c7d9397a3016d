//! `--access-log`: a line on standard output for each request, when its response has ended.

use std::{
    net::IpAddr,
    time::{Duration, SystemTime},
};

use http::{Method, Version};
use serde::Serialize;

use super::{Observer, ProxyRequest, Record, Stage, Step, TrustedProxies};
use crate::telemetry::{Sink, metrics::Dropped};

pub struct AccessLog {
    pub format: Format,
    pub trusted_proxies: &'static TrustedProxies,
}

#[derive(Clone, Copy)]
pub enum Format {
    Text,
    Json,
}

struct Begun {
    format: Format,
    client: IpAddr,
    method: Method,
    target: String,
    version: Version,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Line<'a> {
    time: String,
    client: IpAddr,
    method: &'a str,
    path: &'a str,
    protocol: String,
    status: u16,
    bytes: u64,
    revision: Option<String>,
    queued_ms: f64,
    app_ms: f64,
}

impl Stage for AccessLog {
    fn enter(&'static self, mut call: ProxyRequest) -> Step {
        let head = &call.request.head;
        let client = self.trusted_proxies.client(call.exchange.peer().address.ip(), &head.headers);
        let method = head.method.clone();
        let version = head.version;
        let target = String::from_utf8_lossy(head.path_and_query()).into_owned();
        call.exchange.charge_for(target.len());
        call.exchange.observe(Begun { format: self.format, client, method, target, version });
        Step::Next(call)
    }
}

impl Observer for Begun {
    fn finished(self: Box<Self>, record: &Record) {
        let milliseconds = |time: Duration| time.as_micros() as f64 / 1000.;
        let admitted = record.admitted.unwrap_or(record.ended);
        let line = Line {
            time: humantime::format_rfc3339_millis(SystemTime::now()).to_string(),
            client: self.client,
            method: self.method.as_str(),
            path: &self.target,
            protocol: format!("{:?}", self.version),
            status: record.status_code(),
            bytes: record.response_bytes,
            revision: record.revision.map(|revision| revision.to_string()),
            queued_ms: milliseconds(record.waited()),
            app_ms: milliseconds(record.buffered.unwrap_or(record.ended) - admitted),
        };
        let text = match self.format {
            Format::Json => serde_json::to_string(&line).unwrap_or_default(),
            Format::Text => line.text(),
        };
        Sink::stdout().write((text + "\n").as_bytes(), Dropped::RequestLog);
    }
}

impl Line<'_> {
    fn text(&self) -> String {
        let Self { time, client, method, path, protocol, status, bytes, revision, queued_ms, app_ms } = self;
        let path = path.escape_debug();
        let revision = revision.as_deref().unwrap_or("-");
        format!(
            "{time} {client} \"{method} {path} {protocol}\" {status} bytes={bytes} revision={revision} \
             queued={queued_ms:.1}ms app={app_ms:.1}ms"
        )
    }
}
