//! Publishing failures as Events on the Pod, so that `kubectl describe` shows them.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    sync::Arc,
    time::{Duration, SystemTime},
};

use http::{Method, StatusCode};
use serde_json::json;
use tokio::{
    sync::mpsc,
    time::{Instant, sleep, sleep_until},
};

use super::api::{Api, ApiError};
use crate::{
    health::Reason,
    telemetry::metrics::{Dropped, metrics},
};

const BURST: u32 = 10;
const REFILL: Duration = Duration::from_secs(60);
const ATTEMPTS: u32 = 4;

pub struct Failure {
    pub id: String,
    pub pod_uid: String,
    pub reason: Reason,
    pub at: SystemTime,
    /// Holds none of the app's output: more people can read Events than logs.
    pub message: String,
}

pub struct Events(mpsc::Sender<Failure>);

impl Events {
    pub fn start(api: Arc<Api>, pod: String) -> Self {
        let (sender, failures) = mpsc::channel(BURST as usize);
        tokio::spawn(publish_all(api, pod, failures));
        Self(sender)
    }

    pub fn publish(&self, failure: Failure) {
        if self.0.try_send(failure).is_err() {
            metrics().dropped(Dropped::Event, 1);
        }
    }
}

async fn publish_all(api: Arc<Api>, pod: String, mut failures: mpsc::Receiver<Failure>) {
    // Each Event adds `REFILL` to this, and it may run at most a burst ahead of the clock.
    let mut paid_until = Instant::now();
    let mut refused_until: Option<Instant> = None;
    while let Some(failure) = failures.recv().await {
        if refused_until.is_some_and(|until| Instant::now() < until) {
            metrics().dropped(Dropped::Event, 1);
            continue;
        }
        paid_until = paid_until.max(Instant::now()) + REFILL;
        sleep_until(paid_until.checked_sub(REFILL * BURST).unwrap_or_else(Instant::now)).await;
        let Err(error) = publish(&api, &pod, &failure).await else { continue };
        metrics().dropped(Dropped::Event, 1);
        if refused_until.is_none() {
            tracing::warn!("cannot publish Events: {}", error.describe());
        }
        refused_until = Some(Instant::now() + error.retry_delay(1));
    }
}

async fn publish(api: &Api, pod: &str, failure: &Failure) -> Result<(), ApiError> {
    // Named after the failure, so that a retry or a restarted sidecar cannot publish it twice.
    let mut hasher = DefaultHasher::new();
    (&failure.pod_uid, &failure.id).hash(&mut hasher);
    let at = humantime::format_rfc3339_seconds(failure.at).to_string();
    let event = json!({
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {"name": format!("{pod:.200}.{:016x}", hasher.finish())},
        "involvedObject": {"apiVersion": "v1", "kind": "Pod", "namespace": api.namespace, "name": pod, "uid": failure.pod_uid},
        "type": "Warning",
        "reason": failure.reason.to_string(),
        "message": format!("{:.1000}", failure.message),
        "source": {"component": "anteroom"},
        "firstTimestamp": at,
        "lastTimestamp": at,
        "count": 1,
    });
    let mut attempts = 0;
    loop {
        attempts += 1;
        match api.call(Method::POST, "events", event.to_string().into(), "create events").await {
            Ok(_) | Err(ApiError::Status { status: StatusCode::CONFLICT, .. }) => return Ok(()),
            Err(error) if matches!(error, ApiError::Misconfigured(_)) || attempts == ATTEMPTS => return Err(error),
            Err(error) => sleep(error.retry_delay(attempts)).await,
        }
    }
}
