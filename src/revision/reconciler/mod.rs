//! Carries out the decisions of the rollout, the guards and the scalers, and publishes the route table and the status.

mod commands;
mod guards;
mod model;
mod proposal;
mod publish;
mod starting;
mod storing;
mod writer;

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::{
    sync::mpsc,
    time::{Instant, sleep_until},
};
use tracing::{debug, warn};

pub use self::model::Reconciler;
use self::{model::summaries, writer::Writer};
use super::{
    Control, InitialState, PrivateListener, RevisionSettings, StatusStore,
    rollout::{Outcome, Rollout},
    running::{Running, Urgency},
};
use crate::{
    health::Reason,
    process::Launcher,
    supervisor::{Audience, Ending, Restart, Shared, SupervisorSettings},
    upstream::{RevisionId, Router},
};

/// What the reconciler works with, and does not own.
pub struct Dependencies {
    pub audience: Audience,
    /// Where a browser reaches anteroom.
    pub url: String,
    pub launcher: &'static Launcher,
    pub router: &'static Router,
    pub store: &'static StatusStore,
    pub private_listeners: mpsc::Sender<PrivateListener>,
}

impl Reconciler {
    pub fn new(
        (settings, supervisors): (RevisionSettings, SupervisorSettings),
        initial: InitialState,
        Dependencies { audience, url, launcher, router, store, private_listeners }: Dependencies,
    ) -> (Self, Control) {
        let (control, commands) = mpsc::channel(16);
        let (end, endings) = mpsc::channel(1);
        let (changed, draining, stopping, management_ports) = Default::default();
        let shared = crate::forever(Shared {
            settings: supervisors,
            audience,
            url,
            launcher,
            router,
            changed,
            end,
            draining,
            stopping,
            management_ports,
            early_ports: Mutex::default(),
        });
        let (revisions, folders, replies, announced, obstacle, told_of_restarts) = Default::default();
        let mut reconciler = Self {
            rollout: Rollout::new(settings.keep_warm, !settings.guard.period.is_zero()),
            settings: crate::forever(settings),
            shared,
            store,
            private_listeners,
            revisions,
            folders,
            run_line: initial.run_line,
            writer: initial.file.map(|file| Writer::new(file, initial.stored.clone())),
            commands,
            replies,
            endings,
            announced,
            obstacle,
            told_of_restarts,
        };
        if let Some(stored) = initial.stored {
            reconciler.resume(stored);
        }
        if let Some(spec) = initial.to_deploy {
            reconciler.deploy_run_line(spec);
        }
        reconciler.reconcile();
        let strategy = reconciler.settings.strategy;
        (reconciler, Control { commands: control, store, launcher, strategy, fixed_ports: Arc::default() })
    }

    /// Cancel safe.
    pub async fn run(&mut self) -> Ending {
        loop {
            self.reconcile();
            if let Some(ending) = self.ending() {
                return ending;
            }
            let deadline = self.deadline();
            let is_writing = self.is_writing();
            let scaling = self.revisions.values().filter(|revision| self.scales(revision));
            let capacities = scaling.map(|revision| (revision.id, revision.scaler.capacity())).collect();
            tokio::select! {
                () = self.shared.changed.notified() => {}
                () = self.shared.router.demand_exceeds(capacities) => {}
                () = sleep_until(deadline.unwrap_or_else(Instant::now)), if deadline.is_some() => {}
                () = guards::verdict_is_near(&self.revisions) => {}
                Some(ending) = self.endings.recv() => return ending,
                Some((proposal, written)) = async { self.writer.as_mut()?.finish().await }, if is_writing => {
                    self.conclude(proposal, written);
                }
                Some(command) = self.commands.recv(), if !is_writing => self.obey(command),
            }
        }
    }

    fn deadline(&self) -> Option<Instant> {
        let pauses = self.revisions.values().filter(|revision| self.scales(revision)).filter_map(|revision| {
            let has_draining = revision.running.as_ref().is_some_and(Running::has_draining);
            revision.scaler.pause().or(has_draining.then(|| revision.scaler.sample_pause()))
        });
        let soonest = pauses.min().map(|pause| Instant::now() + pause);
        [soonest, self.rollout.deadline(), self.writer.as_ref().and_then(Writer::retry_at)].into_iter().flatten().min()
    }

    /// From now on no command is taken and no process started.
    pub fn begin_draining(&mut self) {
        self.commands.close();
        self.shared.draining.cancel();
    }

    /// Resolves when every process is gone.
    pub async fn stop(&mut self) {
        self.begin_draining();
        self.shared.stopping.cancel();
        self.close_state().await;
        self.rollout.shut_down();
        self.reconcile();
        while self.revisions.values().any(|revision| revision.summary().is_alive) {
            self.shared.changed.notified().await;
        }
        self.reconcile();
    }

    /// One round: from the replicas' health to the route table, the processes, the state file and the status.
    fn reconcile(&mut self) {
        loop {
            let now = Instant::now();
            for revision in self.revisions.values_mut() {
                revision.look();
            }
            self.rollout.step(now, &summaries(&self.revisions));
            self.judge(now);
            for (id, forgotten) in self.revisions.extract_if(.., |&id, _| self.rollout.role(id).is_none()) {
                self.folders.note(&forgotten.spec.folder, id, forgotten.view.standing);
            }
            self.start_and_scale(now);
            // First, so that a replica is out of the table before it is stopped, and in it before its deploy returns.
            let serving = self.route();
            self.assume_roles();
            let due = self.rollout.due(&summaries(&self.revisions)).filter(|_| !self.is_writing());
            match due {
                Some(change) if !self.shared.draining.is_cancelled() => self.advance(change),
                _ => {
                    self.store_if_changed();
                    self.publish(serving);
                    return self.send_replies();
                }
            }
        }
    }

    fn assume_roles(&mut self) {
        let urgency = if self.rollout.routed_table().is_some() { Urgency::AtLeisure } else { Urgency::InTheWay };
        for (id, entry) in self.rollout.entries() {
            let Some(revision) = self.revisions.get_mut(&id) else { continue };
            match (revision.view.role.outcome(), entry.role.outcome()) {
                (None, Some(Outcome::Failed)) => warn!("revision {id} failed and gets no traffic; another one serves"),
                (_, None) if revision.view.is_being_reverted && !entry.is_being_reverted => {
                    warn!("revision {id} keeps the traffic, since no other has taken it");
                    revision.failure = None;
                }
                _ => {}
            }
            revision.assume(entry.role, urgency);
            revision.view.follow(entry);
        }
    }

    fn send_replies(&mut self) {
        for (reply, result) in self.replies.drain(..) {
            if reply.send(result).is_err() {
                debug!("nobody waits for the result of a command");
            }
        }
    }

    fn ending(&self) -> Option<Ending> {
        let settings = self.settings;
        let current = self.current()?;
        if settings.scale.max.get() > 1 && current.id == RevisionId::FIRST && self.current_has_own_port() {
            return Some(Ending::CannotScale(settings.scale.flag_above_one()));
        }
        current.serving().filter(|_| self.shared.settings.restart == Restart::Never).find_map(|member| {
            let code = match (member.health.reason(), member.health.last_exit()) {
                // As a shell reports a command that it cannot run.
                (Some(Reason::RevisionFailed), _) => 127,
                (Some(Reason::LivenessProbeFailed | Reason::StartupProbeFailed), exit) => exit?.code.max(1),
                (_, exit) => exit?.code,
            };
            Some(Ending::AppFailed { code, verdict: member.health.container_healthy() })
        })
    }
}
