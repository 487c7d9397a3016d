//! The request log, written from an operator's Go template.
//!
//! Nearly every template only prints fields, as Knative's own does. `plain` writes those for a small part of what the
//! template engine costs, and `engine` takes all others.

mod engine;
mod fields;
mod plain;

use self::{engine::Engine, fields::Arrival, plain::Plain};
use super::Identity;
use crate::{
    proxy::{Observer, ProxyRequest, Record, Stage, Step},
    telemetry::{Sink, metrics::Dropped},
};

/// Knative's default, for a configuration that names none.
pub const DEFAULT_TEMPLATE: &str = concat!(
    r#"{"httpRequest": {"requestMethod": "{{.Request.Method}}", "requestUrl": "{{js .Request.RequestURI}}", "#,
    r#""requestSize": "{{.Request.ContentLength}}", "status": {{.Response.Code}}, "responseSize": "{{.Response.Size}}", "#,
    r#""userAgent": "{{js .Request.UserAgent}}", "remoteIp": "{{js .Request.RemoteAddr}}", "serverIp": "{{.Revision.PodIP}}", "#,
    r#""referer": "{{js .Request.Referer}}", "latency": "{{.Response.Latency}}s", "protocol": "{{.Request.Proto}}"}, "#,
    r#""traceId": "{{.TraceID}}"}"#,
);

pub enum RequestLog {
    Plain(Plain),
    Engine(Box<Engine>),
}

impl RequestLog {
    /// A template that does not parse switches the log off, as it does in Knative.
    pub fn new(source: &str, identity: &Identity) -> Option<&'static Self> {
        let log = Plain::parse(source, identity).map_or_else(
            || Engine::new(source, identity).map(|engine| Self::Engine(Box::new(engine))),
            |plain| Ok(Self::Plain(plain)),
        );
        log.inspect_err(|error| tracing::error!("the request log is off, because its template is not valid: {error}"))
            .ok()
            .map(crate::forever)
    }
}

impl Stage for RequestLog {
    fn enter(&'static self, mut call: ProxyRequest) -> Step {
        let arrival = Arrival { request: &call.request, client: call.exchange.peer().address };
        let (bytes, entry) = match self {
            Self::Plain(plain) => {
                let begun = plain.begin(&arrival);
                (begun.footprint(), Entry::Plain(begun))
            }
            Self::Engine(engine) => (engine::footprint(&arrival), Entry::Engine(Box::new(engine.begin(&arrival)))),
        };
        call.exchange.charge_for(bytes);
        call.exchange.observe(entry);
        Step::Next(call)
    }
}

enum Entry {
    Plain(plain::Begun),
    Engine(Box<engine::Begun>),
}

impl Observer for Entry {
    fn finished(self: Box<Self>, record: &Record) {
        let ending = record.into();
        let mut line = match *self {
            Self::Plain(begun) => begun.finish(&ending),
            Self::Engine(begun) => begun.finish(&ending),
        };
        if !line.ends_with('\n') {
            line.push('\n');
        }
        Sink::stdout().write(line.as_bytes(), Dropped::RequestLog);
    }
}

#[cfg(test)]
mod tests {
    use http::{Method, Version};

    use super::{fields::Ending, *};
    use crate::{
        message::{RequestHead, names::USER_AGENT},
        upstream::{Request, RequestBody},
    };

    #[test]
    fn a_plain_template_gives_what_the_engine_gives() {
        let identity = Identity { pod_ip: "10.0.0.1".into(), revision: "a\"b".into(), ..Identity::default() };
        let other =
            "{{ .Request.URL }} {{.Request.URL.Path}} {{js .Request.Host}} {{js .Revision.Name}} {{js .Response.Code}}";
        let every_byte: Vec<u8> = (b' '..=u8::MAX).chain("\té\u{2028}\u{1f600}".bytes()).collect();
        for (source, agent, latency) in [
            (DEFAULT_TEMPLATE, &every_byte[..], 1e-5),
            (DEFAULT_TEMPLATE, &every_byte[..95], 2.),
            (DEFAULT_TEMPLATE, b"", 0.),
            (DEFAULT_TEMPLATE, b"", 0.000_1),
            (DEFAULT_TEMPLATE, b"", 9.87e-5),
            (DEFAULT_TEMPLATE, b"", 300.123_456_789),
            (other, b"", 0.),
        ] {
            let headers = [(USER_AGENT, agent)].into_iter().collect();
            let head = RequestHead::new(Method::GET, b"http://u:p@h/%0a?a=<b>&c", Version::HTTP_11, headers);
            let request = Request { head, body: RequestBody::default() };
            let arrival = Arrival { request: &request, client: "[::1]:2".parse().unwrap() };
            let ending = Ending { code: 200, size: 7, latency };
            let plain = crate::forever(Plain::parse(source, &identity).unwrap()).begin(&arrival).finish(&ending);
            assert_eq!(plain, crate::forever(Engine::new(source, &identity).unwrap()).begin(&arrival).finish(&ending));
        }
        for source in ["{{.Request.Nothing}}", "{{- .TraceID}}", "{{.TraceID", "{{if .TraceID}}a{{end}}", "{{js}}"] {
            assert!(Plain::parse(source, &identity).is_none(), "{source}");
        }
    }
}
