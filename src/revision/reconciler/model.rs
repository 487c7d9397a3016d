//! What the reconciler holds, and what all of its steps ask of that.

use std::{collections::BTreeMap, sync::Arc};

use tokio::sync::mpsc;

use super::{proposal::Reply, writer::Writer};
use crate::{
    process::Spec,
    revision::{
        PrivateListener, RevisionSettings, StatusStore, Strategy, TrafficTable,
        control::{Command, Obstacle},
        lifecycle::Revision,
        rollout::{ReplicaSummary, Rollout},
        running::Running,
        state::Folders,
    },
    supervisor::{Ending, Shared},
    upstream::RevisionId,
};

pub(super) type Revisions = BTreeMap<RevisionId, Revision>;

pub struct Reconciler {
    pub(super) settings: &'static RevisionSettings,
    pub(super) shared: &'static Shared,
    pub(super) store: &'static StatusStore,
    pub(super) private_listeners: mpsc::Sender<PrivateListener>,
    pub(super) rollout: Rollout,
    pub(super) revisions: Revisions,
    /// The folders of the revisions that have been forgotten.
    pub(super) folders: Folders,
    /// What `run` named, as it was when anteroom started.
    pub(super) run_line: Arc<Spec>,
    /// `None` without a state folder.
    pub(super) writer: Option<Writer>,
    pub(super) commands: mpsc::Receiver<Command>,
    /// Sent once the status shows what they answer.
    pub(super) replies: Vec<Reply>,
    pub(super) endings: mpsc::Receiver<Ending>,
    /// The last table that was routed.
    pub(super) announced: TrafficTable,
    /// As of the last command.
    pub(super) obstacle: Option<Obstacle>,
    pub(super) told_of_restarts: bool,
}

impl Reconciler {
    /// The strategy for a revision that has to be started now.
    pub(super) fn strategy(&self) -> Strategy {
        let has_management_port = self.current().is_some_and(|it| self.shared.management_ports.is_any_expected(it.id));
        let cannot_run_twice = self.shared.settings.port.is_some()
            || self.current_has_own_port()
            || has_management_port
            || self.obstacle.is_some();
        match self.settings.strategy {
            Strategy::Auto if cannot_run_twice => Strategy::Restart,
            chosen => chosen,
        }
    }

    pub(super) fn current(&self) -> Option<&Revision> {
        self.revisions.get(&self.rollout.current()?)
    }

    /// Of the current revision only: what a failed candidate did says nothing about the app.
    pub(super) fn current_has_own_port(&self) -> bool {
        self.current().and_then(|revision| revision.running.as_ref()).is_some_and(Running::has_own_port)
    }
}

pub(super) fn summaries(revisions: &Revisions) -> impl Fn(RevisionId) -> ReplicaSummary {
    |id| revisions.get(&id).map(Revision::summary).unwrap_or_default()
}
