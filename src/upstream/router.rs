//! The route table at work: `Split` behind a lock, with the wake-ups and the timer that it needs.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use parking_lot::Mutex;
use tokio::{
    sync::{Notify, oneshot, watch},
    time::{Instant, sleep_until},
};

use super::{
    Affinity, Class, Intake, Limits, Queueing, Refusal, Replica, RevisionId, Target,
    admission::{Admission, Decision, Ticket},
    split::Split,
};

type Wake = oneshot::Sender<Result<Slot, Refusal>>;

pub struct Router {
    state: Mutex<State>,
    has_limit: bool,
    /// Whether requests are waiting for readiness, which makes probers hurry.
    holding: watch::Sender<bool>,
    deadline_moved: Notify,
    load_changed: Notify,
    demand_rose: Notify,
}

struct State {
    split: Split<Arc<Replica>, Wake>,
    publications: u64,
    deadline: Option<Instant>,
    holding: bool,
    /// Until somebody asks, requests are spared the notification.
    load_watched: bool,
    /// Demand is noted only once a scaler has asked for it.
    is_scaling: bool,
    /// The demand above which each revision's scaler wants to be woken.
    capacities: Vec<(RevisionId, usize)>,
}

impl State {
    fn is_over_capacity(&self) -> bool {
        self.capacities.iter().any(|&(revision, capacity)| self.split.peak_demand(revision) > capacity)
    }
}

pub enum Arrival {
    Admitted(Slot),
    Waiting(Waiter),
    Refused(Refusal),
}

impl Router {
    pub fn start(limits: Limits) -> &'static Self {
        let split = Split::new(limits, fastrand::Rng::new(), Instant::now());
        let (publications, deadline, holding, load_watched, is_scaling, capacities) = Default::default();
        let state = State { split, publications, deadline, holding, load_watched, is_scaling, capacities };
        let router: &Self = crate::forever(Self {
            state: Mutex::new(state),
            has_limit: limits.concurrency.is_some(),
            holding: watch::Sender::new(false),
            deadline_moved: Notify::new(),
            load_changed: Notify::new(),
            demand_rose: Notify::new(),
        });
        tokio::spawn(router.expire_holds());
        router
    }

    pub fn arrive(&'static self, affinity: Affinity, queueing: Queueing, now: Instant) -> Arrival {
        self.decide((affinity, queueing), false, now)
    }

    /// For a request that arrives only once its body has.
    pub fn receive(&'static self, affinity: Affinity, queueing: Queueing, now: Instant) -> Result<Receiving, Refusal> {
        self.change(|state| state.split.begin_receiving(affinity, queueing, now))?;
        Ok(Receiving { router: self, queueing })
    }

    fn decide(&'static self, wish: (Affinity, Queueing), was_received: bool, now: Instant) -> Arrival {
        self.change(|state| {
            let (ticket, decision) = state.split.arrive(wish, was_received, now, oneshot::channel);
            match decision {
                Decision::Go(replica) => Arrival::Admitted(self.slot(state, replica, ticket)),
                Decision::Wait(woken) => Arrival::Waiting(Waiter { router: self, ticket: Some(ticket), woken }),
                Decision::Refuse(refusal) => Arrival::Refused(refusal),
            }
        })
    }

    /// The only way in which the route table changes. `revision` is its one caller. The shares add up to 100.
    pub fn publish(&'static self, table: Vec<Target<Arc<Replica>>>) {
        self.change(|state| {
            state.split.publish(table, Instant::now());
            state.publications += 1;
        });
    }

    pub fn restrict(&'static self, intake: Intake) {
        self.change(|state| state.split.restrict(intake));
    }

    pub fn holding(&self) -> watch::Receiver<bool> {
        self.holding.subscribe()
    }

    pub fn is_serving(&self) -> bool {
        self.state.lock().split.is_serving()
    }

    pub fn waiting(&self) -> usize {
        self.state.lock().split.waiting()
    }

    pub fn receiving(&self) -> usize {
        self.state.lock().split.receiving()
    }

    pub fn running(&self) -> usize {
        self.state.lock().split.running(Class::Endless, |_| true)
    }

    pub fn running_at(&self, replica: &Replica) -> usize {
        self.state.lock().split.running(Class::Endless, |other| **other == *replica)
    }

    /// How many of one revision's requests wait, and how many run.
    pub fn load_of(&self, revision: RevisionId) -> (usize, usize) {
        let load = |queue: &Admission<_, _>| (queue.waiting(), queue.running(Class::Endless, |_| true));
        self.state.lock().split.queue(revision).map(load).unwrap_or_default()
    }

    /// The most of its slots that were wanted at once since the last call.
    pub fn take_peak_demand(&self, revision: RevisionId) -> usize {
        let mut state = self.state.lock();
        state.is_scaling = true;
        state.split.take_peak_demand(revision)
    }

    /// Resolves when the peak demand of one of these revisions is above its number. Cancel safe.
    pub async fn demand_exceeds(&self, capacities: Vec<(RevisionId, usize)>) {
        self.state.lock().capacities = capacities;
        while !self.state.lock().is_over_capacity() {
            self.demand_rose.notified().await;
        }
    }

    /// Resolves when no request is being received or waits, and none up to this class runs.
    pub async fn drained(&self, up_to: Class) {
        let open = |it: &Split<_, _>| it.receiving() + it.waiting() + it.running(up_to, |_| true);
        self.until(|state| open(&state.split) == 0).await;
    }

    /// Resolves when these replicas run no request up to this class.
    pub async fn vacated(&self, replicas: &[Arc<Replica>], up_to: Class) {
        self.until(|state| state.split.running(up_to, |replica| replicas.contains(replica)) == 0).await;
    }

    async fn until(&self, done: impl Fn(&State) -> bool) {
        loop {
            let changed = self.load_changed.notified();
            {
                let mut state = self.state.lock();
                if done(&state) {
                    return;
                }
                state.load_watched = true;
            }
            changed.await;
        }
    }

    fn slot(&'static self, state: &State, replica: Arc<Replica>, ticket: Ticket) -> Slot {
        let ready_since = state.split.queue(replica.revision).map_or_else(Instant::now, Admission::serving_since);
        Slot { router: self, replica, ticket, class: Class::Ordinary, ready_since }
    }

    /// For a replica that has a slot taken, which keeps its queue in being.
    fn change_queue(&'static self, replica: &Arc<Replica>, change: impl FnOnce(&mut Admission<Arc<Replica>, Wake>)) {
        self.change(|state| state.split.queue_of(replica).map(change));
    }

    /// Every change goes through here, so that whoever it releases is woken.
    fn change<T>(&'static self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.lock();
        let result = change(&mut state);
        let mut undelivered = Vec::new();
        while let Some((ticket, wake, result)) = state.split.next(Instant::now) {
            let result = result.map(|replica| self.slot(&state, replica, ticket));
            undelivered.extend(wake.send(result).err());
        }
        if state.is_scaling {
            state.split.note_demand();
            if state.is_over_capacity() {
                self.demand_rose.notify_one();
            }
        }
        let deadline = state.split.deadline();
        if std::mem::replace(&mut state.deadline, deadline) != deadline {
            self.deadline_moved.notify_one();
        }
        let holding = state.split.is_holding();
        if std::mem::replace(&mut state.holding, holding) != holding {
            self.holding.send_replace(holding);
        }
        if std::mem::take(&mut state.load_watched) {
            self.load_changed.notify_waiters();
        }
        // A slot takes the lock when it is dropped.
        drop(state);
        drop(undelivered);
        result
    }

    async fn expire_holds(&'static self) {
        loop {
            let deadline = self.state.lock().deadline;
            tokio::select! {
                () = self.deadline_moved.notified() => {}
                () = sleep_until(deadline.unwrap_or_else(Instant::now)), if deadline.is_some() => self.change(|_| {}),
            }
        }
    }
}

/// Counts a request whose body is being buffered, until dropped.
pub struct Receiving {
    router: &'static Router,
    queueing: Queueing,
}

impl Receiving {
    pub fn arrive(self, affinity: Affinity, now: Instant) -> Arrival {
        self.router.decide((affinity, self.queueing), true, now)
    }
}

impl Drop for Receiving {
    fn drop(&mut self) {
        self.router.change(|state| state.split.end_receiving(self.queueing));
    }
}

/// The right to be at one replica, until dropped.
pub struct Slot {
    router: &'static Router,
    replica: Arc<Replica>,
    ticket: Ticket,
    class: Class,
    ready_since: Instant,
}

impl Slot {
    pub fn replica(&self) -> &Arc<Replica> {
        &self.replica
    }

    /// When the last outage ended, which splits a wait into its hold and its time in the queue.
    pub fn ready_since(&self) -> Instant {
        self.ready_since
    }

    /// Whether it counts against a concurrency limit.
    pub fn is_limited(&self) -> bool {
        self.router.has_limit && self.ticket.queueing == Queueing::InTurn
    }

    pub fn class(&self) -> Class {
        self.class
    }

    /// For work that outlasts its request: a slot that stays taken when this one is dropped.
    pub fn prolong(&self) -> Self {
        let replica = Arc::clone(&self.replica);
        let class = Class::Endless;
        self.router.change_queue(&replica, |queue| queue.prolong(&replica, class, self.ticket.queueing));
        Self { replica, class, ..*self }
    }

    pub fn reclassify(&mut self, class: Class) {
        let before = std::mem::replace(&mut self.class, class);
        if before != class {
            self.router.change_queue(&self.replica, |queue| queue.reclassify(&self.replica, before, class));
        }
    }

    /// For a request that did not reach the app: puts it back in its old place. It first waits for the route table to
    /// catch up with the replica's health, or it would be handed the same closed port again.
    pub async fn wait_again(self) -> Waiter {
        let Self { router, replica, .. } = &self;
        let seen = router.state.lock().publications;
        replica.monitor.republish();
        let is_routed = |state: &State| state.split.queue(replica.revision).is_some_and(|it| it.is_routed(replica));
        router.until(|state| state.publications != seen || !is_routed(state)).await;
        let (wake, woken) = oneshot::channel();
        router.change(|state| state.split.requeue(replica, self.ticket, wake));
        Waiter { router, ticket: Some(self.ticket), woken }
    }

    /// After a broken connection. The slot is kept until it is known whether the app went too, so that it does not pass
    /// to a waiting request, which would be written to the dying process and lost.
    pub fn release_after_check(self) {
        tokio::spawn(async move {
            self.replica.check().await;
            drop(self);
        });
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.router.change_queue(&self.replica, |queue| queue.release(&self.replica, self.class, self.ticket.queueing));
    }
}

/// A place in line, given up on drop.
pub struct Waiter {
    router: &'static Router,
    ticket: Option<Ticket>,
    woken: oneshot::Receiver<Result<Slot, Refusal>>,
}

impl Future for Waiter {
    type Output = Result<Slot, Refusal>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let result = std::task::ready!(Pin::new(&mut self.woken).poll(cx));
        self.ticket = None;
        Poll::Ready(result.unwrap_or(Err(Refusal::ShuttingDown)))
    }
}

impl Drop for Waiter {
    fn drop(&mut self) {
        if let Some(ticket) = self.ticket {
            self.router.change(|state| state.split.cancel(ticket));
        }
    }
}
