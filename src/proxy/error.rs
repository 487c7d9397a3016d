//! Every way in which anteroom itself turns a request down, and what the client is told.

use bytes::Bytes;
use http::{HeaderName, HeaderValue, Response, StatusCode, header::RETRY_AFTER};

use super::{deadline::Timeout, plain_text};
use crate::{
    health::Reason,
    telemetry::{
        metrics::Outcome,
        overload::{self, Limit},
    },
    upstream::{Refusal, UploadFault},
};

pub const PROXY_STATUS: HeaderName = HeaderName::from_static("proxy-status");

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProxyError {
    Refused(Refusal),
    Overloaded(Resource),
    BadRequest(StatusCode, &'static str),
    Timeout(Timeout),
    ConnectTimeout,
    /// The app may have seen the request, and closed without a response.
    AppClosed,
    BadResponse(&'static str),
    /// A browser has waited long enough to be told what is going on.
    Slow,
    /// The app provably did not act on the request, but anteroom cannot send it again. The client can.
    NotProcessed,
    /// The temporary file of the request's body cannot be read.
    BufferLost,
}

/// What anteroom itself can run out of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resource {
    Connections,
    Memory,
    Sockets,
}

impl From<UploadFault> for ProxyError {
    fn from(fault: UploadFault) -> Self {
        match fault {
            UploadFault::Broken => Self::BODY_BROKEN,
            UploadFault::TooLarge => Self::BODY_TOO_LARGE,
            UploadFault::OutOfMemory => Self::OUT_OF_MEMORY,
            UploadFault::Unreadable => Self::BufferLost,
        }
    }
}

impl ProxyError {
    pub const OUT_OF_CONNECTIONS: Self = Self::Overloaded(Resource::Connections);
    pub const OUT_OF_MEMORY: Self = Self::Overloaded(Resource::Memory);
    pub const OUT_OF_SOCKETS: Self = Self::Overloaded(Resource::Sockets);
    pub const APP_SPEAKS_TLS: Self =
        Self::BadResponse("the app speaks TLS, but anteroom sends it plain HTTP; turn TLS off in the app");
    pub const HEAD_TOO_LARGE: Self =
        Self::BadRequest(StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE, "the request head is too large");
    pub const BODY_BROKEN: Self = Self::BadRequest(StatusCode::BAD_REQUEST, "the request body is cut or malformed");
    pub const BODY_TOO_LARGE: Self =
        Self::BadRequest(StatusCode::PAYLOAD_TOO_LARGE, "the request body is larger than --max-body");
    pub const HEAD_TOO_SLOW: Self = Self::BadRequest(StatusCode::REQUEST_TIMEOUT, "the request head took too long");

    /// The status, RFC 9209's error type, and the metric's label.
    fn classify(&self) -> (StatusCode, &'static str, Outcome) {
        use StatusCode as S;
        match self {
            Self::Refused(Refusal::QueueFull) => {
                (S::SERVICE_UNAVAILABLE, "connection_limit_reached", Outcome::QueueFull)
            }
            Self::Refused(_) | Self::Slow => (S::SERVICE_UNAVAILABLE, "destination_unavailable", Outcome::NotReady),
            Self::Overloaded(_) => (S::SERVICE_UNAVAILABLE, "connection_limit_reached", Outcome::Overloaded),
            Self::BadRequest(status, _) => (*status, "http_request_error", Outcome::BadRequest),
            Self::NotProcessed => (S::SERVICE_UNAVAILABLE, "connection_refused", Outcome::BadGateway),
            Self::BufferLost => (S::INTERNAL_SERVER_ERROR, "proxy_internal_error", Outcome::Overloaded),
            Self::Timeout(Timeout::Stall) => (S::REQUEST_TIMEOUT, "http_request_error", Outcome::ClientStalled),
            Self::Timeout(_) => (S::GATEWAY_TIMEOUT, "http_response_timeout", Outcome::Timeout),
            Self::ConnectTimeout => (S::SERVICE_UNAVAILABLE, "connection_timeout", Outcome::NotReady),
            Self::AppClosed => (S::BAD_GATEWAY, "connection_terminated", Outcome::BadGateway),
            Self::BadResponse(_) => (S::BAD_GATEWAY, "http_protocol_error", Outcome::BadGateway),
        }
    }

    pub fn status(&self) -> StatusCode {
        self.classify().0
    }

    pub fn outcome(&self) -> Outcome {
        self.classify().2
    }

    /// For a request that the app has been sent: whether this stands in for an answer that the app owed.
    pub fn is_the_apps_doing(&self) -> bool {
        match self {
            Self::Timeout(timeout) => *timeout != Timeout::Stall,
            _ => matches!(self, Self::AppClosed | Self::BadResponse(_)),
        }
    }

    /// Counts it if it is a sign of overload. Call it once for each request that it is sent to.
    pub fn count_overload(&self) {
        overload::count_refusal(match self {
            Self::Refused(Refusal::QueueFull) => Limit::Queue,
            Self::Refused(Refusal::HoldLimit(_)) => Limit::Hold,
            Self::Overloaded(Resource::Connections) => Limit::Connections,
            Self::Overloaded(Resource::Memory) => Limit::Memory,
            Self::Overloaded(Resource::Sockets) => Limit::Sockets,
            _ => return,
        });
    }

    fn reason(&self) -> Option<Reason> {
        match self {
            Self::Refused(Refusal::HoldLimit(reason) | Refusal::HoldTimeout(reason) | Refusal::Failed(reason)) => {
                Some(*reason)
            }
            _ => None,
        }
    }

    /// One line, made of nothing that the client or the app sent.
    pub fn text(&self) -> String {
        match self {
            Self::Refused(Refusal::QueueFull) => "pending request queue full".into(),
            Self::Refused(Refusal::HoldLimit(reason)) => format!("too many requests are waiting for the app: {reason}"),
            Self::Refused(Refusal::HoldTimeout(reason)) => format!("the app did not become ready in time: {reason}"),
            Self::Refused(Refusal::Failed(reason)) => format!("the app has failed: {reason}"),
            Self::Refused(Refusal::ShuttingDown) => "shutting down".into(),
            Self::Refused(Refusal::AtZero) => "the app is scaled to zero, and a --bypass path does not wake it".into(),
            Self::Overloaded(Resource::Connections) => "anteroom has reached its limit of connections".into(),
            Self::Overloaded(Resource::Memory) => "anteroom has reached its limit of memory for buffers".into(),
            Self::Overloaded(Resource::Sockets) => "anteroom has reached its limit of sockets".into(),
            Self::BufferLost => "anteroom cannot read the request body back from its buffer".into(),
            Self::BadRequest(_, fault) => (*fault).into(),
            Self::Timeout(Timeout::Stall) => "the request body has stopped coming".into(),
            Self::Timeout(_) => "request timeout".into(),
            Self::ConnectTimeout => "the app did not take the connection".into(),
            Self::AppClosed => "the app closed the connection before it answered".into(),
            Self::BadResponse(fault) => format!("the app's response is not usable: {fault}"),
            Self::NotProcessed => "the app turned the request away unprocessed; send it again".into(),
            Self::Slow => "the app is not taking requests yet".into(),
        }
    }

    pub fn response(&self) -> Response<Bytes> {
        let (status, error, _) = self.classify();
        // Knative's timeout body has no newline.
        let newline = if status == StatusCode::GATEWAY_TIMEOUT { "" } else { "\n" };
        let mut response = plain_text(status, format!("{}{newline}", self.text()));
        let details = self.reason().map(|reason| format!("; details=\"{reason}\"")).unwrap_or_default();
        if let Ok(value) = HeaderValue::try_from(format!("anteroom; error={error}{details}")) {
            response.headers_mut().insert(PROXY_STATUS, value);
        }
        if *self == Self::NotProcessed {
            response.headers_mut().insert(RETRY_AFTER, HeaderValue::from_static("0"));
        }
        response
    }

    /// The whole response, for a connection that has no request to answer.
    pub fn to_http1(self) -> Vec<u8> {
        let (head, body) = self.response().into_parts();
        let mut bytes = format!("HTTP/1.1 {}\r\n", head.status).into_bytes();
        for (name, value) in &head.headers {
            bytes.extend([name.as_ref(), &b": "[..], value.as_bytes(), b"\r\n"].concat());
        }
        bytes.extend(format!("content-length: {}\r\nconnection: close\r\n\r\n", body.len()).bytes().chain(body));
        bytes
    }

    /// The same error with a body that a protocol prescribes.
    pub fn response_saying(&self, body: impl Into<Bytes>) -> Response<Bytes> {
        self.response().map(|_| body.into())
    }
}
