//! The changes that are asked for: by a command, or by a deploy that is ready for its next step.

use tokio::time::Instant;

use super::{Cause, Entry, Goal, HISTORY, Id, Outcome, Role, Rollout, Strategy, Summaries};
use crate::revision::{Percent, Share, TrafficTable, table::WrongShares};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Change {
    /// Makes the revision that `next_id` names.
    Deploy {
        goal: Goal,
        migrates: bool,
    },
    Rollback(Id),
    Traffic(Vec<Share>),
    Retire(Id),
    Cancel(Id),
    /// A candidate is ready.
    Promote(Id),
    /// A canary has passed its guard.
    NextStep(Id),
}

/// Why a change was not made.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Rejected {
    #[error("there is no earlier revision to go back to")]
    NoEarlier,
    #[error("there is no revision {0}; anteroom remembers the last {HISTORY} that have ended")]
    Unknown(Id),
    #[error(transparent)]
    Shares(#[from] WrongShares),
    #[error("the app cannot run twice, so it can only have one revision, with all the traffic")]
    CannotRunTwice,
    #[error("no revision has the traffic now, so the next one has to take all of it")]
    NothingServes,
    #[error("each step of a canary lasts --guard, and that is off")]
    NoGuard,
    #[error("revision {0} has failed; deploy it again once it is mended")]
    HasFailed(Id),
    #[error("the deploy of revision {0} was never finished; deploy it again")]
    Unfinished(Id),
    #[error("revision {0} is taking the place of one that has failed")]
    IsNeeded(Id),
    #[error("revision {0} is running its --before command; wait for that, or end it with `anteroom retire {0}`")]
    IsMigrating(Id),
    #[error("revision {0} is not ready")]
    NotReady(Id),
    #[error("revisions {0} and {1} have both stopped; give one of them a share, and then the other")]
    BothStopped(Id, Id),
    #[error("revision {0} has {1} of the traffic; move that with `anteroom traffic` first")]
    HasTraffic(Id, Percent),
    #[error("revision {0} has traffic already, and a canary takes its further steps; `anteroom rollback` undoes it")]
    HasStarted(Id),
    #[error("there is no other revision to serve, so revision {0} goes on starting")]
    NoOther(Id),
}

impl Rollout {
    /// `strategy` is the one for a revision that has to be started. An error leaves everything as it was.
    pub fn apply(
        &mut self,
        change: &Change,
        strategy: Strategy,
        now: Instant,
        summary: Summaries<'_>,
    ) -> Result<(), Rejected> {
        match change {
            Change::Deploy { goal, migrates } => self.deploy(goal.clone(), *migrates, strategy, summary),
            Change::Rollback(id) => self.rollback(*id, strategy, now, summary),
            Change::Traffic(shares) => self.share(shares, strategy, now, summary),
            Change::Retire(id) => self.retire(*id),
            Change::Cancel(id) => self.cancel(*id),
            Change::Promote(id) => self.promote(*id, now, summary),
            Change::NextStep(id) => {
                let passed = self.entry(*id).and_then(|entry| entry.trial.clone()).filter(|trial| trial.has_passed);
                self.take_step(*id, &passed.ok_or(Rejected::HasFailed(*id))?.steps, now, summary)
            }
        }
    }

    /// The change that a deploy is waiting for.
    pub fn due(&self, summary: Summaries<'_>) -> Option<Change> {
        self.entries().find_map(|(id, entry)| match entry {
            Entry { role: Role::Candidate, .. } if summary(id).all_ready => Some(Change::Promote(id)),
            Entry { role: Role::Routed, trial: Some(trial), .. } if trial.has_passed => Some(Change::NextStep(id)),
            _ => None,
        })
    }

    /// For a change from `due` that cannot be made. The traffic stays where it is.
    pub fn give_up(&mut self, change: &Change) {
        match *change {
            // A revision that has been started again has done nothing wrong.
            Change::Promote(id) if self.role(id) == Some(Role::Candidate) => {
                self.stop(
                    id,
                    if self.entries[&id].goal.is_new_release() { Outcome::Failed } else { Outcome::Cancelled },
                );
            }
            Change::NextStep(id) => drop(self.entries.entry(id).and_modify(|entry| entry.trial = None)),
            _ => {}
        }
    }

    fn known_role(&self, id: Id) -> Result<Role, Rejected> {
        self.role(id).ok_or(Rejected::Unknown(id))
    }

    /// Requests must not be taken from a revision that works, for one of the split that is down.
    fn check_gains(&self, table: &TrafficTable, summary: Summaries<'_>) -> Result<(), Rejected> {
        let Some(now) = self.routed_table().filter(|now| now.revisions().any(|id| !summary(id).is_down)) else {
            return Ok(());
        };
        let mut gaining = now.revisions().filter(|&id| table.percent(id) > now.percent(id));
        gaining.find(|&id| summary(id).is_down).map_or(Ok(()), |id| Err(Rejected::NotReady(id)))
    }

    fn deploy(
        &mut self,
        goal: Goal,
        migrates: bool,
        strategy: Strategy,
        summary: Summaries<'_>,
    ) -> Result<(), Rejected> {
        let id = self.next_id;
        // A migration that is cut short can do harm, so only a command that means to do that may.
        if let Some(migrating) = self.find(|entry| entry.role == Role::Migrating) {
            return Err(Rejected::IsMigrating(migrating));
        }
        match (goal.begins_beside_others(), strategy, self.routed_table()) {
            (true, Strategy::Restart, _) => return Err(Rejected::CannotRunTwice),
            (true, _, None) => return Err(Rejected::NothingServes),
            _ if goal.is_canary() && !self.has_guard => return Err(Rejected::NoGuard),
            _ => {}
        }
        self.next_id = id.next();
        self.latest = Some(id);
        if !migrates {
            self.start(id, goal, strategy, summary);
            return Ok(());
        }
        // While nothing serves, requests wait for the earlier candidate, so that stays until this one can start.
        let is_serving = self.routed_table().is_some();
        self.stop_all(Outcome::Superseded, |entry| {
            is_serving && entry.role.is_starting() && entry.goal != Goal::Revert
        });
        self.entries.insert(id, Entry { goal, strategy, ..Entry::new(Role::Migrating) });
        Ok(())
    }

    fn rollback(&mut self, id: Id, strategy: Strategy, now: Instant, summary: Summaries<'_>) -> Result<(), Rejected> {
        let role = self.known_role(id)?;
        if role == Role::Migrating {
            return Err(Rejected::NotReady(id));
        }
        self.check_gains(&TrafficTable::all_to(id), summary)?;
        let is_revert = self.starting_for(|goal| *goal == Goal::Revert) == Some(id);
        if self.shares.contains(id) || is_revert {
            self.stop_all(Outcome::Cancelled, |entry| entry.role.is_starting() && entry.goal.is_new_release());
        }
        match role {
            _ if is_revert => {}
            Role::Routed | Role::Standby | Role::Warm { .. } if role == Role::Routed || summary(id).any_ready => {
                self.stop_all(Outcome::Superseded, |entry| entry.role.is_starting());
                self.entries.entry(id).and_modify(|entry| entry.is_being_reverted = false);
                self.move_traffic(TrafficTable::all_to(id), Cause::Rollback, now, summary);
            }
            _ => self.start(id, Goal::Rollback, strategy, summary),
        }
        self.latest = Some(id);
        Ok(())
    }

    fn share(
        &mut self,
        shares: &[Share],
        strategy: Strategy,
        now: Instant,
        summary: Summaries<'_>,
    ) -> Result<(), Rejected> {
        let mut stopped = None;
        for &Share { revision: id, percent } in shares {
            let role = self.known_role(id)?;
            let replicas = summary(id);
            let entry = &self.entries[&id];
            match role {
                _ if percent == Percent::NONE => {}
                _ if entry.lasting_outcome() == Some(Outcome::Failed) || entry.is_being_reverted => {
                    return Err(Rejected::HasFailed(id));
                }
                // The revision's migration may not have run.
                _ if !entry.has_served
                    && matches!(entry.lasting_outcome(), Some(Outcome::Cancelled | Outcome::Superseded)) =>
                {
                    return Err(Rejected::Unfinished(id));
                }
                Role::Routed => {}
                Role::Standby if !replicas.is_down => {}
                Role::Warm { .. } if replicas.any_ready => {}
                Role::Standby | Role::Migrating | Role::Pending | Role::Candidate => {
                    return Err(Rejected::NotReady(id));
                }
                Role::Warm { .. } | Role::Stopping(_) | Role::Gone(_) => {
                    if let Some(other) = stopped.replace(id).filter(|&other| other != id) {
                        return Err(Rejected::BothStopped(other, id));
                    }
                }
            }
        }
        let table = self.shares.with(shares)?;
        self.check_gains(&table, summary)?;
        match stopped {
            Some(_) if table.is_split() && strategy == Strategy::Restart => return Err(Rejected::CannotRunTwice),
            _ if self.routed_table().is_none() && (table.is_split() || stopped.is_none()) => {
                return Err(Rejected::NothingServes);
            }
            Some(id) => self.start(id, Goal::Shares(shares.into()), strategy, summary),
            None => {
                let is_older_wish = |goal: &Goal| matches!(goal, Goal::Rollback | Goal::Shares(_));
                self.stop_all(Outcome::Superseded, |entry| entry.role.is_starting() && is_older_wish(&entry.goal));
                self.move_traffic(table, Cause::Release, now, summary);
            }
        }
        Ok(())
    }

    fn retire(&mut self, id: Id) -> Result<(), Rejected> {
        match self.known_role(id)? {
            Role::Routed => return Err(Rejected::HasTraffic(id, self.shares.percent(id))),
            Role::Migrating | Role::Pending | Role::Candidate => self.cancel(id)?,
            Role::Warm { .. } => self.stop(id, Outcome::Replaced),
            _ if self.standby == Some(id) => self.stop(id, Outcome::Withdrawn),
            Role::Standby | Role::Stopping(_) | Role::Gone(_) => {}
        }
        Ok(())
    }

    fn cancel(&mut self, id: Id) -> Result<(), Rejected> {
        match self.known_role(id)? {
            Role::Pending | Role::Candidate if self.entries[&id].goal == Goal::Revert => {
                return Err(Rejected::IsNeeded(id));
            }
            Role::Pending | Role::Candidate if self.shares.is_empty() => return Err(Rejected::NoOther(id)),
            Role::Migrating | Role::Pending | Role::Candidate => self.stop(id, Outcome::Cancelled),
            Role::Routed | Role::Warm { .. } => return Err(Rejected::HasStarted(id)),
            Role::Standby => self.stop(id, Outcome::Cancelled),
            Role::Stopping(_) | Role::Gone(_) => {}
        }
        Ok(())
    }

    pub(super) fn promote(&mut self, id: Id, now: Instant, summary: Summaries<'_>) -> Result<(), Rejected> {
        let candidate = self.entry(id).filter(|entry| entry.role == Role::Candidate);
        let goal = candidate.ok_or(Rejected::NotReady(id))?.goal.clone();
        match &goal {
            Goal::Deploy(steps) => self.take_step(id, steps, now, summary)?,
            Goal::RunLine => self.take_step(id, &[], now, summary)?,
            Goal::Standby => self.begin(id, Role::Standby, summary),
            Goal::Rollback => self.move_traffic(TrafficTable::all_to(id), Cause::Rollback, now, summary),
            Goal::Shares(shares) => {
                let is_running = |share: &&Share| self.role(share.revision).is_some_and(|it| it.outcome().is_none());
                if let Some(gone) = shares.iter().find(|share| share.percent > Percent::NONE && !is_running(share)) {
                    return Err(Rejected::NotReady(gone.revision));
                }
                self.move_traffic(self.shares.with(shares)?, Cause::Release, now, summary);
            }
            Goal::Revert => self.move_traffic(self.reverted_to(id), Cause::Failure, now, summary),
        }
        // A standby that was stopped to make room could not start beside this one either.
        if let Some(older) = self.standby.filter(|&it| goal.is_new_release() || self.role(it) != Some(Role::Standby)) {
            self.stop(older, Outcome::Superseded);
        }
        if goal == Goal::Standby {
            self.standby = Some(id);
        }
        Ok(())
    }

    /// Gives it the first of these shares, or without any all of the traffic.
    fn take_step(&mut self, id: Id, steps: &[Percent], now: Instant, summary: Summaries<'_>) -> Result<(), Rejected> {
        let (&percent, rest) = steps.split_first().unwrap_or((&Percent::ALL, &[]));
        let table = self.shares.with(&[Share { revision: id, percent }])?;
        self.entries.entry(id).and_modify(|entry| entry.trial = None);
        self.move_traffic(table, Cause::Release, now, summary);
        if let Some(trial) = self.entries.get_mut(&id).and_then(|entry| entry.trial.as_mut())
            && percent < Percent::ALL
        {
            trial.steps = if rest.is_empty() { vec![Percent::ALL] } else { rest.into() };
        }
        Ok(())
    }
}
