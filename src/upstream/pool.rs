//! Connections to one replica: a stack of idle HTTP/1 ones, and a few shared HTTP/2 ones.

use std::{sync::Arc, time::Duration};

use http::Version;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{Lease, RequestBody, http1::H1Connection, http2::H2Connection, lease::Connection};

/// Below the shortest keep-alive of common servers (gunicorn's 2 s), so that a POST never races the app's close.
pub const IDLE_TIMEOUT: Duration = Duration::from_secs(1);
const MAX_IDLE: usize = 8192;

#[derive(Default)]
pub(super) struct Pool {
    open: Mutex<Open>,
    /// A burst of HTTP/2 requests makes one connection, not one each.
    pub opening: tokio::sync::Mutex<()>,
}

#[derive(Default)]
struct Open {
    /// Newest last, so that a light load keeps few connections warm.
    idle: Vec<(Box<H1Connection>, Instant)>,
    /// Each with the time when it was last known to be in use.
    shared: Vec<(Arc<H2Connection>, Instant)>,
    has_sweeper: bool,
}

/// Numbers of connections.
pub struct Swept {
    pub closed: usize,
    pub left: usize,
}

impl Pool {
    pub fn reuse(&self, version: Version, body: &RequestBody) -> Option<Lease> {
        let now = Instant::now();
        let mut open = self.open.lock();
        let connection = if version == Version::HTTP_2 {
            open.shared.retain(|(connection, _)| !connection.is_retired());
            let (shared, used) = open.shared.iter_mut().find(|(shared, _)| shared.has_room_for(body, now))?;
            *used = now;
            Connection::Http2(Arc::clone(shared), None)
        } else {
            // Nothing reads an idle connection, so this is where its close, or a stray byte, is noticed.
            let mut newest_first = std::iter::from_fn(|| open.idle.pop());
            Connection::Http1(
                newest_first.find(|(it, since)| now < *since + IDLE_TIMEOUT && it.io.stream.seems_quiet())?.0,
            )
        };
        Some(Lease { connection, is_reused: true })
    }

    /// Returns whether the caller has to start a task that calls `sweep` until no connection is left.
    #[must_use]
    pub fn add(&self, connection: Connection) -> bool {
        let mut open = self.open.lock();
        match connection {
            Connection::Http1(_) if open.idle.len() >= MAX_IDLE => {}
            Connection::Http1(connection) => open.idle.push((connection, Instant::now())),
            Connection::Http2(connection, _) => open.shared.push((connection, Instant::now())),
        }
        !std::mem::replace(&mut open.has_sweeper, true)
    }

    /// Closes the connections that have been idle for too long.
    pub fn sweep(&self) -> Swept {
        let mut open = self.open.lock();
        let before = open.idle.len() + open.shared.len();
        open.idle.retain(|(_, since)| since.elapsed() < IDLE_TIMEOUT);
        open.shared.retain_mut(|(connection, used)| {
            if Arc::strong_count(connection) > 1 {
                *used = Instant::now();
            }
            used.elapsed() < IDLE_TIMEOUT
        });
        let left = open.idle.len() + open.shared.len();
        if left == 0 {
            *open = Open::default();
        }
        Swept { closed: before - left, left }
    }

    pub fn clear(&self) {
        let mut open = self.open.lock();
        open.idle = Vec::new();
        open.shared = Vec::new();
    }
}
