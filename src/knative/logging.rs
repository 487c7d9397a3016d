//! The process log as `config-logging` shapes it.

use serde::Deserialize;
use tracing::level_filters::LevelFilter;

use super::{Identity, Variables};
use crate::telemetry::{
    Sink,
    logs::{Format, Layout, LevelNames, LogSettings, TimeFormat},
};

/// The part of zap's configuration that has a meaning here.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ZapConfig {
    level: String,
    encoding: String,
    output_paths: Vec<String>,
    encoder_config: Encoder,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Encoder {
    time_key: Option<String>,
    level_key: Option<String>,
    name_key: Option<String>,
    caller_key: Option<String>,
    message_key: Option<String>,
    level_encoder: Option<String>,
    time_encoder: Option<serde_json::Value>,
}

/// Also returns a warning to log once the log runs: a bad logging configuration must not stop a pod.
pub fn log_settings(variables: &Variables, identity: &Identity) -> (LogSettings, Option<String>) {
    let (zap, warning) = match variables.get("SERVING_LOGGING_CONFIG").map(serde_json::from_str::<ZapConfig>) {
        Some(Err(error)) => (ZapConfig::default(), Some(format!("SERVING_LOGGING_CONFIG is ignored: {error}"))),
        parsed => (parsed.and_then(Result::ok).unwrap_or_default(), None),
    };
    let level =
        variables.get("SERVING_LOGGING_LEVEL").and_then(level).or(level(&zap.level)).unwrap_or(LevelFilter::INFO);
    let sink = if zap.output_paths.iter().any(|path| path == "stdout") { Sink::stdout() } else { Sink::stderr() };
    let encoder = zap.encoder_config;
    let key = |key: Option<String>, default: &str| key.unwrap_or_else(|| default.into());
    let layout = Layout {
        level_key: key(encoder.level_key, "severity"),
        time_key: key(encoder.time_key, "timestamp"),
        caller_key: key(encoder.caller_key, "caller"),
        message_key: key(encoder.message_key, "message"),
        levels: match encoder.level_encoder.as_deref() {
            None => LevelNames::Stackdriver,
            Some("capital" | "capitalColor") => LevelNames::Upper,
            Some(_) => LevelNames::Lower,
        },
        time: match encoder.time_encoder.as_ref().and_then(|name| name.as_str()).map(str::to_ascii_lowercase).as_deref()
        {
            None | Some("rfc3339nano") => TimeFormat::Nanos,
            Some("iso8601") => TimeFormat::Millis,
            Some("rfc3339") => TimeFormat::Seconds,
            Some(_) => TimeFormat::EpochSeconds,
        },
        constants: vec![
            (key(encoder.name_key, "logger"), "queueproxy".into()),
            ("knative.dev/key".into(), format!("{}/{}", identity.namespace, identity.revision)),
            ("knative.dev/pod".into(), identity.pod.clone()),
        ],
    };
    let format = if zap.encoding == "console" { Format::Text } else { Format::Json(layout) };
    (LogSettings { level, format, sink }, warning)
}

fn level(name: &str) -> Option<LevelFilter> {
    match name.to_ascii_lowercase().as_str() {
        "debug" => Some(LevelFilter::DEBUG),
        "info" => Some(LevelFilter::INFO),
        "warn" | "warning" => Some(LevelFilter::WARN),
        "error" => Some(LevelFilter::ERROR),
        "dpanic" | "panic" | "fatal" => Some(LevelFilter::OFF),
        _ => None,
    }
}
