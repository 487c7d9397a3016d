//! Pacing the start of requests while the proxy's own core is the bottleneck.
//!
//! If thousands of connections that are readable at once all started their requests, each would get buffers and a
//! connection to the app long before its next turn, and by then have left the cache. So only a few start in each pass
//! over the runnable tasks. Nothing here waits for the app, or limits how many requests it has.

use std::{future::poll_fn, task::Poll};

use tokio::sync::Semaphore;

const STARTS_PER_PASS: usize = 16;

pub struct Turnstile(Semaphore);

impl Default for Turnstile {
    fn default() -> Self {
        Self(Semaphore::new(STARTS_PER_PASS))
    }
}

impl Turnstile {
    /// Those that come first are in the first pass.
    pub async fn pass(&self) {
        if let Ok(_place) = self.0.try_acquire() {
            return yield_without_io().await;
        }
        let _place = self.0.acquire().await;
        // This polls for I/O, so the responses that have come are passed on as fast as new requests start.
        tokio::task::yield_now().await;
    }
}

/// Polling for I/O would be a system call for each request of a quiet proxy.
async fn yield_without_io() {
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

#[cfg(test)]
mod tests {
    use std::{
        io::Write,
        sync::atomic::{AtomicUsize, Ordering::Relaxed},
    };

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

    #[test]
    fn what_has_arrived_is_read_before_a_crowd_has_started() {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_io().event_interval(10_000).build().unwrap();
        let (turnstile, started) = (crate::forever(Turnstile::default()), crate::forever(AtomicUsize::new(0)));
        let started_first = runtime.block_on(async {
            let (mut app, ours) = std::os::unix::net::UnixStream::pair().unwrap();
            ours.set_nonblocking(true).unwrap();
            let ours = tokio::net::UnixStream::from_std(ours).unwrap();
            app.write_all(b"a response").unwrap();
            for _ in 0..20 * STARTS_PER_PASS {
                tokio::spawn(turnstile.pass().map(|()| started.fetch_add(1, Relaxed)));
            }
            tokio::spawn(async move { ours.readable().await.map(|()| started.load(Relaxed)) }).await
        });
        assert!(started_first.unwrap().unwrap() <= 2 * STARTS_PER_PASS);
    }
}
