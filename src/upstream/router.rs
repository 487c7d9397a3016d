//! The route table at work: `Admission` behind a lock, with the wake-ups and the timer that it needs.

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
    Class, Intake, Limits, Queueing, Refusal, Replica, Route,
    admission::{Admission, Decision, Ticket},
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
    admission: Admission<Arc<Replica>, Wake>,
    serving_since: Instant,
    publications: u64,
    deadline: Option<Instant>,
    holding: bool,
    /// Until somebody asks, requests are spared the notification.
    load_watched: bool,
    /// Kept only once a scaler has asked for it.
    peak_demand: Option<usize>,
    /// The demand above which the scaler wants to be woken.
    capacity: usize,
}

pub enum Arrival {
    Admitted(Slot),
    Waiting(Waiter),
    Refused(Refusal),
}

impl Router {
    pub fn start(limits: Limits) -> &'static Self {
        let now = Instant::now();
        let admission = Admission::new(limits, now);
        let state = State {
            admission,
            serving_since: now,
            publications: 0,
            deadline: None,
            holding: false,
            load_watched: false,
            peak_demand: None,
            capacity: usize::MAX,
        };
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

    pub fn arrive(&'static self, queueing: Queueing, now: Instant) -> Arrival {
        self.change(|state| match state.admission.check_intake(now) {
            Ok(()) => self.decide(state, queueing, now),
            Err(refusal) => Arrival::Refused(refusal),
        })
    }

    /// For a request that arrives only once its body has.
    pub fn receive(&'static self, now: Instant) -> Result<Receiving, Refusal> {
        self.change(|state| state.admission.begin_receiving(now)).map(|()| Receiving(self))
    }

    fn decide(&'static self, state: &mut State, queueing: Queueing, now: Instant) -> Arrival {
        match state.admission.arrive(queueing, now) {
            (ticket, Decision::Go(replica)) => Arrival::Admitted(self.slot(state, replica, ticket)),
            (ticket, Decision::Wait) => Arrival::Waiting(self.enqueue(state, ticket)),
            (_, Decision::Refuse(refusal)) => Arrival::Refused(refusal),
        }
    }

    /// The only way in which the route table changes. `revision` is its one caller.
    pub fn publish(&'static self, route: Route<Arc<Replica>>) {
        self.change(|state| {
            let now = Instant::now();
            if !state.admission.is_serving() {
                state.serving_since = now;
            }
            state.admission.publish(route, now);
            state.publications += 1;
        });
    }

    pub fn restrict(&'static self, intake: Intake) {
        self.change(|state| state.admission.restrict(intake));
    }

    pub fn holding(&self) -> watch::Receiver<bool> {
        self.holding.subscribe()
    }

    pub fn is_serving(&self) -> bool {
        self.state.lock().admission.is_serving()
    }

    pub fn waiting(&self) -> usize {
        self.state.lock().admission.waiting()
    }

    pub fn receiving(&self) -> usize {
        self.state.lock().admission.receiving()
    }

    pub fn running(&self) -> usize {
        self.state.lock().admission.running(Class::Endless, |_| true)
    }

    pub fn running_at(&self, replica: &Replica) -> usize {
        self.state.lock().admission.running(Class::Endless, |other| **other == *replica)
    }

    /// The most slots that were wanted at once since the last call.
    pub fn take_peak_demand(&self) -> usize {
        let mut state = self.state.lock();
        let now = state.admission.demand();
        state.peak_demand.replace(now).unwrap_or(now)
    }

    /// Resolves when the peak demand is above this. Cancel safe.
    pub async fn demand_exceeds(&self, capacity: usize) {
        loop {
            {
                let mut state = self.state.lock();
                if state.peak_demand > Some(capacity) {
                    return;
                }
                state.capacity = capacity;
            }
            self.demand_rose.notified().await;
        }
    }

    /// Resolves when no request is being received or waits, and none up to this class runs.
    pub async fn drained(&self, up_to: Class) {
        let open = |it: &Admission<_, _>| it.receiving() + it.waiting() + it.running(up_to, |_| true);
        self.until(|state| open(&state.admission) == 0).await;
    }

    /// Resolves when these replicas run no request up to this class.
    pub async fn vacated(&self, replicas: &[Arc<Replica>], up_to: Class) {
        self.until(|state| state.admission.running(up_to, |replica| replicas.contains(replica)) == 0).await;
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
        Slot { router: self, replica, ticket, class: Class::Ordinary, ready_since: state.serving_since }
    }

    fn enqueue(&'static self, state: &mut State, ticket: Ticket) -> Waiter {
        let (wake, woken) = oneshot::channel();
        state.admission.enqueue(ticket, wake);
        Waiter { router: self, ticket: Some(ticket), woken }
    }

    /// Every change goes through here, so that whoever it releases is woken.
    fn change<T>(&'static self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.lock();
        let result = change(&mut state);
        let mut undelivered = Vec::new();
        while let Some((ticket, wake, result)) = state.admission.next(Instant::now) {
            let result = result.map(|replica| self.slot(&state, replica, ticket));
            undelivered.extend(wake.send(result).err());
        }
        if let Some(peak) = state.peak_demand {
            let demand = state.admission.demand();
            state.peak_demand = Some(peak.max(demand));
            if demand > state.capacity {
                state.capacity = usize::MAX;
                self.demand_rose.notify_one();
            }
        }
        let deadline = state.admission.deadline();
        if std::mem::replace(&mut state.deadline, deadline) != deadline {
            self.deadline_moved.notify_one();
        }
        let holding = !state.admission.is_serving() && state.admission.waiting() > 0;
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
pub struct Receiving(&'static Router);

impl Receiving {
    pub fn arrive(self, queueing: Queueing, now: Instant) -> Arrival {
        self.0.change(|state| self.0.decide(state, queueing, now))
    }
}

impl Drop for Receiving {
    fn drop(&mut self) {
        self.0.change(|state| state.admission.end_receiving());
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
        let (replica, class) = (Arc::clone(&self.replica), Class::Endless);
        self.router.change(|state| state.admission.prolong(&replica, class, self.ticket.queueing));
        Self { replica, class, ..*self }
    }

    pub fn reclassify(&mut self, class: Class) {
        let before = std::mem::replace(&mut self.class, class);
        if before != class {
            self.router.change(|state| state.admission.reclassify(&self.replica, before, class));
        }
    }

    /// For a request that did not reach the app: puts it back in its old place. It first waits for the route table to
    /// catch up with the replica's health, or it would be handed the same closed port again.
    pub async fn wait_again(self) -> Waiter {
        let Self { router, replica, .. } = &self;
        let seen = router.state.lock().publications;
        replica.monitor.republish();
        router.until(|state| state.publications != seen || !state.admission.is_routed(replica)).await;
        router.change(|state| router.enqueue(state, self.ticket))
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
        self.router.change(|state| state.admission.release(&self.replica, self.class, self.ticket.queueing));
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
            self.router.change(|state| state.admission.cancel(ticket));
        }
    }
}
