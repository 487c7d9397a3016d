//! Waiting for a slot and for memory, and what a request is charged for each.

use std::time::Duration;

use http::{Request, Version};
use hyper::body::Body;
use tokio::time::{sleep, timeout};

use super::{ProxyError, state::RequestState};
use crate::{
    net::{
        budget::{Budget, Priority},
        http2::STREAM_WINDOW,
        protocol::header_footprint,
    },
    upstream::{RequestBody, Router, Slot, Waiter},
};

const KIB: usize = 1024;
/// hyper's two buffers and the task, on one hop.
const HTTP1_OVERHEAD: usize = 18 * KIB;
const HTTP2_OVERHEAD: usize = 2 * KIB;
/// Of an HTTP/1 body: hyper's first read. The rest stays in the kernel until the request is sent.
const HTTP1_UNASKED: usize = 8 * KIB;
/// The most that a stalled body holds: a stream's window, or on HTTP/1 a few of the smallest reads.
const BODY_BYTES: usize = 64 * KIB;
/// A burst frees memory in milliseconds. What is still held after this belongs to stalled peers.
const MEMORY_TIMEOUT: Duration = Duration::from_secs(1);

/// The heads and bodies of waiters, which have this limit of their own within the budget.
static WAITERS: Budget = Budget::new(128 * KIB * KIB);

/// What a request holds in memory before it is sent.
pub struct Footprint {
    head: usize,
    /// The unused room in a buffer that has doubled to hold the head.
    slack: usize,
    /// What the client can send of its body before anybody asks for it.
    body: usize,
    overhead: usize,
    priority: Priority,
}

fn overhead(version: Version) -> usize {
    if version == Version::HTTP_2 { HTTP2_OVERHEAD } else { HTTP1_OVERHEAD }
}

impl Footprint {
    /// These bytes come whether or not the request waits, so with no room for them it is refused at once.
    pub fn charge_arrival(request: &Request<RequestBody>, state: &RequestState) -> Result<Self, ProxyError> {
        let unasked = if request.version() == Version::HTTP_2 { STREAM_WINDOW as usize } else { HTTP1_UNASKED };
        let target = request.uri().path_and_query().map_or(0, |it| it.as_str().len());
        let head = header_footprint(request.headers()) + target;
        let footprint = Self {
            head,
            slack: if head > HTTP1_UNASKED { head } else { 0 },
            body: request.body().size_hint().exact().map_or(unasked, |size| size.min(unasked as u64) as usize),
            overhead: overhead(request.version()),
            priority: if request.body().is_small() { Priority::Normal } else { Priority::Low },
        };
        let bytes = footprint.head + footprint.slack + footprint.body + footprint.overhead;
        state.buffers.charge.try_grow(bytes, footprint.priority).map_err(|_| ProxyError::OUT_OF_MEMORY)?;
        Ok(footprint)
    }
}

/// `patience` is a browser's: how long it waits for readiness before it gets a page instead.
pub async fn for_slot(
    waiter: Waiter,
    footprint: &Footprint,
    body: &mut RequestBody,
    router: &Router,
    patience: Option<Duration>,
) -> Result<Slot, ProxyError> {
    let charge = WAITERS.charge();
    let charged = charge.try_grow(footprint.head + footprint.body, Priority::Normal);
    charged.map_err(|_| ProxyError::Overloaded("bytes held for waiting requests"))?;
    let impatient = async {
        sleep(patience?).await;
        router.holding().wait_for(|&holding| holding).await.ok().map(drop)
    };
    tokio::select! {
        biased;
        result = body.reading_ahead(waiter) => result.map_err(ProxyError::Refused),
        Some(()) = impatient => Err(ProxyError::Slow),
    }
}

/// Before the app sees the request: reserves what it holds if either body stalls. After that it is too late to refuse.
pub async fn for_memory(
    footprint: &Footprint,
    app: Version,
    body: &mut RequestBody,
    state: &RequestState,
) -> Result<(), ProxyError> {
    // The head is in a buffer on each hop. A large one's copy for a retry counts too.
    let bytes =
        2 * (footprint.head + footprint.slack) + footprint.slack + BODY_BYTES + footprint.overhead + overhead(app);
    let charge = &state.buffers.charge;
    if charge.try_grow(bytes, footprint.priority).is_ok() {
        return Ok(());
    }
    let waiting = body.reading_ahead(timeout(MEMORY_TIMEOUT, charge.grow(bytes, footprint.priority)));
    Box::pin(waiting).await.map_err(|_| ProxyError::OUT_OF_MEMORY)
}
