//! An app that something else runs: one revision, with one replica, for good.

use std::sync::Arc;

use tokio::sync::Notify;

use super::board::{Board, Quorum, Snapshot, route};
use crate::upstream::{Replica, Router};

/// `changed` is the one that the replica's reporter notifies.
pub async fn follow_external(
    replica: Arc<Replica>,
    changed: Arc<Notify>,
    router: &'static Router,
    board: &'static Board,
) {
    let mut view = board.snapshot().current.clone();
    loop {
        let health = [replica.reporter.health().clone()];
        view.is_routed = health[0].has_been_ready();
        view.refresh(&health, Quorum::Any);
        let serving = health[0].is_ready().then(|| Arc::clone(&replica));
        board.publish(Snapshot { revisions: vec![view.clone()], current: view.clone(), output: None, serving });
        router.publish(route([(&replica, &health[0])].into_iter(), Quorum::Any));
        changed.notified().await;
    }
}
