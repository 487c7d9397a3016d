//! Telling the router, the status and the log how things stand.

use std::sync::Arc;

use tracing::info;

use super::Reconciler;
use crate::{
    health::Reason,
    revision::{
        Snapshot, TrafficTable,
        rollout::{Outcome, Role},
        status::Attempt,
    },
    upstream::{Replica, RevisionId, Route, Target},
};

impl Reconciler {
    fn route_of(&self, id: RevisionId) -> Route<Arc<Replica>> {
        let known = self.revisions.get(&id).zip(self.rollout.role(id));
        known.map_or(Route::Hold(Reason::Deploying), |(revision, role)| revision.route(role))
    }

    /// The shares as they are at this moment. A revision that is down lends its own to the others.
    fn live_table(&self) -> Option<TrafficTable> {
        let is_down =
            |id| !matches!(self.route_of(id), Route::Serve(_) | Route::AtZero | Route::Hold(Reason::Deploying));
        self.rollout.routed_table().map(|table| table.without(is_down).unwrap_or_else(|| table.clone()))
    }

    /// Returns a replica that serves, if the revision with most of the traffic has one.
    pub(super) fn route(&mut self) -> Option<Arc<Replica>> {
        let live = self.live_table();
        for (&id, revision) in &mut self.revisions {
            revision.view.percent = live.as_ref().map(|table| table.percent(id)).unwrap_or_default();
        }
        let table = live.or_else(|| self.rollout.current().map(TrafficTable::all_to))?;
        let targets = self.revisions.values().filter_map(|revision| {
            let id = revision.id;
            let percent = table.percent(id).get();
            let has_ended = self.rollout.role(id)?.outcome().is_some();
            let private_port = revision.private_port.as_ref().filter(|_| !has_ended).map(|port| port.number);
            // The replicas of one that has ended may still be there, but must get nothing new.
            let route = || if has_ended { Route::Hold(Reason::Deploying) } else { self.route_of(id) };
            (percent > 0 || private_port.is_some()).then(|| Target {
                revision: id,
                percent,
                private_port,
                route: route(),
            })
        });
        let (targets, main): (Vec<_>, _) = (targets.collect(), table.main());
        let serving =
            targets.iter().find(|target| Some(target.revision) == main).and_then(|target| match &target.route {
                Route::Serve(replicas) => replicas.first().cloned(),
                Route::Hold(_) | Route::AtZero | Route::Refuse(_) => None,
            });
        self.shared.router.publish(targets);
        serving
    }

    pub(super) fn publish(&mut self, serving: Option<Arc<Replica>>) {
        let current = self.live_table().and_then(|table| table.main()).or(self.rollout.current());
        let Some(current) = current.and_then(|id| self.revisions.get(&id)) else { return };
        let is_news = |role: Role| role.is_starting() || role.outcome() == Some(Outcome::Failed);
        let attempt =
            self.rollout.latest().filter(|&id| id != current.id && self.rollout.role(id).is_some_and(is_news));
        let attempt = attempt.and_then(|id| self.revisions.get(&id));
        let snapshot = Snapshot {
            revisions: self.revisions.values().map(|revision| revision.view.clone()).collect(),
            current: current.view.clone(),
            output: current.output.clone(),
            attempt: attempt.map(|revision| Attempt { view: revision.view.clone(), output: revision.output.clone() }),
            serving,
            base: self.rollout.base().and_then(|id| Some(Arc::clone(&self.revisions.get(&id)?.spec))),
            previous: self.rollout.previous(),
            pending_release: self.rollout.pending_release(),
            table: self.rollout.routed_table().cloned().unwrap_or_default(),
            has_state: self.writer.is_some(),
            is_settled: self.is_settled(),
            store_error: self.writer.as_ref().and_then(|writer| writer.error()),
            last_save: None,
        };
        self.announce(&snapshot);
        self.store.publish(snapshot);
    }

    fn announce(&mut self, snapshot: &Snapshot) {
        let Some(table) = self.rollout.routed_table().filter(|&table| *table != self.announced) else { return };
        let before = std::mem::replace(&mut self.announced, table.clone());
        match (before.revisions().next_back(), table.main()) {
            _ if table.is_split() => info!("the traffic is shared: {table}"),
            (Some(old), Some(new)) if new < old => {
                info!("revision {new} has the traffic back from revision {old}");
                if let Some(warning) = snapshot.shared_folder(new).filter(|_| !before.contains(new)) {
                    info!("{warning}");
                }
            }
            (_, Some(new)) if new != RevisionId::FIRST => info!("revision {new} has the traffic"),
            _ => {}
        }
    }
}
