//! What a probe does, and when.

use std::{str::FromStr, time::Duration};

use http::{HeaderMap, HeaderName, HeaderValue, uri::PathAndQuery};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

/// Apps and meshes recognise a probe by this prefix.
pub(super) const AGENT: &str = "kube-probe/anteroom";

/// A container's three.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Probes {
    pub readiness: Option<Probe>,
    pub liveness: Option<RestartProbe>,
    pub startup: Option<RestartProbe>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Probe {
    pub handler: Handler,
    /// `None` is the app's own.
    pub port: Option<u16>,
    pub timing: Timing,
}

/// A startup or a liveness probe.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RestartProbe {
    pub handler: Handler,
    /// `None` is the app's own.
    pub port: Option<u16>,
    pub begins: Begins,
    pub period: Duration,
    pub timeout: Duration,
    pub failure_threshold: u32,
    /// In place of `--stop-timeout`.
    pub grace: Option<Duration>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Begins {
    /// Counted from the start of the process.
    After(Duration),
    WhenReady,
}

/// The short form. It has no delay to set, so it spares an app that is slow to start, or busy for a few seconds.
impl From<Handler> for RestartProbe {
    fn from(handler: Handler) -> Self {
        let period = Duration::from_secs(1);
        let timeout = Duration::from_secs(5);
        Self { handler, port: None, begins: Begins::WhenReady, period, timeout, failure_threshold: 3, grace: None }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Handler {
    /// Connects, half-closes and waits for the app to close, which shows that something is serving.
    Accept,
    /// `Accept` until the app is ready. After that it only checks that the port is bound, which the app cannot notice.
    AcceptOnce,
    Tcp,
    Http(HttpGet),
    Grpc {
        service: String,
    },
    /// Never passes, for this reason.
    Unusable(&'static str),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HttpGet {
    pub scheme: Scheme,
    pub path: PathAndQuery,
    pub headers: HeaderMap,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scheme {
    Http,
    Https,
    /// h2c where the app speaks it, else HTTP/1.1.
    Detect,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Timing {
    pub mode: Mode,
    pub initial_delay: Duration,
    pub success_threshold: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// With no period, so that anteroom sets the pace.
    Aggressive {
        timeout: Option<Duration>,
        failure_threshold: Option<u32>,
    },
    Standard {
        period: Duration,
        timeout: Duration,
        failure_threshold: u32,
    },
}

impl Mode {
    pub fn is_aggressive(self) -> bool {
        matches!(self, Self::Aggressive { .. })
    }
}

impl Default for Timing {
    fn default() -> Self {
        let mode = Mode::Aggressive { timeout: None, failure_threshold: None };
        Self { mode, initial_delay: Duration::ZERO, success_threshold: 1 }
    }
}

impl From<Handler> for Probe {
    fn from(handler: Handler) -> Self {
        Self { handler, port: None, timing: Timing::default() }
    }
}

impl Probe {
    pub fn detect_h2c(&mut self) {
        if let Handler::Http(HttpGet { scheme: scheme @ Scheme::Http, .. }) = &mut self.handler {
            *scheme = Scheme::Detect;
        }
    }
}

/// As curl takes one: `Name: value`.
#[derive(Clone)]
pub struct ProbeHeader(HeaderName, HeaderValue);

impl FromStr for ProbeHeader {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parts = text.split_once(':').and_then(|(name, value)| Some((name.trim().parse().ok()?, value.trim())));
        let (name, value) = parts.ok_or("expected a name, a colon and a value, such as 'Host: shop.example'")?;
        Ok(Self(name, value.parse().map_err(|_| "the value has a control character")?))
    }
}

impl ProbeHeader {
    /// Sets the headers on those of the probes that use HTTP, in place of any with the same names. Returns whether one does.
    pub fn set_all<'a>(headers: &[Self], handlers: impl Iterator<Item = &'a mut Handler>) -> bool {
        let given: HeaderMap = headers.iter().map(|Self(name, value)| (name.clone(), value.clone())).collect();
        let mut has_http = false;
        for handler in handlers {
            if let Handler::Http(get) = handler {
                get.headers.extend(given.clone());
                has_http = true;
            }
        }
        has_http
    }
}

/// Supplies the leading slash and the escapes, as kubelet does.
pub(super) fn parse_path(path: &str) -> Result<PathAndQuery, String> {
    const UNSAFE: &AsciiSet = &CONTROLS.add(b' ').add(b'"').add(b'<').add(b'>').add(b'`');
    let escaped = utf8_percent_encode(path.strip_prefix('/').unwrap_or(path), UNSAFE);
    format!("/{escaped}").parse().map_err(|_| format!("{path:?} is not a valid path"))
}

impl FromStr for Handler {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (kind, argument) = text.trim().split_once(':').unwrap_or((text.trim(), ""));
        let get = |scheme| match argument.strip_prefix("//") {
            Some(_) => Err(format!("give a path, not a URL, as in {kind}:/healthz")),
            None => Ok(Self::Http(HttpGet { scheme, path: parse_path(argument)?, headers: HeaderMap::new() })),
        };
        match (kind.to_ascii_lowercase().as_str(), argument) {
            ("accept", "") => Ok(Self::Accept),
            ("tcp", "") => Ok(Self::Tcp),
            ("http", _) => get(Scheme::Http),
            ("https", _) => get(Scheme::Https),
            ("grpc", service) => Ok(Self::Grpc { service: service.into() }),
            _ => Err("expected accept, tcp, http:/path, https:/path or grpc[:service]".into()),
        }
    }
}
