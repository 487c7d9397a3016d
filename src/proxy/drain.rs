//! Draining: fail readiness, keep serving until traffic has moved away, then let the app be stopped.

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use tokio::{
    sync::watch,
    time::{Instant, sleep_until, timeout, timeout_at},
};
use tracing::warn;

use super::{ProxyRequest, Stage, Step};
use crate::upstream::{Class, Intake, Router};

/// kubelet also runs the preStop hook when it restarts only the app. No signal this soon means just that.
const HOOK_GRACE: Duration = Duration::from_secs(1);
/// A cluster takes some seconds to stop routing to a pod. A client that is sent away sooner comes straight back.
const ROUTING_DELAY: Duration = Duration::from_secs(10);

/// The decisions, without I/O.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct State {
    signalled: bool,
    /// While a hook call waits to see whether a signal follows.
    hook_ends: Option<Instant>,
    /// The start of the drain or the last request since, whichever is later.
    quiet_since: Option<Instant>,
}

impl State {
    fn is_draining(&self, now: Instant) -> bool {
        self.signalled || self.hook_ends.is_some_and(|end| now < end)
    }

    fn begin(&mut self, now: Instant) {
        if !self.is_draining(now) {
            self.quiet_since = Some(now);
        }
    }

    fn signal(&mut self, now: Instant) {
        self.begin(now);
        self.signalled = true;
    }

    /// Returns when this call is released if no signal comes.
    fn hook(&mut self, now: Instant) -> Instant {
        self.begin(now);
        *self.hook_ends.insert(now + HOOK_GRACE)
    }

    fn request(&mut self, now: Instant) {
        self.quiet_since = self.quiet_since.max(Some(now));
    }

    fn quiet_at(&self, quiet_period: Duration) -> Option<Instant> {
        self.quiet_since.filter(|_| self.signalled)?.checked_add(quiet_period)
    }
}

pub struct Drain {
    state: watch::Sender<State>,
    /// Spares requests the lock until the first hook or signal.
    touched: AtomicBool,
    quiet_period: Duration,
    /// How long open requests are waited for after that.
    timeout: Duration,
    router: &'static Router,
}

impl Drain {
    pub fn new(quiet_period: Duration, timeout: Duration, router: &'static Router) -> &'static Self {
        crate::forever(Self {
            state: watch::Sender::default(),
            touched: AtomicBool::new(false),
            quiet_period,
            timeout,
            router,
        })
    }

    pub fn is_draining(&self) -> bool {
        self.touched.load(Relaxed) && self.state.borrow().is_draining(Instant::now())
    }

    pub fn is_signalled(&self) -> bool {
        self.state.borrow().signalled
    }

    pub fn signal(&self) {
        self.touched.store(true, Relaxed);
        self.state.send_modify(|state| state.signal(Instant::now()));
        self.router.restrict(Intake::NoHolding);
    }

    pub async fn begun(&self) {
        let _ = self.state.subscribe().wait_for(|state| state.is_draining(Instant::now())).await;
    }

    /// The preStop hook: resolves when the app may be signalled. What ends only when the app is told to stop, such as
    /// a tunnel, is not waited for.
    pub async fn hook(&self) {
        self.touched.store(true, Relaxed);
        let mut released = Instant::now();
        self.state.send_modify(|state| released = state.hook(released));
        let mut state = self.state.subscribe();
        let signalled = async { state.wait_for(|state| state.signalled).await.is_ok() };
        if timeout_at(released, signalled).await.is_ok() {
            self.quiet().await;
            self.wait_for_requests().await;
        }
    }

    /// For an app that anteroom stops itself, after the quiet period. It takes no more requests, or a steady load
    /// would put the stop off for ever.
    pub async fn finish(&self) {
        self.router.restrict(Intake::Closed);
        self.wait_for_requests().await;
    }

    async fn wait_for_requests(&self) {
        if timeout(self.timeout, self.router.drained(Class::Ordinary)).await.is_err() {
            warn!("stopping with requests that have not finished within {:?} (--drain-timeout)", self.timeout);
        }
    }

    /// After the signal: serves as usual, and resolves when no request has arrived for the quiet period.
    ///
    /// Behind a plain Service, a client that keeps its connection never learns that the pod is going, and would be
    /// served until the pod is killed. So when requests have outlasted a whole quiet period, their clients are asked to
    /// connect anew.
    pub async fn serve_until_quiet(&self, discourage_reuse: impl Fn()) {
        while timeout(self.quiet_period.max(ROUTING_DELAY), self.quiet()).await.is_err() {
            discourage_reuse();
        }
    }

    async fn quiet(&self) {
        loop {
            let quiet_at = self.state.borrow().quiet_at(self.quiet_period);
            match quiet_at {
                Some(quiet_at) if quiet_at <= Instant::now() => return,
                Some(quiet_at) => sleep_until(quiet_at).await,
                None => std::future::pending().await,
            }
        }
    }
}

/// Each request that gets this far restarts the quiet period.
impl Stage for Drain {
    fn enter(&'static self, call: ProxyRequest) -> Step {
        if self.touched.load(Relaxed) {
            self.state.send_if_modified(|state| {
                state.request(call.exchange.started());
                false
            });
        }
        Step::Next(call)
    }
}

#[cfg(test)]
mod tests;
