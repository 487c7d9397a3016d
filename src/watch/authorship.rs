//! Telling a person's edits from the app's own writes, which would otherwise deploy in a loop. No I/O.
//!
//! The kernel does not say who wrote a file, and an editor's autosave can look just like an app that writes at each start.
//! So a file that changes during starts, or again and again, only has its deploy put off until it has been quiet for a
//! while. A heartbeat never is. If it changes again during that very deploy, and does so several times in a row at the
//! same point of the start, it is the app's. Its changes during a start are then passed over, until it has one at an
//! ordinary moment.

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
    time::Duration,
};

use tokio::time::Instant;

use super::files::Change;
use crate::upstream::RevisionId;

const CODE: &[&str] = &[
    "c", "cc", "cjs", "cpp", "cs", "css", "ex", "exs", "go", "h", "html", "java", "js", "jsx", "kt", "mjs", "php",
    "py", "rb", "rs", "sh", "svelte", "swift", "ts", "tsx", "vue",
];
const PAUSE: Duration = Duration::from_secs(5);
const SCRATCH_FOLDERS: &[&str] = &["cache", "log", "logs", "temp", "tmp", "uploads"];
/// The suspicion from which a deploy is put off.
const DOUBT: u32 = 32;
const MIN_QUIET: Duration = Duration::from_secs(1);
const MAX_HISTORIES: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Moment {
    /// The newest revision is starting, or has become ready and has had no request yet.
    Start {
        revision: RevisionId,
        since_ready: Duration,
    },
    Other,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Code,
    /// Any other file that was there when the watch began.
    Asset,
    /// Any other file. Most of what apps write is of this kind.
    Data,
}

impl Kind {
    /// How long after readiness a change still counts as part of the start.
    fn start_window(self) -> Duration {
        if self == Self::Data { PAUSE } else { Duration::from_millis(250) }
    }

    /// The deploys in a row that have to bring a change with them.
    fn trials(self) -> u32 {
        if self == Self::Data { 2 } else { 3 }
    }
}

struct FileHistory {
    kind: Kind,
    suspicion: u32,
    last_change: Instant,
    digest: Option<u64>,
    hold: Option<Hold>,
    /// The deploy that was made when the file had gone quiet.
    trial: Option<(RevisionId, Instant)>,
    trials: u32,
    /// The trials in a row during which it changed, and how long after the last of them began.
    failed_trials: u32,
    offset: Duration,
}

/// A change that has not been deployed yet.
struct Hold {
    path: PathBuf,
    until: Instant,
    came_with_start: bool,
}

#[derive(Default)]
pub struct Authorship {
    histories: HashMap<PathBuf, FileHistory>,
}

pub fn is_code(path: &Path) -> bool {
    path.extension().is_some_and(|extension| CODE.iter().any(|code| extension == *code))
}

/// Whether a path below the watched folder is data in a place that apps write to.
pub fn is_scratch(relative: &Path) -> bool {
    let is_scratch_folder = |part: &std::ffi::OsStr| SCRATCH_FOLDERS.iter().any(|name| part == *name);
    !is_code(relative) && relative.parent().is_some_and(|folder| folder.iter().any(is_scratch_folder))
}

impl Authorship {
    /// The changes to deploy now.
    pub fn edits(&mut self, changes: impl Iterator<Item = (Moment, Change)>, now: Instant) -> Vec<PathBuf> {
        if self.histories.len() > MAX_HISTORIES {
            self.histories.retain(|_, history| history.suspicion >= DOUBT && now - history.last_change < PAUSE);
        }
        let is_edit = |(moment, change): &(Moment, Change)| {
            // A cache gives each file a new name, so new files answer for their kind in their folder.
            let pattern = change.path.with_file_name("*").with_extension(change.path.extension().unwrap_or_default());
            let is_edit = self
                .history(if change.is_new { &pattern } else { &change.path }, change, now)
                .judge(change, *moment, now);
            if change.is_new {
                self.history(&change.path, change, now).digest = change.digest;
            }
            is_edit
        };
        changes.filter(is_edit).map(|(_, change)| change.path).collect()
    }

    fn history(&mut self, key: &Path, change: &Change, now: Instant) -> &mut FileHistory {
        let kind = match change.is_new {
            _ if is_code(key) => Kind::Code,
            true => Kind::Data,
            false => Kind::Asset,
        };
        let last_change = now.checked_sub(PAUSE).unwrap_or(now);
        let (suspicion, digest, hold, trial, trials, failed_trials, offset) = Default::default();
        let fresh = FileHistory { kind, suspicion, last_change, digest, hold, trial, trials, failed_trials, offset };
        self.histories.entry(key.to_owned()).or_insert(fresh)
    }

    fn holds(&self) -> impl Iterator<Item = (Kind, &Hold)> {
        self.histories.values().filter_map(|history| Some((history.kind, history.hold.as_ref()?)))
    }

    pub fn next_due(&self) -> Option<Instant> {
        self.holds().map(|(_, hold)| hold.until).min()
    }

    /// The files that have been quiet for long enough.
    pub fn due(&self, now: Instant) -> Vec<PathBuf> {
        self.holds().filter(|(_, hold)| hold.until <= now).map(|(_, hold)| hold.path.clone()).collect()
    }

    /// A file whose deploy is put off, and that is of a kind that people edit.
    pub fn maybe_edited(&self) -> Option<PathBuf> {
        self.holds().find(|(kind, _)| *kind != Kind::Data).map(|(_, hold)| hold.path.clone())
    }

    /// A deploy takes every change so far with it. `None` is one that was refused.
    pub fn deployed(&mut self, revision: Option<RevisionId>, now: Instant) {
        for history in self.histories.values_mut() {
            match history.hold.take().filter(|hold| hold.until <= now) {
                Some(hold) if hold.came_with_start => {
                    history.trial = revision.map(|it| (it, now));
                    history.trials = history.trials.wrapping_add(1);
                }
                // The file has stopped by itself, so it was no heartbeat.
                Some(_) => history.suspicion = 0,
                None => {}
            }
        }
    }
}

impl FileHistory {
    /// Returns whether to deploy now. If not, the change is held, or is known to be the app's.
    fn judge(&mut self, change: &Change, moment: Moment, now: Instant) -> bool {
        let gap = now - std::mem::replace(&mut self.last_change, now);
        if gap.is_zero() {
            // Another file of the same batch.
            return self.suspicion < DOUBT;
        }
        let is_unchanged =
            std::mem::replace(&mut self.digest, change.digest).is_some_and(|it| Some(it) == change.digest);
        let start = match moment {
            Moment::Start { revision, since_ready } if since_ready <= self.kind.start_window() => Some(revision),
            _ => None,
        };
        if start.is_some() && (self.failed_trials >= self.kind.trials() || is_unchanged && !change.is_new) {
            return false;
        }
        self.failed_trials = match (start, self.trial.take()) {
            (Some(revision), Some((trial, began))) if revision == trial => {
                let before = std::mem::replace(&mut self.offset, now - began);
                if before.abs_diff(self.offset) <= (MIN_QUIET / 2).max(before / 10) {
                    self.failed_trials + 1
                } else {
                    1
                }
            }
            (Some(_), None) => self.failed_trials,
            _ => 0,
        };
        if self.failed_trials >= self.kind.trials() {
            let path = change.path.display();
            tracing::warn!(
                "the app writes {path} at each start or reload, so --watch passes over that; list it in .gitignore"
            );
            return false;
        }
        self.suspicion = DOUBT.min(match (start, self.kind) {
            // A person whose editor saves by itself during a slow build looks like this for a while.
            (Some(_), Kind::Code) => self.suspicion + DOUBT / 8,
            (Some(_), Kind::Asset) => self.suspicion + DOUBT / 2,
            (Some(_), Kind::Data) => DOUBT,
            (None, Kind::Asset) if gap < PAUSE => self.suspicion + DOUBT / 8,
            (None, Kind::Data) if gap < PAUSE => self.suspicion + DOUBT / 2,
            (None, _) => 0,
        });
        if self.suspicion < DOUBT {
            return true;
        }
        let rhythm = if start.is_none() || self.hold.is_some() { 2 * gap.min(PAUSE) } else { Duration::ZERO };
        // The wait differs from one trial to the next, so that saves at an even pace fall on different points of their
        // starts.
        let until = now + rhythm.max(MIN_QUIET * (self.trials % 3 + 1));
        self.hold = Some(Hold { path: change.path.clone(), until, came_with_start: start.is_some() });
        false
    }
}

#[cfg(test)]
mod tests;
