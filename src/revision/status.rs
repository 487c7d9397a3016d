//! The current state of all revisions, for `/status`, the metrics and the error pages.

use std::{sync::Arc, time::SystemTime};

use parking_lot::Mutex;

use crate::{
    health::{Conditions, Exit, Gate, Health, Reason, Verdict},
    process::Output,
    proxy::{Diagnose, Diagnosis},
    upstream::{Replica, Route},
};

#[derive(Clone)]
pub struct RevisionView {
    pub name: String,
    pub is_routed: bool,
    pub ready_replicas: usize,
    pub conditions: Conditions,
    pub restarts: u32,
    pub last_exit: Option<Exit>,
}

/// How many replicas have to be ready for their revision to be.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Quorum {
    All,
    Any,
}

impl RevisionView {
    pub fn new(name: String) -> Self {
        let conditions = Conditions::deploying(SystemTime::now());
        Self { name, is_routed: false, ready_replicas: 0, conditions, restarts: 0, last_exit: None }
    }

    pub(super) fn refresh(&mut self, replicas: &[Health], quorum: Quorum) {
        let now = SystemTime::now();
        self.ready_replicas = replicas.iter().filter(|health| health.is_ready()).count();
        self.restarts = replicas.iter().map(Health::restarts).fold(0, u32::saturating_add);
        self.last_exit = replicas.iter().filter_map(Health::last_exit).max_by_key(|exit| exit.finished_at).cloned();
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
    pub(super) output: Option<Arc<Output>>,
    pub(super) serving: Option<Arc<Replica>>,
}

impl Snapshot {
    /// What the current revision has printed lately.
    pub fn output(&self) -> String {
        // During a restart the new process has printed nothing yet, and the exit is still the news.
        let reason = self.current.conditions.ready.verdict.reason;
        let exit = self.current.last_exit.as_ref().filter(|exit| reason == Some(exit.reason()));
        exit.map(|exit| exit.output.clone())
            .or_else(|| self.output.as_ref().map(|output| output.text()))
            .unwrap_or_default()
    }
}

pub struct StatusStore {
    snapshot: Mutex<Arc<Snapshot>>,
    draining_since: Mutex<Option<SystemTime>>,
}

impl StatusStore {
    pub fn new(first: String) -> &'static Self {
        let current = RevisionView::new(first);
        let snapshot = Snapshot { revisions: vec![current.clone()], current, output: None, serving: None };
        crate::forever(Self { snapshot: Mutex::new(Arc::new(snapshot)), draining_since: Mutex::default() })
    }

    pub(super) fn publish(&self, snapshot: Snapshot) {
        *self.snapshot.lock() = Arc::new(snapshot);
    }

    pub fn begin_draining(&self) {
        self.draining_since.lock().get_or_insert_with(SystemTime::now);
    }

    pub fn snapshot(&self) -> Arc<Snapshot> {
        let mut snapshot = Arc::clone(&self.snapshot.lock());
        if let Some(since) = *self.draining_since.lock() {
            Arc::make_mut(&mut snapshot)
                .current
                .conditions
                .ready
                .update(Verdict::fails(Reason::Draining, "shutting down"), since);
        }
        snapshot
    }
}

impl Diagnose for StatusStore {
    fn diagnose(&self) -> Diagnosis {
        let snapshot = self.snapshot();
        Diagnosis {
            ready: snapshot.current.conditions.ready.verdict.clone(),
            output: snapshot.output(),
            serving: snapshot.serving.clone(),
        }
    }
}
