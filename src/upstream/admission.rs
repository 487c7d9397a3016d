//! Who goes to which replica, who waits and who is refused: the hold and the breaker as one queue. No I/O.

use std::{collections::BTreeMap, num::NonZeroUsize, time::Duration};

use tokio::time::Instant;

use crate::health::Reason;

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
    Refuse(Reason),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    QueueFull,
    HoldLimit(Reason),
    HoldTimeout(Reason),
    Failed(Reason),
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
    /// It has no response yet, or one that will end.
    Ordinary,
    /// A tunnel, a subscription, a stream that has stopped delivering data, or a request that nobody waits for.
    Endless,
}

/// How a request stands to the concurrency limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Queueing {
    InTurn,
    /// It neither waits for a slot nor takes one. It still waits for readiness.
    Bypass,
}

/// A request's place in line, which it keeps if it has to wait again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket {
    number: u64,
    arrived: Instant,
    pub queueing: Queueing,
}

#[derive(Debug)]
pub enum Decision<R> {
    Go(R),
    Wait,
    Refuse(Refusal),
}

struct Load<R> {
    replica: R,
    routed: bool,
    by_class: [usize; 2],
    /// Those of them that take no slot.
    bypassing: usize,
}

impl<R> Load<R> {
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
    hopeless: bool,
}

/// `R` identifies a replica, and `W` is whatever wakes a waiter.
pub struct Admission<R, W> {
    limits: Limits,
    /// The routed replicas, and any others that still have requests.
    loads: Vec<Load<R>>,
    /// Set exactly while no replica is routed.
    outage: Option<Outage>,
    intake: Intake,
    /// By `Queueing`.
    waiters: [BTreeMap<Ticket, W>; 2],
    /// Requests whose bodies are being buffered. They are in no line yet.
    receiving: usize,
    tickets: u64,
    turn: usize,
}

impl<R: Clone + PartialEq, W> Admission<R, W> {
    pub fn new(limits: Limits, now: Instant) -> Self {
        let outage = Some(Outage { since: now, reason: Reason::Deploying, hopeless: false });
        Self {
            limits,
            loads: Vec::new(),
            outage,
            intake: Intake::Open,
            waiters: Default::default(),
            receiving: 0,
            tickets: 0,
            turn: 0,
        }
    }

    /// For a request whose body has to come first. It is refused now if it could not even wait.
    pub fn begin_receiving(&mut self, now: Instant) -> Result<(), Refusal> {
        self.check_intake(now)?;
        self.receiving += 1;
        Ok(())
    }

    pub fn end_receiving(&mut self) {
        self.receiving -= 1;
    }

    pub fn receiving(&self) -> usize {
        self.receiving
    }

    /// Whether a new request is taken at all. One that was taken before its body had come need not ask again.
    pub fn check_intake(&self, now: Instant) -> Result<(), Refusal> {
        let closed = (self.intake == Intake::Closed).then_some(Refusal::ShuttingDown);
        self.refusal(now, now).or(closed).map_or(Ok(()), Err)
    }

    /// After `Wait`, the caller has to `enqueue` the ticket before any other call.
    pub fn arrive(&mut self, queueing: Queueing, now: Instant) -> (Ticket, Decision<R>) {
        self.tickets += 1;
        let ticket = Ticket { number: self.tickets, arrived: now, queueing };
        let waiting = self.waiting();
        let decision = match (self.refusal(now, now), self.outage) {
            (Some(refusal), _) => Decision::Refuse(refusal),
            (None, Some(outage)) if waiting >= self.limits.hold_limit => {
                Decision::Refuse(Refusal::HoldLimit(outage.reason))
            }
            (None, Some(_)) => Decision::Wait,
            (None, None) => {
                match (waiting == 0 || queueing == Queueing::Bypass).then(|| self.take_slot(queueing)).flatten() {
                    Some(replica) => Decision::Go(replica),
                    None if waiting >= self.limits.queue_depth => Decision::Refuse(Refusal::QueueFull),
                    None => Decision::Wait,
                }
            }
        };
        (ticket, decision)
    }

    /// Also for a request that had a slot but never reached the app. No limit applies to it a second time.
    pub fn enqueue(&mut self, ticket: Ticket, waiter: W) {
        self.waiters[ticket.queueing as usize].insert(ticket, waiter);
    }

    pub fn cancel(&mut self, ticket: Ticket) -> Option<W> {
        self.waiters[ticket.queueing as usize].remove(&ticket)
    }

    /// The oldest waiter, if its wait is over. Call it until it has none after every other change.
    pub fn next(&mut self, now: impl FnOnce() -> Instant) -> Option<(Ticket, W, Result<R, Refusal>)> {
        let (ticket, result) = match self.outage {
            Some(_) => {
                let oldest = self.first_waiters().min()?;
                (oldest, Err(self.refusal(oldest.arrived, now())?))
            }
            None => {
                let first = self.first_waiters().max_by_key(|ticket| ticket.queueing)?;
                (first, Ok(self.take_slot(first.queueing)?))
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

    fn refusal(&self, arrived: Instant, now: Instant) -> Option<Refusal> {
        match self.outage? {
            Outage { hopeless: true, reason, .. } => Some(Refusal::Failed(reason)),
            _ if self.intake != Intake::Open => Some(Refusal::ShuttingDown),
            outage => (self.hold_ends(arrived, outage)? <= now).then_some(Refusal::HoldTimeout(outage.reason)),
        }
    }

    /// The least busy replica with room. Equally busy ones take turns.
    fn take_slot(&mut self, queueing: Queueing) -> Option<R> {
        let limit =
            self.limits.concurrency.filter(|_| queueing == Queueing::InTurn).map_or(usize::MAX, NonZeroUsize::get);
        let (earlier, later) = self.loads.split_at(self.turn.min(self.loads.len()));
        let in_turn = (earlier.len()..).zip(later).chain((0..).zip(earlier));
        let (index, _) = in_turn
            .filter(|(_, load)| load.routed && load.slots_taken() < limit)
            .min_by_key(|(_, load)| load.slots_taken())?;
        self.turn = index + 1;
        let load = &mut self.loads[index];
        load.by_class[Class::Ordinary as usize] += 1;
        load.bypassing += usize::from(queueing == Queueing::Bypass);
        Some(load.replica.clone())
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
        let (replicas, reason, hopeless) = match route {
            Route::Serve(replicas) => (replicas, Reason::Deploying, false),
            Route::Hold(reason) => (Vec::new(), reason, false),
            Route::Refuse(reason) => (Vec::new(), reason, true),
        };
        let since = self.outage.map_or(now, |outage| outage.since);
        self.outage = replicas.is_empty().then_some(Outage { since, reason, hopeless });
        self.loads.retain_mut(|load| {
            load.routed = replicas.contains(&load.replica);
            load.routed || load.total() > 0
        });
        for replica in replicas {
            if !self.loads.iter().any(|load| load.replica == replica) {
                self.loads.push(Load { replica, routed: true, by_class: [0; 2], bypassing: 0 });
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

    pub fn waiting(&self) -> usize {
        self.waiters.iter().map(BTreeMap::len).sum()
    }

    /// The slots that the routed revision would need to let nobody wait. Requests that bypass the limit, or are still
    /// being received, need only a replica, so together they count as one.
    pub fn demand(&self) -> usize {
        let routed = || self.loads.iter().filter(|load| load.routed);
        let in_turn = routed().map(Load::slots_taken).sum::<usize>() + self.waiters[Queueing::InTurn as usize].len();
        in_turn.max(usize::from(self.waiting() + self.receiving > 0 || routed().any(|load| load.bypassing > 0)))
    }

    /// Running requests of this class and the classes before it, on the replicas that `which` picks.
    pub fn running(&self, up_to: Class, which: impl Fn(&R) -> bool) -> usize {
        self.loads.iter().filter(|load| which(&load.replica)).map(|load| load.up_to(up_to)).sum()
    }
}

#[cfg(test)]
mod tests;
