//! What happens without being asked for: failures take traffic away, and stopped revisions make room.

use tokio::time::Instant;

use super::{Cause, Goal, HISTORY, Id, Outcome, Role, Rollout, Strategy, Summaries};
use crate::revision::TrafficTable;

/// A storm of deploys waits for old revisions to stop rather than pile them up.
const MAX_ALIVE: usize = 32;

impl Rollout {
    /// When `step` has something to do even if nothing happens.
    pub fn deadline(&self) -> Option<Instant> {
        self.entries().find_map(|(_, entry)| if let Role::Warm { until } = entry.role { until } else { None })
    }

    pub fn step(&mut self, now: Instant, summary: Summaries<'_>) {
        // The warm revision comes first, so that no traffic goes back to one that has failed at the same moment.
        for id in self.warm().into_iter().chain(self.all(|entry| entry.role.outcome().is_none())) {
            let (Some(entry), failures) = (self.entries.get_mut(&id), summary(id).failures) else { continue };
            // A failure that could not be answered when it came must not take the traffic away later.
            if failures > std::mem::replace(&mut entry.failures, failures) {
                self.answer_failure(id, now, summary);
            }
        }
        if let Some(id) = self.find(|entry| entry.role == Role::Migrating).filter(|&id| summary(id).has_migrated) {
            let goal = self.entries[&id].goal.clone();
            let strategy = self.entries[&id].strategy;
            self.start(id, goal, strategy, summary);
        }
        // These two mend an outage, so they do not wait to be stored.
        for id in self.all(|entry| entry.role == Role::Candidate) {
            let is_urgent = self.routed_table().is_none() || self.entries[&id].goal == Goal::Revert;
            if is_urgent && summary(id).all_ready && self.promote(id, now, summary).is_err() {
                self.stop(id, Outcome::Superseded);
            }
        }
        if self.starting_for(|goal| *goal == Goal::Revert).is_none() {
            for entry in self.entries.values_mut() {
                entry.is_being_reverted = false;
            }
        }
        if let Some(warm) = self.warm().filter(|_| self.deadline().is_some_and(|until| until <= now)) {
            self.stop(warm, Outcome::Replaced);
        }
        for (&id, entry) in &mut self.entries {
            if let Role::Stopping(outcome) = entry.role
                && !summary(id).is_alive
            {
                entry.role = Role::Gone(outcome);
            }
        }
        self.start_what_has_room(summary);
        self.forget_the_oldest(summary);
    }

    fn answer_failure(&mut self, id: Id, now: Instant, summary: Summaries<'_>) {
        let entry = &self.entries[&id];
        let oldest = self.shares.revisions().next();
        match entry.role {
            // A warm replica that restarts may load the new code from a shared folder, and is no safe way back any more.
            Role::Warm { .. } => self.stop(id, Outcome::Replaced),
            // With nothing else to serve, a failed candidate keeps trying.
            Role::Candidate if self.routed_table().is_none() && !matches!(entry.goal, Goal::RunLine | Goal::Revert) => {
            }
            Role::Migrating | Role::Candidate => self.stop(id, Outcome::Failed),
            // After a reboot, its database may be what is not up yet.
            Role::Routed | Role::Standby if !summary(id).has_been_ready => {}
            Role::Standby => self.stop(id, Outcome::Failed),
            // The oldest revision of a split is the proven one. It is restarted, and lends its share meanwhile.
            Role::Routed if self.shares.is_split() => {
                if let Some(oldest) = oldest.filter(|&oldest| oldest != id && summary(oldest).can_serve()) {
                    self.revert(id, oldest, Strategy::Overlap, now, summary);
                }
            }
            Role::Routed => {
                if let Some(warm) = self.warm().filter(|&warm| summary(warm).can_serve()) {
                    self.revert(id, warm, Strategy::Overlap, now, summary);
                }
            }
            Role::Pending | Role::Stopping(_) | Role::Gone(_) => {}
        }
    }

    /// Takes a routed revision's share away. It goes to the others of a split, or else back to `fallback`.
    pub fn revert(&mut self, id: Id, fallback: Id, strategy: Strategy, now: Instant, summary: Summaries<'_>) {
        let Some(role) = self.role(fallback) else { return };
        self.entries.entry(id).and_modify(|entry| (entry.is_being_reverted, entry.trial) = (true, None));
        // The failed revision is no measure for others any more, and no way back.
        for (_, entry) in self.entries.range_mut(id.next()..) {
            if let Some(trial) = entry.trial.as_mut().filter(|trial| trial.baseline == id) {
                self.trials += 1;
                trial.serial = self.trials;
                trial.baseline = fallback;
            }
            entry.predecessor =
                entry.predecessor.map(|predecessor| if predecessor == id { fallback } else { predecessor });
        }
        let is_at_hand = matches!(role, Role::Warm { .. }) && summary(fallback).any_ready;
        match self.shares.without(|other| other == id).or(is_at_hand.then(|| TrafficTable::all_to(fallback))) {
            Some(table) => self.move_traffic(table, Cause::Failure, now, summary),
            // The fallback's files may have changed or gone, so it has to prove itself before the failed one is stopped.
            None => self.start(fallback, Goal::Revert, strategy, summary),
        }
    }

    /// The guard has found nothing wrong.
    pub fn pass(&mut self, id: Id) {
        let Some(entry) = self.entries.get_mut(&id) else { return };
        match &mut entry.trial {
            Some(trial) if !trial.steps.is_empty() => trial.has_passed = true,
            trial => *trial = None,
        }
    }

    fn start_what_has_room(&mut self, summary: Summaries<'_>) {
        let alive = self.entries().filter(|(id, entry)| entry.role != Role::Migrating && summary(*id).is_alive).count();
        // Until a revision has served, it is not known whether two could share the machine's ports.
        if alive >= if self.routed_table().is_some() { MAX_ALIVE } else { 1 } || self.is_shut_down {
            return;
        }
        for id in self.all(|entry| entry.role == Role::Pending) {
            self.begin(id, Role::Candidate, summary);
        }
        // The table's revisions made room for a revision that is not coming, or were stopped with an earlier anteroom.
        if self.find(|entry| matches!(entry.role, Role::Candidate | Role::Routed)).is_none() {
            let routed = self.shares.revisions().map(|id| (id, Role::Routed));
            for (id, role) in routed.chain(self.standby.map(|id| (id, Role::Standby))).collect::<Vec<_>>() {
                self.begin(id, role, summary);
            }
        }
    }

    /// However many deploys fail, the way back stays.
    fn forget_the_oldest(&mut self, summary: Summaries<'_>) {
        let gone = self.all(|entry| matches!(entry.role, Role::Gone(_)));
        let ways_back = self.shares.revisions().flat_map(|id| {
            let entry = &self.entries[&id];
            self.baselines(id).take(3).map(Some).chain([entry.predecessor])
        });
        let kept: Vec<Id> = ways_back.chain([self.latest, self.standby]).flatten().collect();
        let excess = gone.len().saturating_sub(HISTORY);
        for id in gone.into_iter().filter(|id| !kept.contains(id) && !summary(*id).is_alive).take(excess) {
            self.entries.remove(&id);
        }
    }
}
