//! Which revisions should run, and what share of the traffic each should get. No I/O.
//!
//! `change` has what is asked for, which may have to be stored before it is applied. `step` has what follows from
//! failures and from time, which waits for nothing.

mod change;
mod step;

use std::{cmp::Reverse, collections::BTreeMap, time::Duration};

pub use change::{Change, Rejected};
use tokio::time::Instant;

use super::{Percent, Share, TrafficTable};
use crate::upstream::RevisionId as Id;

/// Ended revisions that `/status` still lists.
const HISTORY: usize = 10;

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
    /// The revision's `--before` command has yet to end.
    Migrating,
    /// Waits for others to stop before it starts.
    Pending,
    Candidate,
    /// The revision is ready, and is reached only by its private port.
    Standby,
    /// The revision is in the traffic table.
    Routed,
    Warm {
        until: Option<Instant>,
    },
    Stopping(Outcome),
    Gone(Outcome),
}

impl Role {
    pub fn is_starting(self) -> bool {
        matches!(self, Self::Migrating | Self::Pending | Self::Candidate)
    }

    pub fn outcome(self) -> Option<Outcome> {
        match self {
            Self::Stopping(outcome) | Self::Gone(outcome) => Some(outcome),
            _ => None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The revision had traffic, and a newer one has it now.
    Replaced,
    /// The revision has to make room before the next can start, or anteroom is exiting.
    Displaced,
    Superseded,
    Cancelled,
    /// The revision stood by, and was retired by a command.
    Withdrawn,
    Failed,
    RolledBack,
}

/// What a revision is started for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Goal {
    /// All the traffic, after these shares for one guard each.
    Deploy(Vec<Percent>),
    Standby,
    /// The deploy of a changed `run` line. The stored revisions start only if it fails.
    RunLine,
    Rollback,
    Shares(Vec<Share>),
    /// To take the place of a revision that has failed.
    Revert,
}

impl Goal {
    /// Whether it begins with a part of the traffic, or with none.
    pub fn begins_beside_others(&self) -> bool {
        *self == Self::Standby || self.is_canary()
    }

    pub fn is_canary(&self) -> bool {
        matches!(self, Self::Deploy(steps) if !steps.is_empty())
    }

    fn is_new_release(&self) -> bool {
        matches!(self, Self::Deploy(_) | Self::Standby | Self::RunLine)
    }
}

/// A revision's replicas, summed up.
#[derive(Clone, Copy, Debug, Default)]
pub struct ReplicaSummary {
    pub all_ready: bool,
    pub any_ready: bool,
    /// Since it was last started.
    pub has_been_ready: bool,
    /// The revision has no replica, and the next request would start one.
    pub is_at_zero: bool,
    /// No replica is ready, and not just because they are starting.
    pub is_down: bool,
    /// Ever, so that one between two looks is not missed. A failed `--before` command is one.
    pub failures: u64,
    pub has_migrated: bool,
    /// Whether any process is left, also of an earlier time that it ran.
    pub is_alive: bool,
}

impl ReplicaSummary {
    pub fn can_serve(self) -> bool {
        self.any_ready || self.is_at_zero
    }
}

/// A revision's time under the guard. One that is cut short by a newer revision begins again if the traffic comes back.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Trial {
    /// Differs from that of every earlier trial.
    pub serial: u64,
    /// The revision that it is compared with, and that gets the traffic back.
    pub baseline: Id,
    /// A canary's further shares.
    pub steps: Vec<Percent>,
    pub has_passed: bool,
}

#[derive(Clone, Debug)]
pub struct Entry {
    pub role: Role,
    pub goal: Goal,
    /// The revision from which it took its traffic, and where a rollback goes from it.
    pub predecessor: Option<Id>,
    pub has_served: bool,
    pub trial: Option<Trial>,
    /// The revision has failed, and serves only until the revision that takes its place is ready.
    pub is_being_reverted: bool,
    /// How it had ended before it was started again.
    earlier_outcome: Option<Outcome>,
    /// For its start, once its migration has ended.
    strategy: Strategy,
    /// The revision's failures when it last changed role.
    failures: u64,
}

impl Entry {
    pub fn new(role: Role) -> Self {
        let (predecessor, has_served, trial, is_being_reverted, earlier_outcome, strategy, failures) =
            Default::default();
        Self {
            role,
            goal: Goal::Rollback,
            predecessor,
            has_served,
            trial,
            is_being_reverted,
            earlier_outcome,
            strategy,
            failures,
        }
    }

    /// The revision's outcome, where a new start that has not come to anything counts for nothing.
    pub fn lasting_outcome(&self) -> Option<Outcome> {
        match self.role.outcome() {
            None if self.role.is_starting() => self.earlier_outcome,
            Some(unfinished @ (Outcome::Cancelled | Outcome::Superseded)) => self.earlier_outcome.or(Some(unfinished)),
            outcome => outcome,
        }
    }
}

/// Why the traffic moves.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Cause {
    /// Whoever gains from an older revision is guarded.
    Release,
    Rollback,
    Failure,
}

/// Tells how each revision's replicas are doing.
pub type Summaries<'a> = &'a dyn Fn(Id) -> ReplicaSummary;

#[derive(Clone)]
pub struct Rollout {
    entries: BTreeMap<Id, Entry>,
    keep_warm: Duration,
    has_guard: bool,
    /// The table stays while its revisions are stopped to make room, so that they can come back.
    shares: TrafficTable,
    /// The same goes for this.
    standby: Option<Id>,
    /// What the last deploy or rollback asked for.
    latest: Option<Id>,
    next_id: Id,
    trials: u64,
    is_shut_down: bool,
}

impl Rollout {
    pub fn new(keep_warm: Duration, has_guard: bool) -> Self {
        let (entries, shares, standby, latest, trials, is_shut_down) = Default::default();
        Self { entries, keep_warm, has_guard, shares, standby, latest, next_id: Id::FIRST, trials, is_shut_down }
    }

    /// Takes over from an earlier anteroom. The next step starts the table's revisions, unless a deploy comes first.
    pub fn resume(&mut self, mut entries: BTreeMap<Id, Entry>, table: TrafficTable, standby: Option<Id>) {
        for entry in entries.values_mut() {
            entry.trial.take_if(|_| !self.has_guard);
        }
        self.next_id = entries.keys().next_back().map_or(Id::FIRST, |newest| newest.next());
        self.entries = entries;
        self.shares = table;
        self.standby = standby;
    }

    pub fn entries(&self) -> impl DoubleEndedIterator<Item = (Id, &Entry)> {
        self.entries.iter().map(|(id, entry)| (*id, entry))
    }

    pub fn entry(&self, id: Id) -> Option<&Entry> {
        self.entries.get(&id)
    }

    pub fn role(&self, id: Id) -> Option<Role> {
        self.entry(id).map(|entry| entry.role)
    }

    fn find(&self, is: impl Fn(&Entry) -> bool) -> Option<Id> {
        self.entries().find(|(_, entry)| is(entry)).map(|(id, _)| id)
    }

    fn all(&self, is: impl Fn(&Entry) -> bool) -> Vec<Id> {
        self.entries().filter(|(_, entry)| is(entry)).map(|(id, _)| id).collect()
    }

    fn warm(&self) -> Option<Id> {
        self.find(|entry| matches!(entry.role, Role::Warm { .. }))
    }

    fn starting_for(&self, is: impl Fn(&Goal) -> bool) -> Option<Id> {
        self.find(|entry| entry.role.is_starting() && is(&entry.goal))
    }

    /// `None` while no revision is routed.
    pub fn routed_table(&self) -> Option<&TrafficTable> {
        self.find(|entry| entry.role == Role::Routed).map(|_| &self.shares)
    }

    /// What a restart should bring back.
    pub fn intended_table(&self) -> TrafficTable {
        self.starting_for(|goal| *goal == Goal::Revert).map_or_else(|| self.shares.clone(), |id| self.reverted_to(id))
    }

    /// The table with this revision in place of the one that has failed.
    fn reverted_to(&self, id: Id) -> TrafficTable {
        let failed = self.find(|entry| entry.is_being_reverted).unwrap_or(id);
        let swap = [(failed, Percent::NONE), (id, self.shares.percent(failed))];
        let swapped = self.shares.with(&swap.map(|(revision, percent)| Share { revision, percent }));
        swapped.unwrap_or_else(|_| TrafficTable::all_to(id))
    }

    pub fn standby(&self) -> Option<Id> {
        self.standby
    }

    pub fn next_id(&self) -> Id {
        self.next_id
    }

    /// The revision with most of the traffic, or the one that requests are waiting for.
    pub fn current(&self) -> Option<Id> {
        let awaited = || self.find(|entry| matches!(entry.role, Role::Pending | Role::Candidate));
        self.routed_table().and_then(TrafficTable::main).or_else(awaited).or(self.shares.main())
    }

    /// The revision that a deploy inherits from.
    pub fn base(&self) -> Option<Id> {
        self.intended_table().main().or_else(|| self.current())
    }

    pub fn latest(&self) -> Option<Id> {
        self.latest
    }

    /// Whether the deploy of a changed `run` line has yet to end.
    pub fn is_trying_run_line(&self) -> bool {
        self.starting_for(|goal| *goal == Goal::RunLine).is_some()
    }

    /// A deploy that has no traffic yet, while other revisions serve.
    pub fn pending_release(&self) -> Option<Id> {
        self.routed_table().and(self.starting_for(Goal::is_new_release))
    }

    /// Where a rollback goes that names no revision. It undoes a split, or a stop that made room, before all else.
    pub fn previous(&self) -> Option<Id> {
        let table = self.intended_table();
        let oldest = table.revisions().next()?;
        let is_settled = self.routed_table() == Some(&table) && !table.is_split();
        if is_settled { self.entry(oldest)?.predecessor } else { Some(oldest) }
    }

    /// This revision, and those before it for as long as the guard has not vouched for them.
    pub fn baselines(&self, first: Id) -> impl Iterator<Item = Id> {
        std::iter::successors(Some(first), |&id| {
            Some(self.entry(id)?.trial.as_ref()?.baseline).filter(|&older| older < id)
        })
    }

    /// Only failures beyond those so far count against it in its new role.
    fn begin(&mut self, id: Id, role: Role, summary: Summaries<'_>) {
        let entry = self.entries.entry(id).or_insert_with(|| Entry::new(role));
        entry.role = role;
        entry.failures = summary(id).failures;
    }

    fn stop(&mut self, id: Id, outcome: Outcome) {
        let Some(entry) = self.entries.get_mut(&id) else { return };
        entry.role = Role::Stopping(if entry.is_being_reverted { Outcome::Failed } else { outcome });
        self.standby.take_if(|standby| *standby == id && outcome != Outcome::Displaced);
    }

    fn stop_all(&mut self, outcome: Outcome, which: impl Fn(&Entry) -> bool) {
        for id in self.all(which) {
            self.stop(id, outcome);
        }
    }

    fn displace_all(&mut self) {
        self.stop_all(Outcome::Superseded, |entry| matches!(entry.role, Role::Pending | Role::Candidate));
        self.stop_all(Outcome::Replaced, |entry| matches!(entry.role, Role::Warm { .. }));
        self.stop_all(Outcome::Displaced, |entry| matches!(entry.role, Role::Routed | Role::Standby));
    }

    pub fn shut_down(&mut self) {
        self.stop_all(Outcome::Superseded, |entry| entry.role == Role::Migrating);
        self.displace_all();
        self.is_shut_down = true;
    }

    /// Has a revision started. One that still runs goes on as it is.
    fn start(&mut self, id: Id, goal: Goal, strategy: Strategy, summary: Summaries<'_>) {
        let is_running = matches!(self.role(id), Some(Role::Candidate | Role::Standby | Role::Warm { .. }));
        // The newest command wins. A revert is nobody's command, so it runs beside one for as long as there is room.
        let is_beside = self.routed_table().is_some();
        let is_revert = goal == Goal::Revert;
        let earlier_outcome = self.entry(id).and_then(Entry::lasting_outcome);
        if !is_beside {
            // The revert ends here, and the revision that has failed must not be the one to come back.
            self.shares = self.intended_table();
        }
        self.stop_all(Outcome::Superseded, |entry| {
            entry.role.is_starting() && !is_revert && !(is_beside && entry.goal == Goal::Revert)
        });
        if strategy == Strategy::Restart {
            self.displace_all();
        }
        self.begin(id, if is_running { Role::Candidate } else { Role::Pending }, summary);
        self.entries.entry(id).and_modify(|entry| (entry.goal, entry.earlier_outcome) = (goal, earlier_outcome));
    }

    /// The one way in which shares change.
    fn move_traffic(&mut self, table: TrafficTable, cause: Cause, now: Instant, summary: Summaries<'_>) {
        let before = std::mem::replace(&mut self.shares, table.clone());
        let loss = |id: Id| before.percent(id).get().saturating_sub(table.percent(id).get());
        let mut losers: Vec<Id> = before.revisions().filter(|&id| loss(id) > 0).collect();
        losers.sort_by_key(|&id| Reverse(loss(id)));
        if cause != Cause::Failure {
            // Whoever moves the traffic takes over from a canary.
            for entry in self.entries.values_mut() {
                entry.trial =
                    entry.trial.take().filter(|it| !it.has_passed).map(|it| Trial { steps: Vec::new(), ..it });
            }
        }
        for id in table.revisions() {
            let older = losers.iter().find(|&&loser| loser < id).filter(|_| table.percent(id) > before.percent(id));
            let from = older.and_then(|&loser| match self.entry(loser)? {
                Entry { is_being_reverted: true, predecessor, .. } => *predecessor,
                _ => Some(loser),
            });
            self.route(id, from.filter(|&from| from < id), cause, summary);
            if cause == Cause::Rollback && table.percent(id) > before.percent(id) {
                self.entries.entry(id).and_modify(|entry| entry.trial = None);
            }
        }
        let mut dropped = losers.into_iter().filter(|&id| !table.contains(id)).peekable();
        if dropped.peek().is_some() && cause != Cause::Failure {
            self.stop_all(Outcome::Replaced, |entry| matches!(entry.role, Role::Warm { .. }));
        }
        for id in dropped {
            self.unroute(id, now, summary);
        }
        if self.find(|entry| entry.is_being_reverted).is_none() {
            self.stop_all(Outcome::Superseded, |entry| entry.role.is_starting() && entry.goal == Goal::Revert);
        }
    }

    /// `from` is the older revision whose traffic it has just gained, if any.
    fn route(&mut self, id: Id, from: Option<Id>, cause: Cause, summary: Summaries<'_>) {
        if self.role(id) != Some(Role::Routed) {
            self.begin(id, Role::Routed, summary);
        }
        self.standby.take_if(|standby| *standby == id);
        let Some(entry) = self.entries.get_mut(&id) else { return };
        entry.has_served = true;
        entry.predecessor = from.or(entry.predecessor);
        if let Some(baseline) = from.filter(|_| cause == Cause::Release && self.has_guard) {
            self.trials += 1;
            entry.trial = Some(Trial { serial: self.trials, baseline, steps: Vec::new(), has_passed: false });
        }
    }

    fn unroute(&mut self, id: Id, now: Instant, summary: Summaries<'_>) {
        let is_replaced = self.shares.revisions().any(|other| other > id);
        let has_warm = self.warm().is_some();
        match self.entry(id) {
            Some(Entry { role: Role::Routed, is_being_reverted: false, .. }) if is_replaced && !has_warm => {
                self.begin(id, Role::Warm { until: now.checked_add(self.keep_warm) }, summary);
            }
            _ => self.stop(id, if is_replaced { Outcome::Replaced } else { Outcome::RolledBack }),
        }
        self.entries.entry(id).and_modify(|entry| entry.is_being_reverted = false);
    }
}

#[cfg(test)]
mod tests;
