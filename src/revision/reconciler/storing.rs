//! Keeping the state file in step with the rollout, and taking over from it.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use tokio::time::timeout;
use tracing::warn;

use super::{Reconciler, writer::Writer};
use crate::health::Verdict;
use crate::revision::{
    Strategy, TrafficTable,
    lifecycle::Revision,
    rollout::{Entry, Outcome, Role, Rollout, Trial},
    state::{State, StoredRevision},
};

/// How long a disk may hold up the exit.
const LAST_WRITE: Duration = Duration::from_secs(5);

impl Reconciler {
    pub(super) fn is_writing(&self) -> bool {
        self.writer.as_ref().is_some_and(Writer::is_writing)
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
        let unstored = self.unstored();
        if let Some(writer) = &mut self.writer {
            writer.catch_up(unstored);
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
            let revision = self.revisions.get(&id).or(new)?;
            let is_wanted = table.contains(id) || rollout.standby() == Some(id);
            let outcome = match entry.lasting_outcome() {
                _ if is_wanted => None,
                _ if entry.is_being_reverted => Some(Outcome::Failed),
                // If anteroom ends now, that is how it has ended.
                None if entry.role.is_starting() => Some(Outcome::Cancelled),
                None | Some(Outcome::Displaced) => Some(Outcome::Replaced),
                outcome => outcome,
            };
            let failure = (outcome == Some(Outcome::Failed)).then(|| revision.cause_of_failure());
            Some(StoredRevision {
                id,
                created: revision.view.created,
                spec: Arc::clone(&revision.spec),
                run_line: Arc::clone(&revision.run_line),
                outcome,
                failure: failure.and_then(|it| Some((it.reason?, it.message.public().into()))),
                predecessor: entry.predecessor,
                has_served: entry.has_served,
                guarded_against: entry.trial.as_ref().map(|trial| trial.baseline),
                private_port: revision.view.private_port.filter(|_| is_wanted),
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
        let standby = state.standby();
        let mut entries = BTreeMap::new();
        for stored in state.revisions {
            let mut entry = Entry::new(Role::Gone(stored.outcome.unwrap_or(Outcome::Displaced)));
            entry.predecessor = stored.predecessor;
            entry.has_served = stored.has_served;
            entry.trial = stored.guarded_against.map(|baseline| Trial {
                serial: 0,
                baseline,
                steps: Vec::new(),
                has_passed: false,
            });
            let mut revision = Revision::new(stored.id, stored.spec, stored.run_line, self.settings);
            revision.failure = stored.failure.map(|(reason, message)| Verdict::fails(reason, message));
            revision.view.role = entry.role;
            revision.view.created = stored.created;
            revision.view.private_port = stored.private_port;
            entries.insert(stored.id, entry);
            self.revisions.insert(stored.id, revision);
        }
        self.folders = state.folders;
        self.announced = state.table.clone();
        self.rollout.resume(entries, state.table, standby);
    }
}
