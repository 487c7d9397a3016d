//! Pacing the start of requests while the proxy's own core is the bottleneck.
//!
//! If thousands of connections that are readable at once all started their requests, each would get buffers and a
//! connection to the app long before its next turn, and by then have left the cache. So only a few start in each pass
//! over the runnable tasks. Nothing here waits for the app, or limits how many requests it has.

use std::{future::poll_fn, task::Poll};

use tokio::sync::Semaphore;

const STARTS_PER_PASS: usize = 64;

pub struct Turnstile(Semaphore);

impl Default for Turnstile {
    fn default() -> Self {
        Self(Semaphore::new(STARTS_PER_PASS))
    }
}

impl Turnstile {
    /// First come, first served.
    pub async fn pass(&self) {
        let _place = self.0.acquire().await;
        // tokio's `yield_now` would also poll for I/O, which is a system call for each request of a quiet proxy.
        let mut has_yielded = false;
        poll_fn(|cx| {
            if std::mem::replace(&mut has_yielded, true) {
                return Poll::Ready(());
            }
            cx.waker().wake_by_ref();
            Poll::Pending
        })
        .await;
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn a_crowd_starts_in_order_and_a_few_in_each_pass() {
        let turnstile = Turnstile::default();
        let mut crowd: Vec<_> = (0..3 * STARTS_PER_PASS).map(|number| (number, Box::pin(turnstile.pass()))).collect();
        let mut pass = || {
            let started = crowd.extract_if(.., |(_, passing)| passing.now_or_never().is_some());
            started.map(|(number, _)| number).collect::<Vec<_>>()
        };
        assert_eq!(pass(), [0; 0]);
        for group in 0..3 {
            assert_eq!(pass(), Vec::from_iter(group * STARTS_PER_PASS..(group + 1) * STARTS_PER_PASS));
        }
    }
}
