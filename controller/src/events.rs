//! Publishing each failure as an Event on its Revision and on its Service.
//!
//! All failures of one container with one reason share an Event, which counts them. It also lists the last ones that it
//! counted, so a controller that sees them again after a restart adds nothing.

use std::{num::NonZeroU16, time::SystemTime};

use futures_util::future::join_all;
use k8s_openapi::{
    api::core::v1::{Event, EventSource, ObjectReference},
    apimachinery::pkg::apis::meta::v1::Time,
    jiff::Timestamp,
};
use kube::{
    Api, Client, ResourceExt,
    api::{ObjectMeta, PostParams},
};
use tokio::{sync::mpsc, time::sleep};
use tracing::{debug, warn};

use crate::{
    failure::Failure,
    fingerprint::Fingerprint,
    metrics::{METRICS, Target},
    pacing::{CallError, RateLimit, back_off, call},
    resources::{KNATIVE_API, Owner, Pod},
    settings::NAME,
};

const COUNTED_ANNOTATION: &str = "anteroom/counted";
/// A pod's status shows at most two exits of a container.
const MAX_COUNTED: usize = 4;
const WORKERS: usize = 8;
/// For each worker.
const MAX_WAITING: usize = 2048;
/// With the back-off, that is about three minutes.
const ATTEMPTS: u32 = 14;

struct PendingEvent {
    kind: &'static str,
    about: Owner,
    namespace: String,
    id: Fingerprint,
    series: Fingerprint,
    reason: String,
    /// More people can read Events than logs, so it never has the termination message.
    message: String,
    at: SystemTime,
}

pub struct Events(Vec<mpsc::Sender<PendingEvent>>);

/// The future publishes for as long as it is polled.
pub fn start(client: Client, per_second: NonZeroU16) -> (Events, impl Future<Output = ()>) {
    let (senders, queues): (_, Vec<_>) = (0..WORKERS).map(|_| mpsc::channel(MAX_WAITING)).unzip();
    let publishing = async move {
        let rate = RateLimit::new(per_second);
        join_all(queues.into_iter().map(|queue| publish_all(&client, &rate, queue))).await;
    };
    (Events(senders), publishing)
}

impl Events {
    pub fn publish(&self, pod: &Pod, failure: &Failure) {
        for (kind, about) in [("Revision", pod.revision()), ("Service", pod.service())] {
            let Some(about) = about else { continue };
            let pending = PendingEvent {
                kind,
                about,
                namespace: pod.namespace().unwrap_or_default(),
                id: failure.id,
                series: Fingerprint::of(&[kind, &failure.series.to_string()]),
                reason: failure.reason.clone(),
                message: failure.summary.clone(),
                at: failure.finished.unwrap_or_else(SystemTime::now),
            };
            // One Event always has the same worker, so its failures are counted in order.
            if let Err(error) = self.0[pending.series.shard(WORKERS)].try_send(pending) {
                debug!("dropping an Event: {error}");
                METRICS.dropped_events.inc();
            }
        }
    }
}

async fn publish_all(client: &Client, rate: &RateLimit, mut queue: mpsc::Receiver<PendingEvent>) {
    while let Some(pending) = queue.recv().await {
        let api = Api::namespaced(client.clone(), &pending.namespace);
        for attempt in 1..=ATTEMPTS {
            let Err(error) = publish(&api, rate, &pending).await else { break };
            // A namespace that is being deleted refuses new objects for good, and must not hold up the others.
            if attempt == ATTEMPTS || matches!(error.code(), Some(400 | 403 | 404 | 422)) {
                warn!(
                    "cannot publish an Event for {} {}/{}: {error}",
                    pending.kind, pending.namespace, pending.about.name
                );
                METRICS.dropped_events.inc();
                break;
            }
            debug!("cannot publish an Event, and will try again: {error}");
            sleep(back_off(attempt)).await;
        }
    }
}

async fn publish(api: &Api<Event>, rate: &RateLimit, pending: &PendingEvent) -> Result<(), CallError> {
    let name = format!("{}.{}", pending.about.name, pending.series);
    let id = pending.id.to_string();
    rate.turn().await;
    let existing = call(api.get_opt(&name)).await?;
    let is_new = existing.is_none();
    let mut event = existing.unwrap_or_else(|| pending.first_event(&name));
    let counted = event.annotations_mut().entry(COUNTED_ANNOTATION.into()).or_default();
    if counted.split_whitespace().any(|counted| counted == id) {
        return Ok(());
    }
    *counted =
        [id.as_str()].into_iter().chain(counted.split_whitespace()).take(MAX_COUNTED).collect::<Vec<_>>().join(" ");
    event.count = Some(event.count.unwrap_or(0).saturating_add(1));
    event.last_timestamp = pending.time();
    let params = PostParams { field_manager: Some(NAME.into()), ..PostParams::default() };
    let result =
        if is_new { call(api.create(&params, &event)).await } else { call(api.replace(&name, &params, &event)).await };
    METRICS.count_write(Target::Event, result).map(drop)
}

impl PendingEvent {
    fn time(&self) -> Option<Time> {
        Timestamp::try_from(self.at).ok().map(Time)
    }

    fn first_event(&self, name: &str) -> Event {
        Event {
            metadata: ObjectMeta { name: Some(name.into()), ..ObjectMeta::default() },
            involved_object: ObjectReference {
                api_version: Some(KNATIVE_API.into()),
                kind: Some(self.kind.into()),
                namespace: Some(self.namespace.clone()),
                name: Some(self.about.name.clone()),
                uid: self.about.uid.clone(),
                ..ObjectReference::default()
            },
            type_: Some("Warning".into()),
            reason: Some(self.reason.clone()),
            message: Some(self.message.clone()),
            source: Some(EventSource { component: Some(NAME.into()), host: None }),
            reporting_component: Some(NAME.into()),
            first_timestamp: self.time(),
            ..Event::default()
        }
    }
}
