//! Which revision should run and which should get the traffic. No I/O.

use std::{collections::BTreeMap, time::Duration};

use tokio::time::Instant;

use crate::upstream::RevisionId as Id;

/// Ended revisions that `/status` still lists.
const HISTORY: usize = 10;
/// A storm of deploys waits for old revisions to stop rather than pile them up.
const MAX_ALIVE: usize = 32;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Strategy {
    /// Overlap, unless the app has a fixed port
    #[default]
    Auto,
    /// Start the new revision beside the old one
    Overlap,
    /// Stop the old revision first, while requests wait
    Restart,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Waits for others to stop before it starts.
    Pending,
    Candidate,
    Routed,
    Warm {
        until: Option<Instant>,
    },
    Stopping(Outcome),
    Gone(Outcome),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// It had the traffic, and another has it now.
    Replaced,
    /// It had the traffic, and has to make room before the next can start.
    Displaced,
    Superseded,
    Failed,
    RolledBack,
}

/// A revision's replicas, summed up.
#[derive(Clone, Copy, Debug, Default)]
pub struct ReplicaSummary {
    pub all_ready: bool,
    pub any_ready: bool,
    /// It has no replica, and the next request would start one.
    pub is_at_zero: bool,
    /// Ever, so that one between two looks is not missed.
    pub failures: u64,
    /// Whether any process is left, also of an earlier time that it ran.
    pub is_alive: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum NoRollback {
    #[error("there is no earlier revision to go back to")]
    NoEarlier,
    #[error("there is no revision {0}; anteroom remembers the last {HISTORY} that have ended")]
    Unknown(Id),
}

/// How a rollback gets its revision the traffic.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Return {
    AtOnce,
    /// It is started again, and is a candidate like any other.
    ByRestart,
}

struct Entry {
    role: Role,
    /// Its failures when it last changed role.
    failures: u64,
    /// The revision from which it first took the traffic, and where a rollback goes from it.
    predecessor: Option<Id>,
}

pub struct Rollout {
    entries: BTreeMap<Id, Entry>,
    keep_warm: Duration,
    /// The routed revision, or the one that was stopped to make room.
    last_routed: Option<Id>,
    /// What the last deploy or rollback asked for.
    latest: Option<Id>,
    next_id: Id,
}

impl Rollout {
    pub fn new(keep_warm: Duration) -> Self {
        Self { entries: BTreeMap::new(), keep_warm, last_routed: None, latest: None, next_id: Id::FIRST }
    }

    pub fn roles(&self) -> impl Iterator<Item = (Id, Role)> + '_ {
        self.entries.iter().map(|(id, entry)| (*id, entry.role))
    }

    pub fn role(&self, id: Id) -> Option<Role> {
        self.entries.get(&id).map(|entry| entry.role)
    }

    fn find(&self, is: impl Fn(Role) -> bool) -> Option<Id> {
        self.roles().find(|(_, role)| is(*role)).map(|(id, _)| id)
    }

    pub fn routed(&self) -> Option<Id> {
        self.find(|role| role == Role::Routed)
    }

    fn warm(&self) -> Option<Id> {
        self.find(|role| matches!(role, Role::Warm { .. }))
    }

    /// The routed revision, or the one that requests are waiting for.
    pub fn current(&self) -> Option<Id> {
        self.routed().or(self.find(|role| matches!(role, Role::Pending | Role::Candidate)))
    }

    /// The revision that a deploy inherits from.
    pub fn base(&self) -> Option<Id> {
        self.last_routed.or(self.latest)
    }

    pub fn latest(&self) -> Option<Id> {
        self.latest
    }

    /// Where a rollback goes that names no revision.
    pub fn previous(&self) -> Option<Id> {
        self.routed().map_or(self.last_routed, |routed| self.entries.get(&routed)?.predecessor)
    }

    fn set(&mut self, id: Id, role: Role) {
        self.entries.entry(id).and_modify(|entry| entry.role = role);
    }

    /// Only failures beyond these count against it in its new role.
    fn begin(&mut self, id: Id, role: Role, failures: u64) {
        let entry = self.entries.entry(id).or_insert(Entry { role, failures, predecessor: None });
        (entry.role, entry.failures) = (role, failures);
        if role == Role::Routed {
            self.last_routed = Some(id);
        }
    }

    fn stop(&mut self, outcome: Outcome, which: impl Fn(Role) -> bool) {
        for entry in self.entries.values_mut().filter(|entry| which(entry.role)) {
            entry.role = if entry.role == Role::Pending { Role::Gone(outcome) } else { Role::Stopping(outcome) };
        }
    }

    fn supersede(&mut self) {
        self.stop(Outcome::Superseded, |role| matches!(role, Role::Pending | Role::Candidate));
    }

    /// The newest deploy wins over any that has not been routed yet.
    pub fn deploy(&mut self, strategy: Strategy) -> Id {
        let id = self.next_id;
        self.next_id = id.next();
        self.propose(id, strategy);
        id
    }

    fn propose(&mut self, id: Id, strategy: Strategy) {
        self.supersede();
        if strategy == Strategy::Restart {
            self.stop(Outcome::Displaced, |role| matches!(role, Role::Routed | Role::Warm { .. }));
        }
        self.begin(id, Role::Pending, 0);
        self.latest = Some(id);
    }

    pub fn rollback(&mut self, id: Id, strategy: Strategy, summary: ReplicaSummary) -> Result<Return, NoRollback> {
        match self.role(id).ok_or(NoRollback::Unknown(id))? {
            Role::Routed => {}
            Role::Warm { .. } if summary.any_ready => self.hand_back(id, Outcome::RolledBack),
            _ => {
                self.propose(id, strategy);
                return Ok(Return::ByRestart);
            }
        }
        self.supersede();
        self.latest = Some(id);
        Ok(Return::AtOnce)
    }

    fn hand_back(&mut self, warm: Id, outcome: Outcome) {
        self.stop(outcome, |role| role == Role::Routed);
        self.set(warm, Role::Routed);
        self.last_routed = Some(warm);
    }

    pub fn shut_down(&mut self) {
        self.supersede();
        self.stop(Outcome::Displaced, |role| matches!(role, Role::Routed | Role::Warm { .. }));
    }

    /// When `step` has something to do even if nothing happens.
    pub fn deadline(&self) -> Option<Instant> {
        self.roles().find_map(|(_, role)| if let Role::Warm { until } = role { until } else { None })
    }

    pub fn step(&mut self, now: Instant, summary: impl Fn(Id) -> ReplicaSummary) {
        let has_failed = |rollout: &Self, id: Id| {
            rollout.entries.get(&id).is_some_and(|entry| summary(id).failures > entry.failures)
        };

        for (&id, entry) in &mut self.entries {
            if let Role::Stopping(outcome) = entry.role
                && !summary(id).is_alive
            {
                entry.role = Role::Gone(outcome);
            }
        }
        // A warm replica that restarts may load the new code from a shared folder, and is no safe way back any more.
        if let Some(warm) = self.warm().filter(|&warm| has_failed(self, warm)) {
            self.set(warm, Role::Stopping(Outcome::Replaced));
        }
        if let (Some(routed), Some(warm)) = (self.routed(), self.warm())
            && has_failed(self, routed)
        {
            if summary(warm).any_ready {
                self.hand_back(warm, Outcome::Failed);
            } else if summary(warm).is_at_zero && self.latest == Some(routed) {
                // Its files may have changed or gone, so it has to prove itself before the routed one is stopped.
                self.set(warm, Role::Candidate);
            }
        }
        // A failure that could not be answered when it came must not take the traffic away later.
        if let Some(routed) = self.routed() {
            self.begin(routed, Role::Routed, summary(routed).failures);
        }
        if let Some(candidate) = self.find(|role| role == Role::Candidate) {
            // With nothing else to serve, a failed candidate keeps trying.
            if has_failed(self, candidate) && self.routed().is_some() {
                self.set(candidate, Role::Stopping(Outcome::Failed));
            } else if summary(candidate).all_ready {
                self.promote(candidate, now, &summary);
            }
        }
        if self.deadline().is_some_and(|until| until <= now) {
            self.stop(Outcome::Replaced, |role| matches!(role, Role::Warm { .. }));
        }
        if let Some(pending) = self.find(|role| role == Role::Pending) {
            let alive = self.entries.keys().filter(|&&id| summary(id).is_alive).count();
            // Until a revision has served, it is not known whether two could share the machine's ports.
            if alive < if self.routed().is_some() { MAX_ALIVE } else { 1 } {
                self.set(pending, Role::Candidate);
            }
        }
        self.forget_the_oldest(&summary);
    }

    fn promote(&mut self, candidate: Id, now: Instant, summary: &impl Fn(Id) -> ReplicaSummary) {
        self.stop(Outcome::Replaced, |role| matches!(role, Role::Warm { .. }));
        match self.routed() {
            // Nobody asked for the candidate, so it was woken because the routed one failed.
            Some(old) if self.latest == Some(old) => self.set(old, Role::Stopping(Outcome::Failed)),
            Some(old) if old > candidate => self.set(old, Role::Stopping(Outcome::RolledBack)),
            Some(old) => self.begin(old, Role::Warm { until: now.checked_add(self.keep_warm) }, summary(old).failures),
            None => {}
        }
        let older = self.last_routed.filter(|&last| last < candidate);
        self.entries.entry(candidate).and_modify(|entry| entry.predecessor = older.or(entry.predecessor));
        self.begin(candidate, Role::Routed, summary(candidate).failures);
    }

    /// However many deploys fail, the way back stays.
    fn forget_the_oldest(&mut self, summary: &impl Fn(Id) -> ReplicaSummary) {
        let gone: Vec<Id> = self.roles().filter(|(_, role)| matches!(role, Role::Gone(_))).map(|(id, _)| id).collect();
        let (kept, excess) = ([self.previous(), self.latest], gone.len().saturating_sub(HISTORY));
        for id in gone.into_iter().filter(|&id| !kept.contains(&Some(id)) && !summary(id).is_alive).take(excess) {
            self.entries.remove(&id);
        }
    }
}

#[cfg(test)]
mod tests;
