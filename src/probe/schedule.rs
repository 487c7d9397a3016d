//! When to probe next, and what a run of results adds up to. No I/O.

use std::time::Duration;

use tokio::time::Instant;

use super::spec::{Mode, Timing};
use crate::health::{AppOwner, Availability};

const fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

/// Between attempts that reach the app, so that a health endpoint is not hammered.
const OPEN_PORT_PAUSE: (Duration, Duration) = (millis(10), millis(50));
/// A refused connect costs the app nothing and us some microseconds.
const CLOSED_PORT_PAUSE: (Duration, Duration) = (millis(1), millis(100));
/// The closed-port pause is this fraction of the outage so far, so a long outage costs next to nothing.
const OUTAGE_PER_PAUSE: u32 = 500;
const FULL_SPEED_FOR: Duration = Duration::from_secs(2);
const AGGRESSIVE_PERIOD: Duration = Duration::from_secs(1);
const AGGRESSIVE_FAILURE_THRESHOLD: u32 = 3;
/// Doubles with each timeout in a row, so that no health endpoint is too slow for ever.
const AGGRESSIVE_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_DOUBLINGS: u32 = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Observation {
    Passed,
    NotYet,
    TimedOut,
    Closed,
}

/// Whether requests or health checks are waiting for the app.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Demand {
    Waiting,
    None,
}

#[derive(Debug)]
pub struct Schedule {
    /// Between checks of an app that nobody waits for. A sidecar leaves those to kubelet.
    period: Option<Duration>,
    /// Between the passes that add up to the success threshold.
    pass_spacing: Duration,
    success_threshold: u32,
    failure_threshold: u32,
    /// Zero once the app has been ready.
    settle: Duration,
    last: Option<Observation>,
    passes: u32,
    failures: u32,
    timeouts: u32,
    /// When the current run of passes, of closed-port results or of other failures began.
    run_began: Instant,
}

impl Schedule {
    pub fn new(timing: Timing, settle: Duration, owner: AppOwner, now: Instant) -> Self {
        let passes = timing.success_threshold;
        let quickly = OPEN_PORT_PAUSE.0;
        let (period, pass_spacing, success_threshold, failure_threshold) = match (timing.mode, owner) {
            (Mode::Aggressive { .. }, AppOwner::Sidecar) => (None, quickly, passes, 1),
            (Mode::Standard { .. }, AppOwner::Sidecar) => (None, quickly, 1, 1),
            (Mode::Aggressive { failure_threshold, .. }, _) => {
                (Some(AGGRESSIVE_PERIOD), quickly, passes, failure_threshold.unwrap_or(AGGRESSIVE_FAILURE_THRESHOLD))
            }
            (Mode::Standard { period, failure_threshold, .. }, _) => (Some(period), period, passes, failure_threshold),
        };
        Self {
            period,
            pass_spacing,
            success_threshold,
            failure_threshold,
            settle,
            last: None,
            passes: 0,
            failures: 0,
            timeouts: 0,
            run_began: now,
        }
    }

    /// Returns whether the observation is now the verdict, rather than a step towards a threshold.
    pub fn record(&mut self, observation: Observation, availability: Availability, now: Instant) -> bool {
        let kind = |observation| if observation == Observation::TimedOut { Observation::NotYet } else { observation };
        if self.last.replace(observation).map(kind) != Some(kind(observation)) {
            self.run_began = now;
        }
        self.timeouts = if observation == Observation::TimedOut { self.timeouts.saturating_add(1) } else { 0 };
        if observation != Observation::Passed {
            self.passes = 0;
            self.failures = self.failures.saturating_add(1);
            return availability != Availability::Ready
                || observation == Observation::Closed
                || self.failures >= self.failure_threshold;
        }
        self.passes = self.passes.saturating_add(1);
        self.failures = 0;
        let ready = availability == Availability::Ready
            || (self.passes >= self.success_threshold && now - self.run_began >= self.settle);
        if ready {
            self.settle = Duration::ZERO;
        }
        ready
    }

    /// The app went away by other evidence, so earlier passes no longer count.
    pub fn interrupt(&mut self) {
        self.last = None;
        self.passes = 0;
    }

    /// Earlier passes came from the wrong port, so they do not count, and one failure is enough to undo them.
    pub fn withdraw_passes(&mut self) {
        self.interrupt();
        self.failures = self.failure_threshold;
    }

    /// `None` waits until somebody asks.
    pub fn pause(&self, availability: Availability, demand: Demand, now: Instant) -> Option<Duration> {
        let run = now - self.run_began;
        Some(match (availability, self.last) {
            (Availability::Ready, _) => return self.period,
            (_, None) => Duration::ZERO,
            (_, Some(Observation::Passed)) if self.passes < self.success_threshold => self.pass_spacing,
            (_, Some(Observation::Passed)) => self.settle.saturating_sub(run).min(OPEN_PORT_PAUSE.1),
            (Availability::Failing, _) if demand == Demand::None => return self.period,
            (_, Some(Observation::Closed)) => {
                (run.saturating_sub(FULL_SPEED_FOR) / OUTAGE_PER_PAUSE).clamp(CLOSED_PORT_PAUSE.0, CLOSED_PORT_PAUSE.1)
            }
            (_, Some(Observation::NotYet | Observation::TimedOut)) => run.clamp(OPEN_PORT_PAUSE.0, OPEN_PORT_PAUSE.1),
        })
    }

    pub fn timeout(&self, mode: Mode) -> Duration {
        match mode {
            Mode::Standard { timeout, .. } | Mode::Aggressive { timeout: Some(timeout), .. } => timeout,
            Mode::Aggressive { timeout: None, .. } => AGGRESSIVE_TIMEOUT * 2u32.pow(self.timeouts.min(MAX_DOUBLINGS)),
        }
    }
}

#[cfg(test)]
mod tests;
