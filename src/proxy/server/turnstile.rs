//! Pacing the start of requests while the proxy's own core is the bottleneck.
//!
//! If thousands of connections that are readable at once all started their requests, each would get buffers and a
//! connection to the app long before its next turn, and by then have left the cache. So only a few start in each pass
//! over the runnable tasks. Nothing here waits for the app, or limits how many requests it has.

use std::{
    future::poll_fn,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    task::Poll,
};

use tokio::sync::{Notify, Semaphore};

const STARTS_PER_PASS: usize = 16;

pub struct Turnstile {
    places: Semaphore,
    /// Places that a crowd has used. They come back after the next poll for I/O, so that the responses which have
    /// arrived are passed on as fast as new requests start.
    spent: AtomicUsize,
    was_spent: Notify,
}

impl Turnstile {
    pub fn start() -> &'static Self {
        let places = Semaphore::new(STARTS_PER_PASS);
        let turnstile = crate::forever(Self { places, spent: AtomicUsize::new(0), was_spent: Notify::new() });
        tokio::spawn(turnstile.return_places());
        turnstile
    }

    /// First come, first served.
    pub async fn pass(&self) {
        if let Ok(_place) = self.places.try_acquire() {
            yield_without_io().await;
        } else if let Ok(place) = self.places.acquire().await {
            place.forget();
            if self.spent.fetch_add(1, Relaxed) == 0 {
                self.was_spent.notify_one();
            }
        }
    }

    async fn return_places(&self) {
        loop {
            tokio::task::yield_now().await;
            match self.spent.swap(0, Relaxed) {
                0 => self.was_spent.notified().await,
                spent => self.places.add_permits(spent),
            }
        }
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
    use std::io::Write;

    use futures_util::future::join_all;
    use parking_lot::Mutex;

    use super::*;

    const CROWD: usize = 20 * STARTS_PER_PASS;

    /// One that polls for I/O only when no task is runnable.
    fn runtime() -> tokio::runtime::Runtime {
        tokio::runtime::Builder::new_current_thread().enable_io().event_interval(u32::MAX).build().unwrap()
    }

    fn send_crowd(turnstile: &'static Turnstile) -> (Vec<tokio::task::JoinHandle<()>>, &'static Mutex<Vec<usize>>) {
        let started = crate::forever(Mutex::new(Vec::new()));
        let request = move |number| async move {
            turnstile.pass().await;
            started.lock().push(number);
        };
        ((0..CROWD).map(request).map(tokio::spawn).collect(), started)
    }

    #[test]
    fn crowds_start_in_order_and_lose_no_place_to_those_who_leave() {
        runtime().block_on(async {
            let turnstile = Turnstile::start();
            for leaves in [|_| false, |number| number % 3 == 1] {
                let (crowd, started) = send_crowd(turnstile);
                tokio::task::yield_now().await;
                let gone: Vec<_> = (started.lock().len()..CROWD).filter(|&number| leaves(number)).collect();
                gone.iter().for_each(|&number| crowd[number].abort());
                join_all(crowd).await;
                assert_eq!(*started.lock(), Vec::from_iter((0..CROWD).filter(|number| !gone.contains(number))));
                drop(turnstile.places.acquire_many(STARTS_PER_PASS as u32).await);
                assert_eq!(turnstile.places.available_permits(), STARTS_PER_PASS);
            }
        });
    }

    #[test]
    fn what_has_arrived_is_read_before_much_of_a_crowd_has_started() {
        let started_first = runtime().block_on(async {
            let (mut app, ours) = std::os::unix::net::UnixStream::pair().unwrap();
            ours.set_nonblocking(true).unwrap();
            let ours = tokio::net::UnixStream::from_std(ours).unwrap();
            app.write_all(b"a response").unwrap();
            let (_crowd, started) = send_crowd(Turnstile::start());
            tokio::spawn(async move { ours.readable().await.map(|()| started.lock().len()) }).await
        });
        assert!(started_first.unwrap().unwrap() <= 2 * STARTS_PER_PASS);
    }
}
