//! The probes that get a process replaced, with kubelet's meaning: the startup probe, and after it the liveness probe.

use std::time::Duration;

use tokio::time::{Instant, MissedTickBehavior, interval_at, sleep};

use super::{
    Destination, Failure,
    rejections::Rejections,
    spec::{Begins, RestartProbe},
};
use crate::{
    health::{Event, Health, Reason},
    monitor::HealthMonitor,
    net::DialError,
};

/// A startup probe is tried far more often than its period, since requests wait for it. The period only sets its deadline.
const CLOSED_PORT_PAUSE: Duration = Duration::from_millis(2);
const OPEN_PORT_PAUSE: Duration = Duration::from_millis(50);

/// Why a process has to be replaced.
pub struct Hang {
    pub reason: Reason,
    pub detail: String,
    pub grace: Option<Duration>,
}

impl RestartProbe {
    fn initial_delay(&self) -> Duration {
        if let Begins::After(delay) = self.begins { delay } else { Duration::ZERO }
    }

    /// As a startup probe: resolves at its first pass, or when its periods have run out.
    pub async fn await_startup(&self, destination: &Destination, monitor: &HealthMonitor) -> Result<(), Hang> {
        sleep(self.initial_delay()).await;
        let began = Instant::now();
        let allowed = self.period.saturating_mul(self.failure_threshold);
        let mut rejections = Rejections::default();
        loop {
            let Err(failure) = destination.attempt(&self.handler, self.timeout).await else { return Ok(()) };
            if began.elapsed() >= allowed {
                let detail =
                    format!("the startup probe did not pass in {}: {failure}", humantime::format_duration(allowed));
                return Err(Hang { reason: Reason::StartupProbeFailed, detail, grace: self.grace });
            }
            let epoch = monitor.health().epoch();
            monitor.report(Event::ProbeFailed(epoch, format!("the startup probe has not passed yet: {failure}")));
            let pause = if matches!(failure, Failure::Dial(_)) { CLOSED_PORT_PAUSE } else { OPEN_PORT_PAUSE };
            sleep(pause.max(rejections.record(Some(&failure), monitor.prefix(), Instant::now()))).await;
        }
    }

    /// As a liveness probe: resolves when it has failed often enough in a row.
    pub async fn await_hang(&self, destination: &Destination, monitor: &HealthMonitor, spawned: Instant) -> Hang {
        if self.begins == Begins::WhenReady {
            drop(monitor.subscribe().wait_for(Health::is_ready).await);
        }
        // kubelet's first attempt falls anywhere in the first period. This is the latest of those.
        let first = (spawned + self.initial_delay()).max(Instant::now() + self.period);
        let mut ticks = interval_at(first, self.period);
        let mut failures = 0;
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            ticks.tick().await;
            match destination.attempt(&self.handler, self.timeout).await {
                Ok(()) => failures = 0,
                Err(Failure::Dial(DialError::Exhausted)) => tracing::debug!("no socket for the liveness probe"),
                Err(failure) => {
                    failures += 1;
                    if failures >= self.failure_threshold {
                        let detail = format!("the liveness probe failed {failures} time(s) in a row: {failure}");
                        return Hang { reason: Reason::LivenessProbeFailed, detail, grace: self.grace };
                    }
                }
            }
        }
    }
}
