//! Giving each revision that should run its port, its migration and as many replicas as it needs.

use tokio::{sync::mpsc, time::Instant};
use tracing::warn;

use super::Reconciler;
use crate::{
    revision::{PrivateListener, private_port::PrivatePort, record::Revision, rollout::Role},
    supervisor::Shared,
};

impl Reconciler {
    pub(super) fn scales(&self, record: &Revision) -> bool {
        !self.settings.scale.is_fixed() && matches!(self.rollout.role(record.id), Some(Role::Routed | Role::Standby))
    }

    pub(super) fn start_and_scale(&mut self, now: Instant) {
        let (settings, shared) = (self.settings, self.shared);
        let main = self.rollout.routed_table().unwrap_or(&self.announced).main();
        let main_scaler = main.and_then(|id| self.records.get(&id)).map(|record| record.scaler.clone());
        // Two migrations must never meet, so a new one waits for one that is being stopped.
        let is_any_migrating = self.records.values().any(Revision::is_migrating);
        for (id, entry) in self.rollout.entries().filter(|(_, entry)| entry.role.outcome().is_none()) {
            let Some(record) = self.records.get_mut(&id) else { continue };
            record.revive();
            reopen_private_port(record, &self.private_listeners);
            match entry.role {
                Role::Migrating if !is_any_migrating => record.migrate(shared),
                Role::Candidate => {
                    // As many replicas as the revision that it replaces needs.
                    if let Some(scaler) = main_scaler.as_ref().filter(|_| !entry.goal.begins_beside_others()) {
                        record.scaler = scaler.clone();
                    }
                    record.start(entry.role, settings, shared);
                }
                Role::Routed | Role::Standby if record.running.is_none() => record.start(entry.role, settings, shared),
                Role::Routed | Role::Standby if !settings.scale.is_fixed() => scale(record, entry.role, shared, now),
                _ => {}
            }
        }
    }
}

/// For a revision that had one before it was displaced, or under an earlier anteroom.
fn reopen_private_port(record: &mut Revision, server: &mpsc::Sender<PrivateListener>) {
    if record.view.private_port.is_some() && record.private_port.is_none() {
        let opened = PrivatePort::open(record.view.private_port, server);
        record.private_port =
            opened.inspect_err(|error| warn!("revision {} has no private URL: {error}", record.id)).ok();
        record.view.private_port = record.private_port.as_ref().map(|port| port.number);
    }
}

fn scale(record: &mut Revision, role: Role, shared: &Shared, now: Instant) {
    // Only a revision that is well counts as idle, since a failure must stay in sight. Its time begins with its role.
    let is_well = record.summary().can_serve() && record.view.conditions.ready.verdict.reason.is_none();
    let least = usize::from(!is_well || record.view.role != role);
    record.scaler.observe(shared.router.take_peak_demand(record.id).max(least), now);
    if let Some(running) = record.running.as_mut().filter(|_| !shared.draining.is_cancelled()) {
        running.resize(record.scaler.replicas());
    }
}
