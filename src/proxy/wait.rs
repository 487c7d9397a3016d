//! Waiting for a slot: noticing a client that leaves, and bounding the memory that waiters hold.

use std::{
    future::pending,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    time::Duration,
};

use http::{Request, Version};
use hyper::body::Body;

use super::{ProxyError, lane::Peer};
use crate::upstream::{RequestBody, Router, STREAM_WINDOW, Slot, Waiter};

const MAX_WAITING_BYTES: usize = 128 * 1024 * 1024;
/// Of an HTTP/2 body. Reading it shows whether the body is small, and merges small frames that h2 would count.
const READ_AHEAD: usize = 16 * 1024;
/// Of an HTTP/1 body: hyper's first read. The rest stays in the kernel.
const HTTP1_BUFFERED: u64 = 8 * 1024;

/// The bytes of heads and bodies that all waiters hold together.
#[derive(Default)]
pub struct WaitingRoom(AtomicUsize);

struct Charge<'a> {
    room: &'a WaitingRoom,
    bytes: usize,
}

impl Charge<'_> {
    fn add(&mut self, bytes: usize) -> Result<(), ProxyError> {
        self.bytes += bytes;
        let total = self.room.0.fetch_add(bytes, Relaxed) + bytes;
        if total > MAX_WAITING_BYTES { Err(ProxyError::Overloaded("bytes held for waiting requests")) } else { Ok(()) }
    }
}

impl Drop for Charge<'_> {
    fn drop(&mut self) {
        self.room.0.fetch_sub(self.bytes, Relaxed);
    }
}

/// `patience` is a browser's: how long it waits for readiness before it gets a page instead.
pub async fn wait(
    waiter: Waiter,
    room: &WaitingRoom,
    request: &mut Request<RequestBody>,
    peer: &Peer,
    router: &Router,
    patience: Option<Duration>,
) -> Result<Slot, ProxyError> {
    let mut charge = Charge { room, bytes: 0 };
    let head: usize = request.headers().iter().map(|(name, value)| name.as_str().len() + value.len()).sum();
    charge.add(head + request.uri().path_and_query().map_or(0, |target| target.as_str().len()))?;
    let impatient = async {
        tokio::time::sleep(patience?).await;
        router.holding().wait_for(|&holding| holding).await.ok().map(drop)
    };
    tokio::select! {
        // A client that has left must not get the slot that came at the same moment.
        biased;
        Err(failure) = mind_the_client(request, peer, &mut charge) => Err(failure),
        result = waiter => result.map_err(ProxyError::Refused),
        Some(()) = impatient => Err(ProxyError::Slow),
    }
}

/// hyper drops the request of a client that leaves, except behind an unread HTTP/1 body.
async fn mind_the_client(
    request: &mut Request<RequestBody>,
    peer: &Peer,
    charge: &mut Charge<'_>,
) -> Result<(), ProxyError> {
    let unread = |request: &Request<RequestBody>, most: u64| {
        request.body().size_hint().upper().map_or(most, |size| size.min(most))
    };
    if request.version() != Version::HTTP_2 {
        charge.add(unread(request, HTTP1_BUFFERED) as usize)?;
        peer.socket.hung_up().await;
        return Err(ProxyError::ClientLeft);
    }
    let mut read = 0;
    while let Some(bytes) = request.body_mut().read_ahead().await {
        charge.add(bytes)?;
        read += bytes;
        if read >= READ_AHEAD {
            // The client may fill the stream's window behind what was read.
            charge.add((unread(request, u64::MAX) as usize).saturating_sub(read).min(STREAM_WINDOW as usize))?;
            break;
        }
    }
    pending().await
}
