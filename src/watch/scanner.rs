//! Finding out what has changed. All of this blocks on the disk.

use std::{
    collections::HashSet,
    path::{Path, PathBuf},
};

use anyhow::Context;
use notify::{RecommendedWatcher, RecursiveMode, Watcher};
use tracing::warn;

use super::{
    Detection, Saves, WatchSettings,
    authorship::is_scratch,
    files::{self, Change, Files},
};
use crate::{
    discovery::reloader,
    platform,
    process::{Environment, Launcher},
    revision::StateFile,
};

pub struct Scanner {
    /// What `--watch` names.
    paths: Vec<PathBuf>,
    env_files: Vec<PathBuf>,
    /// Env files that the next scan may no longer see, though they have not been deleted.
    given_up: Vec<PathBuf>,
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
        let paths: Vec<PathBuf> = settings.paths.iter().map(absolute).collect::<anyhow::Result<_>>()?;
        let watcher = match settings.detection {
            Detection::Events => Some(listen_for_events(&paths, saves).context("--watch")?),
            Detection::Polling => None,
        };
        let mut scanner = Self {
            paths,
            env_files: settings.env_file.as_deref().and_then(resolve_env_file).into_iter().collect(),
            files: Files::default(),
            state_folder: state_folder.map(Into::into),
            watcher,
            saves,
            given_up: Vec::new(),
            told_of_reloader: false,
        };
        *saves.roots.lock() = scanner.roots();
        let files = Files::scan(&scanner.roots())?;
        scanner.watch_folders(&files).context("--watch")?;
        scanner.files = files;
        Ok(scanner)
    }

    fn roots(&self) -> Vec<PathBuf> {
        [&self.paths[..], &self.env_files].concat()
    }

    pub fn last_scan(&self) -> Files {
        self.files.clone()
    }

    /// Watches these, in place of the env files so far.
    pub fn set_env_files(&mut self, named: &[PathBuf]) {
        let named: Vec<_> = named.iter().filter_map(|path| resolve_env_file(path)).collect();
        if named.iter().any(|path| !self.env_files.contains(path)) {
            self.files.adopt(Files::scan(&named).inspect_err(|error| warn!("{error:#}")).unwrap_or_default());
            for path in std::mem::replace(&mut self.env_files, named) {
                if !self.env_files.contains(&path) {
                    self.given_up.push(path);
                }
            }
            *self.saves.roots.lock() = self.roots();
            // The next scan sets the watch on their folders.
            self.saves.touch();
        }
    }

    /// An env file is read before it is watched, and a save in between is in no scan.
    pub fn catch_up(&mut self, environment: &Environment) {
        for path in environment.outdated_files().filter_map(resolve_env_file) {
            self.files.forget(&path);
            self.saves.touch();
        }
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
        let files = Files::scan(&self.roots())?;
        if let Err(error) = self.watch_folders(&files) {
            warn!("some new folders cannot be watched: {error}");
        }
        let mut changes = files.changes_since(&self.files);
        changes.retain(|change| !self.state_folder.as_ref().is_some_and(|it| StateFile::owns(it, &change.path)));
        let given_up = std::mem::take(&mut self.given_up);
        changes.retain(|change| !given_up.contains(&change.path));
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
            changes.retain(|change| self.env_files.contains(&change.path));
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
        self.paths.iter().chain(&self.env_files).any(|named| named == path)
    }

    pub fn short<'a>(&self, path: &'a Path) -> &'a Path {
        let relative =
            self.paths.iter().find_map(|root| path.strip_prefix(root).ok().filter(|rest| *rest != Path::new("")));
        relative.or(path.file_name().map(Path::new)).unwrap_or(path)
    }
}

/// The file itself stays a link if it is one, since pointing that at another file is a change too.
fn resolve_env_file(path: &Path) -> Option<PathBuf> {
    Some(path.parent()?.canonicalize().ok()?.join(path.file_name()?))
}

fn listen_for_events(roots: &[PathBuf], saves: &'static Saves) -> notify::Result<RecommendedWatcher> {
    if let Some((root, kind)) = roots.iter().find_map(|root| Some((root, platform::remote_file_system(root)?))) {
        warn!("{} is on {kind}, which may not report saves; if yours have no effect, add --poll", root.display());
    }
    notify::recommended_watcher(move |event: notify::Result<notify::Event>| {
        let is_noise = |path: &PathBuf| files::is_noise(path) && !saves.roots.lock().contains(path);
        let is_idle = |event: notify::Event| {
            event.kind.is_access() || !event.paths.is_empty() && event.paths.iter().all(is_noise)
        };
        if !event.is_ok_and(is_idle) {
            saves.touch();
        }
    })
}
