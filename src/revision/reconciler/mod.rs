//! Carries out the decisions of the rollout, the guards and the scalers, and publishes the route table and the status.

mod commands;
mod guards;
mod publish;
mod starting;
mod storing;

use std::{collections::BTreeMap, sync::Arc};

use tokio::{
    sync::mpsc,
    time::{Instant, sleep_until},
};
use tracing::{debug, warn};

use self::{commands::Reply, storing::Writer};
use super::{
    Beginning, Control, PrivateListener, RevisionSettings, StatusStore, Strategy, TrafficTable,
    control::{Command, Obstacle},
    record::Revision,
    rollout::{Outcome, ReplicaSummary, Rollout},
    running::{Running, Urgency},
    state::Folders,
};
use crate::{
    health::Reason,
    process::{Launcher, Spec},
    supervisor::{Audience, Ending, Restart, Shared, SupervisorSettings},
    upstream::{RevisionId, Router},
};

/// What the reconciler works with, and does not own.
pub struct Surroundings {
    pub audience: Audience,
    /// Where a browser reaches anteroom.
    pub url: String,
    pub launcher: &'static Launcher,
    pub router: &'static Router,
    pub store: &'static StatusStore,
    pub private_listeners: mpsc::Sender<PrivateListener>,
}

type Records = BTreeMap<RevisionId, Revision>;

pub struct Reconciler {
    settings: &'static RevisionSettings,
    shared: &'static Shared,
    store: &'static StatusStore,
    private_listeners: mpsc::Sender<PrivateListener>,
    rollout: Rollout,
    records: Records,
    /// Those of the revisions that have been forgotten.
    folders: Folders,
    /// What `run` named, as it was when anteroom started.
    run_line: Arc<Spec>,
    /// `None` without a state folder.
    writer: Option<Writer>,
    commands: mpsc::Receiver<Command>,
    /// Sent once the status shows what they answer.
    replies: Vec<Reply>,
    endings: mpsc::Receiver<Ending>,
    /// The last table that was routed.
    announced: TrafficTable,
    /// As of the last command.
    obstacle: Option<Obstacle>,
    told_of_restarts: bool,
}

impl Reconciler {
    pub fn new(
        (settings, supervisors): (RevisionSettings, SupervisorSettings),
        beginning: Beginning,
        Surroundings { audience, url, launcher, router, store, private_listeners }: Surroundings,
    ) -> (Self, Control) {
        let ((control, commands), (end, endings)) = (mpsc::channel(16), mpsc::channel(1));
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
        });
        let (records, folders, replies, announced, obstacle, told_of_restarts) = Default::default();
        let mut reconciler = Self {
            rollout: Rollout::new(settings.keep_warm, !settings.guard.period.is_zero()),
            settings: crate::forever(settings),
            shared,
            store,
            private_listeners,
            records,
            folders,
            run_line: beginning.run_line,
            writer: beginning.file.map(|file| Writer::new(file, beginning.stored.clone())),
            commands,
            replies,
            endings,
            announced,
            obstacle,
            told_of_restarts,
        };
        if let Some(stored) = beginning.stored {
            reconciler.resume(stored);
        }
        if let Some(spec) = beginning.to_deploy {
            reconciler.deploy_run_line(spec);
        }
        reconciler.reconcile();
        (reconciler, Control { commands: control, store, launcher, fixed_ports: Arc::default() })
    }

    /// Cancel safe.
    pub async fn run(&mut self) -> Ending {
        loop {
            self.reconcile();
            if let Some(ending) = self.ending() {
                return ending;
            }
            let (deadline, is_writing) = (self.deadline(), self.is_writing());
            let scaling = self.records.values().filter(|record| self.scales(record));
            let capacities = scaling.map(|record| (record.id, record.scaler.capacity())).collect();
            tokio::select! {
                () = self.shared.changed.notified() => {}
                () = self.shared.router.demand_exceeds(capacities) => {}
                () = sleep_until(deadline.unwrap_or_else(Instant::now)), if deadline.is_some() => {}
                () = guards::verdict_is_near(&self.records) => {}
                Some(ending) = self.endings.recv() => return ending,
                Some((proposal, written)) = async { self.writer.as_mut()?.finish().await }, if is_writing => {
                    self.conclude(proposal, written);
                }
                Some(command) = self.commands.recv(), if !is_writing => self.obey(command),
            }
        }
    }

    fn deadline(&self) -> Option<Instant> {
        let pauses = self.records.values().filter(|record| self.scales(record)).filter_map(|record| {
            let has_draining = record.running.as_ref().is_some_and(Running::has_draining);
            record.scaler.pause().or(has_draining.then(|| record.scaler.sample_pause()))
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
        while self.records.values().any(|record| record.summary().is_alive) {
            self.shared.changed.notified().await;
        }
        self.reconcile();
    }

    /// One round: from the replicas' health to the route table, the processes, the state file and the status.
    fn reconcile(&mut self) {
        loop {
            let now = Instant::now();
            for record in self.records.values_mut() {
                record.look();
            }
            self.rollout.step(now, &summaries(&self.records));
            self.judge(now);
            for (id, forgotten) in self.records.extract_if(.., |&id, _| self.rollout.role(id).is_none()) {
                self.folders.note(&forgotten.spec.folder, id, forgotten.view.standing);
            }
            self.start_and_scale(now);
            // First, so that a replica is out of the table before it is stopped, and in it before its deploy returns.
            let serving = self.route();
            self.assume_roles();
            let due = self.rollout.due(&summaries(&self.records)).filter(|_| !self.is_writing());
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

    /// The one for a revision that has to be started now.
    fn strategy(&self) -> Strategy {
        let has_management_port = self.current().is_some_and(|it| self.shared.management_ports.is_any_expected(it.id));
        let cannot_run_twice = self.shared.settings.port.is_some()
            || self.current_has_own_port()
            || has_management_port
            || self.obstacle.is_some();
        match self.settings.strategy {
            Strategy::Auto if cannot_run_twice => Strategy::Restart,
            chosen => chosen,
        }
    }

    fn current(&self) -> Option<&Revision> {
        self.records.get(&self.rollout.current()?)
    }

    /// Of the current revision only: what a failed candidate did says nothing about the app.
    fn current_has_own_port(&self) -> bool {
        self.current().and_then(|record| record.running.as_ref()).is_some_and(Running::has_own_port)
    }

    fn assume_roles(&mut self) {
        let urgency = if self.rollout.routed_table().is_some() { Urgency::AtLeisure } else { Urgency::InTheWay };
        for (id, entry) in self.rollout.entries() {
            let Some(record) = self.records.get_mut(&id) else { continue };
            match (record.view.role.outcome(), entry.role.outcome()) {
                (None, Some(Outcome::Failed)) => warn!("revision {id} failed and gets no traffic; another one serves"),
                (_, None) if record.view.is_condemned && !entry.is_condemned => {
                    warn!("revision {id} keeps the traffic, since no other has taken it");
                    record.failure = None;
                }
                _ => {}
            }
            record.assume(entry.role, urgency);
            record.view.follow(entry);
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
        let (settings, current) = (self.settings, self.current()?);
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

fn summaries(records: &Records) -> impl Fn(RevisionId) -> ReplicaSummary {
    |id| records.get(&id).map(Revision::summary).unwrap_or_default()
}
