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

/// By itself glibc gives back only the top of its heap, and does that at once. Buffers that come and go with each
/// request would then cost their page faults anew, while a burst's memory below them would stay for good.
pub async fn release_after_activity() {
    // SAFETY: they take no pointer, and glibc allows the calls from any thread at any time.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::mallopt(libc::M_TRIM_THRESHOLD, 32 << 20);
        // Setting one threshold fixes the other, by default so low that each large buffer would be mapped anew.
        libc::mallopt(libc::M_MMAP_THRESHOLD, 4 << 20);
    }
    loop {
        ACTIVITY.notified().await;
        tokio::time::sleep(DELAY).await;
        // SAFETY: as above.
        #[cfg(target_env = "gnu")]
        unsafe {
            libc::malloc_trim(0);
        }
    }
}
