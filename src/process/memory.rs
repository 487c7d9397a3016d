//! Giving memory back after a burst of connections.

use std::time::Duration;

use tokio::sync::Notify;

/// Longer than a pooled connection idles, so that those are freed too.
const DELAY: Duration = Duration::from_secs(2);

static ACTIVITY: Notify = Notify::const_new();

/// Called as connections open and close.
pub fn note_activity() {
    ACTIVITY.notify_one();
}

/// Sleeps while nothing happens.
pub async fn release_after_activity() {
    loop {
        ACTIVITY.notified().await;
        tokio::time::sleep(DELAY).await;
        super::linux::release_free_memory();
    }
}
