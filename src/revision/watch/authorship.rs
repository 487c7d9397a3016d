//! Telling a person's edits from the app's own writes, which would otherwise deploy in a loop. No I/O.
//!
//! The kernel does not say who wrote a file, so this goes by pattern. A file gathers suspicion when it changes while
//! the app starts, or again and again. One change at an ordinary moment, after a pause, clears it.

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
    time::Duration,
};

use tokio::time::Instant;

use super::files::Change;

const CODE: &[&str] = &[
    "c", "cc", "cjs", "cpp", "cs", "css", "ex", "exs", "go", "h", "html", "java", "js", "jsx", "kt", "mjs", "php",
    "py", "rb", "rs", "sh", "svelte", "swift", "ts", "tsx", "vue",
];
const PAUSE: Duration = Duration::from_secs(5);
const SCRATCH_FOLDERS: &[&str] = &["cache", "log", "logs", "temp", "tmp", "uploads"];
const CONVICTION: u32 = 32;
const MAX_SUSPECTS: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Moment {
    AppStarting,
    Other,
}

struct Suspect {
    suspicion: u32,
    /// It did not exist when the watch began.
    is_new: bool,
    last_change: Instant,
    digest: Option<u64>,
}

#[derive(Default)]
pub struct Authorship {
    suspects: HashMap<PathBuf, Suspect>,
}

fn is_code(path: &Path) -> bool {
    path.extension().is_some_and(|extension| CODE.iter().any(|code| extension == *code))
}

/// Whether a path below the watched folder is data in a place that apps write to.
pub fn is_scratch(relative: &Path) -> bool {
    let is_scratch_folder = |part: &std::ffi::OsStr| SCRATCH_FOLDERS.iter().any(|name| part == *name);
    !is_code(relative) && relative.parent().is_some_and(|folder| folder.iter().any(is_scratch_folder))
}

impl Authorship {
    /// The changes that look like a person's.
    pub fn edits(&mut self, changes: impl Iterator<Item = (Moment, Change)>, now: Instant) -> Vec<PathBuf> {
        if self.suspects.len() > MAX_SUSPECTS {
            self.suspects.retain(|_, suspect| suspect.suspicion >= CONVICTION && now - suspect.last_change < PAUSE);
        }
        let is_edit = |&(moment, ref change): &(Moment, Change)| {
            // A cache gives each file a new name, so new files also answer for their kind in their folder.
            let kind = change.path.with_file_name("*").with_extension(change.path.extension().unwrap_or_default());
            let by_kind = change.is_new && self.accuse(&kind, change, moment, now);
            !(self.accuse(&change.path, change, moment, now) || by_kind)
        };
        changes.filter(is_edit).map(|(_, change)| change.path).collect()
    }

    fn accuse(&mut self, key: &Path, change: &Change, moment: Moment, now: Instant) -> bool {
        let is_code = is_code(key);
        let earlier = self.suspects.get(key).map(|suspect| now - suspect.last_change);
        let suspect = self.suspects.entry(key.to_owned()).or_insert(Suspect {
            suspicion: 0,
            is_new: change.is_new,
            last_change: now,
            digest: None,
        });
        let before = suspect.suspicion;
        suspect.suspicion = match (moment, earlier) {
            // Another file of the same batch.
            (_, Some(Duration::ZERO)) => before,
            // Generated anew at each start.
            (Moment::AppStarting, _)
                if change.digest.is_some() && change.digest == suspect.digest && key == change.path =>
            {
                CONVICTION
            }
            // A person whose editor saves by itself during a slow build looks like this for a while.
            (Moment::AppStarting, _) if is_code => before + 1,
            (Moment::AppStarting, _) if suspect.is_new => CONVICTION,
            (Moment::AppStarting, _) => before + CONVICTION / 2,
            (Moment::Other, Some(gap)) if gap < PAUSE && !is_code => {
                before + CONVICTION / if suspect.is_new { 2 } else { 8 }
            }
            (Moment::Other, _) => 0,
        }
        .min(CONVICTION);
        (suspect.last_change, suspect.digest) = (now, change.digest);
        if before < CONVICTION && suspect.suspicion == CONVICTION && key == change.path && !change.is_new {
            tracing::warn!(
                "the app seems to write {} itself, so --watch passes over it; list it in .gitignore",
                key.display()
            );
        }
        suspect.suspicion == CONVICTION
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Which of a series of changes, a given number of seconds apart, cause a deploy.
    fn deploys(paths: &[&str], is_new: bool, moment: Moment, gap: u64) -> usize {
        let (mut authorship, start) = (Authorship::default(), Instant::now());
        let changes = (0..20).map(|round| (round, paths[round % paths.len()]));
        let deploys = changes.filter(|&(round, path)| {
            let change = Change {
                path: path.into(),
                at: std::time::UNIX_EPOCH,
                is_new: is_new && round < paths.len(),
                digest: Some(if path.contains("generated") { 0 } else { round as u64 }),
            };
            !authorship
                .edits([(moment, change)].into_iter(), start + Duration::from_secs(round as u64 * gap))
                .is_empty()
        });
        deploys.count()
    }

    #[test]
    fn a_person_is_never_taken_for_the_app() {
        assert_eq!(deploys(&["server.js"], false, Moment::Other, 1), 20);
        assert_eq!(deploys(&["server.js"], false, Moment::AppStarting, 1), 20);
        assert_eq!(deploys(&["new.py"], true, Moment::Other, 1), 20);
        assert_eq!(deploys(&["config.yaml"], false, Moment::Other, 6), 20);
    }

    #[test]
    fn every_kind_of_loop_ends() {
        assert_eq!(deploys(&["state.json"], true, Moment::AppStarting, 1), 0);
        assert_eq!(deploys(&["state.json"], false, Moment::AppStarting, 60), 1);
        assert_eq!(deploys(&["generated.js"], false, Moment::AppStarting, 1), 1);
        assert_eq!(deploys(&["heartbeat.txt"], true, Moment::Other, 1), 2);
        let names: Vec<String> = (0..20).map(|number| format!("cache/{number}.json")).collect();
        assert_eq!(deploys(&names.iter().map(String::as_str).collect::<Vec<_>>(), true, Moment::Other, 1), 2);
    }
}
