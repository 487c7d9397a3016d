//! Giving memory back, after the start and after each burst of connections.

use std::time::Duration;

use tokio::sync::Notify;

/// Longer than a pooled connection idles, so that those are freed too.
const DELAY: Duration = Duration::from_secs(2);

const START_UP: Duration = Duration::from_millis(250);

static ACTIVITY: Notify = Notify::const_new();

/// Called as connections open and close.
pub fn note_activity() {
    ACTIVITY.notify_one();
}

/// Sleeps while nothing happens.
pub async fn release_after_activity() {
    super::linux::keep_buffers_on_the_heap();
    tokio::time::sleep(START_UP).await;
    super::linux::release_start_up_code();
    loop {
        ACTIVITY.notified().await;
        tokio::time::sleep(DELAY).await;
        super::linux::release_free_memory();
    }
}
