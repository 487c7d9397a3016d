//! Bringing one Revision's condition, and the label on its Deployment, in line with its replicas.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::{Duration, SystemTime},
};

use k8s_openapi::api::apps::v1::Deployment;
use kube::{
    Api, Client, ResourceExt,
    api::{Patch, PatchParams},
    runtime::{
        controller::Action,
        reflector::{ObjectRef, Store},
    },
};
use parking_lot::Mutex;
use serde_json::json;
use tokio::time::Instant;
use tracing::{debug, info, warn};

use crate::{
    condition::{self, History, REPLICAS_HEALTHY},
    fingerprint::Fingerprint,
    metrics::{METRICS, Target},
    pacing::{CallError, RateLimit, back_off, call},
    replicas::Replicas,
    resources::{Condition, Revision, Status, deployment_name},
    settings::{ControllerSettings, NAME},
};

/// Knative's reconciler wakes on any change to the Deployment. This one leaves its generation, and so its pods, alone.
pub const WAKE_LABEL: &str = "anteroom/failed-start";
/// Between two writes for one Revision, so that a crowd of its pods failing together costs a few.
const MIN_INTERVAL: Duration = Duration::from_millis(300);
const AVAILABILITY_POLL: Duration = Duration::from_secs(1);

pub struct Reconciler {
    client: Client,
    fail_after: u32,
    history_complete_at: Instant,
    rate: RateLimit,
    pub replicas: Arc<Mutex<Replicas>>,
    /// By uid, for the Revisions that have had a failure. It is a cache: losing it costs at most a write that changes nothing.
    records: Mutex<HashMap<String, Record>>,
    /// The uids of the Revisions that have been seen ready.
    proven: Mutex<HashSet<Fingerprint>>,
}

#[derive(Clone, Default, PartialEq)]
struct Record {
    condition: Option<Condition>,
    label: Option<Fingerprint>,
    not_before: Option<Instant>,
    failures: u32,
}

impl Reconciler {
    pub fn new(client: Client, settings: &ControllerSettings) -> Self {
        Self {
            client,
            fail_after: settings.fail_after,
            history_complete_at: Instant::now() + settings.recovery_period,
            rate: RateLimit::new(settings.write_rate),
            replicas: Arc::new(Mutex::new(Replicas::new(settings.recovery_period))),
            records: Mutex::default(),
            proven: Mutex::default(),
        }
    }

    pub async fn reconcile(revision: Arc<Revision>, this: Arc<Self>) -> Result<Action, CallError> {
        let uid = revision.uid().unwrap_or_default();
        if *revision.readiness() == Status::True {
            this.proven.lock().insert(Fingerprint::of(&[&uid]));
        }
        let mut record = this.records.lock().get(&uid).cloned().unwrap_or_default();
        let result = this.write(&revision, &mut record).await;
        if record != Record::default() {
            this.records.lock().insert(uid, record);
        }
        Ok(result?.map_or_else(Action::await_change, |again| Action::requeue(again - Instant::now())))
    }

    pub fn retry(revision: Arc<Revision>, error: &CallError, this: Arc<Self>) -> Action {
        let mut records = this.records.lock();
        let record = records.entry(revision.uid().unwrap_or_default()).or_default();
        let pause = back_off(record.failures);
        // A conflict is usual while Knative works on the Revision, and its next version is already on the way to us.
        if error.code() == Some(409) {
            debug!("{}: it has changed meanwhile", ObjectRef::from_obj(&*revision));
        } else {
            warn!("{}: cannot write, and will try again: {error}", ObjectRef::from_obj(&*revision));
            record.not_before = Some(Instant::now() + pause);
        }
        record.failures = record.failures.saturating_add(1);
        Action::requeue(pause)
    }

    /// Returns when to look again, if nothing changes before.
    async fn write(&self, revision: &Revision, record: &mut Record) -> Result<Option<Instant>, CallError> {
        let now = Instant::now();
        let current = revision.condition(REPLICAS_HEALTHY);
        if revision.metadata.deletion_timestamp.is_some() {
            return Ok(None);
        }
        if let Some(not_before) = record.not_before.filter(|&not_before| now < not_before) {
            return Ok(Some(not_before));
        }
        let summary = self.replicas.lock().summary(revision, now);
        let history = if now < self.history_complete_at { History::Partial } else { History::Complete };
        // What we wrote wins over what the Revision says, which may be older, or another writer's stale copy.
        let last = record.condition.as_ref().or(current);
        let desired = condition::desired(revision, last, &summary, history, SystemTime::now());
        let is_waiting_for_history =
            history == History::Partial && desired.as_ref().is_some_and(|it| it.status == Status::False);
        if let Some(desired) = desired.as_ref().filter(|&desired| Some(desired) != current) {
            if summary.shows_failures && self.would_fail_a_serving_revision(revision).await? {
                // A Deployment's status follows its pods' with a delay, and nothing tells us when it has.
                return Ok((summary.ready > 0).then(|| Instant::now() + AVAILABILITY_POLL));
            }
            self.write_condition(revision, desired).await?;
            record.not_before = Some(Instant::now() + MIN_INTERVAL);
        }
        record.condition = desired;
        // A Revision that Knative has marked failed by itself may have been ready before we watched.
        let may_have_been_ready = self.proven.lock().contains(&Fingerprint::of(&[&revision.uid().unwrap_or_default()]))
            || (*revision.readiness() == Status::False && record.label.is_none());
        if let Some(label) =
            condition::wake_up(&summary, may_have_been_ready, self.fail_after).filter(|&it| Some(it) != record.label)
        {
            self.wake_knative(revision, label).await?;
            record.label = Some(label);
            record.not_before = Some(Instant::now() + MIN_INTERVAL);
        }
        record.failures = 0;
        Ok(summary.expires.into_iter().chain(is_waiting_for_history.then_some(self.history_complete_at)).min())
    }

    /// Any write makes Knative look at the pods. If the Deployment has none available and one shows an exit, it marks the
    /// Service as not ready, though the next start may well work. The Events tell of the exit meanwhile.
    async fn would_fail_a_serving_revision(&self, revision: &Revision) -> Result<bool, CallError> {
        if *revision.readiness() != Status::True {
            return Ok(false);
        }
        let api = self.api::<Deployment>(revision);
        let name = deployment_name(&revision.name_any());
        self.rate.turn().await;
        Ok(call(api.get_opt(&name)).await?.is_some_and(|Deployment { spec, status, .. }| {
            let available = status.and_then(|status| status.available_replicas).unwrap_or(0);
            spec.and_then(|spec| spec.replicas) != Some(0) && available == 0
        }))
    }

    async fn write_condition(&self, revision: &Revision, ours: &Condition) -> Result<(), CallError> {
        let mut conditions: Vec<_> = revision.status.conditions.iter().collect();
        match conditions.iter_mut().find(|condition| condition.kind == REPLICAS_HEALTHY) {
            Some(old) => *old = ours,
            None => conditions.insert(conditions.partition_point(|condition| condition.kind < ours.kind), ours),
        }
        self.rate.turn().await;
        let result = replace_conditions(&self.api(revision), revision, &conditions).await;
        METRICS.count_write(Target::Revision, result)?;
        let reason = ours.reason.as_deref().unwrap_or_default();
        info!("{}: {REPLICAS_HEALTHY}={:?} {reason}", ObjectRef::from_obj(revision), ours.status);
        Ok(())
    }

    async fn wake_knative(&self, revision: &Revision, label: Fingerprint) -> Result<(), CallError> {
        let patch = Patch::Merge(json!({"metadata": {"labels": {WAKE_LABEL: label.to_string()}}}));
        let api = self.api::<Deployment>(revision);
        let name = deployment_name(&revision.name_any());
        self.rate.turn().await;
        match METRICS.count_write(Target::Deployment, call(api.patch_metadata(&name, &patch_params(), &patch)).await) {
            Err(error) if error.code() == Some(404) => debug!("there is no Deployment {name} to label"),
            result => drop(result?),
        }
        Ok(())
    }

    fn api<K>(&self, beside: &Revision) -> Api<K>
    where
        K: kube::Resource<Scope = kube::core::NamespaceResourceScope, DynamicType = ()>,
    {
        Api::namespaced(self.client.clone(), &beside.namespace().unwrap_or_default())
    }

    /// Forgets the Revisions that have been deleted, and failures that no longer count.
    pub fn prune(&self, revisions: &Store<Revision>) {
        let mut replicas = self.replicas.lock();
        replicas.prune(Instant::now());
        METRICS.pods.set(replicas.count() as i64);
        replicas.kubelet_events.prune(SystemTime::now());
        let existing: HashSet<Fingerprint> =
            revisions.state().iter().filter_map(|it| Some(Fingerprint::of(&[it.metadata.uid.as_ref()?]))).collect();
        self.records.lock().retain(|uid, _| existing.contains(&Fingerprint::of(&[uid])));
        self.proven.lock().retain(|uid| existing.contains(uid));
    }
}

/// The list can only be replaced whole. The version makes that fail if the Revision has changed since it was read.
pub async fn replace_conditions(
    api: &Api<Revision>,
    revision: &Revision,
    conditions: &[&Condition],
) -> Result<Revision, CallError> {
    let version = &revision.metadata.resource_version;
    let patch = json!({"metadata": {"resourceVersion": version}, "status": {"conditions": conditions}});
    call(api.patch_status(&revision.name_any(), &patch_params(), &Patch::Merge(patch))).await
}

pub fn patch_params() -> PatchParams {
    PatchParams { field_manager: Some(NAME.into()), ..PatchParams::default() }
}
