//! What anteroom starts with: what it has stored, what its `run` line names, or the second with the first to fall back on.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use tracing::{info, warn};

use super::{Standing, State, StateFile, StoredRevision};
use crate::process::{Environment, Spec, SpecChanges, Variables};

pub struct StateSettings {
    pub folder: PathBuf,
    /// What is stored there is replaced, unread.
    pub is_fresh: bool,
}

pub struct InitialState {
    pub(in crate::revision) file: Option<StateFile>,
    pub(in crate::revision) stored: Option<State>,
    pub(in crate::revision) run_line: Arc<Spec>,
    pub(in crate::revision) to_deploy: Option<Arc<Spec>>,
}

impl InitialState {
    /// `run_line` may be an error, as when its env file is gone. That matters only with nothing stored.
    /// It blocks on the file system.
    pub fn new(settings: Option<StateSettings>, run_line: anyhow::Result<SpecChanges>) -> anyhow::Result<Self> {
        let reads = settings.as_ref().is_some_and(|settings| !settings.is_fresh);
        let file = settings.map(|settings| StateFile::open(&settings.folder)).transpose()?;
        let stored = file.as_ref().filter(|_| reads).map(StateFile::read).transpose()?.flatten();
        let main = stored.as_ref().and_then(|state| state.revision(state.table.main()?));
        let (Some(state), Some(main), Some(path)) = (&stored, main, file.as_ref().map(StateFile::path)) else {
            let run_line = Arc::new(Spec::default().with(run_line?, &mut Vec::new())?);
            return Ok(Self { file, stored, to_deploy: Some(Arc::clone(&run_line)), run_line });
        };
        let judged = run_line
            .and_then(|line| state.resolve(line))
            .and_then(|line| Ok((state.to_deploy(main, &line)?, Arc::new(line))));
        let (to_deploy, run_line) = judged.unwrap_or_else(|error| {
            warn!("what the command line names cannot be deployed: {error:#}");
            (None, Arc::clone(&state.run_line))
        });
        if let Some(spec) = &to_deploy {
            info!("deploying the new {}, with {} to fall back on", differences(&main.spec, spec), state.table);
        } else {
            info!("resumed from {}: {}", path.display(), state.describe());
            if (&run_line.folder, &run_line.command) != (&main.spec.folder, &main.spec.command) {
                info!("a deploy has replaced the folder or command on this command line; --fresh would go back to it");
            }
        }
        Ok(Self { file, stored, run_line, to_deploy: to_deploy.map(Arc::new) })
    }

    pub fn state_folder(&self) -> Option<&Path> {
        self.file.as_ref().map(StateFile::folder)
    }

    /// As the `run` line names it.
    pub fn app_folder(&self) -> &Path {
        &self.run_line.named_folder
    }
}

fn differences(old: &Spec, new: &Spec) -> String {
    let parts = [
        (old.folder != new.folder, "folder"),
        (old.command != new.command, "command"),
        (old.environment.given != new.environment.given, "--env"),
        (old.environment.files != new.environment.files, "env file"),
    ];
    parts.into_iter().filter_map(|(differs, name)| differs.then_some(name)).collect::<Vec<_>>().join(" and ")
}

impl State {
    fn describe(&self) -> String {
        let running = self.revisions.iter().filter(|revision| revision.outcome.is_none());
        let parts =
            running.map(|it| format!("{} {} in {}", it.id, self.table.percent(it.id), it.spec.folder.display()));
        parts.collect::<Vec<_>>().join(", ")
    }

    /// The line's folder may be that of the very first release, and cleaned up long ago. It then counts as unchanged.
    fn resolve(&self, line: SpecChanges) -> anyhow::Result<Spec> {
        let last = &self.run_line;
        if line.folder.as_deref() != Some(last.named_folder.as_os_str()) || last.named_folder.exists() {
            return Spec::default().with(line, &mut Vec::new());
        }
        let environment = Environment::default().with(line.variables, line.env_file, &mut Vec::new())?;
        Ok(Spec { environment, command: line.command, ..Spec::clone(last) })
    }

    /// The line against which edits are measured. One that was rolled back must not come back with an unrelated edit,
    /// whereas one that did not start is tried again with it, since that may be the repair.
    fn settled_line<'a>(&'a self, main: &'a StoredRevision) -> &'a Spec {
        let mut from_last_line = self.revisions.iter().filter(|revision| revision.run_line == self.run_line);
        if from_last_line.any(|revision| revision.has_served) { &self.run_line } else { &main.run_line }
    }

    /// If the line names something that anteroom has never seen: `main` with the line's changes. What deploys have set
    /// stays, unless the line has changed that very thing.
    pub(super) fn to_deploy(&self, main: &StoredRevision, line: &Spec) -> anyhow::Result<Option<Spec>> {
        let last = &self.run_line;
        let applied = self.settled_line(main);
        let standing = self.standing(&line.folder);
        let is_new_folder = line.folder != last.folder
            && standing
                .is_none_or(|(_, standing)| line.named_folder != last.named_folder && standing != Standing::RolledBack);
        let specs = || self.revisions.iter().map(|revision| &revision.spec).chain([last]);
        let is_new_file = line.environment.files.iter().any(|file| {
            !specs().any(|spec| spec.environment.file(&file.path).is_some_and(|seen| seen.variables == file.variables))
        });
        let files = |spec: &Spec| Vec::from_iter(spec.environment.files.iter().map(|file| file.path.clone()));
        let is_edited = (&line.command, &line.environment.given, files(line))
            != (&last.command, &last.environment.given, files(last));
        if !is_new_folder && !is_new_file && !is_edited {
            return Ok(None);
        }
        // The edit may be what mends a release that did not start.
        let is_retry = standing.is_some_and(|(id, standing)| standing == Standing::FailedToStart && id > main.id);
        let place = if is_new_folder || is_retry { line } else { &main.spec };
        let command = if line.command == applied.command { &main.spec.command } else { &line.command };
        let edited = main.spec.environment.with_edits(&applied.environment, &line.environment);
        // The warnings of the line's own file have just been logged.
        let environment = edited.with(Variables::new(), None, &mut Vec::new())?;
        let spec = Spec { environment, ..place.clone() }.running(command.clone());
        Ok(Some(spec).filter(|spec| *spec != *main.spec))
    }
}
