//! The two ways to wait on a paused clock.
//!
//! tokio moves a paused clock to the next timer whenever no task can run, even while bytes are on their way through a
//! socket. So a test waits for the app's socket with `instantly`, and for a timer with `eventually`.

use std::{sync::mpsc, time::Duration};

use tokio::{task::spawn_blocking, time::timeout};

pub const fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

/// Holds the clock still until the work is done. Work that waits for a timer fails the test, after a real minute.
pub async fn instantly<T>(work: impl Future<Output = T>) -> T {
    // tokio does not move the clock while a blocking task runs.
    let (_working, done) = mpsc::channel::<()>();
    let holding = spawn_blocking(move || done.recv_timeout(seconds(60)));
    tokio::select! {
        biased;
        result = work => result,
        _ = holding => panic!("the work does not finish while the clock stands still"),
    }
}

/// Lets the clock run until the work is done. Work that would never be done fails the test.
pub async fn eventually<T>(work: impl Future<Output = T>) -> T {
    timeout(seconds(3600), work).await.expect("the work does not finish within an hour")
}
