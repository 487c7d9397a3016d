//! Giving commands to the reconciler. What has to be asked of the file system is asked here, so that it never waits.

use std::sync::Arc;

use bytes::Bytes;
use tokio::sync::{broadcast, mpsc, oneshot};

use super::{StatusStore, rollout::NoRollback};
use crate::{
    discovery::reloader,
    health::Verdict,
    process::{Launcher, Spec, SpecChanges},
    unblock,
    upstream::RevisionId,
};

/// A deploy or a rollback that is under way.
pub struct Deployment {
    pub id: RevisionId,
    /// `None` when the revision runs already.
    pub start: Option<Start>,
    /// True once routed, or why it was not.
    pub verdict: oneshot::Receiver<Verdict>,
    pub warning: Option<String>,
}

pub struct Start {
    /// Set when the old revision is stopped first, and so cannot be kept.
    pub displaces: bool,
    pub output: broadcast::Receiver<Bytes>,
}

/// Why a command changed nothing.
#[derive(Debug, thiserror::Error)]
pub enum Refused {
    #[error("{0:#}")]
    Invalid(#[from] anyhow::Error),
    #[error(transparent)]
    NoRollback(#[from] NoRollback),
    #[error("anteroom is shutting down")]
    ShuttingDown,
}

pub(super) struct Command {
    pub spec: Arc<Spec>,
    /// For a rollback.
    pub revision: Option<RevisionId>,
    pub facts: Facts,
    pub reply: oneshot::Sender<Result<Deployment, Refused>>,
}

/// What decides whether the routed revision has to be stopped first, and whether it may be.
pub(super) struct Facts {
    pub has_program: bool,
    pub is_folder_locked: bool,
}

#[derive(Clone)]
pub struct Control {
    pub(super) commands: mpsc::Sender<Command>,
    pub store: &'static StatusStore,
    pub launcher: &'static Launcher,
}

impl Control {
    pub async fn deploy(&self, changes: SpecChanges) -> Result<Deployment, Refused> {
        let base = self.store.snapshot().base.clone().unwrap_or_default();
        self.send(Arc::new(unblock(move || base.with(changes)).await?), None).await
    }

    pub async fn rollback(&self, revision: Option<RevisionId>) -> Result<Deployment, Refused> {
        let snapshot = self.store.snapshot();
        let id = revision.or(snapshot.previous).ok_or(NoRollback::NoEarlier)?;
        let view = snapshot.revisions.iter().find(|view| view.name == id.to_string());
        let spec = view.and_then(|view| view.spec.clone()).ok_or(NoRollback::Unknown(id))?;
        // One that is still warm may be the only way back, whatever has become of its folder.
        if view.is_none_or(|view| view.conditions.ready.verdict.reason.is_some()) {
            let spec = Arc::clone(&spec);
            unblock(move || spec.check_folder()).await?;
        }
        self.send(spec, Some(id)).await
    }

    async fn send(&self, spec: Arc<Spec>, revision: Option<RevisionId>) -> Result<Deployment, Refused> {
        let (launcher, checked) = (self.launcher, Arc::clone(&spec));
        let facts = unblock(move || Facts {
            has_program: checked.has_program(),
            is_folder_locked: reloader::among(&launcher.processes()).is_some_and(reloader::locks_its_folder),
        });
        let (facts, (reply, answer)) = (facts.await, oneshot::channel());
        self.commands.send(Command { spec, revision, facts, reply }).await.map_err(|_| Refused::ShuttingDown)?;
        answer.await.unwrap_or(Err(Refused::ShuttingDown))
    }
}
