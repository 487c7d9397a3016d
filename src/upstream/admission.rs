//! Who goes to which replica of one revision, who waits and who is refused: the hold and the breaker as one queue.
//! No I/O.

use std::{collections::BTreeMap, num::NonZeroUsize, time::Duration};

use tokio::time::Instant;

use super::{ReplicaNumber, RevisionId};
use crate::health::Reason;

/// A replica, as far as routing needs to know it.
pub trait Endpoint: Clone + PartialEq {
    fn revision(&self) -> RevisionId;
    fn number(&self) -> ReplicaNumber;
}

#[cfg(any(test, feature = "internals"))]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FakeReplica(pub RevisionId, pub ReplicaNumber);

#[cfg(any(test, feature = "internals"))]
impl Endpoint for FakeReplica {
    fn revision(&self) -> RevisionId {
        self.0
    }

    fn number(&self) -> ReplicaNumber {
        self.1
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// For each replica; `None` is unlimited.
    pub concurrency: Option<NonZeroUsize>,
    pub queue_depth: usize,
    pub hold_limit: usize,
    pub hold_timeout: Duration,
    pub hold_clock: HoldClock,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HoldClock {
    PerRequest,
    /// Once an outage is that old, requests are refused at once, so that a dead pod swallows no traffic.
    PerOutage,
}

#[derive(Clone, Debug)]
pub enum Route<R> {
    Serve(Vec<R>),
    Hold(Reason),
    /// There is no replica, and a request that waits has one started.
    AtZero,
    Refuse(Reason),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    QueueFull,
    HoldLimit(Reason),
    HoldTimeout(Reason),
    Failed(Reason),
    /// Only for a request that bypasses the limit.
    AtZero,
    ShuttingDown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Intake {
    Open,
    /// Nobody waits for readiness, as nobody will bring the app back.
    NoHolding,
    /// Nor is any new request taken.
    Closed,
}

/// How likely a running request is to end without being told to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Class {
    /// The request has no response yet, or one that will end.
    Ordinary,
    /// A tunnel, a subscription, a stream that has stopped delivering data, or a request that nobody waits for.
    Endless,
}

/// How a request stands to the concurrency limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Queueing {
    InTurn,
    /// The request neither waits for a slot nor takes one, and is no reason to have a replica. It waits for one that is
    /// coming.
    Bypass,
}

/// A request's place in line, which it keeps if it has to wait again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket {
    number: u64,
    arrived: Instant,
    pub queueing: Queueing,
    /// The request came by a private port, so it cannot move to another revision.
    pub is_private: bool,
}

impl Ticket {
    /// Numbers rise with each arrival.
    pub fn new(number: u64, arrived: Instant, queueing: Queueing, is_private: bool) -> Self {
        Self { number, arrived, queueing, is_private }
    }
}

#[derive(Debug, PartialEq, Eq)]
pub enum Decision<R, T> {
    Go(R),
    /// The request is in line. `T` is the other end of what will wake it.
    Wait(T),
    Refuse(Refusal),
}

struct Load<R, W> {
    replica: R,
    routed: bool,
    by_class: [usize; 2],
    /// Those of them that take no slot.
    bypassing: usize,
    /// Sticky requests, which wait for this replica even if another has room.
    waiters: BTreeMap<Ticket, W>,
}

impl<R, W> Load<R, W> {
    fn up_to(&self, class: Class) -> usize {
        self.by_class[..=class as usize].iter().sum()
    }

    fn total(&self) -> usize {
        self.up_to(Class::Endless)
    }

    fn slots_taken(&self) -> usize {
        self.total() - self.bypassing
    }
}

#[derive(Clone, Copy)]
struct Outage {
    since: Instant,
    reason: Reason,
    prospect: Prospect,
}

/// How an outage is expected to end.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Prospect {
    ByItself,
    OnDemand,
    Never,
}

/// `R` identifies a replica, and `W` is whatever wakes a waiter.
pub struct Admission<R, W> {
    limits: Limits,
    /// The routed replicas, and any others that still have requests.
    loads: Vec<Load<R, W>>,
    /// Set exactly while no replica is routed.
    outage: Option<Outage>,
    serving_since: Instant,
    intake: Intake,
    /// The waiters that any replica may take, by `Queueing`.
    waiters: [BTreeMap<Ticket, W>; 2],
    turn: usize,
}

impl<R: Endpoint, W> Admission<R, W> {
    /// The queue begins in an outage, which counts from `since`.
    pub fn new(limits: Limits, since: Instant) -> Self {
        let outage = Some(Outage { since, reason: Reason::Deploying, prospect: Prospect::ByItself });
        let (loads, waiters, turn) = Default::default();
        Self { limits, loads, outage, serving_since: since, intake: Intake::Open, waiters, turn }
    }

    /// Whether a new request is taken at all.
    pub fn check_intake(&self, now: Instant) -> Result<(), Refusal> {
        let closed = (self.intake == Intake::Closed).then_some(Refusal::ShuttingDown);
        self.refusal((now, Queueing::InTurn), now).or(closed).map_or(Ok(()), Err)
    }

    /// Nobody overtakes a waiter here, since `next` has given every free slot to whoever waited for it.
    pub fn arrive<T>(
        &mut self,
        ticket: Ticket,
        sticks_to: Option<ReplicaNumber>,
        channel: impl FnOnce() -> (W, T),
    ) -> Decision<R, T> {
        if let Some(refusal) = self.refusal((ticket.arrived, ticket.queueing), ticket.arrived) {
            return Decision::Refuse(refusal);
        }
        let free = match self.routed(sticks_to) {
            Some(index) => self.has_room(&self.loads[index], ticket.queueing).then_some(index),
            None => self.least_busy(ticket.queueing),
        };
        match (free, self.outage) {
            (Some(index), _) => Decision::Go(self.take_slot(index, ticket.queueing)),
            (None, Some(outage)) if self.waiting() >= self.limits.hold_limit => {
                Decision::Refuse(Refusal::HoldLimit(outage.reason))
            }
            (None, None) if self.waiting() >= self.limits.queue_depth => Decision::Refuse(Refusal::QueueFull),
            (None, _) => {
                let (waiter, other_end) = channel();
                self.enqueue(ticket, sticks_to, waiter);
                Decision::Wait(other_end)
            }
        }
    }

    fn routed(&self, number: Option<ReplicaNumber>) -> Option<usize> {
        let number = number?;
        self.loads.iter().position(|load| load.routed && load.replica.number() == number)
    }

    /// No limit applies here, so that a request which has been taken once can come back.
    pub fn enqueue(&mut self, ticket: Ticket, sticks_to: Option<ReplicaNumber>, waiter: W) {
        let line = match self.routed(sticks_to) {
            Some(index) => &mut self.loads[index].waiters,
            None => &mut self.waiters[ticket.queueing as usize],
        };
        line.insert(ticket, waiter);
    }

    fn lines(&mut self) -> impl Iterator<Item = &mut BTreeMap<Ticket, W>> {
        self.waiters.iter_mut().chain(self.loads.iter_mut().map(|load| &mut load.waiters))
    }

    pub fn cancel(&mut self, ticket: Ticket) -> Option<W> {
        self.lines().find_map(|line| line.remove(&ticket))
    }

    /// Takes out the waiters that another revision could serve.
    pub fn take_shared_waiters(&mut self) -> Vec<(Ticket, W)> {
        self.lines().flat_map(|line| line.extract_if(.., |ticket, _| !ticket.is_private)).collect()
    }

    /// The oldest waiter whose wait is over. Call it until it has none after every other change.
    pub fn next(&mut self, now: impl FnOnce() -> Instant) -> Option<(Ticket, W, Result<R, Refusal>)> {
        let (ticket, result) = match self.outage {
            Some(_) => {
                let oldest = self.first_waiters().min()?;
                (oldest, Err(self.refusal((oldest.arrived, oldest.queueing), now())?))
            }
            None => {
                let for_any = self.first_waiters().filter_map(|first| Some((first, self.least_busy(first.queueing)?)));
                let for_one = self.loads.iter().enumerate().filter_map(|(index, load)| {
                    let first = *load.waiters.first_key_value()?.0;
                    self.has_room(load, first.queueing).then_some((first, index))
                });
                let (first, index) = for_any.chain(for_one).min()?;
                (first, Ok(self.take_slot(index, first.queueing)))
            }
        };
        self.cancel(ticket).map(|waiter| (ticket, waiter, result))
    }

    fn first_waiters(&self) -> impl Iterator<Item = Ticket> {
        self.waiters.iter().filter_map(|line| Some(*line.first_key_value()?.0))
    }

    /// When `next` will have a waiter to refuse, if nothing else happens.
    pub fn deadline(&self) -> Option<Instant> {
        let outage = self.outage?;
        self.hold_ends(self.first_waiters().min()?.arrived, outage)
    }

    fn hold_ends(&self, arrived: Instant, outage: Outage) -> Option<Instant> {
        let start = match self.limits.hold_clock {
            HoldClock::PerRequest => outage.since.max(arrived),
            HoldClock::PerOutage => outage.since,
        };
        start.checked_add(self.limits.hold_timeout)
    }

    fn refusal(&self, (arrived, queueing): (Instant, Queueing), now: Instant) -> Option<Refusal> {
        match self.outage? {
            Outage { prospect: Prospect::Never, reason, .. } => Some(Refusal::Failed(reason)),
            _ if self.intake != Intake::Open => Some(Refusal::ShuttingDown),
            Outage { prospect: Prospect::OnDemand, .. } if queueing == Queueing::Bypass => Some(Refusal::AtZero),
            outage => (self.hold_ends(arrived, outage)? <= now).then_some(Refusal::HoldTimeout(outage.reason)),
        }
    }

    fn has_room(&self, load: &Load<R, W>, queueing: Queueing) -> bool {
        let limit = self.limits.concurrency.filter(|_| queueing == Queueing::InTurn);
        load.routed && limit.is_none_or(|limit| load.slots_taken() < limit.get())
    }

    /// The least busy replica with room. Equally busy ones take turns.
    fn least_busy(&self, queueing: Queueing) -> Option<usize> {
        let (earlier, later) = self.loads.split_at(self.turn.min(self.loads.len()));
        let in_turn = (earlier.len()..).zip(later).chain((0..).zip(earlier));
        let with_room = in_turn.filter(|(_, load)| self.has_room(load, queueing));
        with_room.min_by_key(|(_, load)| load.slots_taken()).map(|(index, _)| index)
    }

    fn take_slot(&mut self, index: usize, queueing: Queueing) -> R {
        self.turn = index + 1;
        let load = &mut self.loads[index];
        load.by_class[Class::Ordinary as usize] += 1;
        load.bypassing += usize::from(queueing == Queueing::Bypass);
        load.replica.clone()
    }

    /// Takes a second slot beside one that is about to be released, whatever the limit.
    pub fn prolong(&mut self, replica: &R, class: Class, queueing: Queueing) {
        if let Some(load) = self.loads.iter_mut().find(|load| load.replica == *replica) {
            load.by_class[class as usize] += 1;
            load.bypassing += usize::from(queueing == Queueing::Bypass);
        }
    }

    pub fn reclassify(&mut self, replica: &R, from: Class, to: Class) {
        if let Some(load) = self.loads.iter_mut().find(|load| load.replica == *replica) {
            load.by_class[from as usize] -= 1;
            load.by_class[to as usize] += 1;
        }
    }

    pub fn release(&mut self, replica: &R, class: Class, queueing: Queueing) {
        let Some(index) = self.loads.iter().position(|load| load.replica == *replica) else { return };
        let load = &mut self.loads[index];
        load.by_class[class as usize] -= 1;
        load.bypassing -= usize::from(queueing == Queueing::Bypass);
        if !load.routed && load.total() == 0 {
            self.loads.remove(index);
        }
    }

    pub fn publish(&mut self, route: Route<R>, now: Instant) {
        let (replicas, reason, prospect) = match route {
            Route::Serve(replicas) => (replicas, Reason::Deploying, Prospect::ByItself),
            Route::Hold(reason) => (Vec::new(), reason, Prospect::ByItself),
            Route::AtZero => (Vec::new(), Reason::Deploying, Prospect::OnDemand),
            Route::Refuse(reason) => (Vec::new(), reason, Prospect::Never),
        };
        let since = self.outage_since().unwrap_or(now);
        if !self.is_serving() {
            self.serving_since = now;
        }
        self.outage = replicas.is_empty().then_some(Outage { since, reason, prospect });
        self.loads.retain_mut(|load| {
            load.routed = replicas.contains(&load.replica);
            if !load.routed {
                self.waiters[Queueing::InTurn as usize].append(&mut load.waiters);
            }
            load.routed || load.total() > 0
        });
        for replica in replicas {
            if !self.loads.iter().any(|load| load.replica == replica) {
                self.loads.push(Load {
                    replica,
                    routed: true,
                    by_class: [0; 2],
                    bypassing: 0,
                    waiters: BTreeMap::new(),
                });
            }
        }
    }

    pub fn is_routed(&self, replica: &R) -> bool {
        self.loads.iter().any(|load| load.routed && load.replica == *replica)
    }

    pub fn restrict(&mut self, intake: Intake) {
        self.intake = intake;
    }

    pub fn is_serving(&self) -> bool {
        self.outage.is_none()
    }

    pub fn outage_since(&self) -> Option<Instant> {
        self.outage.map(|outage| outage.since)
    }

    /// When the last outage ended.
    pub fn serving_since(&self) -> Instant {
        self.serving_since
    }

    pub fn is_idle(&self) -> bool {
        self.loads.is_empty() && self.waiting() == 0
    }

    pub fn waiting(&self) -> usize {
        self.waiters.iter().chain(self.loads.iter().map(|load| &load.waiters)).map(BTreeMap::len).sum()
    }

    /// The slots that it would need to let nobody wait. Requests that bypass the limit need none.
    pub fn demand(&self) -> usize {
        let taken: usize = self.loads.iter().filter(|load| load.routed).map(Load::slots_taken).sum();
        taken + self.waiting() - self.waiters[Queueing::Bypass as usize].len()
    }

    /// Running requests of this class and the classes before it, on the replicas that `which` picks.
    pub fn running(&self, up_to: Class, which: impl Fn(&R) -> bool) -> usize {
        self.loads.iter().filter(|load| which(&load.replica)).map(|load| load.up_to(up_to)).sum()
    }
}

#[cfg(test)]
mod tests;
