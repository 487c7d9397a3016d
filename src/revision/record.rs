//! One revision as the reconciler keeps it, from its creation until it is forgotten.

use std::{sync::Arc, time::SystemTime};

use bytes::Bytes;
use tokio::sync::{broadcast, oneshot};
use tokio_util::task::TaskTracker;
use tracing::warn;

use super::{
    RevisionSettings, RevisionView,
    rollout::{Outcome, ReplicaSummary, Role},
    running::{Member, Running},
    status::Quorum,
};
use crate::{
    health::{Conditions, Health, Reason, Status, Verdict},
    process::{Output, Spec},
    supervisor::Shared,
    upstream::RevisionId,
};

pub struct Revision {
    pub id: RevisionId,
    pub spec: Arc<Spec>,
    pub view: RevisionView,
    pub running: Option<Running>,
    /// That of the replica that is in trouble, or else of the first. It outlives the processes.
    pub output: Option<Arc<Output>>,
    tasks: TaskTracker,
    /// Set while it waits to be started.
    followers: Option<broadcast::Sender<Bytes>>,
    /// Set while a deploy or a rollback waits for it.
    verdict: Option<oneshot::Sender<Verdict>>,
}

impl Revision {
    pub fn new(id: RevisionId, spec: Arc<Spec>) -> Self {
        let view = RevisionView { spec: Some(Arc::clone(&spec)), ..RevisionView::new(id.to_string()) };
        Self { id, spec, view, running: None, output: None, tasks: TaskTracker::new(), followers: None, verdict: None }
    }

    /// Readies it to be started, for the first time or again. Returns its coming output and its verdict.
    pub fn prepare(&mut self) -> (broadcast::Receiver<Bytes>, oneshot::Receiver<Verdict>) {
        if let Some(mut earlier) = self.running.take() {
            earlier.retire(Outcome::Replaced);
        }
        let (decide, verdict) = oneshot::channel();
        if let Some(earlier) = self.verdict.replace(decide) {
            drop(earlier.send(superseded()));
        }
        (self.view.conditions, self.view.last_exit) = (Conditions::deploying(SystemTime::now()), None);
        (self.followers.insert(Output::followers()).subscribe(), verdict)
    }

    pub fn serving(&self) -> impl Iterator<Item = &Member> + Clone {
        self.running.iter().flat_map(Running::serving)
    }

    pub fn summary(&self) -> ReplicaSummary {
        let ready = self.serving().filter(|member| member.health.is_ready()).count();
        ReplicaSummary {
            all_ready: ready > 0 && ready == self.serving().count(),
            any_ready: ready > 0,
            is_at_zero: self.running.as_ref().is_some_and(Running::is_at_zero),
            failures: self.running.as_ref().map_or(0, Running::failures),
            is_alive: !self.tasks.is_empty(),
        }
    }

    /// Does nothing if it has replicas.
    pub fn start(&mut self, settings: &'static RevisionSettings, shared: &'static Shared, replicas: usize) {
        if let Some(followers) = self.followers.take() {
            self.running =
                Some(Running::new(settings, shared, self.id, Arc::clone(&self.spec), followers, self.tasks.clone()));
        }
        if let Some(running) = self.running.as_mut().filter(|running| running.is_at_zero()) {
            running.resize(replicas);
        }
    }

    /// Brings the view and the processes in line with the role. Returns the verdict, if one is due, and who waits for it.
    pub fn assume(&mut self, role: Role) -> Option<(oneshot::Sender<Verdict>, Verdict)> {
        self.view.is_routed = role == Role::Routed;
        self.view.pids = self.running.as_ref().map(Running::pids).unwrap_or_default();
        let is_decided = match role {
            Role::Pending => false,
            Role::Candidate => {
                self.refresh(Quorum::All);
                self.view.conditions.container_healthy.verdict.status == Status::False
            }
            Role::Routed | Role::Warm { .. } => {
                self.refresh(Quorum::Any);
                self.running.iter_mut().for_each(Running::stop_drained);
                true
            }
            Role::Stopping(outcome) | Role::Gone(outcome) => {
                let never_started = self.followers.take().is_some();
                if self.running.as_mut().is_some_and(|running| running.retire(outcome)) || never_started {
                    self.conclude(outcome);
                }
                if self.tasks.is_empty() {
                    (self.running, self.view.ready_replicas) = (None, 0);
                }
                true
            }
        };
        self.verdict.take_if(|_| is_decided).map(|decide| (decide, self.view.conditions.ready.verdict.clone()))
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

    /// The conditions that it keeps from now on.
    fn conclude(&mut self, outcome: Outcome) {
        let verdict = match outcome {
            Outcome::Failed => {
                self.refresh(Quorum::All);
                warn!("revision {} failed and gets no traffic; another one serves", self.id);
                // Its process may have been restarted and be ready again already.
                let exit = self.view.last_exit.as_ref().map(|exit| exit.verdict());
                Verdict::worst([self.view.conditions.container_healthy.verdict.clone()].into_iter().chain(exit))
            }
            Outcome::Superseded => superseded(),
            Outcome::RolledBack => Verdict::fails(Reason::Retired, "rolled back"),
            Outcome::Replaced | Outcome::Displaced => Verdict::fails(Reason::Retired, "replaced by another revision"),
        };
        let (Conditions { container_healthy, ready }, now) = (&mut self.view.conditions, SystemTime::now());
        match container_healthy.verdict.status {
            _ if outcome == Outcome::Failed => container_healthy.update(verdict.clone(), now),
            // It will never be known now, and it is no longer being deployed.
            Status::Unknown => container_healthy.update(Verdict { status: Status::Unknown, ..verdict.clone() }, now),
            Status::True | Status::False => {}
        }
        ready.update(verdict, now);
    }
}

fn superseded() -> Verdict {
    Verdict::fails(Reason::Superseded, "a newer command took its place before it was ready")
}
