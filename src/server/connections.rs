//! The connections within the limit. At that limit the idle ones give way to new ones, the longest idle first.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use parking_lot::Mutex;
use slab::Slab;
use tokio::{
    sync::Notify,
    time::{Instant, sleep_until, timeout},
};
use tracing::debug;

use crate::{
    net::{Descriptor, Descriptors, Peer, Socket},
    proxy::DEFAULT_STALL_TIMEOUT,
};

/// A client that has only just connected, or been answered, probably has a request on the way.
const MIN_IDLE: Duration = Duration::from_millis(250);
/// How long a new connection may wait for a place. It may be a probe's, and kubelet gives up after a second.
const MAX_WAIT: Duration = Duration::from_millis(500);
const CLOSE_TIMEOUT: Duration = Duration::from_millis(50);
/// Looking through all connections is slow, so it finds many at once, and is not repeated at once if it finds none.
const CANDIDATES: usize = 256;
const SEARCH_PAUSE: Duration = Duration::from_millis(50);

pub struct Connections {
    max: usize,
    open: Mutex<Slab<Arc<Peer>>>,
    closed: Notify,
}

/// A connection's place, given back on drop.
pub struct Place {
    /// Closed before the next is told.
    descriptor: Option<Descriptor>,
    connections: &'static Connections,
    key: usize,
}

/// One listener's list of the connections to close next, each with the time since which it was idle. The last goes first.
#[derive(Default)]
pub struct Candidates {
    idle: Vec<(Instant, Weak<Peer>)>,
    none_until: Option<Instant>,
}

impl Connections {
    pub fn new(max: usize) -> Self {
        Self { max, open: Mutex::default(), closed: Notify::new() }
    }

    pub fn is_full(&self) -> bool {
        self.open.lock().len() >= self.max
    }

    /// `None` if every place is in use. `arrived` is the earliest that the new connection can have come.
    pub async fn make_room(&self, candidates: &mut Candidates, arrived: Instant) -> Option<Descriptor> {
        loop {
            let closed = self.closed.notified();
            if !self.is_full()
                && let Some(descriptor) = Descriptors::get().for_client()
            {
                return Some(descriptor);
            }
            let (since, peer) = self.longest_idle(candidates)?;
            if since + MIN_IDLE <= Instant::now() {
                if peer.give_way(since) {
                    close(peer);
                    timeout(CLOSE_TIMEOUT, closed)
                        .await
                        .unwrap_or_else(|_| debug!("an idle connection is slow to close"));
                }
            } else if since + MIN_IDLE <= arrived + MAX_WAIT {
                drop(peer);
                sleep_until(since + MIN_IDLE).await;
            } else {
                return None;
            }
        }
    }

    pub fn add(&'static self, peer: &Arc<Peer>, descriptor: Descriptor) -> Place {
        Place { descriptor: Some(descriptor), connections: self, key: self.open.lock().insert(Arc::clone(peer)) }
    }

    /// The connection stays among the candidates until it is found to be idle no longer.
    fn longest_idle(&self, candidates: &mut Candidates) -> Option<(Instant, Arc<Peer>)> {
        candidates.next().or_else(|| {
            if candidates.none_until > Some(Instant::now()) {
                return None;
            }
            candidates.idle = self.search();
            let found = candidates.next();
            candidates.none_until = found.is_none().then(|| Instant::now() + SEARCH_PAUSE);
            found
        })
    }

    fn search(&self) -> Vec<(Instant, Weak<Peer>)> {
        let open = self.open.lock();
        let mut idle: Vec<_> = open.iter().filter_map(|(_, peer)| Some((peer.idle_since()?, peer))).collect();
        idle.sort_unstable_by_key(|(since, _)| *since);
        let closable = idle.into_iter().filter(|(since, peer)| is_at_rest(peer, *since)).take(CANDIDATES);
        let mut found: Vec<_> = closable.map(|(since, peer)| (since, Arc::downgrade(peer))).collect();
        found.reverse();
        found
    }
}

impl Candidates {
    fn next(&mut self) -> Option<(Instant, Arc<Peer>)> {
        while let Some((since, peer)) = self.idle.last() {
            match peer.upgrade().filter(|peer| peer.idle_since() == Some(*since) && is_at_rest(peer, *since)) {
                Some(peer) => return Some((*since, peer)),
                None => self.idle.pop(),
            };
        }
        None
    }
}

/// Whether no request has come unseen, and no client is still reading its last response.
fn is_at_rest(peer: &Peer, idle_since: Instant) -> bool {
    // Before this time the acknowledgement may only be delayed, and after it the client has had its turn.
    let may_be_reading = (MIN_IDLE..DEFAULT_STALL_TIMEOUT).contains(&idle_since.elapsed());
    peer.socket.as_ref().is_some_and(|socket| socket.is_quiet() && !(may_be_reading && socket.backlog() > 0))
}

/// Whatever the connection is reading for finds the end of its input, and closes in its usual way.
fn close(peer: Arc<Peer>) {
    debug!("{}: an idle connection gives way to a new one", peer.address);
    if let Some(Err(error)) = peer.socket.as_ref().map(Socket::close_receiving_side) {
        debug!("{}: cannot close an idle connection: {error}", peer.address);
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        let mut open = self.connections.open.lock();
        open.remove(self.key);
        if open.is_empty() {
            *open = Slab::new();
        }
        drop(open);
        self.descriptor = None;
        self.connections.closed.notify_waiters();
    }
}
