//! Knative's dialect: its variables, probe answers, headers, autoscaler stats, drain hook and telemetry.

mod environment;
mod headers;
mod hook;
pub mod kserve;
mod logging;
pub mod metrics;
pub mod observability;
mod probe_answers;
pub mod request_log;
mod semantics;
pub mod stats;
pub mod traces;
mod unready;

pub use environment::{Environment, Identity, Variables};
pub use headers::Headers;
pub use hook::hook;
pub use logging::log_settings;
pub use probe_answers::{ProbeAnswers, Readiness};
pub use unready::Unready;

pub const HOOK_PORT: u16 = 8022;
pub const STATS_PORT: u16 = 9090;

use http::Version;

use crate::message::{Headers as HeaderLines, Name};

/// The first value of a header, or nothing.
fn header(headers: &HeaderLines, name: Name) -> &[u8] {
    headers.get(name).unwrap_or_default()
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

fn protocol_version(version: Version) -> &'static str {
    match version {
        Version::HTTP_10 => "1.0",
        Version::HTTP_2 => "2.0",
        _ => "1.1",
    }
}
