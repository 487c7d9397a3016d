//! Knative's own headers, and the requests that Go's HTTP server answers before any handler sees them.

use bytes::Bytes;
use http::{HeaderName, Method, Request, Response, StatusCode, Uri, header::HOST};

use crate::proxy::{ProxyError, ProxyRequest, Stage, Step};

pub const ORIGINAL_HOST: HeaderName = HeaderName::from_static("k-original-host");
const REVISION: HeaderName = HeaderName::from_static("knative-serving-revision");
const NAMESPACE: HeaderName = HeaderName::from_static("knative-serving-namespace");
const TAG: HeaderName = HeaderName::from_static("knative-serving-tag");
const DEFAULT_ROUTE: HeaderName = HeaderName::from_static("knative-serving-default-route");

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Headers {
    Sidecar,
    /// `run` has no ingress in front that could vouch for `K-Original-Host`.
    Standalone,
}

impl Stage for Headers {
    fn enter(&'static self, mut call: ProxyRequest) -> Step {
        call.request.headers_mut().remove(&REVISION);
        call.request.headers_mut().remove(&NAMESPACE);
        if *self == Self::Standalone {
            return Step::Next(call);
        }
        if call.request.method() == Method::OPTIONS && call.request.uri() == "*" {
            return Step::answer(call.answer(Response::new(Bytes::new())));
        }
        if has_bad_escape(call.request.uri().path()) {
            let error = ProxyError::BadRequest(StatusCode::BAD_REQUEST, "the path has an invalid percent escape");
            return Step::answer(call.exchange.refuse(error));
        }
        if call.header(&ORIGINAL_HOST).is_some_and(|host| !host.is_empty()) {
            restore_host(&mut call.request);
        }
        Step::Next(call)
    }
}

fn has_bad_escape(path: &str) -> bool {
    path.contains('%')
        && path
            .as_bytes()
            .split(|&byte| byte == b'%')
            .skip(1)
            .any(|rest| !rest.get(..2).is_some_and(|digits| digits.iter().all(u8::is_ascii_hexdigit)))
}

fn restore_host<B>(request: &mut Request<B>) {
    let Some(host) = request.headers_mut().remove(ORIGINAL_HOST) else { return };
    // HTTP/2 and absolute targets name the host in the URL.
    if request.uri().authority().is_some() {
        let mut parts = request.uri().clone().into_parts();
        parts.authority = host.as_bytes().try_into().ok().or(parts.authority);
        if let Ok(uri) = Uri::from_parts(parts) {
            *request.uri_mut() = uri;
        }
    }
    request.headers_mut().insert(HOST, host);
}

/// Which of a Route's tags a request came by, as the ingress says it.
#[derive(Clone, Copy)]
pub enum RouteTag<'a> {
    /// Routing by tag header is switched off.
    Disabled,
    Default,
    /// It asked for a tag that the Route lacks.
    Undefined,
    Named(&'a [u8]),
}

impl<'a> RouteTag<'a> {
    pub fn of(call: &'a ProxyRequest) -> Self {
        match (call.header(&TAG).unwrap_or_default(), call.header(&DEFAULT_ROUTE)) {
            (b"", Some(_)) => Self::Default,
            (b"", None) => Self::Disabled,
            (_, Some(b"true")) => Self::Undefined,
            (tag, _) => Self::Named(tag),
        }
    }

    /// The `kn.route.tag` of metrics and spans.
    pub fn attribute(self) -> &'a [u8] {
        match self {
            Self::Disabled => b"kn:disabled",
            Self::Default => b"kn:default",
            Self::Undefined => b"kn:undefined",
            Self::Named(tag) => tag,
        }
    }
}
