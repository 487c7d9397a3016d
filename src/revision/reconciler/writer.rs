//! Writing the state file without holding the reconciler up.

use std::{io, sync::Arc, time::Duration};

use tokio::{
    task::{JoinHandle, spawn_blocking},
    time::Instant,
};
use tracing::{info, warn};

use super::proposal::Proposal;
use crate::revision::state::{State, StateFile};

const RETRY_PAUSE: Duration = Duration::from_secs(2);

/// Writes one state at a time, on another thread.
pub struct Writer {
    file: Arc<StateFile>,
    /// What the file holds, if that is known.
    stored: Option<State>,
    writing: Option<Write>,
    /// Of the last write.
    failure: Option<Failure>,
}

struct Write {
    state: State,
    proposal: Option<Proposal>,
    task: JoinHandle<io::Result<()>>,
}

struct Failure {
    state: State,
    error: String,
    retry_at: Instant,
}

impl Writer {
    pub fn new(file: StateFile, stored: Option<State>) -> Self {
        Self { file: Arc::new(file), stored, writing: None, failure: None }
    }

    pub fn has_stored(&self, state: &State) -> bool {
        self.stored.as_ref() == Some(state)
    }

    pub fn has_failed_with(&self, state: &State) -> bool {
        self.failure.as_ref().is_some_and(|failure| failure.state == *state)
    }

    pub fn error(&self) -> Option<String> {
        self.failure.as_ref().map(|failure| failure.error.clone())
    }

    pub fn retry_at(&self) -> Option<Instant> {
        self.failure.as_ref().filter(|_| self.writing.is_none()).map(|failure| failure.retry_at)
    }

    pub fn begin(&mut self, state: State, proposal: Option<Proposal>) {
        let file = Arc::clone(&self.file);
        let copy = state.clone();
        self.writing = Some(Write { state, proposal, task: spawn_blocking(move || file.write(&copy)) });
    }

    pub fn is_writing(&self) -> bool {
        self.writing.is_some()
    }

    /// `unstored` is what the file lacks, if anything. A state that has failed is tried again after a pause.
    pub fn catch_up(&mut self, unstored: Option<State>) {
        let is_retry_due = self.retry_at().is_some_and(|at| at <= Instant::now());
        match unstored {
            Some(state) if !self.is_writing() && (is_retry_due || !self.has_failed_with(&state)) => {
                self.begin(state, None)
            }
            None if is_retry_due => self.failure = None,
            _ => {}
        }
    }

    /// `None` if nothing is being written. Cancel safe.
    pub async fn finish(&mut self) -> Option<(Option<Proposal>, io::Result<()>)> {
        let written = (&mut self.writing.as_mut()?.task).await.unwrap_or_else(crate::resume_panic);
        let Write { state, proposal, .. } = self.writing.take()?;
        let path = self.file.path();
        let written =
            written.map_err(|error| io::Error::new(error.kind(), format!("cannot write {}: {error}", path.display())));
        match (&written, self.failure.take()) {
            (Ok(()), earlier) => {
                if earlier.is_some() {
                    info!("{} is up to date again", path.display());
                }
                self.stored = Some(state);
            }
            (Err(error), earlier) => {
                if earlier.is_none() {
                    warn!("{error}; the app is served as before, but deploys fail until that is mended");
                }
                // The write may have failed after the rename.
                self.stored = None;
                self.failure =
                    Some(Failure { state, error: error.to_string(), retry_at: Instant::now() + RETRY_PAUSE });
            }
        }
        Some((proposal, written))
    }
}
