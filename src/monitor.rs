//! The owner of one replica's health.
//!
//! Probes, the supervisor, the Pod watch and failed dials only report events here. Each change is applied, logged and
//! counted once, and then whoever writes the route table is woken.

use std::{
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tracing::{info, warn};

use crate::{
    health::{AppOwner, Availability, Event, Health, Reason, Verdict},
    telemetry::metrics::metrics,
};

pub struct HealthMonitor {
    /// Starts each log line; empty while there is only one replica to speak of.
    prefix: String,
    /// Told with the first readiness, since the app's own banner names a URL that goes around anteroom.
    url: Mutex<Option<String>>,
    health: watch::Sender<Health>,
    unready_since: Mutex<Instant>,
    /// Shared by all replicas, for whoever publishes the route table.
    changed: Arc<Notify>,
}

impl HealthMonitor {
    pub fn new(owner: AppOwner, prefix: String, changed: Arc<Notify>) -> Self {
        let health = watch::Sender::new(Health::new(owner));
        Self { prefix, url: Mutex::default(), health, unready_since: Mutex::new(Instant::now()), changed }
    }

    pub fn with_url(self, url: Option<String>) -> Self {
        Self { url: Mutex::new(url), ..self }
    }

    /// Do not hold the result across a call to `report`.
    pub fn health(&self) -> watch::Ref<'_, Health> {
        self.health.borrow()
    }

    pub fn subscribe(&self) -> watch::Receiver<Health> {
        self.health.subscribe()
    }

    pub fn prefix(&self) -> &str {
        &self.prefix
    }

    /// Has the route table published again, though health may not have changed.
    pub fn republish(&self) {
        self.changed.notify_one();
    }

    pub fn report(&self, event: Event) {
        match &event {
            Event::Exited(exit) | Event::ExitedEarlier(exit) => {
                warn!(reason = %exit.reason(), "{}{}: {}", self.prefix, exit.reason(), exit.summary());
            }
            Event::Hung(Verdict { reason: Some(reason), message, .. }) => {
                warn!(%reason, "{}{reason}: {}", self.prefix, message.summary());
            }
            _ => {}
        }
        self.report_unlogged(event);
    }

    /// For an exit that the log has had just before.
    pub fn report_unlogged(&self, event: Event) {
        if let Event::Exited(exit) | Event::ExitedEarlier(exit) = &event {
            metrics().exited(exit);
        }
        let spawned = matches!(event, Event::Spawned);
        let changed = self.health.send_if_modified(|health| {
            let reason = health.reason();
            let restarts = health.restarts();
            let changed = health.apply(event, SystemTime::now());
            metrics().restarted(health.restarts().saturating_sub(restarts));
            if spawned || (reason.is_none() && !health.is_ready()) {
                *self.unready_since.lock() = Instant::now();
            }
            if health.reason() != reason {
                self.announce(health);
            }
            changed
        });
        if changed {
            self.republish();
        }
    }

    fn announce(&self, health: &Health) {
        let prefix = &self.prefix;
        match health.reason() {
            None => {
                let took = Duration::from_millis(self.unready_since.lock().elapsed().as_millis() as u64 + 1);
                let open = self.url.lock().take().map(|url| format!("; open {url}")).unwrap_or_default();
                info!("{prefix}the app is ready after {took:?}{open}");
            }
            Some(Reason::ExitCode(_) | Reason::OomKilled | Reason::Deploying) => {}
            Some(Reason::LivenessProbeFailed | Reason::StartupProbeFailed) => {}
            // A dev server does this on every save.
            Some(Reason::ProbeFailed) if health.availability() == Availability::Absent => {
                info!("{prefix}the app has closed its port; requests wait");
            }
            Some(reason) => warn!(%reason, "{prefix}{reason}: {}", health.ready().message.summary()),
        }
    }
}
