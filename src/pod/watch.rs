//! When to watch the Pod, and what to make of it.

use std::{
    path::PathBuf,
    pin::pin,
    sync::Arc,
    time::{Duration, SystemTime},
};

use anyhow::Context;
use bytes::Bytes;
use http::{Method, StatusCode};
use tokio::{
    sync::watch,
    time::{Instant, sleep, sleep_until, timeout, timeout_at},
};
use tracing::{debug, warn};

use super::{
    api::{self, Api, ApiError},
    events::{Events, Failure},
    model::{Pod, PodList, WatchEvent},
    tracker::{AppState, ContainerExit, Tracker},
};
use crate::{
    client::{self, Lines},
    health::{Event, Health, Reason, StartError, Verdict},
    monitor::HealthMonitor,
    probe::Prober,
};

/// With `auto`, how long a start is left undisturbed. The first list shows whatever happened meanwhile.
const FIRST_LOOK: Duration = Duration::from_millis(1500);
/// etcd stores no object above 1.5 MiB.
const MAX_OBJECT_BYTES: usize = 3 * 1024 * 1024;
/// The server ends each watch within this range of seconds, which also uncovers a dead connection.
const WATCH_SECONDS: std::ops::Range<u64> = 300..600;
/// A watch that ends sooner counts as a failure, so that renewing it cannot become a tight loop.
const HEALTHY_WATCH: Duration = Duration::from_secs(5);
const RIGHT: &str = "list and watch pods";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Mode {
    /// If the pod has the right. A refusal is reported, and asked about again, only when the app is in trouble
    #[default]
    Auto,
    /// Always, and any failure to is reported
    On,
    Off,
}

pub struct PodWatchSettings {
    pub mode: Mode,
    pub server: Option<String>,
    pub account: PathBuf,
    pub namespace: String,
    pub pod: String,
    pub app_port: u16,
    pub hold_timeout: Duration,
}

struct Watcher<D> {
    mode: Mode,
    api: Arc<Api>,
    pod: String,
    hold_timeout: Duration,
    tracker: Tracker,
    events: Events,
    monitor: Arc<HealthMonitor>,
    prober: Arc<Prober>,
    is_draining: D,
    last_start_error: Option<StartError>,
    last_helper_error: Option<Reason>,
    last_complaint: Option<String>,
}

pub async fn watch(
    settings: PodWatchSettings,
    monitor: Arc<HealthMonitor>,
    prober: Arc<Prober>,
    is_draining: impl Fn() -> bool,
) {
    let PodWatchSettings { mode, server, account, namespace, pod, app_port, hold_timeout } = settings;
    if mode == Mode::Off || (mode == Mode::Auto && server.is_none()) {
        return;
    }
    let mut health = monitor.subscribe();
    let api = Arc::new(Api { server, account, namespace });
    let watcher = Watcher {
        mode,
        events: Events::start(Arc::clone(&api), pod.clone()),
        api,
        pod,
        hold_timeout,
        tracker: Tracker::new(app_port),
        monitor,
        prober,
        is_draining,
        last_start_error: None,
        last_helper_error: None,
        last_complaint: None,
    };
    // Setting up TLS takes a moment that the first probe and the first request should not wait for.
    let _ = match mode {
        Mode::On => timeout(Duration::from_millis(50), until(&mut health, Health::is_ready)).await,
        _ => timeout(FIRST_LOOK, until(&mut health, |health| health.has_been_ready() && !health.is_ready())).await,
    };
    watcher.follow(health).await;
}

async fn until(health: &mut watch::Receiver<Health>, condition: impl Fn(&Health) -> bool) {
    let _ = health.wait_for(condition).await;
}

impl<D: Fn() -> bool> Watcher<D> {
    async fn follow(mut self, mut health: watch::Receiver<Health>) {
        let mut version = None;
        let mut failures = 0_u32;
        loop {
            let began = Instant::now();
            let mut result = self.list_and_watch(&mut version).await;
            if began.elapsed() > HEALTHY_WATCH + api::TIMEOUT {
                failures = 0;
                self.last_complaint = None;
            } else if began.elapsed() < HEALTHY_WATCH {
                result = result.and(Err(ApiError::passing("the watch ended early")));
            }
            let Err(error) = result else { continue };
            if matches!(error, ApiError::Status { status: StatusCode::GONE, .. }) {
                version = None;
            }
            failures = failures.saturating_add(1);
            let next_attempt = Instant::now() + error.retry_delay(failures);
            // Most pods were never meant to have the right, and nobody misses a reason while the app is well.
            if self.mode == Mode::Auto {
                debug!("cannot watch the Pod: {}", error.describe());
                let mut trouble = pin!(until(&mut health, |health| !health.is_ready()));
                if matches!(error, ApiError::Misconfigured(_)) {
                    trouble.await;
                } else if timeout_at(next_attempt, &mut trouble).await.is_err() {
                    continue;
                }
                if (self.is_draining)() {
                    return;
                }
            }
            self.complain(&error);
            sleep_until(next_attempt).await;
        }
    }

    /// Once for each thing that a person could fix, and once for all other errors.
    fn complain(&mut self, error: &ApiError) {
        let complaint = if matches!(error, ApiError::Misconfigured(_)) { error.describe() } else { String::new() };
        if self.last_complaint.replace(complaint.clone()) != Some(complaint) {
            warn!("cannot watch the Pod, so exits have no reason; traffic is not affected: {}", error.describe());
        }
    }

    async fn list_and_watch(&mut self, version: &mut Option<String>) -> Result<(), ApiError> {
        let pods = format!("pods?fieldSelector=metadata.name%3D{}", self.pod);
        if version.is_none() {
            // Version 0 is served from the API server's cache, and never reaches etcd.
            let mut response =
                self.api.call(Method::GET, &format!("{pods}&resourceVersion=0"), Bytes::new(), RIGHT).await?;
            let body = timeout(api::TIMEOUT, client::collect(response.body_mut(), MAX_OBJECT_BYTES)).await??.to_bytes();
            let list: PodList = serde_json::from_slice(&body).context("the Pod list is not readable")?;
            for pod in &list.items {
                self.observe(pod).await;
            }
            *version = Some(list.metadata.resource_version);
        }
        let from = version.as_deref().unwrap_or("0");
        let seconds = fastrand::u64(WATCH_SECONDS);
        let query =
            format!("{pods}&watch=true&allowWatchBookmarks=true&resourceVersion={from}&timeoutSeconds={seconds}");
        let response = self.api.call(Method::GET, &query, Bytes::new(), RIGHT).await?;
        let mut lines = Lines::new(response.into_body(), MAX_OBJECT_BYTES);
        let deadline = Instant::now() + Duration::from_secs(seconds) + api::TIMEOUT;
        loop {
            let line = timeout_at(deadline, lines.next()).await?;
            // Resuming would only fetch an unreadable line again, so those start over with a list.
            let resume_from = version.take();
            let Some(line) = line? else {
                *version = resume_from;
                return Ok(());
            };
            let pod = match serde_json::from_slice(&line).context("a watch event is not readable")? {
                WatchEvent::Added(pod) | WatchEvent::Modified(pod) => {
                    self.observe(&pod).await;
                    pod
                }
                WatchEvent::Deleted(pod) | WatchEvent::Bookmark(pod) => pod,
                WatchEvent::Error { code } => {
                    let status = code.and_then(|code| StatusCode::from_u16(code).ok()).unwrap_or(StatusCode::GONE);
                    return Err(ApiError::Status { status, retry_after: None });
                }
            };
            *version = Some(pod.metadata.resource_version);
        }
    }

    async fn observe(&mut self, pod: &Pod) {
        let changes = self.tracker.observe(pod);
        if pod.metadata.deletion_timestamp.is_some() || (self.is_draining)() {
            return;
        }
        let publish = |id, reason, message, at| {
            self.events.publish(Failure { id, pod_uid: pod.metadata.uid.clone(), reason, message, at })
        };
        self.monitor.report(Event::RestartCount(changes.restarts));
        for ContainerExit { exit, of_app, id } in changes.exits {
            publish(id, exit.reason(), exit.verdict().message.public().to_owned(), exit.finished_at);
            // kubelet cuts its times to whole seconds.
            let is_old =
                self.monitor.health().last_pass().is_some_and(|pass| exit.finished_at + Duration::from_secs(1) <= pass);
            let is_over = !of_app || is_old || self.is_serving().await;
            self.monitor.report(if is_over { Event::ExitedEarlier(exit) } else { Event::Exited(exit) });
        }
        match changes.app {
            AppState::Running => self.monitor.report(Event::ContainerRunning),
            AppState::BackingOff(back_off) if back_off > self.hold_timeout => self.monitor.report(Event::LongBackOff),
            AppState::BackingOff(_) => self.monitor.report(Event::ShortBackOff),
            AppState::CannotStart(kind, why) if !self.monitor.health().is_ready() => {
                let reason =
                    if kind == StartError::Passing { Reason::RevisionCreationRetrying } else { Reason::RevisionFailed };
                // kubelet alternates between two wordings of one problem, so the reason alone is what is published once.
                if self.last_start_error.replace(kind) != Some(kind) {
                    publish(reason.to_string(), reason, why.summary().to_owned(), SystemTime::now());
                }
                self.monitor.report(Event::CannotStart(kind, why));
            }
            _ => {}
        }
        if let Some(Verdict {
            reason: Some(reason @ (Reason::RevisionCreationRetrying | Reason::RevisionFailed)),
            message,
            ..
        }) = &changes.helper_down
            && self.last_helper_error.replace(*reason) != Some(*reason)
        {
            publish(format!("helper {reason}"), *reason, message.summary().to_owned(), SystemTime::now());
        }
        self.monitor.report(Event::HelperDown(changes.helper_down));
    }

    /// The report of an exit may come after its successor already serves, or before any probe has missed the app.
    async fn is_serving(&self) -> bool {
        // An app that is slow to answer is there; a dead one refuses at once.
        let was_ready = self.monitor.health().is_ready();
        was_ready
            && tokio::select! {
                ready = self.prober.check_once() => ready,
                () = sleep(Duration::from_millis(500)) => true,
            }
    }
}
