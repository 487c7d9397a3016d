//! Deploying when files change.

mod authorship;
mod files;

use std::{
    collections::HashSet,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::Context;
use notify::{RecommendedWatcher, RecursiveMode, Watcher};
use tokio::{
    sync::Notify,
    time::{Instant, timeout},
};
use tracing::{info, warn};

use self::{
    authorship::{Authorship, Moment, is_scratch},
    files::{Change, Files},
};
use super::{Control, StatusStore};
use crate::{
    discovery::reloader,
    health::{Condition, Status},
    process::Launcher,
};

/// Editors and checkouts touch many files in a burst.
const QUIET: Duration = Duration::from_millis(100);
const MAX_DELAY: Duration = Duration::from_secs(1);

pub struct Watch {
    roots: Arc<[PathBuf]>,
    files: Files,
    /// Each folder is watched by itself: a recursive watch would spend inotify's limit on ignored ones.
    watcher: RecommendedWatcher,
    touched: Arc<Notify>,
}

impl Watch {
    pub fn new(paths: &[PathBuf]) -> anyhow::Result<Self> {
        let absolute = |path: &PathBuf| path.canonicalize().with_context(|| format!("--watch {}", path.display()));
        let roots: Arc<[PathBuf]> = paths.iter().map(absolute).collect::<anyhow::Result<_>>()?;
        let touched = Arc::new(Notify::new());
        let (wake, own_roots) = (Arc::clone(&touched), Arc::clone(&roots));
        let watcher = notify::recommended_watcher(move |event: notify::Result<notify::Event>| {
            let is_noise = |path: &PathBuf| files::is_noise(path) && !own_roots.contains(path);
            if !event.is_ok_and(|event| {
                event.kind.is_access() || !event.paths.is_empty() && event.paths.iter().all(is_noise)
            }) {
                wake.notify_one();
            }
        });
        let mut watch = Self { files: Files::default(), roots, watcher: watcher.context("--watch")?, touched };
        let files = Files::scan(&watch.roots)?;
        watch.watch_folders(&files).context("--watch")?;
        watch.files = files;
        Ok(watch)
    }

    fn watch_folders(&mut self, files: &Files) -> notify::Result<()> {
        let mut new = files.new_folders(&self.files).peekable();
        // Files may have landed in them before the watch did.
        if new.peek().is_some() {
            self.touched.notify_one();
        }
        new.try_for_each(|folder| match self.watcher.watch(folder, RecursiveMode::NonRecursive) {
            Err(_) if !folder.exists() => Ok(()),
            result => result,
        })
    }

    pub async fn run(mut self, control: Control, store: &'static StatusStore, launcher: &'static Launcher) {
        let (mut authorship, mut warned) = (Authorship::default(), false);
        loop {
            self.touched.notified().await;
            let give_up = Instant::now() + MAX_DELAY;
            while Instant::now() < give_up && timeout(QUIET, self.touched.notified()).await.is_ok() {}

            let roots = Arc::clone(&self.roots);
            let files = match tokio::task::spawn_blocking(move || Files::scan(&roots))
                .await
                .map_err(anyhow::Error::from)
                .flatten()
            {
                Ok(files) => files,
                Err(error) => {
                    warn!("{error:#}");
                    continue;
                }
            };
            if let Err(error) = self.watch_folders(&files) {
                warn!("some new folders cannot be watched: {error}");
            }
            let changes = files.changes_since(&self.files);
            self.files = files;
            if changes.is_empty() {
                continue;
            }

            let processes = launcher.processes();
            if let Some(name) = reloader::among(&processes) {
                if !std::mem::replace(&mut warned, true) {
                    warn!("{name} reloads by itself, so --watch leaves it alone while it runs");
                }
                continue;
            }
            let written: HashSet<PathBuf> =
                processes.iter().flat_map(|process| process.files_open_for_writing()).collect();
            let changes = changes
                .into_iter()
                .filter(|change| !written.contains(&change.path) && !is_scratch(self.short(&change.path)));
            // A file that the developer named is theirs, whatever it looks like.
            let (named, found): (Vec<_>, Vec<_>) = changes.partition(|change| self.roots.contains(&change.path));
            let mut edits =
                authorship.edits(found.into_iter().map(|change| (moment(store, &change), change)), Instant::now());
            edits.extend(named.into_iter().map(|change| change.path));
            if let Some(first) = edits.first() {
                let others = if edits.len() > 1 { format!(" and {} more", edits.len() - 1) } else { String::new() };
                info!("{}{others} changed; deploying", self.short(first).display());
                if control.deploy().await.is_none() {
                    return;
                }
            }
        }
    }

    fn short<'a>(&self, path: &'a Path) -> &'a Path {
        let relative =
            self.roots.iter().find_map(|root| path.strip_prefix(root).ok().filter(|rest| *rest != Path::new("")));
        relative.or(path.file_name().map(Path::new)).unwrap_or(path)
    }
}

fn moment(store: &StatusStore, change: &Change) -> Moment {
    let is_starting = |ready: &Condition| ready.verdict.status == Status::Unknown || change.at <= ready.last_transition;
    let starting = store.snapshot().revisions.last().is_some_and(|newest| is_starting(&newest.conditions.ready));
    if starting { Moment::AppStarting } else { Moment::Other }
}
