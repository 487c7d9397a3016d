//! The acting replica's work: follow the pods, and reconcile each Revision when it or one of its pods changes.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use futures_util::{StreamExt, future::join, stream};
use kube::{
    Api, Client, Resource,
    core::NamespaceResourceScope,
    runtime::{
        Controller, WatchStreamExt, controller,
        reflector::ObjectRef,
        watcher::{self, Event, watcher},
    },
};
use tokio::{
    sync::Notify,
    time::{Instant, sleep, timeout},
};
use tracing::{debug, info, warn};

use crate::{
    events::{self, Events},
    inquiry,
    kubelet_events::KILLING,
    metrics::METRICS,
    reconcile::Reconciler,
    replicas::Source,
    resources::{KubeletEvent, Pod, REVISION_LABEL, Revision},
    settings::ControllerSettings,
    unready::FAILED_MOUNT,
};

/// One page is in memory at a time.
pub const PAGE_SIZE: u32 = 250;
/// Renewing a watch uncovers a connection that has died silently.
const WATCH_SECONDS: u32 = 120;
const CONCURRENT_RECONCILES: u16 = 16;
/// How long the pods wait for the list of kubelet's Events, without which an exit is named by its code.
const EVENTS_WAIT: Duration = Duration::from_secs(5);
const PRUNE_EVERY: Duration = Duration::from_secs(10);

/// Works until it is dropped.
pub async fn run(client: Client, settings: &ControllerSettings) {
    let (events, publishing) = events::start(client.clone(), settings.write_rate);
    let reconciler = Arc::new(Reconciler::new(client.clone(), settings));
    let config = watcher::Config::default().page_size(PAGE_SIZE).timeout(WATCH_SECONDS);
    let pods = watcher(api::<Pod>(&client, settings), config.clone().labels(REVISION_LABEL)).default_backoff();
    let mut pods = Box::pin(pods.filter_map(async |event| event.inspect_err(|error| complain("pods", error)).ok()));

    let kills_listed = Notify::new();
    let follow_events = |reason: &'static str| {
        let selector = format!("involvedObject.kind=Pod,reason={reason}");
        let found = watcher(api::<KubeletEvent>(&client, settings), config.clone().fields(&selector)).default_backoff();
        let reconciler = &reconciler;
        let kills_listed = &kills_listed;
        found.for_each(move |event| {
            match event {
                Ok(Event::Apply(event) | Event::InitApply(event)) => {
                    reconciler.replicas.lock().kubelet_events.note(&event)
                }
                Ok(Event::InitDone) if reason == KILLING => kills_listed.notify_one(),
                Ok(_) => {}
                Err(error) => complain("Events", &error),
            }
            std::future::ready(())
        })
    };
    let following_events = join(follow_events(KILLING), follow_events(FAILED_MOUNT));

    let reconciling = async {
        timeout(EVENTS_WAIT, kills_listed.notified())
            .await
            .unwrap_or_else(|_| debug!("going on without kubelet's Events"));
        // Half a list could show a Revision as having no ready replica.
        while let Some(event) = pods.next().await {
            let is_complete = matches!(event, Event::InitDone);
            apply(event, &reconciler, &events);
            if is_complete {
                break;
            }
        }
        let count = reconciler.replicas.lock().count();
        METRICS.pods.set(count as i64);
        info!("watching {count} pods");

        let owned = Arc::clone(&reconciler);
        let controller = Controller::new(api::<Revision>(&client, settings), config.clone())
            .with_config(controller::Config::default().concurrency(CONCURRENT_RECONCILES))
            .reconcile_on(inquiry::changes(Arc::clone(&reconciler.replicas)))
            .reconcile_on(pods.flat_map(move |event| stream::iter(apply(event, &owned, &events))));
        let revisions = controller.store();
        let pruning = async {
            loop {
                sleep(PRUNE_EVERY).await;
                reconciler.prune(&revisions);
            }
        };
        let results = controller.run(Reconciler::reconcile, Reconciler::retry, Arc::clone(&reconciler));
        let logging = results.for_each(async |result| match result {
            Err(controller::Error::QueueError(error)) => complain("Revisions", &error),
            Err(error) => debug!("{error}"),
            Ok(_) => {}
        });
        tokio::select! {
            () = logging => {}
            () = pruning => {}
        }
    };
    tokio::select! {
        () = reconciling => {}
        () = publishing => {}
        _ = following_events => {}
    }
}

pub fn api<K: Resource<Scope = NamespaceResourceScope, DynamicType = ()>>(
    client: &Client,
    settings: &ControllerSettings,
) -> Api<K> {
    match &settings.namespace {
        Some(namespace) => Api::namespaced(client.clone(), namespace),
        None => Api::all(client.clone()),
    }
}

fn complain(what: &str, error: &watcher::Error) {
    if matches!(error, watcher::Error::WatchError(status) if status.code == 410) {
        return debug!("the watch of {what} has expired, so they are listed again");
    }
    METRICS.watch_errors.inc();
    warn!("cannot watch {what}, and will try again: {error}");
}

/// Returns the Revisions that the event concerns.
fn apply(event: Event<Pod>, reconciler: &Reconciler, events: &Events) -> Vec<ObjectRef<Revision>> {
    let mut replicas = reconciler.replicas.lock();
    let now = Instant::now();
    let (pod, source) = match event {
        Event::Init => {
            replicas.begin_list();
            return Vec::new();
        }
        Event::InitDone => return replicas.end_list(now),
        Event::Delete(pod) => {
            replicas.remove(&pod, now);
            return Vec::from_iter(pod.revision_ref());
        }
        Event::InitApply(pod) => (pod, Source::List(SystemTime::now())),
        Event::Apply(pod) => (pod, Source::Watch),
    };
    for failure in replicas.observe(&pod, source, now) {
        METRICS.count_failure(failure.kind);
        events.publish(&pod, &failure);
    }
    Vec::from_iter(pod.revision_ref())
}
