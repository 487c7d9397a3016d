//! Shares requests among revisions, each of which has an `Admission` of its own. No I/O.
//!
//! A request's revision is chosen before it queues, so that one which is full holds up nobody else.

use tokio::time::Instant;

use super::{
    ReplicaNumber, RevisionId,
    admission::{Admission, Class, Decision, Endpoint, Intake, Limits, Queueing, Refusal, Route, Ticket},
};
use crate::health::Reason;

/// One row of the route table.
pub struct Target<R> {
    pub revision: RevisionId,
    pub percent: u8,
    /// Where it can be reached whatever its share.
    pub private_port: Option<u16>,
    pub route: Route<R>,
}

/// Which revision a request is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Affinity {
    Any,
    /// The client was served there before. It holds while that revision has a share and that replica is ready.
    Sticky(RevisionId, ReplicaNumber),
    /// The request came by a revision's private port, and no other revision will do.
    Private(u16),
}

struct Queue<R, W> {
    revision: RevisionId,
    percent: u8,
    /// What is left of its share in the current hundred requests.
    undrawn: u8,
    private_port: Option<u16>,
    admission: Admission<R, W>,
    peak_demand: usize,
}

/// `R` identifies a replica, and `W` is whatever wakes a waiter.
pub struct Split<R, W> {
    limits: Limits,
    /// The revisions of the table, and any others that still have requests.
    queues: Vec<Queue<R, W>>,
    intake: Intake,
    /// Requests whose bodies are being buffered. They are in no queue yet. By `Queueing`.
    receiving: [usize; 2],
    tickets: u64,
    rng: fastrand::Rng,
}

impl<R: Endpoint, W> Split<R, W> {
    /// Requests wait until a table is published.
    pub fn new(limits: Limits, rng: fastrand::Rng, now: Instant) -> Self {
        let mut split = Self { limits, queues: Vec::new(), intake: Intake::Open, receiving: [0; 2], tickets: 0, rng };
        let route = Route::Hold(Reason::Deploying);
        split.publish(vec![Target { revision: RevisionId::FIRST, percent: 100, private_port: None, route }], now);
        split
    }

    /// Requests that wait for a revision with no share left move to the others, and keep their places in line.
    pub fn publish(&mut self, mut table: Vec<Target<R>>, now: Instant) {
        // A new revision continues the outage of the one that it replaces, or each deploy would extend every hold.
        let outage_since = self.shared().filter_map(|queue| queue.admission.outage_since()).min().unwrap_or(now);
        for Target { revision, .. } in &table {
            if self.position(*revision).is_none() {
                let mut admission = Admission::new(self.limits, outage_since);
                admission.restrict(self.intake);
                let (percent, undrawn, private_port, peak_demand) = Default::default();
                self.queues.push(Queue { revision: *revision, percent, undrawn, private_port, admission, peak_demand });
            }
        }
        let mut has_changed = false;
        for queue in &mut self.queues {
            let target = table.iter().position(|it| it.revision == queue.revision).map(|it| table.swap_remove(it));
            let (percent, private_port, route) = match target {
                Some(Target { percent, private_port, route, .. }) => (percent, private_port, route),
                None => (0, None, Route::Refuse(Reason::Retired)),
            };
            has_changed |= percent != queue.percent;
            queue.percent = percent;
            queue.private_port = private_port;
            queue.admission.publish(route, now);
        }
        if has_changed {
            self.begin_hundred();
        }
        let without_share = self.queues.iter_mut().filter(|queue| queue.percent == 0);
        let stranded: Vec<_> = without_share.flat_map(|queue| queue.admission.take_shared_waiters()).collect();
        for (ticket, waiter) in stranded {
            let index = self.draw();
            self.queues[index].admission.enqueue(ticket, None, waiter);
        }
        self.queues.retain(|queue| queue.percent > 0 || queue.private_port.is_some() || !queue.admission.is_idle());
    }

    fn shared(&self) -> impl Iterator<Item = &Queue<R, W>> {
        self.queues.iter().filter(|queue| queue.percent > 0)
    }

    fn position(&self, revision: RevisionId) -> Option<usize> {
        self.queues.iter().position(|queue| queue.revision == revision)
    }

    fn with_share(&self, revision: RevisionId) -> Option<usize> {
        self.position(revision).filter(|&index| self.queues[index].percent > 0)
    }

    fn begin_hundred(&mut self) {
        for queue in &mut self.queues {
            queue.undrawn = queue.percent;
        }
    }

    /// Draws without replacement. So each hundred requests are shared exactly, and unlike a fixed order, it cannot fall
    /// into step with a client that asks for the same ten files over and over.
    fn draw(&mut self) -> usize {
        if let Some(only) = self.queues.iter().position(|queue| queue.percent == 100) {
            return only;
        }
        if self.queues.iter().all(|queue| queue.undrawn == 0) {
            self.begin_hundred();
        }
        let undrawn: u8 = self.queues.iter().map(|queue| queue.undrawn).sum();
        let mut lot = self.rng.u8(..undrawn.max(1));
        for (index, queue) in self.queues.iter_mut().enumerate() {
            if lot < queue.undrawn {
                queue.undrawn -= 1;
                return index;
            }
            lot -= queue.undrawn;
        }
        0
    }

    fn private(&self, port: u16) -> Option<usize> {
        self.queues.iter().position(|queue| queue.private_port == Some(port))
    }

    /// For a request whose body has to come first. It is refused now if it could not even wait.
    pub fn begin_receiving(&mut self, affinity: Affinity, queueing: Queueing, now: Instant) -> Result<(), Refusal> {
        let is_eligible = |queue: &&Queue<R, W>| match affinity {
            Affinity::Private(port) => queue.private_port == Some(port),
            Affinity::Any | Affinity::Sticky(..) => queue.percent > 0,
        };
        let verdicts = self.queues.iter().filter(is_eligible).map(|queue| queue.admission.check_intake(now));
        verdicts.reduce(Result::or).unwrap_or(Err(Refusal::Failed(Reason::Retired)))?;
        self.receiving[queueing as usize] += 1;
        Ok(())
    }

    pub fn end_receiving(&mut self, queueing: Queueing) {
        self.receiving[queueing as usize] -= 1;
    }

    /// A request that was taken before its body had come is not turned away by a shutdown that began meanwhile.
    pub fn arrive<T>(
        &mut self,
        (affinity, queueing): (Affinity, Queueing),
        was_received: bool,
        now: Instant,
        channel: impl FnOnce() -> (W, T),
    ) -> (Ticket, Decision<R, T>) {
        self.tickets += 1;
        let ticket = Ticket::new(self.tickets, now, queueing, matches!(affinity, Affinity::Private(_)));
        let (index, replica) = match affinity {
            Affinity::Any => (self.draw(), None),
            Affinity::Sticky(revision, replica) => match self.with_share(revision) {
                Some(index) => (index, Some(replica)),
                None => (self.draw(), None),
            },
            Affinity::Private(port) => match self.private(port) {
                Some(index) => (index, None),
                None => return (ticket, Decision::Refuse(Refusal::Failed(Reason::Retired))),
            },
        };
        let admission = &mut self.queues[index].admission;
        match admission.check_intake(now) {
            Err(refusal) if !was_received => (ticket, Decision::Refuse(refusal)),
            _ => (ticket, admission.arrive(ticket, replica, channel)),
        }
    }

    /// For a request that still has its slot at `replica`, but never reached it.
    pub fn requeue(&mut self, replica: &R, ticket: Ticket, waiter: W) {
        let own =
            if ticket.is_private { self.position(replica.revision()) } else { self.with_share(replica.revision()) };
        let index = own.unwrap_or_else(|| self.draw());
        self.queues[index].admission.enqueue(ticket, None, waiter);
    }

    pub fn cancel(&mut self, ticket: Ticket) -> Option<W> {
        self.queues.iter_mut().find_map(|queue| queue.admission.cancel(ticket))
    }

    /// A waiter whose wait is over. Call it until it has none after every other change.
    pub fn next(&mut self, now: impl Fn() -> Instant) -> Option<(Ticket, W, Result<R, Refusal>)> {
        self.queues.iter_mut().find_map(|queue| queue.admission.next(&now))
    }

    /// The queue of a replica that has a request.
    pub fn queue_of(&mut self, replica: &R) -> Option<&mut Admission<R, W>> {
        self.position(replica.revision()).map(|index| &mut self.queues[index].admission)
    }

    pub fn queue(&self, revision: RevisionId) -> Option<&Admission<R, W>> {
        self.position(revision).map(|index| &self.queues[index].admission)
    }

    fn admissions(&self) -> impl Iterator<Item = &Admission<R, W>> {
        self.queues.iter().map(|queue| &queue.admission)
    }

    pub fn restrict(&mut self, intake: Intake) {
        self.intake = intake;
        for queue in &mut self.queues {
            queue.admission.restrict(intake);
        }
    }

    /// When `next` will have a waiter to refuse, if nothing else happens.
    pub fn deadline(&self) -> Option<Instant> {
        self.admissions().filter_map(Admission::deadline).min()
    }

    pub fn is_serving(&self) -> bool {
        self.shared().any(|queue| queue.admission.is_serving())
    }

    /// Whether any request waits for readiness.
    pub fn is_holding(&self) -> bool {
        self.admissions().any(|admission| !admission.is_serving() && admission.waiting() > 0)
    }

    pub fn receiving(&self) -> usize {
        self.receiving.iter().sum()
    }

    pub fn waiting(&self) -> usize {
        self.admissions().map(Admission::waiting).sum()
    }

    /// Running requests of this class and the classes before it, on the replicas that `which` picks.
    pub fn running(&self, up_to: Class, which: impl Fn(&R) -> bool) -> usize {
        self.admissions().map(|admission| admission.running(up_to, &which)).sum()
    }

    /// Notes how many slots each revision would need now to let nobody wait. Call it after every change, if it scales.
    pub fn note_demand(&mut self) {
        for queue in &mut self.queues {
            // A request that is still being received may come to any revision with a share, and needs a replica then.
            let least = usize::from(self.receiving[Queueing::InTurn as usize] > 0 && queue.percent > 0);
            queue.peak_demand = queue.peak_demand.max(queue.admission.demand()).max(least);
        }
    }

    pub fn peak_demand(&self, revision: RevisionId) -> usize {
        self.position(revision).map_or(0, |index| self.queues[index].peak_demand)
    }

    /// The peak starts afresh from the present demand.
    pub fn take_peak_demand(&mut self, revision: RevisionId) -> usize {
        self.note_demand();
        let peak = self.position(revision).map_or(0, |index| std::mem::take(&mut self.queues[index].peak_demand));
        self.note_demand();
        peak
    }
}

#[cfg(test)]
mod tests;
