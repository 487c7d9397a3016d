//! Giving freed memory back to the kernel after a burst.

use std::{
    cell::Cell,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{runtime::Handle, sync::Notify};

/// Longer than a connection to the app stays idle, so that those are freed too.
const DELAY: Duration = Duration::from_secs(2);

static ACTIVITY: Notify = Notify::const_new();
/// How many times the threads have been asked to give memory back.
static ASKED: AtomicU64 = AtomicU64::new(0);

/// Called as connections close, and as threads end.
pub fn note_activity() {
    ACTIVITY.notify_one();
}

/// The allocator gives memory back only while it is being used, so an idle proxy would keep its last burst's.
pub async fn release_after_activity() {
    loop {
        ACTIVITY.notified().await;
        tokio::time::sleep(DELAY).await;
        ASKED.fetch_add(1, Relaxed);
        // These wake the workers that sleep. One that gets none of them does its part before it sleeps again.
        for _ in 0..Handle::current().metrics().num_workers() {
            tokio::spawn(async { release_if_asked() });
        }
    }
}

/// Each thread has a heap of its own, and no other thread can empty it.
pub fn release_if_asked() {
    static TURN: Mutex<()> = Mutex::new(());
    thread_local!(static ANSWERED: Cell<u64> = const { Cell::new(0) });
    let asked = ASKED.load(Relaxed);
    if ANSWERED.replace(asked) != asked {
        // mimalloc skips the step that calls the kernel if another thread is at it.
        let _turn = TURN.lock();
        #[cfg(target_os = "linux")]
        mimalloc::collect(true);
    }
}
