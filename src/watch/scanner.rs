//! Finding out what has changed. All of this blocks on the disk.

use std::{
    collections::HashSet,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::Context;
use notify::{RecommendedWatcher, RecursiveMode, Watcher};
use tracing::warn;

use super::{
    Detection, Saves, WatchSettings,
    authorship::is_scratch,
    files::{self, Change, Files},
};
use crate::{discovery::reloader, platform, process::Launcher, revision::StateFile};

pub struct Scanner {
    roots: Arc<[PathBuf]>,
    /// The file is among the roots.
    env_file: Option<PathBuf>,
    files: Files,
    /// Each deploy writes there.
    state_folder: Option<PathBuf>,
    /// Each folder is watched by itself: a recursive watch would spend inotify's limit on ignored ones. `None` with
    /// `--poll`.
    watcher: Option<RecommendedWatcher>,
    saves: &'static Saves,
    told_of_reloader: bool,
}

impl Scanner {
    pub fn new(settings: WatchSettings, state_folder: Option<&Path>, saves: &'static Saves) -> anyhow::Result<Self> {
        let absolute = |path: &PathBuf| path.canonicalize().with_context(|| format!("--watch {}", path.display()));
        let mut roots: Vec<PathBuf> = settings.paths.iter().map(absolute).collect::<anyhow::Result<_>>()?;
        // The file itself stays a link if it is one, since pointing that at another file is a change too.
        let env_file =
            settings.env_file.and_then(|path| Some(path.parent()?.canonicalize().ok()?.join(path.file_name()?)));
        roots.extend(env_file.clone());
        let roots: Arc<[PathBuf]> = roots.into();
        let watcher = match settings.detection {
            Detection::Events => Some(listen_for_events(Arc::clone(&roots), saves).context("--watch")?),
            Detection::Polling => None,
        };
        let files = Files::scan(&roots)?;
        let mut scanner = Self {
            roots,
            env_file,
            files: Files::default(),
            state_folder: state_folder.map(Into::into),
            watcher,
            saves,
            told_of_reloader: false,
        };
        scanner.watch_folders(&files).context("--watch")?;
        scanner.files = files;
        Ok(scanner)
    }

    pub fn last_scan(&self) -> (Arc<[PathBuf]>, Files) {
        (Arc::clone(&self.roots), self.files.clone())
    }

    fn watch_folders(&mut self, files: &Files) -> notify::Result<()> {
        let Some(watcher) = &mut self.watcher else { return Ok(()) };
        let new: Vec<_> = files.new_folders(&self.files).collect();
        let watched = new.iter().try_for_each(|folder| match watcher.watch(folder, RecursiveMode::NonRecursive) {
            Err(_) if !folder.exists() => Ok(()),
            result => result,
        });
        // Files may have landed in them before the watch did.
        if !new.is_empty() {
            self.saves.touch();
        }
        watched
    }

    /// The changes since the last call, less those that are plainly the app's business.
    pub fn changes(&mut self, launcher: &Launcher) -> anyhow::Result<Vec<Change>> {
        let files = Files::scan(&self.roots)?;
        if let Err(error) = self.watch_folders(&files) {
            warn!("some new folders cannot be watched: {error}");
        }
        let mut changes = files.changes_since(&self.files);
        changes.retain(|change| !self.state_folder.as_ref().is_some_and(|it| StateFile::owns(it, &change.path)));
        self.files = files;
        if changes.is_empty() {
            return Ok(changes);
        }
        let processes = launcher.processes();
        if let Some(name) = reloader::among(&processes) {
            if !std::mem::replace(&mut self.told_of_reloader, true) {
                warn!("{name} reloads by itself, so --watch leaves it alone while it runs");
            }
            // A reloader keeps the variables that it was started with.
            changes.retain(|change| Some(&change.path) == self.env_file.as_ref());
            return Ok(changes);
        }
        let written: HashSet<PathBuf> = processes.iter().flat_map(|process| process.files_open_for_writing()).collect();
        let is_written = |path: &Path| path.canonicalize().is_ok_and(|real| written.contains(&real));
        let is_byproduct = |path: &Path| !self.is_named(path) && is_scratch(self.short(path));
        changes.retain(|change| !is_written(&change.path) && !is_byproduct(&change.path));
        Ok(changes)
    }

    /// Whether `--watch` or `--env-file` names this very file.
    pub fn is_named(&self, path: &Path) -> bool {
        self.roots.iter().any(|root| root == path)
    }

    pub fn short<'a>(&self, path: &'a Path) -> &'a Path {
        let relative =
            self.roots.iter().find_map(|root| path.strip_prefix(root).ok().filter(|rest| *rest != Path::new("")));
        relative.or(path.file_name().map(Path::new)).unwrap_or(path)
    }
}

fn listen_for_events(roots: Arc<[PathBuf]>, saves: &'static Saves) -> notify::Result<RecommendedWatcher> {
    if let Some((root, kind)) = roots.iter().find_map(|root| Some((root, platform::remote_file_system(root)?))) {
        warn!("{} is on {kind}, which may not report saves; if yours have no effect, add --poll", root.display());
    }
    notify::recommended_watcher(move |event: notify::Result<notify::Event>| {
        let is_noise = |path: &PathBuf| files::is_noise(path) && !roots.contains(path);
        let is_idle = |event: notify::Event| {
            event.kind.is_access() || !event.paths.is_empty() && event.paths.iter().all(is_noise)
        };
        if !event.is_ok_and(is_idle) {
            saves.touch();
        }
    })
}
