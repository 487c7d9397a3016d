//! Adding the script to a page.
//!
//! It goes after the last byte, where a browser's parser takes it into the body. So nothing of the page is searched or
//! held back, and a `</body>` in a string or across two chunks does not matter.

use std::{
    future::poll_fn,
    sync::Once,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use http::{Method, StatusCode};
use tracing::warn;

use super::{policy, version::PageVersion};
use crate::{
    message::{
        Body, BodyError, Frame, Name, RequestHead, ResponseHead,
        names::{ACCEPT, CONTENT_TYPE, FETCH_MODE},
    },
    proxy::{ProxyResponse, ResponseBody, ResponseFuture},
};

pub(super) const SCRIPT_PATH: &str = "/.anteroom/reload.js";

const ACCEPT_ENCODING: Name = Name::new("Accept-Encoding");
const CACHE_CONTROL: Name = Name::new("Cache-Control");
const CONTENT_DISPOSITION: Name = Name::new("Content-Disposition");
const CONTENT_ENCODING: Name = Name::new("Content-Encoding");
const CONTENT_TYPE_OPTIONS: Name = Name::new("X-Content-Type-Options");
/// With these a browser could be told to use a copy that has no script, or that of an earlier revision.
const REVALIDATION: [Name; 2] = [Name::new("If-Modified-Since"), Name::new("If-None-Match")];
/// These headers are true only of the bytes that the app sent.
const ABOUT_THE_BYTES: [Name; 5] = [
    Name::new("Accept-Ranges"),
    Name::new("Content-Digest"),
    Name::new("Etag"),
    Name::new("Last-Modified"),
    Name::new("Repr-Digest"),
];
/// A browser takes a response with no type for HTML if it begins with one of these (WHATWG's MIME Sniffing, 7.1).
const HTML_TAGS: &[&str] = &[
    "!doctype", "!--", "a", "b", "body", "br", "div", "font", "h1", "head", "html", "iframe", "p", "script", "style",
    "table", "title",
];

pub(super) struct Navigation {
    /// To reload its page would send the form again.
    is_post: bool,
    host: String,
}

/// If a browser is navigating, has the app answer in full and uncompressed. Any other request is left as it is.
pub(super) fn prepare_request(head: &mut RequestHead) -> Option<Navigation> {
    let navigates = match head.headers.get(FETCH_MODE) {
        Some(mode) => mode == b"navigate",
        // Browsers send that header to secure and local origins only.
        None => head.headers.get(ACCEPT).is_some_and(|accept| accept.starts_with(b"text/html")),
    };
    if !navigates || !matches!(head.method, Method::GET | Method::POST) {
        return None;
    }
    head.headers.set(ACCEPT_ENCODING, b"identity");
    for name in REVALIDATION {
        head.headers.remove(name);
    }
    let host = String::from_utf8_lossy(head.host().unwrap_or_default()).into();
    Some(Navigation { is_post: head.method == Method::POST, host })
}

pub(super) fn add_script(response: ResponseFuture, navigation: Navigation, instance: u32) -> ResponseFuture {
    Box::pin(async move {
        let Ok(mut response) = response.await;
        let Some(revision) = response.body.revision().filter(|_| may_be_page(&response.head)) else {
            return Ok(response);
        };
        let mut body = Appended { next: None, inner: response.body, suffix: Bytes::new() };
        if response.head.headers.contains(CONTENT_TYPE) || body.begins_like_html().await {
            let headers = &mut response.head.headers;
            body.suffix = script_tag(PageVersion { instance, revision }, &navigation, policy::nonce(headers)).into();
            policy::allow_reloading(headers, &navigation.host);
            for name in ABOUT_THE_BYTES {
                headers.remove(name);
            }
            headers.set(CACHE_CONTROL, b"no-store");
        }
        Ok(ProxyResponse { body: ResponseBody::wrapping(body), ..response })
    })
}

fn may_be_page(ResponseHead { status, headers, .. }: &ResponseHead) -> bool {
    let text = |name| headers.get(name).map(|value| String::from_utf8_lossy(value).to_ascii_lowercase());
    let is_shown = !status.is_redirection()
        && !matches!(*status, StatusCode::NO_CONTENT | StatusCode::RESET_CONTENT | StatusCode::PARTIAL_CONTENT)
        && !text(CONTENT_DISPOSITION).is_some_and(|disposition| disposition.starts_with("attachment"));
    let may_be_html = match text(CONTENT_TYPE) {
        Some(media_type) => media_type.starts_with("text/html") && !media_type.contains("utf-16"),
        None => !headers.lists(CONTENT_TYPE_OPTIONS, "nosniff"),
    };
    if !is_shown || !may_be_html {
        return false;
    }
    let is_compressed = text(CONTENT_ENCODING).is_some_and(|encoding| encoding != "identity");
    if is_compressed {
        static TOLD: Once = Once::new();
        TOLD.call_once(|| warn!("the app compresses a page though it was asked not to, so that page will not reload"));
    }
    !is_compressed
}

fn script_tag(version: PageVersion, navigation: &Navigation, nonce: Option<&str>) -> String {
    let posted = if navigation.is_post { " data-posted" } else { "" };
    let nonce = nonce.map(|nonce| format!(r#" nonce="{nonce}""#)).unwrap_or_default();
    format!(r#"<script src="{SCRIPT_PATH}" data-version="{version}"{posted}{nonce}></script>"#)
}

fn is_html(start: &[u8]) -> bool {
    let Some(tag) = start.trim_ascii_start().strip_prefix(b"<") else { return false };
    let name = tag.split(|byte| b" >".contains(byte)).next().unwrap_or_default();
    HTML_TAGS.iter().any(|known| name.eq_ignore_ascii_case(known.as_bytes()))
}

/// A body with more data before its trailers or its end.
struct Appended<B> {
    /// What has been taken from `inner` and not handed on yet.
    next: Option<Result<Option<Frame>, BodyError>>,
    inner: B,
    suffix: Bytes,
}

impl<B: Body> Appended<B> {
    async fn begins_like_html(&mut self) -> bool {
        let first = poll_fn(|cx| self.inner.poll_frame(cx)).await;
        matches!(self.next.insert(first), Ok(Some(Frame::Data(data))) if is_html(data))
    }
}

impl<B: Body> Body for Appended<B> {
    fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Frame>, BodyError>> {
        let next = match self.next.take() {
            Some(next) => next,
            None if self.inner.is_end() => Ok(None),
            None => ready!(self.inner.poll_frame(cx)),
        };
        if matches!(next, Ok(None | Some(Frame::Trailers(_)))) && !self.suffix.is_empty() {
            self.next = Some(next);
            return self.suffix.poll_frame(cx);
        }
        Poll::Ready(next)
    }

    fn drive(&mut self, cx: &mut Context<'_>) {
        self.inner.drive(cx);
    }

    fn is_given_up(&self) -> bool {
        self.inner.is_given_up()
    }

    fn is_end(&self) -> bool {
        let has_ended = self.next.as_ref().map_or_else(|| self.inner.is_end(), |next| matches!(next, Ok(None)));
        has_ended && self.suffix.is_empty()
    }

    fn length(&self) -> Option<u64> {
        let taken = match &self.next {
            Some(next) => next.as_ref().ok()?.as_ref().map_or(0, Frame::data_len),
            None => 0,
        };
        self.inner.length()?.checked_add((taken + self.suffix.len()) as u64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_a_browser_would_take_for_html_is() {
        for start in ["<!DOCTYPE html>", "\n <H1>hi", "<p class=a>"] {
            assert!(is_html(start.as_bytes()), "{start}");
        }
        for start in ["hello <p>", "<?xml version", "<pre>", r#"{"a":"<p>"}"#, ""] {
            assert!(!is_html(start.as_bytes()), "{start}");
        }
    }
}
