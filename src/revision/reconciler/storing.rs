//! Keeping the state file in step with the rollout, and taking over from it.

use std::{collections::BTreeMap, io, sync::Arc, time::Duration};

use tokio::{
    task::{JoinHandle, spawn_blocking},
    time::{Instant, timeout},
};
use tracing::{info, warn};

use super::{Reconciler, commands::Proposal};
use crate::health::Verdict;
use crate::revision::{
    Strategy, TrafficTable,
    record::Revision,
    rollout::{Entry, Outcome, Role, Rollout, Trial},
    state::{State, StateFile, StoredRevision},
};

const RETRY_PAUSE: Duration = Duration::from_secs(2);
/// How long a disk may hold up the exit.
const LAST_WRITE: Duration = Duration::from_secs(5);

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

    fn has_failed_with(&self, state: &State) -> bool {
        self.failure.as_ref().is_some_and(|failure| failure.state == *state)
    }

    pub fn error(&self) -> Option<String> {
        self.failure.as_ref().map(|failure| failure.error.clone())
    }

    pub fn retry_at(&self) -> Option<Instant> {
        self.failure.as_ref().filter(|_| self.writing.is_none()).map(|failure| failure.retry_at)
    }

    pub fn begin(&mut self, state: State, proposal: Option<Proposal>) {
        let (file, copy) = (Arc::clone(&self.file), state.clone());
        self.writing = Some(Write { state, proposal, task: spawn_blocking(move || file.write(&copy)) });
    }

    /// `None` if nothing is being written. Cancel safe.
    pub async fn finish(&mut self) -> Option<(Option<Proposal>, io::Result<()>)> {
        let written = (&mut self.writing.as_mut()?.task).await.unwrap_or_else(crate::resume_panic);
        let (Write { state, proposal, .. }, path) = (self.writing.take()?, self.file.path());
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
                // It may have failed after the rename.
                self.stored = None;
                self.failure =
                    Some(Failure { state, error: error.to_string(), retry_at: Instant::now() + RETRY_PAUSE });
            }
        }
        Some((proposal, written))
    }
}

impl Reconciler {
    pub(super) fn is_writing(&self) -> bool {
        self.writer.as_ref().is_some_and(|writer| writer.writing.is_some())
    }

    /// What has to be stored, if anything. A changed `run` line is not, until its deploy has ended, so that a restart
    /// in between tries it again.
    fn unstored(&self) -> Option<State> {
        let writer = self.writer.as_ref().filter(|_| !self.rollout.is_trying_run_line())?;
        Some(self.state(&self.rollout, None)).filter(|state| !writer.has_stored(state))
    }

    /// Whether all that has happened is on disk, or is known not to get there.
    pub(super) fn is_settled(&self) -> bool {
        self.writer.as_ref().zip(self.unstored()).is_none_or(|(writer, state)| writer.has_failed_with(&state))
    }

    pub(super) fn store_if_changed(&mut self) {
        let (unstored, Some(writer)) = (self.unstored(), &mut self.writer) else { return };
        let is_retry_due = writer.retry_at().is_some_and(|at| at <= Instant::now());
        match unstored {
            Some(state) if writer.writing.is_none() && (is_retry_due || !writer.has_failed_with(&state)) => {
                writer.begin(state, None);
            }
            None if is_retry_due => writer.failure = None,
            _ => {}
        }
    }

    /// Stores what is left to store. The stops of a shutdown are not part of that.
    pub(super) async fn close_state(&mut self) {
        let flushing = async {
            // The first may be a command's, which is not applied any more.
            for _ in 0..2 {
                self.store_if_changed();
                // A failure has been logged.
                drop(self.writer.as_mut()?.finish().await?);
            }
            Some(())
        };
        if timeout(LAST_WRITE, flushing).await.is_err() {
            warn!("the last change may not have been stored, since the disk does not answer");
        }
        self.writer = None;
    }

    /// `rollout` may be a copy with a change applied, and `new` the revision that this makes.
    pub(super) fn state(&self, rollout: &Rollout, new: Option<&Revision>) -> State {
        let table = rollout.intended_table();
        let revisions = rollout.entries().filter_map(|(id, entry)| {
            let record = self.records.get(&id).or(new)?;
            let is_wanted = table.contains(id) || rollout.standby() == Some(id);
            let outcome = match entry.lasting_outcome() {
                _ if is_wanted => None,
                _ if entry.is_condemned => Some(Outcome::Failed),
                // If anteroom ends now, that is how it has ended.
                None if entry.role.is_starting() => Some(Outcome::Cancelled),
                None | Some(Outcome::Displaced) => Some(Outcome::Replaced),
                outcome => outcome,
            };
            let failure = (outcome == Some(Outcome::Failed)).then(|| record.cause_of_failure());
            Some(StoredRevision {
                id,
                created: record.view.created,
                spec: Arc::clone(&record.spec),
                run_line: Arc::clone(&record.run_line),
                outcome,
                failure: failure.and_then(|it| Some((it.reason?, it.message.public().into()))),
                predecessor: entry.predecessor,
                has_served: entry.has_served,
                guarded_against: entry.trial.as_ref().map(|trial| trial.baseline),
                private_port: record.view.private_port.filter(|_| is_wanted),
            })
        });
        State {
            revisions: revisions.collect(),
            table,
            run_line: Arc::clone(&self.run_line),
            folders: self.folders.clone(),
        }
    }

    pub(super) fn resume(&mut self, mut state: State) {
        let running = state.revisions.iter().filter(|revision| revision.outcome.is_none());
        if let Some(main) = state.table.main().filter(|_| running.count() > 1 && self.strategy() == Strategy::Restart) {
            warn!("the app cannot run twice any more, so only revision {main} is resumed, with all the traffic");
            state.table = TrafficTable::all_to(main);
            for other in state.revisions.iter_mut().filter(|revision| revision.id != main) {
                other.outcome.get_or_insert(if other.has_served { Outcome::Replaced } else { Outcome::Superseded });
            }
        }
        let (standby, mut entries) = (state.standby(), BTreeMap::new());
        for stored in state.revisions {
            let mut entry = Entry::new(Role::Gone(stored.outcome.unwrap_or(Outcome::Displaced)));
            (entry.predecessor, entry.has_served) = (stored.predecessor, stored.has_served);
            entry.trial = stored.guarded_against.map(|baseline| Trial {
                serial: 0,
                baseline,
                steps: Vec::new(),
                has_passed: false,
            });
            let mut record = Revision::new(stored.id, stored.spec, stored.run_line, self.settings);
            record.failure = stored.failure.map(|(reason, message)| Verdict::fails(reason, message));
            (record.view.role, record.view.created, record.view.private_port) =
                (entry.role, stored.created, stored.private_port);
            entries.insert(stored.id, entry);
            self.records.insert(stored.id, record);
        }
        (self.folders, self.announced) = (state.folders, state.table.clone());
        self.rollout.resume(entries, state.table, standby);
    }
}
