//! The current state of all revisions, for `/status`, the metrics and the error pages.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use rustix::process::Pid;
use tokio::time::Instant;

use super::{
    Percent, TrafficTable, private_port,
    rollout::{Entry, Role},
    state::Standing,
};
use crate::{
    health::{Conditions, Exit, Gate, Health, Reason, Status, Verdict},
    process::{Log, Output, Spec},
    telemetry::answers::Answers,
    upstream::{Replica, RevisionId, Route},
};

#[derive(Clone)]
pub struct RevisionView {
    pub id: RevisionId,
    pub name: String,
    /// Of the requests that come now. It differs from the traffic table while a revision of a split is down.
    pub percent: Percent,
    pub ready_replicas: usize,
    /// The revision has no process, and the next request for it starts one.
    pub is_at_zero: bool,
    pub conditions: Conditions,
    pub restarts: u32,
    pub last_exit: Option<Exit>,
    /// Unlike the last exit, it stays when the revision is started anew.
    pub last_crash: Option<Exit>,
    pub created: SystemTime,
    /// These three are `None` when something else runs the app.
    pub spec: Option<Arc<Spec>>,
    pub answers: Option<Arc<Answers>>,
    pub log: Option<Arc<Log>>,
    /// The main process of each replica.
    pub pids: Vec<Pid>,
    pub private_port: Option<u16>,
    /// The revision's last trial that did not fail, and what the guard said of that.
    pub(super) last_pass: Option<(u64, String)>,
    pub(super) guard: Option<GuardStatus>,
    pub(super) role: Role,
    pub(super) standing: Standing,
    pub(super) is_being_reverted: bool,
    /// The revision is a canary that has further to go.
    pub(super) has_next_step: bool,
}

#[derive(Clone)]
pub(super) enum GuardStatus {
    Watching { until: Instant },
    Failed(Verdict),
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
        Self {
            id: RevisionId::FIRST,
            name,
            percent: Percent::NONE,
            ready_replicas: 0,
            is_at_zero: false,
            conditions: Conditions::deploying(created),
            restarts: 0,
            last_exit: None,
            last_crash: None,
            created,
            spec: None,
            answers: None,
            log: None,
            pids: Vec::new(),
            private_port: None,
            guard: None,
            last_pass: None,
            role: Role::Pending,
            standing: Standing::default(),
            is_being_reverted: false,
            has_next_step: false,
        }
    }

    /// Whether it has ended, and its last process has gone.
    pub fn is_gone(&self) -> bool {
        matches!(self.role, Role::Gone(_))
    }

    pub fn has_served(&self) -> bool {
        self.standing.was_tried()
    }

    /// Where it alone can be reached.
    pub fn url(&self) -> Option<String> {
        self.private_port.filter(|_| self.role.outcome().is_none()).map(private_port::url)
    }

    pub fn guard_time_left(&self) -> Option<Duration> {
        match (self.role, &self.guard) {
            (Role::Routed, Some(GuardStatus::Watching { until })) => Some(*until - Instant::now()),
            _ => None,
        }
    }

    pub(super) fn follow(&mut self, entry: &Entry) {
        self.standing = Standing::of(entry.lasting_outcome(), entry.has_served);
        self.is_being_reverted = entry.is_being_reverted;
        self.has_next_step = entry.trial.as_ref().is_some_and(|trial| !trial.steps.is_empty());
    }

    /// What it has printed lately.
    pub(super) fn output(&self, live: Option<&Output>) -> String {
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
    let mut serving = Vec::new();
    let mut waiting = None;
    let mut failed = None;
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
    /// The revision with most of the traffic, or the one that requests are waiting for.
    pub current: RevisionView,
    /// A deploy that is under way beside the routed revision, or the last one if it failed.
    pub attempt: Option<Attempt>,
    pub(super) output: Option<Arc<Output>>,
    pub serving: Option<Arc<Replica>>,
    /// What a deploy inherits.
    pub(super) base: Option<Arc<Spec>>,
    /// Where a rollback goes.
    pub(super) previous: Option<RevisionId>,
    /// A deploy that a rollback would cancel.
    pub(super) pending_release: Option<RevisionId>,
    /// Empty while no revision is routed.
    pub table: TrafficTable,
    /// Whether there is a state folder.
    pub has_state: bool,
    /// Whether all of this is in the state file, or is known not to get there.
    pub(super) is_settled: bool,
    /// Why the state file is behind.
    pub store_error: Option<String>,
    /// The store keeps it from one snapshot to the next.
    pub(super) last_save: Option<Save>,
}

#[derive(Clone)]
pub struct Attempt {
    pub view: RevisionView,
    pub output: Option<Arc<Output>>,
}

#[derive(Clone)]
pub enum Save {
    Deployed(RevisionId),
    /// No revision could be made of it, as with a broken env file. `beside` is the revision that served then.
    Refused {
        verdict: Verdict,
        beside: RevisionId,
    },
}

pub struct UnservedSave<'a> {
    pub verdict: &'a Verdict,
    /// `None` if the save was refused.
    pub attempt: Option<&'a Attempt>,
}

impl Snapshot {
    pub(super) fn of(only: RevisionView) -> Self {
        let (attempt, output, serving, base, previous, pending_release, table, has_state, store_error) =
            Default::default();
        let revisions = vec![only.clone()];
        let is_settled = true;
        Self {
            revisions,
            current: only,
            attempt,
            output,
            serving,
            base,
            previous,
            pending_release,
            table,
            has_state,
            is_settled,
            store_error,
            last_save: None,
        }
    }

    pub fn revision(&self, id: RevisionId) -> Option<&RevisionView> {
        self.revisions.iter().find(|view| view.id == id)
    }

    /// anteroom copies no files, so a newer revision in the same folder has probably replaced this one's.
    pub(super) fn shared_folder(&self, id: RevisionId) -> Option<String> {
        let folder = &self.revision(id)?.spec.as_ref()?.folder;
        let is_there = |view: &&RevisionView| view.spec.as_ref().is_some_and(|spec| spec.folder == *folder);
        let newer = self.revisions.iter().filter(|view| view.id > id).rfind(is_there)?.id;
        Some(format!("revision {id} shares its folder with revision {newer}, so the files may have changed"))
    }

    /// Under `--watch`, what has become of the last save, for as long as older code serves.
    pub fn unserved_save(&self) -> Option<UnservedSave<'_>> {
        match self.last_save.as_ref()? {
            Save::Refused { verdict, beside } => {
                (*beside == self.current.id).then_some(UnservedSave { verdict, attempt: None })
            }
            Save::Deployed(id) => {
                // A later deploy by hand has the same files.
                let attempt = self.attempt.as_ref().filter(|it| self.current.id < *id && *id <= it.view.id)?;
                Some(UnservedSave { verdict: &attempt.view.conditions.ready.verdict, attempt: Some(attempt) })
            }
        }
    }

    pub fn failed_save(&self) -> Option<UnservedSave<'_>> {
        self.unserved_save().filter(|save| save.verdict.status == Status::False)
    }

    /// What the current revision has printed lately.
    pub fn output(&self) -> String {
        self.current.output(self.output.as_deref())
    }
}
