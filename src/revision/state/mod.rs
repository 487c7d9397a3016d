//! What `run --state` keeps across restarts: the revisions, their outcomes and the traffic table.

mod file;
mod folders;
mod format;
mod initial;

use std::{path::Path, sync::Arc, time::SystemTime};

pub use file::StateFile;
pub use folders::{Folders, Standing};
pub use initial::{InitialState, StateSettings};

use super::{TrafficTable, rollout::Outcome};
use crate::{health::Reason, process::Spec, upstream::RevisionId};

#[derive(Clone, PartialEq)]
pub struct State {
    /// Oldest first.
    pub revisions: Vec<StoredRevision>,
    pub table: TrafficTable,
    /// What `run` named when it was last started.
    pub run_line: Arc<Spec>,
    /// The folders of the revisions that have been forgotten.
    pub folders: Folders,
}

#[derive(Clone, PartialEq)]
pub struct StoredRevision {
    pub id: RevisionId,
    pub created: SystemTime,
    pub spec: Arc<Spec>,
    /// The one that it goes back to.
    pub run_line: Arc<Spec>,
    /// `None` for one that should run.
    pub outcome: Option<Outcome>,
    /// Without the app's output.
    pub failure: Option<(Reason, String)>,
    pub predecessor: Option<RevisionId>,
    pub has_served: bool,
    /// Set while the guard watches it, and kept if it was replaced before the verdict.
    pub guarded_against: Option<RevisionId>,
    pub private_port: Option<u16>,
}

impl State {
    pub fn revision(&self, id: RevisionId) -> Option<&StoredRevision> {
        self.revisions.iter().find(|revision| revision.id == id)
    }

    /// The one that runs with no traffic.
    pub fn standby(&self) -> Option<RevisionId> {
        self.revisions.iter().find(|it| it.outcome.is_none() && !self.table.contains(it.id)).map(|it| it.id)
    }

    /// How the release in this folder has fared, and in which revision. `None` if it has never been deployed.
    pub fn standing(&self, folder: &Path) -> Option<(RevisionId, Standing)> {
        let mut folders = self.folders.clone();
        for revision in self.revisions.iter().filter(|revision| revision.spec.folder == folder) {
            if self.table.contains(revision.id) {
                return Some((revision.id, Standing::Served));
            }
            folders.note(folder, revision.id, Standing::of(revision.outcome, revision.has_served));
        }
        folders.get(folder)
    }
}

#[cfg(test)]
mod tests;
