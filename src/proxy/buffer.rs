//! Which bodies are buffered, so that a slow client cannot hold one of the app's workers.

use std::{future::poll_fn, str::FromStr};

use tokio_util::task::{TaskTracker, task_tracker::TaskTrackerToken};
use tracing::warn;

use super::{ProxyError, RequestState, streams::is_rpc};
use crate::{
    budget::Budget,
    message::{
        Body, RequestHead, ResponseHead,
        names::{EXPECT, UPGRADE},
    },
    spool::{Disk, MAX_IN_MEMORY, Spool},
    upstream::Request,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum BufferMode {
    /// Requests and responses, in a temporary file past 1 MiB
    All,
    /// Only requests of known length up to 1 MiB, in memory
    Small,
    /// Everything streams
    Off,
}

/// The start of the paths whose bodies always stream.
#[derive(Clone)]
pub struct StreamPrefix(Box<str>);

impl FromStr for StreamPrefix {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let is_plain = |byte: u8| byte.is_ascii_graphic() && !b"?*#".contains(&byte);
        match text.trim() {
            prefix if prefix.starts_with('/') && prefix.bytes().all(is_plain) => Ok(Self(prefix.into())),
            _ => Err("expected the start of a path as clients send it, with no query or *, such as /chat/"),
        }
    }
}

pub struct BufferSettings {
    pub mode: BufferMode,
    pub streamed: Vec<StreamPrefix>,
    pub max_body: Option<u64>,
    pub budget: &'static Budget,
    /// Only `All` has one.
    pub disk: Option<&'static Disk>,
}

pub struct Buffers {
    settings: BufferSettings,
    /// Responses that the app has finished and their clients have not.
    deliveries: TaskTracker,
}

impl Buffers {
    pub fn new(settings: BufferSettings) -> &'static Self {
        crate::forever(Self { settings, deliveries: TaskTracker::new() })
    }

    pub fn file_bytes(&self) -> u64 {
        self.settings.disk.map_or(0, Disk::used)
    }

    /// For a shutdown: resolves when no response is left in a buffer that the app has finished.
    pub async fn delivered(&self) {
        self.deliveries.close();
        self.deliveries.wait().await;
    }

    pub(super) fn begin_delivery(&self) -> TaskTrackerToken {
        self.deliveries.token()
    }

    pub(super) fn spool(&self) -> Spool {
        Spool::new(self.settings.budget, self.settings.disk)
    }

    /// Refuses a body that says it is too large. Any other is counted as it comes.
    pub(super) fn limit(&self, request: &mut Request) -> Result<(), ProxyError> {
        let Some(max) = self.settings.max_body else { return Ok(()) };
        request.body.limit_to(max);
        if request.body.length() > Some(max) { Err(ProxyError::BODY_TOO_LARGE) } else { Ok(()) }
    }

    /// Whether the request may need both directions at once.
    fn always_streams(&self, head: &RequestHead) -> bool {
        let is_under = |StreamPrefix(prefix): &StreamPrefix| head.path().starts_with(prefix.as_bytes());
        is_rpc(&head.headers) || head.headers.contains(UPGRADE) || self.settings.streamed.iter().any(is_under)
    }

    /// For a request that has a body.
    pub(super) fn holds_request(&self, Request { head, body }: &Request) -> bool {
        let is_wanted = match self.settings.mode {
            BufferMode::All => true,
            BufferMode::Small => body.length().is_some_and(|it| it <= MAX_IN_MEMORY as u64) && !head.expects_continue(),
            BufferMode::Off => false,
        };
        is_wanted && !self.always_streams(head)
    }

    pub(super) fn holds_response(&self, request: &RequestHead, response: &ResponseHead) -> bool {
        self.settings.mode == BufferMode::All && !self.always_streams(request) && !is_rpc(&response.headers)
    }

    /// Resolves when the body is complete, or when there is no room for more of it. The rest then streams.
    pub(super) async fn receive(&self, request: &mut Request, state: &RequestState) -> Result<(), ProxyError> {
        let Request { head, body } = request;
        if head.expects_continue() {
            head.headers.remove(EXPECT);
            state.queue_continue();
        }
        body.buffer_in(self.spool().expecting(body.length()));
        poll_fn(|cx| body.poll_buffered(cx)).await?;
        // Some apps, such as Django, take a chunked body for an empty one.
        if !body.is_complete() && body.length().is_none() {
            warn!("a request body streams in chunks, since there is no room to buffer it (--buffer-limit, $TMPDIR)");
        }
        Ok(())
    }
}
