//! Connections over the limit. Each gets one answer: a probe its usual one, and anything else a 503.
//!
//! Such connections borrow descriptors that the app does not need, and a few more are reserved. While all are taken,
//! later connections wait in the kernel's queue.

use std::{collections::VecDeque, io::ErrorKind::WouldBlock, sync::Weak, time::Duration};

use futures_util::FutureExt;
use tokio::{
    io::AsyncWriteExt,
    task::{JoinHandle, coop::unconstrained},
    time::{Instant, sleep},
};
use tracing::debug;

use super::ClientConnection;
use crate::{net::Peer, proxy::ProxyError};

/// For each port, of the reserved descriptors.
const MAX_CONNECTIONS: usize = 16;
/// How long a client has to send its request while others wait. It counts from its arrival in the kernel's queue, so
/// that a crowd of silent clients delays a probe behind them by this once, which is within kubelet's timeout.
const GRACE: Duration = Duration::from_millis(500);
/// Even if nobody waits, so that silent clients give back what they borrowed.
const MAX_STAY: Duration = Duration::from_secs(30);
/// Enough to read a request that has already come.
const TURN: Duration = Duration::from_millis(2);

#[derive(Default)]
pub struct Surplus(VecDeque<Entry>);

struct Entry {
    peer: Weak<Peer>,
    task: JoinHandle<()>,
    grace_ends: Instant,
}

impl Surplus {
    /// Resolves when there is room for one more.
    pub async fn add(&mut self, peer: Weak<Peer>, task: JoinHandle<()>, arrived: Instant) {
        self.0.push_back(Entry { peer, task, grace_ends: (arrived + GRACE).max(Instant::now() + TURN) });
        loop {
            self.0.retain(|entry| !entry.task.is_finished());
            if self.0.len() < MAX_CONNECTIONS {
                return;
            }
            match self.0.iter().position(Entry::may_be_evicted).and_then(|index| self.0.remove(index)) {
                Some(entry) => entry.evict().await,
                None => sleep(TURN).await,
            }
        }
    }
}

impl Entry {
    fn may_be_evicted(&self) -> bool {
        self.grace_ends <= Instant::now() && self.peer.upgrade().is_none_or(|peer| !peer.has_requests())
    }

    async fn evict(self) {
        if let Some(peer) = self.peer.upgrade() {
            peer.evicted.notify_one();
        }
        self.task.await.unwrap_or_else(|error| debug!("a connection over the limit has failed: {error}"));
    }
}

/// `None` if the connection is over the limit, and has been evicted or has outstayed its time. A request that is served,
/// such as the drain hook, is not cut for its time.
pub async fn stay<T>(peer: &Peer, serving: impl Future<Output = T>) -> Option<T> {
    let overdue = async {
        sleep(MAX_STAY).await;
        while peer.has_requests() {
            sleep(MAX_STAY).await;
        }
    };
    tokio::select! {
        biased;
        served = serving => return Some(served),
        () = peer.evicted.notified() => {}
        () = overdue, if peer.is_surplus => {}
    }
    debug!("{}: closing a connection over the limit, to make room for the next", peer.address);
    None
}

/// A client that has been told nothing yet gets its 503 now, and finds it when it has sent its request. Its socket is
/// empty, so there is nothing to wait for.
pub fn refuse_unasked(mut stream: &ClientConnection, peer: &Peer) {
    ProxyError::OUT_OF_CONNECTIONS.count_overload();
    let refusing = async {
        stream.write_all(&ProxyError::OUT_OF_CONNECTIONS.to_http1()).await?;
        stream.shutdown().await
    };
    if let Err(error) = unconstrained(refusing).now_or_never().unwrap_or(Err(WouldBlock.into())) {
        debug!("{}: cannot send the 503: {error}", peer.address);
    }
}
