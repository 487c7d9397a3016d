//! The current state of all revisions, for `/status`, the metrics and the error pages.

use std::{sync::Arc, time::SystemTime};

use parking_lot::Mutex;
use rustix::process::Pid;
use tokio::sync::watch;

use crate::{
    health::{Conditions, Exit, Gate, Health, Reason, Verdict},
    process::{Output, Spec},
    proxy::{Diagnose, Diagnosis, Serving, Subject},
    upstream::{Replica, RevisionId, Route},
};

#[derive(Clone)]
pub struct RevisionView {
    pub name: String,
    pub is_routed: bool,
    pub ready_replicas: usize,
    pub conditions: Conditions,
    pub restarts: u32,
    pub last_exit: Option<Exit>,
    pub created: SystemTime,
    /// `None` when something else runs the app.
    pub spec: Option<Arc<Spec>>,
    /// The main process of each replica.
    pub pids: Vec<Pid>,
}

/// How many replicas have to be ready for their revision to be.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Quorum {
    All,
    Any,
}

impl RevisionView {
    pub fn new(name: String) -> Self {
        let created = SystemTime::now();
        let (is_routed, ready_replicas, restarts, last_exit, spec, pids) = Default::default();
        let conditions = Conditions::deploying(created);
        Self { name, is_routed, ready_replicas, conditions, restarts, last_exit, created, spec, pids }
    }

    /// What it has printed lately.
    fn output(&self, live: Option<&Output>) -> String {
        // During a restart the new process has printed nothing yet, and the exit is still the news.
        let reason = self.conditions.ready.verdict.reason;
        let was_killed = matches!(reason, Some(Reason::LivenessProbeFailed | Reason::StartupProbeFailed));
        let exit = self.last_exit.as_ref().filter(|exit| was_killed || reason == Some(exit.reason()));
        exit.map(|exit| exit.output.clone()).or_else(|| live.map(Output::text)).unwrap_or_default()
    }

    pub(super) fn refresh(&mut self, replicas: &[Health], quorum: Quorum) {
        let now = SystemTime::now();
        self.ready_replicas = replicas.iter().filter(|health| health.is_ready()).count();
        let exits = self.last_exit.iter().chain(replicas.iter().filter_map(Health::last_exit));
        self.last_exit = exits.max_by_key(|exit| exit.finished_at).cloned();
        self.conditions.container_healthy.update(Verdict::worst(replicas.iter().map(Health::container_healthy)), now);
        let is_enough = quorum == Quorum::Any && self.ready_replicas > 0;
        self.conditions
            .ready
            .update(if is_enough { Verdict::holds() } else { Verdict::worst(replicas.iter().map(Health::ready)) }, now);
    }
}

/// Serves from the replicas that take requests. Without any, requests wait unless every replica has failed.
pub(super) fn route<'a>(
    replicas: impl Iterator<Item = (&'a Arc<Replica>, &'a Health)>,
    quorum: Quorum,
) -> Route<Arc<Replica>> {
    let (mut serving, mut waiting, mut failed) = (Vec::new(), None, None);
    for (replica, health) in replicas {
        match health.gate() {
            Gate::Go => serving.push(Arc::clone(replica)),
            Gate::Wait(reason) => waiting = Some(reason),
            Gate::Refuse(reason) => failed = Some(reason),
        }
    }
    match (quorum, waiting, failed) {
        (Quorum::All, _, Some(reason)) => Route::Refuse(reason),
        (Quorum::Any, ..) if !serving.is_empty() => Route::Serve(serving),
        (_, None, Some(reason)) => Route::Refuse(reason),
        (_, reason, _) => Route::Hold(reason.unwrap_or(Reason::Deploying)),
    }
}

#[derive(Clone)]
pub struct Snapshot {
    /// Oldest first.
    pub revisions: Vec<RevisionView>,
    /// The routed revision, or the newest if none is routed.
    pub current: RevisionView,
    /// A deploy that is under way beside the routed revision, or the last one if it failed.
    pub attempt: Option<Attempt>,
    pub is_scaled_to_zero: bool,
    pub(super) output: Option<Arc<Output>>,
    pub serving: Option<Arc<Replica>>,
    /// What a deploy inherits.
    pub(super) base: Option<Arc<Spec>>,
    /// Where a rollback goes.
    pub(super) previous: Option<RevisionId>,
}

#[derive(Clone)]
pub struct Attempt {
    pub view: RevisionView,
    pub output: Option<Arc<Output>>,
}

impl Snapshot {
    pub(super) fn of(only: RevisionView) -> Self {
        let (attempt, is_scaled_to_zero, output, serving, base, previous) = Default::default();
        Self {
            revisions: vec![only.clone()],
            current: only,
            attempt,
            is_scaled_to_zero,
            output,
            serving,
            base,
            previous,
        }
    }

    /// What the current revision has printed lately.
    pub fn output(&self) -> String {
        self.current.output(self.output.as_deref())
    }
}

pub struct StatusStore {
    snapshot: watch::Sender<Arc<Snapshot>>,
    draining_since: Mutex<Option<SystemTime>>,
}

impl StatusStore {
    pub fn new(first: String) -> &'static Self {
        let snapshot = watch::Sender::new(Arc::new(Snapshot::of(RevisionView::new(first))));
        crate::forever(Self { snapshot, draining_since: Mutex::default() })
    }

    pub(super) fn publish(&self, snapshot: Snapshot) {
        self.snapshot.send_replace(Arc::new(snapshot));
    }

    pub fn begin_draining(&self) {
        self.draining_since.lock().get_or_insert_with(SystemTime::now);
    }

    pub fn snapshot(&self) -> Arc<Snapshot> {
        let mut snapshot = Arc::clone(&self.snapshot.borrow());
        if let Some(since) = *self.draining_since.lock() {
            let ready = &mut Arc::make_mut(&mut snapshot).current.conditions.ready;
            ready.update(Verdict::fails(Reason::Draining, "shutting down"), since);
        }
        snapshot
    }

    /// Resolves as soon as `find` finds something in the status.
    pub async fn until<T>(&self, mut find: impl FnMut(&Snapshot) -> Option<T>) -> T {
        let mut changes = self.snapshot.subscribe();
        loop {
            if let Some(found) = find(&self.snapshot()) {
                return found;
            }
            // The sender is our own, so it cannot have gone.
            changes.changed().await.unwrap_or_default();
        }
    }
}

impl Diagnose for StatusStore {
    fn diagnose(&self, subject: Subject) -> Diagnosis {
        let snapshot = self.snapshot();
        let (view, output, serving) = match (&snapshot.attempt, subject) {
            (Some(Attempt { view, output }), Subject::LastEdit) => (view, output, Serving::OlderVersion),
            _ if snapshot.is_scaled_to_zero => (&snapshot.current, &snapshot.output, Serving::OnDemand),
            _ => (
                &snapshot.current,
                &snapshot.output,
                snapshot.serving.clone().map_or(Serving::Nothing, Serving::Replica),
            ),
        };
        Diagnosis { ready: view.conditions.ready.verdict.clone(), output: view.output(output.as_deref()), serving }
    }
}
