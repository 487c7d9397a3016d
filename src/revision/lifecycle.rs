//! One revision as the reconciler keeps it, from its creation until it is forgotten.

use std::{
    ffi::OsString,
    sync::{Arc, OnceLock},
    time::SystemTime,
};

use tokio::time::Instant;
use tokio_util::{
    sync::{CancellationToken, DropGuard},
    task::TaskTracker,
};

use super::{
    RevisionSettings, RevisionView,
    guard::GuardWatch,
    migration,
    private_port::{self, PrivatePort},
    rollout::{Outcome, ReplicaSummary, Role},
    running::{Member, Running, Urgency, spawn_tracked},
    scaler::Scaler,
    status::{Quorum, route},
};
use crate::{
    health::{Conditions, Health, Reason, Status, Verdict},
    process::{Log, Output, Spec},
    supervisor::Shared,
    telemetry::answers::Answers,
    upstream::{Replica, RevisionId, Route},
};

pub struct Revision {
    pub id: RevisionId,
    pub spec: Arc<Spec>,
    /// The `run` line that it goes back to, through the revisions that it inherited from.
    pub run_line: Arc<Spec>,
    pub view: RevisionView,
    pub answers: Arc<Answers>,
    pub log: Arc<Log>,
    pub scaler: Scaler,
    pub running: Option<Running>,
    /// The output of the replica that is in trouble, or else of the first. It outlives the processes.
    pub output: Option<Arc<Output>>,
    pub migration: Migration,
    pub private_port: Option<PrivatePort>,
    pub watch: Option<GuardWatch>,
    /// Why it has failed, if its processes do not show that.
    pub failure: Option<Verdict>,
    tasks: TaskTracker,
    /// The failures of the times that it ran before.
    earlier_failures: u64,
    has_been_ready: bool,
    has_ended: bool,
}

#[derive(Default)]
pub enum Migration {
    #[default]
    None,
    Waiting(OsString),
    Started {
        /// Set once all of its processes have gone.
        verdict: Arc<OnceLock<Verdict>>,
        /// Dropping it stops the command.
        running: Option<DropGuard>,
    },
}

impl Revision {
    pub fn new(id: RevisionId, spec: Arc<Spec>, run_line: Arc<Spec>, settings: &RevisionSettings) -> Self {
        let answers = Arc::new(Answers::new(Instant::now()));
        let log = Arc::<Log>::default();
        let view = RevisionView {
            id,
            spec: Some(Arc::clone(&spec)),
            answers: Some(Arc::clone(&answers)),
            log: Some(Arc::clone(&log)),
            ..RevisionView::new(id.to_string())
        };
        Self {
            id,
            spec,
            run_line,
            view,
            answers,
            log,
            scaler: Scaler::new(settings.scale),
            running: None,
            output: None,
            migration: Migration::None,
            private_port: None,
            watch: None,
            failure: None,
            tasks: TaskTracker::new(),
            earlier_failures: 0,
            has_been_ready: false,
            has_ended: false,
        }
    }

    pub fn serving(&self) -> impl Iterator<Item = &Member> + Clone {
        self.running.iter().filter(|_| !self.has_ended).flat_map(Running::serving)
    }

    /// Takes in its replicas' health, on which all decisions of a round then rest.
    pub fn look(&mut self) {
        if let Some(running) = &mut self.running {
            running.look();
            // Also once it has ended, so that a crash just before a shutdown is not missed.
            let crashes = self.view.last_crash.iter().chain(running.last_exits());
            self.view.last_crash = crashes.max_by_key(|exit| exit.finished_at).cloned();
        }
        self.has_been_ready |= self.summary().any_ready;
    }

    pub fn summary(&self) -> ReplicaSummary {
        let ready = self.serving().filter(|member| member.health.is_ready()).count();
        let migrated = self.migration_verdict().map(|verdict| verdict.status);
        ReplicaSummary {
            all_ready: ready > 0 && ready == self.serving().count(),
            any_ready: ready > 0,
            has_been_ready: self.has_been_ready,
            is_down: ready == 0 && self.serving().any(|member| member.health.reason() != Some(Reason::Deploying)),
            is_at_zero: !self.has_ended && self.running.as_ref().is_some_and(Running::is_at_zero),
            failures: self.earlier_failures
                + self.running.as_ref().map_or(0, Running::failures)
                + u64::from(migrated == Some(Status::False)),
            has_migrated: migrated == Some(Status::True),
            is_alive: !self.tasks.is_empty(),
        }
    }

    pub fn route(&self, role: Role) -> Route<Arc<Replica>> {
        if self.summary().is_at_zero {
            return Route::AtZero;
        }
        let quorum = if role.is_starting() { Quorum::All } else { Quorum::Any };
        route(self.serving().map(|member| (&member.replica, &member.health)), quorum)
    }

    fn migration_verdict(&self) -> Option<&Verdict> {
        if let Migration::Started { verdict, .. } = &self.migration { verdict.get() } else { None }
    }

    pub fn is_migrating(&self) -> bool {
        matches!(&self.migration, Migration::Started { verdict, .. } if verdict.get().is_none())
    }

    /// Does nothing if it has been started before.
    pub fn migrate(&mut self, shared: &'static Shared) {
        let Migration::Waiting(script) = &self.migration else { return };
        let stop = CancellationToken::new();
        let verdict = Arc::<OnceLock<_>>::default();
        let output = Output::new(Arc::clone(&self.log));
        let migrating =
            migration::run(script.clone(), Arc::clone(&self.spec), Arc::clone(&output), shared, stop.clone());
        self.migration = Migration::Started { verdict: Arc::clone(&verdict), running: Some(stop.drop_guard()) };
        self.output = Some(output);
        spawn_tracked(&self.tasks, shared, async move {
            let ended = migrating.await;
            verdict.get_or_init(|| ended);
        });
    }

    /// Readies one that has ended for another run.
    pub fn revive(&mut self) {
        if !std::mem::take(&mut self.has_ended) {
            return;
        }
        self.forget_replicas();
        self.view.conditions = Conditions::deploying(SystemTime::now());
        self.view.last_exit = None;
        self.view.guard = None;
        self.failure = None;
        self.has_been_ready = false;
    }

    fn forget_replicas(&mut self) {
        self.earlier_failures += self.running.take().as_ref().map_or(0, Running::failures);
        self.view.ready_replicas = 0;
    }

    /// Gives it replicas if it has none.
    pub fn start(&mut self, role: Role, settings: &'static RevisionSettings, shared: &'static Shared) {
        let running = self.running.get_or_insert_with(|| {
            let shares = (Arc::clone(&self.spec), Arc::clone(&self.log), Arc::clone(&self.answers));
            let private_port = self.private_port.as_ref().filter(|_| role != Role::Routed);
            let url = private_port.map_or_else(|| shared.url.clone(), |port| private_port::url(port.number));
            Running::new(settings, shared, self.id, shares, url, self.tasks.clone())
        });
        if running.is_at_zero() {
            running.resize(self.scaler.replicas().max(1));
        }
    }

    /// Brings the view and the processes in line with the role.
    pub fn assume(&mut self, role: Role, urgency: Urgency) {
        self.view.role = role;
        self.view.pids = self.running.as_ref().map(Running::pids).unwrap_or_default();
        match role {
            Role::Migrating => self.await_start("the --before command has yet to end"),
            Role::Pending => self.await_start("the old revision has yet to stop"),
            Role::Candidate => self.refresh(Quorum::All),
            Role::Standby | Role::Routed | Role::Warm { .. } => {
                self.refresh(if self.has_been_ready { Quorum::Any } else { Quorum::All });
                if let Some(running) = &mut self.running {
                    running.stop_drained();
                }
            }
            Role::Stopping(outcome) | Role::Gone(outcome) => {
                if !self.has_ended {
                    self.end(outcome, urgency);
                }
                if self.tasks.is_empty() {
                    self.forget_replicas();
                }
            }
        }
        self.view.is_at_zero = self.summary().is_at_zero;
    }

    fn await_start(&mut self, why: &str) {
        self.view.conditions.ready.update(Verdict::unknown(Reason::Deploying, why), SystemTime::now());
    }

    fn refresh(&mut self, quorum: Quorum) {
        // A replica that scaling has just added says nothing about a revision that has proved itself.
        let counts = |health: &&Health| quorum == Quorum::All || health.reason() != Some(Reason::Deploying);
        let health: Vec<Health> = self.serving().map(|member| &member.health).filter(counts).cloned().collect();
        self.view.refresh(&health, quorum);
        self.view.restarts = self.running.as_ref().map_or(0, Running::restarts);
        let rank =
            |member: &&Member| (member.health.container_healthy().status != Status::False, member.health.is_ready());
        self.output = self.serving().min_by_key(rank).map(|member| Arc::clone(&member.output));
    }

    /// Stops whatever runs, and sets the conditions that it keeps from now on.
    fn end(&mut self, outcome: Outcome, urgency: Urgency) {
        if outcome == Outcome::Failed && self.running.is_some() {
            self.refresh(Quorum::All);
        }
        let verdict = match outcome {
            Outcome::Failed => self.cause_of_failure(),
            Outcome::Superseded => {
                Verdict::fails(Reason::Superseded, "a newer command took its place before it had traffic")
            }
            Outcome::Cancelled => self
                .failure
                .clone()
                .unwrap_or_else(|| Verdict::fails(Reason::Cancelled, "its deploy was stopped before it had traffic")),
            Outcome::Withdrawn => Verdict::fails(Reason::Retired, "retired before it had traffic"),
            Outcome::RolledBack => Verdict::fails(Reason::Retired, "rolled back"),
            Outcome::Replaced | Outcome::Displaced => Verdict::fails(Reason::Retired, "replaced by another revision"),
        };
        let Conditions { container_healthy, ready } = &mut self.view.conditions;
        let now = SystemTime::now();
        match container_healthy.verdict.status {
            _ if outcome == Outcome::Failed => container_healthy.update(verdict.clone(), now),
            // The revision's health will never be known now, and it is no longer being deployed.
            Status::Unknown => container_healthy.update(Verdict { status: Status::Unknown, ..verdict.clone() }, now),
            Status::True | Status::False => {}
        }
        ready.update(verdict, now);
        if let Some(running) = &self.running {
            running.retire(urgency);
        }
        if let Migration::Started { running, .. } = &mut self.migration {
            *running = None;
        }
        // A displaced revision may come back, and then at the same URL.
        self.view.private_port.take_if(|_| outcome != Outcome::Displaced);
        self.private_port = None;
        self.watch = None;
        self.has_ended = true;
    }

    pub fn why_not_ready(&self) -> Verdict {
        Verdict::worst(self.serving().map(|member| member.health.ready()))
    }

    pub fn cause_of_failure(&self) -> Verdict {
        // The revision's process may have been restarted and be ready again already.
        let exit = self.view.last_exit.as_ref().map(|exit| exit.verdict());
        let causes = [self.failure.clone(), Some(self.view.conditions.container_healthy.verdict.clone()), exit];
        let causes = causes.into_iter().chain([self.migration_verdict().cloned()]).flatten();
        let mut failures = causes.filter(|verdict| verdict.status == Status::False);
        failures.next().unwrap_or_else(|| Verdict::fails(Reason::RevisionFailed, "it has failed"))
    }
}
