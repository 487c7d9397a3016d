//! Making a browser wait from the moment of a save until it is known whether the edit works.

use std::{path::PathBuf, time::Duration};

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};

use super::poller::Poller;
use crate::{
    health::Status,
    proxy::{AwaitEdit, ProxyError},
    revision::{Snapshot, StatusStore},
    upstream::Refusal,
};

/// The kernel's word of a save comes by another thread, so a refresh that follows at once could overtake it.
const EVENT_LAG: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, Default)]
pub(super) struct Tally {
    /// Counts the times that files were touched.
    pub touched: u64,
    /// The touches up to this one have been looked into, and any deploy for them has begun.
    pub judged: u64,
    /// A change that may be a person's is being held back, to see whether it is the app's own.
    pub is_holding: bool,
    /// A browser has asked since, so it is deployed after all.
    pub is_wanted: bool,
}

pub struct Saves {
    pub(super) tally: watch::Sender<Tally>,
    /// What is watched. The scanner writes it.
    pub(super) roots: Mutex<Vec<PathBuf>>,
    pub(super) store: &'static StatusStore,
    pub(super) hold_timeout: Duration,
    pub(super) has_live_reload: bool,
    pub(super) poller: Option<Poller>,
}

impl Saves {
    pub(super) fn touch(&self) {
        self.tally.send_modify(|tally| tally.touched += 1);
    }

    /// Resolves when every touch so far has been looked into. Later ones do not count, or a busy file would starve it.
    async fn judged(&self) {
        let mut awaited = 0;
        self.tally.send_if_modified(|tally| {
            let is_pending = tally.is_holding || tally.touched > tally.judged;
            tally.is_wanted |= is_pending;
            tally.touched += u64::from(tally.is_holding);
            awaited = tally.touched;
            tally.is_holding
        });
        drop(self.tally.subscribe().wait_for(|tally| tally.judged >= awaited).await);
    }
}

impl AwaitEdit for Saves {
    fn verdict(&'static self) -> BoxFuture<'static, Result<(), ProxyError>> {
        let decided = |snapshot: &Snapshot| match snapshot.unserved_save().map(|save| save.verdict) {
            None => Some(Ok(())),
            Some(verdict) if verdict.status != Status::False => None,
            Some(failure) => failure.reason.map(|reason| Err(ProxyError::Refused(Refusal::Failed(reason)))),
        };
        let waiting = async move {
            match &self.poller {
                Some(poller) => poller.catch_up().await,
                // A page that has overtaken a save is reloaded, so none needs to wait.
                None if self.has_live_reload => {}
                None => sleep(EVENT_LAG).await,
            }
            self.judged().await;
            self.store.until(decided).await
        };
        Box::pin(async move {
            timeout(self.hold_timeout.max(2 * EVENT_LAG), waiting).await.unwrap_or(Err(ProxyError::Slow))
        })
    }
}
