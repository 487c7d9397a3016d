//! Noticing a client that owes bytes, or has bytes waiting, and moves none.
//!
//! A socket may stay unwritable for minutes while its client reads slowly. So the bytes that have moved are sampled, and
//! only while a client is waited for.

use std::{
    pin::Pin,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    task::{Context, Poll, ready},
    time::Duration,
};

use tokio::time::{Instant, Sleep, sleep};

pub const DEFAULT_STALL_TIMEOUT: Duration = Duration::from_secs(60);
pub const DEFAULT_STOP_TIMEOUT: Duration = Duration::from_secs(10);
const MIN_INTERVAL: Duration = Duration::from_millis(10);
const MAX_INTERVAL: Duration = Duration::from_secs(1);

pub struct StallTimeouts {
    /// `None` is no limit.
    pub usual: Option<Duration>,
    /// What is left of it when somebody waits for the request to end.
    pub stop: Duration,
    is_draining: AtomicBool,
}

impl StallTimeouts {
    pub fn new(usual: Option<Duration>, stop: Duration) -> &'static Self {
        crate::forever(Self { usual, stop, is_draining: AtomicBool::new(false) })
    }

    pub fn begin_draining(&self) {
        self.is_draining.store(true, Relaxed);
    }

    pub fn is_draining(&self) -> bool {
        self.is_draining.load(Relaxed)
    }

    /// `is_retiring` is about the replica that has the request.
    pub fn now(&self, is_retiring: bool) -> Option<Duration> {
        let is_stopping = is_retiring || self.is_draining();
        self.usual.into_iter().chain(is_stopping.then_some(self.stop)).min()
    }
}

#[derive(Default)]
pub struct StallWatch(Option<Box<Sampling>>);

struct Sampling {
    next: Pin<Box<Sleep>>,
    moved: Option<u64>,
    since: Instant,
}

impl StallWatch {
    /// Ready once the client has stalled for the timeout. `may_stall` keeps the sampling going. `moved` gives a number
    /// that changes whenever the client moves a byte, or `None` if it is not waited for at this moment.
    pub fn poll(
        &mut self,
        cx: &mut Context<'_>,
        may_stall: bool,
        timeout: impl Fn() -> Option<Duration>,
        moved: impl Fn() -> Option<u64>,
    ) -> Poll<()> {
        let interval = || timeout().map_or(MAX_INTERVAL, |timeout| (timeout / 8).clamp(MIN_INTERVAL, MAX_INTERVAL));
        if may_stall && self.0.is_none() {
            self.0 = Some(Box::new(Sampling { next: Box::pin(sleep(interval())), moved: None, since: Instant::now() }));
        }
        while let Some(sampling) = &mut self.0 {
            ready!(sampling.next.as_mut().poll(cx));
            let now = Instant::now();
            let moved = moved();
            if std::mem::replace(&mut sampling.moved, moved) != moved || moved.is_none() {
                sampling.since = now;
            } else if timeout().is_some_and(|timeout| now >= sampling.since + timeout) {
                self.0 = None;
                return Poll::Ready(());
            }
            sampling.next.as_mut().reset(now + interval());
            self.0.take_if(|_| !may_stall);
        }
        Poll::Pending
    }
}

#[cfg(test)]
mod tests {
    use std::future::poll_fn;

    use super::*;

    /// When the watch fires, given what the client has moved by each second.
    async fn fires_at(timeouts: &StallTimeouts, retires_at: u64, moved: impl Fn(u64) -> Option<u64>) -> Option<u64> {
        let (began, mut watch) = (Instant::now(), StallWatch::default());
        let second = || began.elapsed().as_secs();
        let stalled = poll_fn(|cx| watch.poll(cx, true, || timeouts.now(second() >= retires_at), || moved(second())));
        tokio::time::timeout(Duration::from_secs(1000), stalled).await.ok().map(|()| second())
    }

    #[tokio::test(start_paused = true)]
    async fn only_a_client_that_is_waited_for_and_moves_nothing_stalls() {
        let timeouts = StallTimeouts::new(Some(DEFAULT_STALL_TIMEOUT), DEFAULT_STOP_TIMEOUT);
        assert_eq!(fires_at(timeouts, u64::MAX, |second| Some(second.min(100))).await, Some(160));
        assert_eq!(fires_at(timeouts, u64::MAX, |second| Some(second / 59)).await, None);
        assert_eq!(fires_at(timeouts, u64::MAX, |second| (second >= 500).then_some(0)).await, Some(560));
    }

    #[tokio::test(start_paused = true)]
    async fn a_deploy_or_a_shutdown_shortens_the_timeout_even_if_it_is_off() {
        let timeouts = StallTimeouts::new(None, DEFAULT_STOP_TIMEOUT);
        assert_eq!(fires_at(timeouts, u64::MAX, |_| Some(0)).await, None);
        assert_eq!(fires_at(timeouts, 30, |_| Some(0)).await, Some(30));
        timeouts.begin_draining();
        assert_eq!(fires_at(timeouts, u64::MAX, |_| Some(0)).await, Some(11));
    }
}
