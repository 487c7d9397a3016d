//! What anteroom starts with: what it has stored, what its `run` line names, or the second with the first to fall back on.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use tracing::{info, warn};

use super::{Standing, State, StateFile, StoredRevision};
use crate::process::{Spec, Variables};

pub struct StateSettings {
    pub folder: PathBuf,
    /// What is stored there is replaced, unread.
    pub is_fresh: bool,
}

pub struct Beginning {
    pub(in crate::revision) file: Option<StateFile>,
    pub(in crate::revision) stored: Option<State>,
    pub(in crate::revision) run_line: Arc<Spec>,
    pub(in crate::revision) to_deploy: Option<Arc<Spec>>,
}

impl Beginning {
    /// `run_line` may be an error, as when its folder has been cleaned up long ago. That matters only with nothing stored.
    /// It blocks on the file system.
    pub fn new(settings: Option<StateSettings>, run_line: anyhow::Result<Spec>) -> anyhow::Result<Self> {
        let reads = settings.as_ref().is_some_and(|settings| !settings.is_fresh);
        let file = settings.map(|settings| StateFile::open(&settings.folder)).transpose()?;
        let stored = file.as_ref().filter(|_| reads).map(StateFile::read).transpose()?.flatten();
        let main = stored.as_ref().and_then(|state| state.revision(state.table.main()?));
        let (Some(state), Some(main), Some(path)) = (&stored, main, file.as_ref().map(StateFile::path)) else {
            let run_line = Arc::new(run_line?);
            return Ok(Self { file, stored, to_deploy: Some(Arc::clone(&run_line)), run_line });
        };
        let judged = run_line.and_then(|line| Ok((state.to_deploy(main, &line)?, Arc::new(line))));
        let (to_deploy, run_line) = judged.unwrap_or_else(|error| {
            warn!("what the command line names cannot be deployed: {error:#}");
            (None, Arc::clone(&state.run_line))
        });
        match &to_deploy {
            Some(_) => {
                info!("the command line names something new, so that is deployed, with {} to fall back on", state.table)
            }
            None => info!("resumed from {}: {}", path.display(), state.describe()),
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

impl State {
    fn describe(&self) -> String {
        let running = self.revisions.iter().filter(|revision| revision.outcome.is_none());
        let parts =
            running.map(|it| format!("{} {} in {}", it.id, self.table.percent(it.id), it.spec.folder.display()));
        parts.collect::<Vec<_>>().join(", ")
    }

    /// If the line names something that anteroom has never seen: `main` with the line's changes. What deploys have set
    /// stays, unless the line has changed that very thing.
    pub(super) fn to_deploy(&self, main: &StoredRevision, line: &Spec) -> anyhow::Result<Option<Spec>> {
        let (last, applied, standing) = (&self.run_line, &main.run_line, self.standing(&line.folder));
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
