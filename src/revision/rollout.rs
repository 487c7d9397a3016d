//! Which revision should run and which should get the traffic. No I/O.

use std::{collections::BTreeMap, fmt, time::Duration};

use tokio::time::Instant;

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

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Id(u64);

impl Id {
    pub const FIRST: Self = Self(1);
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:05}", self.0)
    }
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
    Stopping(Fate),
    Gone(Fate),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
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
pub struct Vitals {
    pub all_ready: bool,
    pub any_ready: bool,
    /// Ever, so that one between two looks is not missed.
    pub failures: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum NoRollback {
    #[error("there is no earlier revision to go back to")]
    NoEarlier,
    #[error("revision {0} has been stopped; it stays warm only for --keep-warm after it is replaced")]
    Stopped(Id),
    #[error("revision {0} was stopped to make room, because the app cannot run twice (restart strategy)")]
    Displaced(Id),
    #[error("revision {0} is warm, but not ready")]
    NotReady(Id),
}

struct Entry {
    role: Role,
    /// Its failures when it last changed role.
    failures: u64,
}

pub struct Rollout {
    entries: BTreeMap<Id, Entry>,
    keep_warm: Duration,
    /// The last revision that lost the traffic to a newer one.
    previous: Option<(Id, Fate)>,
    last_id: u64,
}

impl Rollout {
    pub fn new(keep_warm: Duration) -> Self {
        Self { entries: BTreeMap::new(), keep_warm, previous: None, last_id: 0 }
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

    fn set(&mut self, id: Id, role: Role) {
        self.entries.entry(id).and_modify(|entry| entry.role = role);
    }

    fn stop(&mut self, fate: Fate, which: impl Fn(Role) -> bool) {
        for entry in self.entries.values_mut().filter(|entry| which(entry.role)) {
            entry.role = if entry.role == Role::Pending { Role::Gone(fate) } else { Role::Stopping(fate) };
        }
    }

    fn supersede(&mut self) {
        self.stop(Fate::Superseded, |role| matches!(role, Role::Pending | Role::Candidate));
    }

    /// The newest deploy wins over any that has not been routed yet.
    pub fn deploy(&mut self, strategy: Strategy) -> Id {
        self.supersede();
        if strategy == Strategy::Restart {
            self.previous = self.routed().map(|id| (id, Fate::Displaced)).or(self.previous);
            self.stop(Fate::Displaced, |role| matches!(role, Role::Routed | Role::Warm { .. }));
        }
        self.last_id += 1;
        let id = Id(self.last_id);
        self.entries.insert(id, Entry { role: Role::Pending, failures: 0 });
        id
    }

    pub fn rollback(&mut self, vitals: impl Fn(Id) -> Vitals) -> Result<Id, NoRollback> {
        let warm = self.warm().ok_or(match self.previous {
            None => NoRollback::NoEarlier,
            Some((id, Fate::Displaced)) => NoRollback::Displaced(id),
            Some((id, _)) => NoRollback::Stopped(id),
        })?;
        if !vitals(warm).any_ready {
            return Err(NoRollback::NotReady(warm));
        }
        self.supersede();
        self.hand_back(warm, Fate::RolledBack);
        Ok(warm)
    }

    fn hand_back(&mut self, warm: Id, fate: Fate) {
        self.stop(fate, |role| role == Role::Routed);
        self.set(warm, Role::Routed);
        self.previous = None;
    }

    /// Its processes are gone.
    pub fn stopped(&mut self, id: Id) {
        if let Some(Role::Stopping(fate)) = self.role(id) {
            self.set(id, Role::Gone(fate));
        }
    }

    pub fn shut_down(&mut self) {
        self.supersede();
        self.stop(Fate::Displaced, |role| matches!(role, Role::Routed | Role::Warm { .. }));
    }

    /// When `step` has something to do even if nothing happens.
    pub fn deadline(&self) -> Option<Instant> {
        self.roles().find_map(|(_, role)| if let Role::Warm { until } = role { until } else { None })
    }

    pub fn step(&mut self, now: Instant, vitals: impl Fn(Id) -> Vitals) {
        let has_failed =
            |rollout: &Self, id: Id| rollout.entries.get(&id).is_some_and(|entry| vitals(id).failures > entry.failures);

        // A warm replica that restarts loads the new code, and is no way back any more.
        if let Some(warm) = self.warm().filter(|&warm| has_failed(self, warm)) {
            self.set(warm, Role::Stopping(Fate::Replaced));
        }
        if let (Some(routed), Some(warm)) = (self.routed(), self.warm())
            && has_failed(self, routed)
            && vitals(warm).any_ready
        {
            self.hand_back(warm, Fate::Failed);
        }
        // A failure that could not be answered when it came must not take the traffic away later.
        if let Some(routed) = self.routed() {
            self.entries.insert(routed, Entry { role: Role::Routed, failures: vitals(routed).failures });
        }
        if let Some(candidate) = self.find(|role| role == Role::Candidate) {
            // With nothing else to serve, a failed candidate keeps trying.
            if has_failed(self, candidate) && self.routed().is_some() {
                self.set(candidate, Role::Stopping(Fate::Failed));
            } else if vitals(candidate).all_ready {
                self.promote(candidate, now, &vitals);
            }
        }
        if self.deadline().is_some_and(|until| until <= now) {
            self.stop(Fate::Replaced, |role| matches!(role, Role::Warm { .. }));
        }
        if let Some(pending) = self.find(|role| role == Role::Pending) {
            let alive = self.roles().filter(|(_, role)| !matches!(role, Role::Pending | Role::Gone(_))).count();
            // Until a revision has served, it is not known whether two could share the machine's ports.
            if alive < if self.routed().is_some() { MAX_ALIVE } else { 1 } {
                self.set(pending, Role::Candidate);
            }
        }
        let gone: Vec<Id> = self.roles().filter(|(_, role)| matches!(role, Role::Gone(_))).map(|(id, _)| id).collect();
        for id in &gone[..gone.len().saturating_sub(HISTORY)] {
            self.entries.remove(id);
        }
    }

    fn promote(&mut self, candidate: Id, now: Instant, vitals: &impl Fn(Id) -> Vitals) {
        self.stop(Fate::Replaced, |role| matches!(role, Role::Warm { .. }));
        if let Some(old) = self.routed() {
            let role = Role::Warm { until: now.checked_add(self.keep_warm) };
            self.entries.insert(old, Entry { role, failures: vitals(old).failures });
            self.previous = Some((old, Fate::Replaced));
        }
        self.entries.insert(candidate, Entry { role: Role::Routed, failures: vitals(candidate).failures });
    }
}

#[cfg(test)]
mod tests;
