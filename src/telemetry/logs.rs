//! anteroom's own log: short lines for a terminal, or JSON in a layout that Knative's settings can shape.

use std::{
    fmt,
    io::IsTerminal,
    net::Ipv6Addr,
    time::{Instant, SystemTime, UNIX_EPOCH},
};

use parking_lot::Mutex;
use serde::{Serializer, ser::SerializeMap};
use serde_json::Value;
use tracing::{Event, Level, Subscriber, callsite::Identifier, field::Field, level_filters::LevelFilter};
use tracing_subscriber::{Layer, filter::Targets, layer::Context, prelude::*};

use super::{Sink, metrics::Dropped, rate_limit::RateLimit};

pub struct LogSettings {
    pub level: LevelFilter,
    pub format: Format,
    pub sink: &'static Sink,
}

pub enum Format {
    Text,
    Json(Layout),
}

/// An empty key leaves its field out.
pub struct Layout {
    pub level_key: String,
    pub time_key: String,
    pub caller_key: String,
    pub message_key: String,
    pub levels: LevelNames,
    pub time: TimeFormat,
    /// On every line.
    pub constants: Vec<(String, String)>,
}

#[derive(Clone, Copy)]
pub enum LevelNames {
    Lower,
    Upper,
    /// Upper case, with `WARNING` spelled out.
    Stackdriver,
}

#[derive(Clone, Copy)]
pub enum TimeFormat {
    Seconds,
    Millis,
    Nanos,
    EpochSeconds,
}

impl Default for Layout {
    fn default() -> Self {
        Self {
            level_key: "level".into(),
            time_key: "timestamp".into(),
            caller_key: String::new(),
            message_key: "message".into(),
            levels: LevelNames::Upper,
            time: TimeFormat::Millis,
            constants: Vec::new(),
        }
    }
}

pub fn start(settings: LogSettings) {
    let filter = Targets::new().with_target(env!("CARGO_CRATE_NAME"), settings.level);
    let colour = std::io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none();
    let subscriber = tracing_subscriber::registry().with(filter).with(Log {
        settings,
        colour,
        warnings: Mutex::new(RateLimit::new()),
    });
    if let Err(error) = tracing::subscriber::set_global_default(subscriber) {
        tracing::debug!("the log has been started already: {error}");
    }
}

/// The reason for an early exit. It is written whatever the level, and even if the log has not started.
pub fn fatal(message: &str) {
    if tracing::enabled!(Level::ERROR) {
        tracing::error!("{message}");
    } else {
        Sink::stderr().write(
            format!("{}\n", text(Level::ERROR, &without_credentials(message), false)).as_bytes(),
            Dropped::LogLine,
        );
    }
}

/// For a command that starts no log.
pub fn early_warning(message: &str) {
    Sink::stderr()
        .write(format!("{}\n", text(Level::WARN, &without_credentials(message), false)).as_bytes(), Dropped::LogLine);
}

struct Log {
    settings: LogSettings,
    colour: bool,
    warnings: Mutex<RateLimit<Identifier>>,
}

#[derive(Default)]
struct Fields {
    message: String,
    others: Vec<(&'static str, String)>,
}

impl<S: Subscriber> Layer<S> for Log {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let admitted = match *event.metadata().level() {
            Level::WARN => self.warnings.lock().admit(event.metadata().callsite(), Instant::now()),
            _ => Some(0),
        };
        let Some(skipped) = admitted else { return };
        let mut fields = Fields::default();
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| match field.name() {
            "message" => fields.message = without_credentials(&format!("{value:?}")),
            name => fields.others.push((name, without_credentials(&format!("{value:?}")))),
        });
        if skipped > 0 {
            fields.message += &format!(" ({skipped} similar warnings were left out)");
        }
        let mut line = match &self.settings.format {
            Format::Text => text(*event.metadata().level(), &fields.message, self.colour).into_bytes(),
            Format::Json(layout) => layout.render(event.metadata(), &fields).unwrap_or_default(),
        };
        line.push(b'\n');
        self.settings.sink.write(&line, Dropped::LogLine);
    }
}

/// Messages quote settings and other libraries' errors, so every one is searched for `scheme://user:password@`. A
/// password that nobody has escaped can hold `/` and `@`, so all of the word up to its last `@` goes. An `@` after a
/// plain host and a slash is part of a path, though, as in `http://localhost:5173/@vite/client`.
pub fn without_credentials(message: &str) -> String {
    let hide = |word: &str| {
        let (before, place) = word.rsplit_once('@')?;
        // A path or a query can hold another URL.
        let mut urls = before.match_indices("://").map(|(index, mark)| before.split_at(index + mark.len()));
        let (scheme, _) = urls.find(|(_, rest)| !rest.split_once('/').is_some_and(|(host, _)| is_plain_host(host)))?;
        Some(format!("{scheme}***@{place}"))
    };
    message.split_inclusive(char::is_whitespace).map(|word| hide(word).unwrap_or_else(|| word.into())).collect()
}

/// `host` or `host:port`. That of a `file:` URL is empty.
fn is_plain_host(text: &str) -> bool {
    let is_port = |port: &str| !port.starts_with('+') && port.parse::<u16>().is_ok();
    let host = text.rsplit_once(':').filter(|(_, port)| is_port(port)).map_or(text, |(host, _)| host);
    match host.strip_prefix('[').and_then(|host| host.strip_suffix(']')) {
        Some(address) => address.parse::<Ipv6Addr>().is_ok(),
        None => host.chars().all(|it| it.is_alphanumeric() || matches!(it, '.' | '-' | '_')),
    }
}

/// Fields repeat for machines what the message says, so text leaves them out.
fn text(level: Level, message: &str, colour: bool) -> String {
    let (label, style) = match level {
        Level::ERROR => ("anteroom: error:", "1;31"),
        Level::WARN => ("anteroom: warning:", "1;33"),
        _ => ("anteroom:", "1;36"),
    };
    let mut line = if colour { format!("\x1b[{style}m{label}\x1b[0m ") } else { format!("{label} ") };
    // Messages quote paths, headers and API errors, none of which may start a line or steer the terminal.
    for character in message.chars() {
        if character.is_control() {
            line.extend(character.escape_default());
        } else {
            line.push(character);
        }
    }
    line
}

impl Layout {
    fn render(&self, metadata: &tracing::Metadata<'_>, fields: &Fields) -> serde_json::Result<Vec<u8>> {
        let level = match (self.levels, *metadata.level()) {
            (LevelNames::Stackdriver, Level::WARN) => "WARNING".to_owned(),
            (LevelNames::Lower, level) => level.as_str().to_ascii_lowercase(),
            (_, level) => level.as_str().to_owned(),
        };
        let now = SystemTime::now();
        let time = match self.time {
            TimeFormat::Seconds => Value::from(humantime::format_rfc3339_seconds(now).to_string()),
            TimeFormat::Millis => humantime::format_rfc3339_millis(now).to_string().into(),
            TimeFormat::Nanos => humantime::format_rfc3339_nanos(now).to_string().into(),
            TimeFormat::EpochSeconds => now.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64().into(),
        };
        let file = metadata.file().unwrap_or_default().trim_start_matches("src/");
        let caller = format!("{file}:{}", metadata.line().unwrap_or_default());
        let own = [
            (self.level_key.as_str(), level.into()),
            (&self.time_key, time),
            (&self.caller_key, caller.into()),
            (&self.message_key, fields.message.as_str().into()),
        ];
        let constants = self.constants.iter().map(|(key, value)| (key.as_str(), value.as_str().into()));
        let others = fields.others.iter().map(|(key, value)| (*key, value.as_str().into()));

        let mut serializer = serde_json::Serializer::new(Vec::new());
        let mut object = serializer.serialize_map(None)?;
        for (key, value) in own.into_iter().chain(constants).chain(others).filter(|(key, _)| !key.is_empty()) {
            object.serialize_entry(key, &value)?;
        }
        object.end()?;
        Ok(serializer.into_inner())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_credentials_of_every_url_are_hidden() {
        for (message, expected) in [
            ("invalid value 'http://me:pw@h:1' for x", "invalid value 'http://***@h:1' for x"),
            ("a://token@h/p and b://u:p/@w@h", "a://***@h/p and b://***@h"),
            ("a://u:/pw@h a://u:99999/pw@h a://u:p@w/x@h", "a://***@h a://***@h a://***@h"),
            ("http://h/@a?next=http://u:p/w@h/p", "http://h/@a?next=http://***@h/p"),
            ("http://h/p failed; ask me@example.com", "http://h/p failed; ask me@example.com"),
        ] {
            assert_eq!(without_credentials(message), expected);
        }
    }

    #[test]
    fn an_at_sign_in_a_path_is_left_alone() {
        for url in [
            "http://localhost:5173/@vite/client",
            "https://cdn.example.com/npm/react@19/index.js",
            "http://[::1]:5173/@fs/a",
            "http://[::1]/users?mail=me@example.com",
            "file:///app/node_modules/@scope/a.js",
        ] {
            assert_eq!(without_credentials(url), url);
        }
    }

    #[test]
    fn a_message_cannot_start_a_line_or_steer_the_terminal() {
        assert_eq!(text(Level::WARN, "a\nb\x1b[2J é", false), r"anteroom: warning: a\nb\u{1b}[2J é");
    }
}
