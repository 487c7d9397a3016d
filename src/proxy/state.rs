//! What the tasks that serve one request share: its deadlines, how far it has come, and its buffers.
//!
//! A body is not polled while its client does not read, and that is just when a timeout has to fire. So once the response
//! has begun, its deadlines are enforced by the task that drives the connection or the stream.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

use super::deadline::{Deadlines, Timeout, Timeouts};
use crate::{
    net::body::Buffers,
    telemetry::metrics::{Outcome, metrics},
};

pub struct RequestState {
    pub buffers: Arc<Buffers>,
    timeouts: Timeouts,
    inner: Mutex<Inner>,
}

struct Inner {
    deadlines: Deadlines,
    progress: Progress,
    timed_out: Option<Timeout>,
    owes_outcome: bool,
    has_outlived_process: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Progress {
    Waiting,
    Sending,
    /// The final head is on its way, so the only honest way left to fail is to abort.
    Responding,
    /// With a response that ends only when its client leaves.
    Subscribed,
    Finished,
}

impl RequestState {
    pub fn new(timeouts: Timeouts, now: Instant) -> Arc<Self> {
        let inner = Inner {
            deadlines: Deadlines::start(timeouts, now),
            progress: Progress::Waiting,
            timed_out: None,
            owes_outcome: false,
            has_outlived_process: false,
        };
        Arc::new(Self { buffers: Buffers::new(), timeouts, inner: Mutex::new(inner) })
    }

    pub fn progress(&self) -> Progress {
        self.inner.lock().progress
    }

    /// It never goes back.
    pub fn advance(&self, progress: Progress) {
        let mut inner = self.inner.lock();
        inner.progress = inner.progress.max(progress);
    }

    pub(super) fn expect_outcome(&self) {
        self.inner.lock().owes_outcome = true;
    }

    /// Only the first outcome counts, and none for a probe or a scrape.
    pub fn count_outcome(&self, outcome: Outcome) {
        if std::mem::take(&mut self.inner.lock().owes_outcome) {
            metrics().outcome(outcome);
        }
    }

    /// Notes that the process which had this request was stopped. Returns whether that is the first time.
    pub(super) fn outlive_process(&self) -> bool {
        !std::mem::replace(&mut self.inner.lock().has_outlived_process, true)
    }

    pub fn minds_activity(&self) -> bool {
        self.timeouts.response_start.is_some() || self.timeouts.idle.is_some()
    }

    /// A response head, a piece of its body, or tunnel bytes in either direction.
    pub fn activity(&self) {
        if self.minds_activity() {
            self.inner.lock().deadlines.activity(Instant::now);
        }
    }

    pub fn next_deadline(&self) -> Option<(Instant, Timeout)> {
        self.inner.lock().deadlines.next()
    }

    pub fn time_out(&self, timeout: Timeout) {
        self.inner.lock().timed_out = Some(timeout);
    }

    pub fn timed_out(&self) -> Option<Timeout> {
        self.inner.lock().timed_out
    }

    /// Resolves when a deadline has passed, and notes that. Deadlines only ever move later.
    pub async fn expired(&self) -> Timeout {
        while let Some((deadline, timeout)) = self.next_deadline() {
            // A task that is never idle uses up its turn before it gets here.
            tokio::task::coop::unconstrained(sleep_until(deadline)).await;
            if self.next_deadline() == Some((deadline, timeout)) {
                self.time_out(timeout);
                return timeout;
            }
        }
        std::future::pending().await
    }

    pub async fn within_deadlines<T>(&self, work: impl Future<Output = T>) -> Result<T, Timeout> {
        tokio::select! {
            biased;
            done = work => Ok(done),
            timeout = self.expired() => Err(timeout),
        }
    }
}
