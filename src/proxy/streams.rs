//! Telling a response that will end from one that ends only with the app, which a shutdown or a deploy must not wait for.

use std::{task::Context, time::Duration};

use http::Method;
use tokio::time::Instant;

use super::Alarm;
use crate::{
    message::{
        Headers, Name, RequestHead,
        names::{ACCEPT, CONTENT_TYPE},
    },
    upstream::Class,
};

const EVENT_STREAM: &str = "text/event-stream";
const MCP_METHOD: Name = Name::new("Mcp-Method");

fn has_type(headers: &Headers, prefix: &str) -> bool {
    let start = headers.get(CONTENT_TYPE).and_then(|media_type| media_type.get(..prefix.len()));
    start.is_some_and(|start| start.eq_ignore_ascii_case(prefix.as_bytes()))
}

/// gRPC, or one of Connect's streaming calls.
pub fn is_rpc(headers: &Headers) -> bool {
    has_type(headers, "application/grpc") || has_type(headers, "application/connect+")
}

/// A browser's `EventSource` connects again by itself, and so does an MCP client that listens.
fn subscribes(request: &RequestHead) -> bool {
    (request.method == Method::GET && request.headers.lists(ACCEPT, EVENT_STREAM))
        || request.headers.get(MCP_METHOD) == Some(b"subscriptions/listen")
}

/// What is known of a response of unknown length when it begins.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StreamKind {
    is_events: bool,
    is_subscription: bool,
    /// The stream answers a finished POST or the like. A silence is the app at work, as before a model's first token.
    is_result: bool,
    is_rpc: bool,
    is_uploading: bool,
}

impl StreamKind {
    pub fn of(request: &RequestHead, is_uploading: bool, response: &Headers) -> Self {
        let is_events = has_type(response, EVENT_STREAM);
        let is_rpc = is_rpc(response);
        let is_subscription = is_events && subscribes(request);
        let is_result = request.method != Method::GET && !is_rpc && !is_subscription && (is_events || !is_uploading);
        Self { is_events, is_subscription, is_result, is_rpc, is_uploading }
    }

    /// Whether it is done only when its client is.
    pub fn ends_with_client(self) -> bool {
        self.is_rpc || (self.is_events && !self.is_result)
    }

    pub fn class(self) -> Class {
        if self.is_subscription { Class::Endless } else { Class::Ordinary }
    }

    /// `None` if its class cannot change.
    pub fn watch(self, timeout: Duration) -> Option<Box<StreamWatch>> {
        let is_settled = self.is_subscription || (self.is_result && !self.is_events);
        // A call whose request is complete may be waiting for a first token too.
        let awaits_first = self.is_rpc && !self.is_uploading;
        let last_data = (!awaits_first).then(Instant::now);
        (!is_settled).then(|| {
            Box::new(StreamWatch {
                kind: self,
                timeout,
                last_data,
                line: Line::default(),
                has_commented: false,
                alarm: Alarm::default(),
            })
        })
    }
}

/// Follows whether a stream still delivers data.
pub struct StreamWatch {
    kind: StreamKind,
    timeout: Duration,
    /// `None` while no silence counts yet.
    last_data: Option<Instant>,
    line: Line,
    /// Since the last data. A comment is how an event stream says that it has nothing to say.
    has_commented: bool,
    alarm: Alarm,
}

/// The line of an event stream that the next byte belongs to.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Line {
    #[default]
    New,
    Comment,
    Field,
}

impl StreamWatch {
    pub fn note(&mut self, bytes: &[u8]) {
        if !self.kind.is_events || self.scan(bytes) {
            self.last_data = Some(Instant::now());
        }
    }

    /// Returns whether there is more than comments in these bytes.
    fn scan(&mut self, bytes: &[u8]) -> bool {
        let mut has_data = false;
        for part in bytes.split_inclusive(|byte| matches!(byte, b'\r' | b'\n')) {
            self.line = match (self.line, part) {
                (Line::New, b"\r" | b"\n") => continue,
                (Line::New, [b':', ..]) => Line::Comment,
                (Line::New, _) => Line::Field,
                (begun, _) => begun,
            };
            self.has_commented = self.line == Line::Comment;
            has_data |= self.line == Line::Field;
            if matches!(part, [.., b'\r' | b'\n']) {
                self.line = Line::New;
            }
        }
        has_data
    }

    /// The task is woken when the class changes by time alone.
    pub fn poll_class(&mut self, cx: &mut Context<'_>) -> Class {
        let silent_since = self.last_data.filter(|_| self.has_commented || !self.kind.is_result);
        match silent_since {
            Some(since) if self.alarm.poll_until(cx, since + self.timeout).is_ready() => Class::Endless,
            _ => Class::Ordinary,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::{future::poll_fn, task::Poll};

    use http::Version;

    use super::*;

    /// The class after each piece, which come six seconds apart, with a timeout of ten.
    async fn classes(method: Method, request: &[(Name, &str)], media_type: &str, pieces: &[&str]) -> String {
        let request = RequestHead::new(method, b"/", Version::HTTP_11, request.iter().copied().collect());
        let kind = StreamKind::of(&request, false, &[(CONTENT_TYPE, media_type)].into_iter().collect());
        let (mut watch, mut seen) = (kind.watch(Duration::from_secs(10)), String::new());
        for piece in pieces {
            tokio::time::sleep(Duration::from_secs(6)).await;
            let mut class = kind.class();
            if let Some(watch) = &mut watch {
                if !piece.is_empty() {
                    watch.note(piece.as_bytes());
                }
                class = poll_fn(|cx| Poll::Ready(watch.poll_class(cx))).await;
            }
            seen.push(if class == Class::Endless { 'E' } else { 'o' });
        }
        seen
    }

    #[tokio::test(start_paused = true)]
    async fn a_stream_is_waited_for_while_it_delivers_data() {
        let events = "Text/Event-Stream; charset=utf-8";
        for (method, media_type, pieces, expected) in [
            (Method::GET, "text/csv", &["a", ":b", "", "", "c"][..], "oooEo"),
            (Method::GET, events, &["data: 1\n\n", "data: 2\n\n", "", ""], "oooE"),
            (Method::POST, "application/grpc+proto", &["", "", "a", "", ""], "ooooE"),
            (Method::POST, "application/x-ndjson", &["", "", "", "a"], "oooo"),
            (Method::POST, events, &["", "", "", "data: 1\n\n", "", "", ""], "ooooooo"),
            (Method::POST, events, &[": ping\r\n\r\n", "", "data: 1\n\n", "", ""], "oEooo"),
            (Method::POST, events, &["data: 1\n\n:", " data: 2", "\n\n", "data", ": 3\n\n", ":\n"], "ooEooo"),
            (Method::POST, events, &["", ":\ndata: 1\r:\r", "", ""], "oooE"),
        ] {
            assert_eq!(classes(method, &[], media_type, pieces).await, expected, "{media_type} {pieces:?}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn only_an_event_stream_that_was_subscribed_to_is_never_waited_for() {
        for (method, header, media_type, expected) in [
            (Method::GET, (ACCEPT, EVENT_STREAM), EVENT_STREAM, "E"),
            (Method::POST, (MCP_METHOD, "subscriptions/listen"), EVENT_STREAM, "E"),
            (Method::POST, (MCP_METHOD, "tools/call"), EVENT_STREAM, "o"),
            (Method::POST, (ACCEPT, EVENT_STREAM), EVENT_STREAM, "o"),
            (Method::GET, (ACCEPT, EVENT_STREAM), "text/csv", "o"),
        ] {
            assert_eq!(classes(method, &[header], media_type, &["data: 1\n\n"]).await, expected, "{}", header.1);
        }
    }
}
