//! Giving each revision that should run its port, its migration and as many replicas as it needs.

use tokio::{sync::mpsc, time::Instant};
use tracing::warn;

use super::Reconciler;
use crate::{
    revision::{PrivateListener, lifecycle::Revision, private_port::PrivatePort, rollout::Role},
    supervisor::Shared,
};

impl Reconciler {
    pub(super) fn scales(&self, revision: &Revision) -> bool {
        !self.settings.scale.is_fixed() && matches!(self.rollout.role(revision.id), Some(Role::Routed | Role::Standby))
    }

    pub(super) fn start_and_scale(&mut self, now: Instant) {
        let settings = self.settings;
        let shared = self.shared;
        let main = self.rollout.routed_table().unwrap_or(&self.announced).main();
        let main_scaler = main.and_then(|id| self.revisions.get(&id)).map(|revision| revision.scaler.clone());
        // Two migrations must never meet, so a new one waits for one that is being stopped.
        let is_any_migrating = self.revisions.values().any(Revision::is_migrating);
        for (id, entry) in self.rollout.entries().filter(|(_, entry)| entry.role.outcome().is_none()) {
            let Some(revision) = self.revisions.get_mut(&id) else { continue };
            revision.revive();
            reopen_private_port(revision, &self.private_listeners);
            match entry.role {
                Role::Migrating if !is_any_migrating => revision.migrate(shared),
                Role::Candidate => {
                    // As many replicas as the revision that it replaces needs.
                    if let Some(scaler) = main_scaler.as_ref().filter(|_| !entry.goal.begins_beside_others()) {
                        revision.scaler = scaler.clone();
                    }
                    revision.start(entry.role, settings, shared);
                }
                Role::Routed | Role::Standby if revision.running.is_none() => {
                    revision.start(entry.role, settings, shared)
                }
                Role::Routed | Role::Standby if !settings.scale.is_fixed() => scale(revision, entry.role, shared, now),
                _ => {}
            }
        }
    }
}

/// For a revision that had one before it was displaced, or under an earlier anteroom.
fn reopen_private_port(revision: &mut Revision, server: &mpsc::Sender<PrivateListener>) {
    if revision.view.private_port.is_some() && revision.private_port.is_none() {
        let opened = PrivatePort::open(revision.view.private_port, server);
        revision.private_port =
            opened.inspect_err(|error| warn!("revision {} has no private URL: {error}", revision.id)).ok();
        revision.view.private_port = revision.private_port.as_ref().map(|port| port.number);
    }
}

fn scale(revision: &mut Revision, role: Role, shared: &Shared, now: Instant) {
    // Only a revision that is well counts as idle, since a failure must stay in sight. Its time begins with its role.
    let is_well = revision.summary().can_serve() && revision.view.conditions.ready.verdict.reason.is_none();
    let least = usize::from(!is_well || revision.view.role != role);
    revision.scaler.observe(shared.router.take_peak_demand(revision.id).max(least), now);
    if let Some(running) = revision.running.as_mut().filter(|_| !shared.draining.is_cancelled()) {
        running.resize(revision.scaler.replicas());
    }
}
