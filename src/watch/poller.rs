//! `--poll`: scanning the files over and over, in place of the events that some file systems do not send.

use std::{path::PathBuf, time::Duration};

use parking_lot::Mutex;
use tokio::{
    sync::{Notify, watch},
    time::{Instant, timeout},
};
use tracing::{debug, warn};

use super::files::Files;
use crate::unblock;

const PAUSE: Duration = Duration::from_millis(500);
/// A pause is at least this many times as long as the scan before it, since a large tree on such a mount takes seconds.
const PAUSE_PER_SCAN: u32 = 2;

#[derive(Default)]
pub(super) struct Poller {
    asked: Notify,
    /// When the last finished scan began.
    scanned: watch::Sender<Option<Instant>>,
}

impl Poller {
    /// Resolves when every change that has been made so far has been reported.
    pub async fn catch_up(&self) {
        let now = Instant::now();
        let mut scanned = self.scanned.subscribe();
        self.asked.notify_one();
        drop(scanned.wait_for(|&began| began >= Some(now)).await);
    }

    pub async fn run(&self, roots: &Mutex<Vec<PathBuf>>, mut files: Files, report: impl Fn()) {
        let mut pause = PAUSE;
        let mut has_failed = false;
        loop {
            // The next scan is due whether or not somebody has asked.
            timeout(pause, self.asked.notified()).await.unwrap_or_default();
            let began = Instant::now();
            let roots = roots.lock().clone();
            match unblock(move || Files::scan(&roots)).await {
                Ok(scan) if scan == files => {}
                Ok(scan) => {
                    files = scan;
                    report();
                }
                Err(error) if !std::mem::replace(&mut has_failed, true) => warn!("{error:#}"),
                Err(error) => debug!("{error:#}"),
            }
            pause = PAUSE.max(began.elapsed() * PAUSE_PER_SCAN);
            self.scanned.send_replace(Some(began));
        }
    }
}
