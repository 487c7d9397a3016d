//! Knative's own headers, and the requests that Go's HTTP server answers before any handler sees them.

use bytes::Bytes;
use http::{Method, Response, StatusCode};

use crate::{
    message::Name,
    proxy::{ProxyError, ProxyRequest, Stage, Step},
};

pub const ORIGINAL_HOST: Name = Name::new("K-Original-Host");
const REVISION: Name = Name::new("Knative-Serving-Revision");
const NAMESPACE: Name = Name::new("Knative-Serving-Namespace");
const TAG: Name = Name::new("Knative-Serving-Tag");
const DEFAULT_ROUTE: Name = Name::new("Knative-Serving-Default-Route");

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Headers {
    Sidecar,
    /// `run` has no ingress in front that could vouch for `K-Original-Host`.
    Standalone,
}

impl Stage for Headers {
    fn enter(&'static self, mut call: ProxyRequest) -> Step {
        let head = &mut call.request.head;
        head.headers.remove(REVISION);
        head.headers.remove(NAMESPACE);
        if *self == Self::Standalone {
            return Step::Next(call);
        }
        if head.method == Method::OPTIONS && head.path_and_query() == b"*" {
            return Step::answer(call.answer(Response::new(Bytes::new())));
        }
        if has_bad_escape(head.path()) {
            let error = ProxyError::BadRequest(StatusCode::BAD_REQUEST, "the path has an invalid percent escape");
            return Step::answer(call.exchange.refuse(error));
        }
        if let Some(host) = head.headers.get(ORIGINAL_HOST).filter(|host| !host.is_empty()).map(<[u8]>::to_vec) {
            head.headers.remove(ORIGINAL_HOST);
            head.set_host(&host);
        }
        Step::Next(call)
    }
}

fn has_bad_escape(path: &[u8]) -> bool {
    let is_escape = |at: usize| path.get(at + 1..at + 3).is_some_and(|digits| digits.iter().all(u8::is_ascii_hexdigit));
    !memchr::memchr_iter(b'%', path).all(is_escape)
}

/// Which of a Route's tags a request came by, as the ingress says it.
#[derive(Clone, Copy)]
pub enum RouteTag<'a> {
    /// Routing by tag header is switched off.
    Disabled,
    Default,
    /// The request asked for a tag that the Route lacks.
    Undefined,
    Named(&'a [u8]),
}

impl<'a> RouteTag<'a> {
    pub fn of(call: &'a ProxyRequest) -> Self {
        match (call.header(TAG).unwrap_or_default(), call.header(DEFAULT_ROUTE)) {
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
