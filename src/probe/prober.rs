//! The loop that probes one replica, one attempt at a time.

use std::{pin::pin, sync::Arc, time::Duration};

use futures_util::{StreamExt, future::join_all, stream::FuturesUnordered};
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, watch},
    time::{Instant, sleep, sleep_until, timeout},
};

use super::{
    Destination, Failure, NamedPorts,
    rejections::Rejections,
    schedule::{Demand, Observation, Schedule},
    spec::{Handler, Mode, Probe, Timing},
};
use crate::{
    health::{AppOwner, Availability, Epoch, Event},
    monitor::HealthMonitor,
    net::{self, DialError, Dialer},
    telemetry::metrics::{ProbeResult, metrics},
};

/// How long a health check stays open in aggressive mode.
const CHECK_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Debug)]
pub struct ProbeSettings {
    /// All must pass. The first is the app's own and sets the pace.
    pub probes: Vec<Probe>,
    pub settle: Duration,
    pub serving_port: ServingPort,
}

/// Who listens on the port that requests are sent to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ServingPort {
    App,
    /// The app, on a port of its choice. Until it has been found, the port that is dialled is only the one that it was
    /// offered.
    AppsChoice,
    /// Another proxy, which stays up when the app dies. The app's own port is that of the first probe.
    Relay,
}

pub struct Prober {
    probes: Vec<(Probe, Destination)>,
    timing: Timing,
    settle: Duration,
    serving_port: ServingPort,
    app: Destination,
    monitor: Arc<HealthMonitor>,
    requests_waiting: watch::Receiver<bool>,
    asked: Notify,
    /// Announces each finished attempt. Its receivers are the open health checks.
    attempts: watch::Sender<()>,
    created: Instant,
    /// `None` if the last attempt passed.
    last_failure: Mutex<Option<Failure>>,
}

impl Prober {
    pub fn new(
        settings: &ProbeSettings,
        app: Arc<Dialer>,
        named_ports: &NamedPorts,
        monitor: Arc<HealthMonitor>,
        requests_waiting: watch::Receiver<bool>,
    ) -> Self {
        let destination = |port| Destination::new(Arc::clone(&app), port, named_ports);
        let mut timing = settings.probes.first().map(|probe| probe.timing).unwrap_or_default();
        timing.initial_delay = settings.probes.iter().map(|probe| probe.timing.initial_delay).max().unwrap_or_default();
        Self {
            probes: settings.probes.iter().map(|probe| (probe.clone(), destination(probe.port))).collect(),
            timing,
            settle: settings.settle,
            serving_port: settings.serving_port,
            app: destination(None),
            monitor,
            requests_waiting,
            asked: Notify::new(),
            attempts: watch::Sender::new(()),
            created: Instant::now(),
            last_failure: Mutex::default(),
        }
    }

    /// A health check: whether the app is ready by a fresh attempt. In aggressive mode it waits for one to pass.
    pub async fn check(&self) -> bool {
        if !self.timing.mode.is_aggressive() {
            return self.check_once().await;
        }
        let mut attempts = self.attempts.subscribe();
        self.asked.notify_waiters();
        let passed = async { while attempts.changed().await.is_ok() && !self.monitor.health().is_ready() {} };
        timeout(CHECK_TIMEOUT, passed).await.is_ok()
    }

    /// Whether the app is ready after the attempt that is under way, or else after a new one.
    pub async fn check_once(&self) -> bool {
        if self.created.elapsed() < self.timing.initial_delay {
            return false;
        }
        let mut attempts = self.attempts.subscribe();
        self.asked.notify_waiters();
        attempts.changed().await.is_ok() && self.monitor.health().is_ready()
    }

    pub fn last_failure(&self) -> Option<Failure> {
        self.last_failure.lock().clone()
    }

    /// Starts an attempt now, unless one is under way.
    pub fn ask(&self) {
        self.asked.notify_waiters();
    }

    /// Probes until dropped. A supervisor runs it anew for each process.
    pub async fn run(&self) -> std::convert::Infallible {
        if !self.timing.initial_delay.is_zero() {
            sleep_until(self.created + self.timing.initial_delay).await;
        }
        let mut health = self.monitor.subscribe();
        let mut requests_waiting = self.requests_waiting.clone();
        let mut schedule = Schedule::new(self.timing, self.settle, health.borrow().owner(), Instant::now());
        let mut elsewhere = self.count_elsewhere();
        let mut rejections = Rejections::default();
        // A sidecar has a log line of its own for the cause, and model servers in pods answer 400 while they load.
        let slows_down = health.borrow().owner() != AppOwner::Sidecar;
        loop {
            let (epoch, availability) = self.position();
            let result = tokio::select! {
                result = self.attempt_all(&schedule, availability) => result,
                _ = health.wait_for(|health| health.epoch() != epoch) => {
                    schedule.interrupt();
                    continue;
                }
            };
            if std::mem::replace(&mut elsewhere, self.count_elsewhere()) != elsewhere {
                schedule.withdraw_passes();
            }
            self.record(&mut schedule, result, epoch, availability);

            // Created first, so that a check either sees this attempt end or wakes the next one.
            let asked = pin!(self.asked.notified());
            self.attempts.send_replace(());
            let (epoch, availability) = self.position();
            let checks_waiting = self.timing.mode.is_aggressive() && self.attempts.receiver_count() > 0;
            let wanted = *requests_waiting.borrow_and_update() || checks_waiting;
            let demand = if wanted { Demand::Waiting } else { Demand::None };
            let failure = self.last_failure().filter(|_| slows_down);
            let least = rejections.record(failure.as_ref(), self.monitor.prefix(), Instant::now());
            let pause = schedule.pause(availability, demand, Instant::now()).map(|pause| pause.max(least));
            tokio::select! {
                () = sleep(pause.unwrap_or_default()), if pause.is_some() => {}
                () = asked => {}
                Some(()) = self.next_move(), if availability == Availability::Ready => {}
                Ok(()) = requests_waiting.changed(), if !wanted && availability == Availability::Failing => {}
                _ = health.wait_for(|health| health.epoch() != epoch) => schedule.interrupt(),
            }
        }
    }

    /// The probes that go to a port of their own.
    fn count_elsewhere(&self) -> usize {
        self.probes.iter().filter(|(_, destination)| !destination.is_apps_port()).count()
    }

    async fn next_move(&self) -> Option<()> {
        let moves = self.probes.iter().map(|(_, destination)| destination.until_moved());
        moves.collect::<FuturesUnordered<_>>().next().await
    }

    /// In one borrow: a second one could wait behind a writer that waits for the first.
    fn position(&self) -> (Epoch, Availability) {
        let health = self.monitor.health();
        (health.epoch(), health.availability())
    }

    async fn attempt_all(&self, schedule: &Schedule, availability: Availability) -> Result<(), Observed> {
        let run = async |handler: &Handler, destination: &Destination, mode: Mode| {
            let is_ready = availability == Availability::Ready;
            let only_connects = matches!(handler, Handler::Accept | Handler::AcceptOnce);
            // Where binding fails for another reason, such as a privileged port, a connection has to tell.
            if *handler == Handler::AcceptOnce
                && is_ready
                && net::is_taken(destination.dialer().address()).unwrap_or(false)
            {
                return Ok(());
            }
            match destination.attempt(handler, schedule.timeout(mode)).await {
                Err(Failure::TimedOut(_)) if only_connects && is_ready => Ok(()),
                // A dying process closes the connection too, but it cannot take a second one.
                Ok(()) if only_connects && !is_ready => destination.attempt(handler, schedule.timeout(mode)).await,
                result => result,
            }
            .map_err(|failure| Observed { failure, on_app_port: self.is_on_the_way(destination) })
        };
        // While the app's port is closed, probes of other ports could neither bring it back nor stand this pace.
        if self.count_elsewhere() > 0
            && self.serving_port != ServingPort::Relay
            && availability == Availability::Absent
            && (self.probes.len() > 1 || self.monitor.health().has_been_ready())
        {
            run(&Handler::Tcp, &self.app, self.timing.mode).await?;
        }
        let attempts =
            self.probes.iter().map(|(probe, destination)| run(&probe.handler, destination, probe.timing.mode));
        join_all(attempts).await.into_iter().collect::<Result<(), _>>()?;
        if self.serving_port == ServingPort::Relay && availability == Availability::Absent {
            run(&Handler::Tcp, &self.app, self.timing.mode).await?;
        }
        Ok(())
    }

    /// Whether requests pass through this port, so that none can be served while it is closed.
    fn is_on_the_way(&self, destination: &Destination) -> bool {
        let behind_relay = self.probes.first().filter(|_| self.serving_port == ServingPort::Relay);
        destination.is_apps_port() || behind_relay.is_some_and(|(_, first)| std::ptr::eq(destination, first))
    }

    fn record(&self, schedule: &mut Schedule, result: Result<(), Observed>, epoch: Epoch, availability: Availability) {
        metrics().probe(if result.is_ok() { ProbeResult::Success } else { ProbeResult::Failure });
        *self.last_failure.lock() = result.as_ref().err().map(|observed| observed.failure.clone());
        let (observation, event) = match result {
            Ok(()) => (Observation::Passed, Event::ProbePassed(epoch)),
            Err(Observed { failure, on_app_port }) => match failure {
                // Our own lack of sockets is no reason to doubt an app that was fine.
                Failure::Dial(DialError::Exhausted) if availability == Availability::Ready => return,
                Failure::Dial(DialError::Closed(_)) if on_app_port => {
                    let is_known =
                        self.serving_port != ServingPort::AppsChoice || self.monitor.health().has_been_ready();
                    let unknown = || "the app is not listening yet (connection refused)".into();
                    (
                        Observation::Closed,
                        Event::PortClosed(epoch, if is_known { failure.to_string() } else { unknown() }),
                    )
                }
                Failure::TimedOut(_) => (Observation::TimedOut, Event::ProbeFailed(epoch, failure.to_string())),
                _ => (Observation::NotYet, Event::ProbeFailed(epoch, failure.to_string())),
            },
        };
        if schedule.record(observation, availability, Instant::now()) {
            self.monitor.report(event);
        } else if observation == Observation::Passed && availability == Availability::Absent {
            let detail = "the probe passes, and has to keep passing a little longer";
            self.monitor.report(Event::ProbeFailed(epoch, detail.into()));
        }
    }
}

struct Observed {
    failure: Failure,
    on_app_port: bool,
}
