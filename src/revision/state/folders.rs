//! How the release in each folder has fared. It outlasts the revisions, since a symlink can name a folder for months.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use crate::{revision::rollout::Outcome, upstream::RevisionId};

const MAX_FOLDERS: usize = 1000;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Standing {
    /// The release was started, and has had no traffic.
    #[default]
    Untried,
    FailedToStart,
    Served,
    /// By a command, or because it failed while it had traffic. One that was tried privately and retired counts too.
    RolledBack,
}

impl Standing {
    pub fn of(outcome: Option<Outcome>, has_served: bool) -> Self {
        match (outcome, has_served) {
            (Some(Outcome::Failed | Outcome::RolledBack), true) | (Some(Outcome::Withdrawn), _) => Self::RolledBack,
            (_, true) => Self::Served,
            (Some(Outcome::Failed), false) => Self::FailedToStart,
            (_, false) => Self::Untried,
        }
    }

    pub fn was_tried(self) -> bool {
        matches!(self, Self::Served | Self::RolledBack)
    }
}

#[derive(Clone, Default, PartialEq)]
pub struct Folders(BTreeMap<PathBuf, (RevisionId, Standing)>);

impl Folders {
    /// The newest revision that has been tried decides, or else the newest.
    pub fn note(&mut self, folder: &Path, id: RevisionId, standing: Standing) {
        let known = self.0.entry(folder.into()).or_insert((id, standing));
        if (standing.was_tried(), id) > (known.1.was_tried(), known.0) {
            *known = (id, standing);
        }
        if self.0.len() > MAX_FOLDERS {
            let oldest = self.0.values().map(|(id, _)| *id).min();
            self.0.retain(|_, (id, _)| Some(*id) != oldest);
        }
    }

    pub fn get(&self, folder: &Path) -> Option<(RevisionId, Standing)> {
        self.0.get(folder).copied()
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Path, RevisionId, Standing)> {
        self.0.iter().map(|(folder, &(id, standing))| (folder.as_path(), id, standing))
    }
}
