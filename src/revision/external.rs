//! An app that something else runs: one revision, with one replica, for good.

use std::sync::Arc;

use tokio::sync::Notify;

use super::{
    Percent,
    status::{Quorum, Snapshot, route},
    store::StatusStore,
};
use crate::upstream::{Replica, Router, Target};

/// `changed` is the one that the replica's monitor notifies.
pub async fn follow_external(
    replica: Arc<Replica>,
    changed: Arc<Notify>,
    router: &'static Router,
    store: &'static StatusStore,
) {
    let mut view = store.snapshot().current.clone();
    loop {
        let health = [replica.monitor.health().clone()];
        view.percent = if health[0].has_been_ready() { Percent::ALL } else { Percent::NONE };
        view.refresh(&health, Quorum::Any);
        view.restarts = health[0].restarts();
        let serving = health[0].is_ready().then(|| Arc::clone(&replica));
        store.publish(Snapshot { serving, ..Snapshot::of(view.clone()) });
        let route = route([(&replica, &health[0])].into_iter(), Quorum::Any);
        router.publish(vec![Target { revision: replica.revision, percent: 100, private_port: None, route }]);
        changed.notified().await;
    }
}
