//! Closing a connection without destroying what is still on its way.
//!
//! The kernel answers input on a closed socket with a reset, and drops what it has not sent yet. So anteroom closes its
//! sending side first, and reads on until the client has closed too, or has all of its data and nothing more to say.

use std::{
    future::{pending, poll_fn},
    time::Duration,
};

use tokio::{
    io::AsyncWriteExt,
    time::{Instant, sleep},
};
use tracing::debug;

use crate::{
    net::{Buffered, Peer, Stream},
    platform,
};

/// A client that neither takes nor sends a byte for this long is given up on.
pub const STALL_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a client that keeps reading may take over a finished response.
pub const MAX_DELIVERY: Duration = Duration::from_secs(300);
/// How long the rest of a refused upload is read. Many clients look at the response only when they have sent it all.
pub const MAX_DISCARD: Duration = Duration::from_secs(30);
const ACKNOWLEDGEMENT_POLL: Duration = Duration::from_millis(50);
/// Where the system does not say what has been acknowledged, a client that is silent for this long is taken to stay so.
/// The kernel then delivers the rest after the close.
const SILENCE: Duration = Duration::from_millis(500);

/// What the client may still send.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Input {
    Nothing,
    /// The rest of a request that will not be read.
    Request,
    /// HTTP/2's window updates or a websocket's pongs, for as long as it reads.
    Frames,
}

pub async fn close(mut io: Buffered<Stream>, peer: &Peer, input: Input) {
    let discarding = async {
        io.consume(io.unread.len());
        io.shutdown().await?;
        // What is thrown away need not be decrypted, and the memory of TLS is wanted for other clients.
        if let Some(socket) = peer.socket.as_ref().filter(|_| peer.is_tls) {
            io.stream = Box::new(socket.clone());
        }
        let reading = async {
            while poll_fn(|cx| io.poll_take(cx, |input| *input = &[])).await?.is_some() {}
            std::io::Result::Ok(())
        };
        tokio::select! {
            biased;
            closed = reading => closed,
            () = delivered(peer), if input == Input::Nothing => Ok(()),
        }
    };
    tokio::select! {
        biased;
        result = discarding => result.unwrap_or_else(|error| debug!("{}: while closing: {error}", peer.address)),
        () = abandoned(peer, STALL_TIMEOUT, if input == Input::Request { MAX_DISCARD } else { MAX_DELIVERY }) => {
            debug!("{}: closing, though the client has not", peer.address);
        }
    }
}

async fn delivered(peer: &Peer) {
    let Some(socket) = &peer.socket else { return pending().await };
    loop {
        match platform::unacknowledged_bytes(socket) {
            // The FIN counts as a byte, and its acknowledgement may be delayed.
            Some(0 | 1) => return,
            Some(_) => sleep(ACKNOWLEDGEMENT_POLL).await,
            None => {
                let before = socket.bytes_read();
                sleep(SILENCE).await;
                if socket.bytes_read() == before {
                    return;
                }
            }
        }
    }
}

/// Resolves when the connection has no request, and has either stalled or been without one for `limit`.
pub async fn abandoned(peer: &Peer, stall_timeout: Duration, limit: Duration) {
    let progress = || {
        let socket = peer.socket.as_ref()?;
        Some((socket.bytes_read(), socket.bytes_written(), platform::unacknowledged_bytes(socket)))
    };
    let mut seen = progress();
    let mut last_moved = Instant::now();
    let mut last_busy = Instant::now();
    loop {
        sleep(Duration::from_secs(1)).await;
        if peer.has_requests() {
            last_busy = Instant::now();
        }
        if std::mem::replace(&mut seen, progress()) != seen || peer.has_requests() {
            last_moved = Instant::now();
        } else if last_moved.elapsed() >= stall_timeout {
            return;
        }
        if last_busy.elapsed() >= limit {
            return;
        }
    }
}
