//! Giving freed memory back to the kernel after a burst.

#![cfg_attr(target_env = "gnu", expect(unsafe_code, reason = "mallopt and malloc_trim have no safe wrappers"))]

use std::time::Duration;

use tokio::sync::Notify;

/// Longer than a connection keeps its buffers while idle, so that those are freed too.
const DELAY: Duration = Duration::from_secs(2);

static ACTIVITY: Notify = Notify::const_new();

/// Called as connections open, close and shed their buffers.
pub fn note_activity() {
    ACTIVITY.notify_one();
}

/// Sets glibc's allocator up. It has to be called before a second thread starts.
pub fn configure() {
    // SAFETY: they take no pointer, and glibc allows the calls from any thread at any time.
    #[cfg(target_env = "gnu")]
    unsafe {
        // By itself glibc gives back the top of its heap at once. Buffers that come and go with each request would then
        // cost their page faults anew.
        libc::mallopt(libc::M_TRIM_THRESHOLD, 32 << 20);
        // Setting one threshold fixes the other, by default so low that each large buffer would be mapped anew.
        libc::mallopt(libc::M_MMAP_THRESHOLD, 4 << 20);
        // `malloc_trim` leaves the top of other threads' heaps alone, so what they had freed would stay for good.
        libc::mallopt(libc::M_ARENA_MAX, 1);
    }
}

/// Without this, a burst's memory would stay for as long as anything above it in the heap is in use.
pub async fn release_after_activity() {
    loop {
        ACTIVITY.notified().await;
        tokio::time::sleep(DELAY).await;
        // SAFETY: as in `configure`.
        #[cfg(target_env = "gnu")]
        unsafe {
            libc::malloc_trim(0);
        }
    }
}
