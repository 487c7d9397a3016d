//! Carries out the decisions of the rollout and the scaler, and publishes the route table and the status.

use std::{collections::BTreeMap, sync::Arc};

use anyhow::anyhow;
use tokio::{
    sync::{mpsc, oneshot},
    time::{Instant, sleep_until},
};
use tracing::{debug, info, warn};

use super::{
    Control, Deployment, Refused, RevisionSettings, Snapshot, StatusStore, Strategy,
    control::{Command, Facts, Start},
    record::Revision,
    rollout::{Outcome, ReplicaSummary, Return, Role, Rollout},
    running::Running,
    scaler::Scaler,
    status::{Attempt, Quorum, route},
};
use crate::{
    health::{Reason, Verdict},
    process::{Launcher, Spec},
    supervisor::{Audience, Ending, Restart, Shared, SupervisorSettings},
    upstream::{Replica, RevisionId, Route, Router},
};

pub struct Reconciler {
    settings: &'static RevisionSettings,
    shared: &'static Shared,
    store: &'static StatusStore,
    rollout: Rollout,
    scaler: Scaler,
    records: BTreeMap<RevisionId, Revision>,
    commands: mpsc::Receiver<Command>,
    endings: mpsc::Receiver<Ending>,
    /// As of the last round.
    routed: Option<RevisionId>,
    told_of_restarts: bool,
}

impl Reconciler {
    pub fn new(
        (settings, supervisors): (RevisionSettings, SupervisorSettings),
        first: Spec,
        (audience, url): (Audience, String),
        launcher: &'static Launcher,
        (router, store): (&'static Router, &'static StatusStore),
    ) -> (Self, Control) {
        let (rollout, scaler) = (Rollout::new(settings.keep_warm), Scaler::new(settings.scale));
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
        let (records, routed, told_of_restarts) = Default::default();
        let mut reconciler = Self {
            settings: crate::forever(settings),
            shared,
            store,
            rollout,
            scaler,
            records,
            commands,
            endings,
            routed,
            told_of_restarts,
        };
        let id = reconciler.rollout.deploy(Strategy::Overlap);
        reconciler.records.entry(id).or_insert(Revision::new(id, Arc::new(first))).prepare();
        reconciler.reconcile();
        (reconciler, Control { commands: control, store, launcher })
    }

    /// Cancel safe.
    pub async fn run(&mut self) -> Ending {
        loop {
            self.reconcile();
            if let Some(ending) = self.ending() {
                return ending;
            }
            let has_draining = self.records.values().flat_map(|record| &record.running).any(Running::has_draining);
            let pause = self.scaler.pause().or(has_draining.then(|| self.scaler.sample_pause()));
            let deadline = self.rollout.deadline().into_iter().chain(pause.map(|pause| Instant::now() + pause)).min();
            tokio::select! {
                () = self.shared.changed.notified() => {}
                () = self.shared.router.demand_exceeds(self.scaler.capacity()) => {}
                () = sleep_until(deadline.unwrap_or_else(Instant::now)), if deadline.is_some() => {}
                Some(ending) = self.endings.recv() => return ending,
                Some(Command { spec, revision, facts, reply }) = self.commands.recv() => {
                    let result = self.obey(spec, revision, &facts);
                    // First, so that whoever asked finds the result in the status.
                    self.reconcile();
                    if reply.send(result).is_err() {
                        debug!("nobody waits for the result of a command");
                    }
                }
            }
        }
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
        self.rollout.shut_down();
        self.reconcile();
        while self.records.values().any(|record| record.summary().is_alive) {
            self.shared.changed.notified().await;
        }
    }

    fn obey(&mut self, spec: Arc<Spec>, rollback: Option<RevisionId>, facts: &Facts) -> Result<Deployment, Refused> {
        let settings = self.settings;
        let has_management_port = self.current().is_some_and(|it| self.shared.management_ports.is_any_expected(it.id));
        let cannot_run_twice = self.shared.settings.port.is_some()
            || self.current_has_own_port()
            || has_management_port
            || facts.is_folder_locked;
        let strategy =
            if settings.strategy == Strategy::Auto && cannot_run_twice { Strategy::Restart } else { settings.strategy };
        let displaces = strategy == Strategy::Restart && self.rollout.routed().is_some_and(|id| Some(id) != rollback);
        if displaces && !facts.has_program {
            return Err(anyhow!("{} was not found, or is not an executable file", spec.program_name()).into());
        }
        let id = rollback.unwrap_or_else(|| self.rollout.deploy(strategy));
        let warning = rollback.and_then(|id| self.shared_folder(id));
        if rollback.is_some() && self.rollout.rollback(id, strategy, summary(&self.records, id))? == Return::AtOnce {
            let (decide, verdict) = oneshot::channel();
            drop(decide.send(Verdict::holds()));
            return Ok(Deployment { id, start: None, verdict, warning });
        }
        if displaces && settings.strategy == Strategy::Auto && !std::mem::replace(&mut self.told_of_restarts, true) {
            warn!(
                "the app cannot run twice, so the old version cannot be kept: it is stopped first, and requests wait"
            );
        }
        let (output, verdict) = self.records.entry(id).or_insert_with(|| Revision::new(id, spec)).prepare();
        Ok(Deployment { id, start: Some(Start { displaces, output }), verdict, warning })
    }

    /// anteroom copies no files, so a newer revision in the same folder has probably replaced this one's.
    fn shared_folder(&self, id: RevisionId) -> Option<String> {
        let folder = self.records.get(&id)?.spec.folder();
        let newer = self.records.range(id.next()..).rfind(|(_, other)| other.spec.folder() == folder)?.0;
        Some(format!("revision {id} shares its folder with revision {newer}, so the files may have changed"))
    }

    fn current(&self) -> Option<&Revision> {
        self.records.get(&self.rollout.current()?)
    }

    /// Of the current revision only: what a failed candidate did says nothing about the app.
    fn current_has_own_port(&self) -> bool {
        self.current().and_then(|record| record.running.as_ref()).is_some_and(Running::has_own_port)
    }

    fn reconcile(&mut self) {
        let now = Instant::now();
        self.records.values_mut().flat_map(|record| &mut record.running).for_each(Running::look);
        self.rollout.step(now, |id| summary(&self.records, id));
        self.records.retain(|&id, _| self.rollout.role(id).is_some());
        self.scale(now);
        // First, so that a replica is out of the table before it is stopped, and in it before its deploy returns.
        let route = self.route();
        let serving = if let Route::Serve(replicas) = &route { replicas.first().cloned() } else { None };
        self.shared.router.publish(route);

        let mut verdicts = Vec::new();
        for (id, role) in self.rollout.roles() {
            let Some(record) = self.records.get_mut(&id) else { continue };
            if role == Role::Candidate {
                // As many as the revision that it replaces needs.
                record.start(self.settings, self.shared, self.scaler.replicas().max(1));
            }
            verdicts.extend(record.assume(role));
        }
        self.announce();
        self.publish(serving);
        for (decide, verdict) in verdicts {
            if decide.send(verdict).is_err() {
                debug!("nobody waits for the verdict on a revision");
            }
        }
    }

    fn scale(&mut self, now: Instant) {
        if self.settings.scale.is_fixed() {
            return;
        }
        let routed = self.rollout.routed();
        let running = routed.and_then(|id| self.records.get_mut(&id)?.running.as_mut());
        // Only a revision that is well counts as idle, since a failure must stay in sight. Its time begins when it is routed.
        let is_well = running
            .as_ref()
            .is_some_and(|running| running.is_at_zero() || running.serving().any(|member| member.health.is_ready()));
        let least = usize::from(!is_well || routed != self.routed);
        self.scaler.observe(self.shared.router.take_peak_demand().max(least), now);
        if let Some(running) = running.filter(|_| !self.shared.draining.is_cancelled()) {
            running.resize(self.scaler.replicas());
        }
    }

    fn route(&self) -> Route<Arc<Replica>> {
        let quorum = if self.rollout.routed().is_some() { Quorum::Any } else { Quorum::All };
        let members = self.current().into_iter().flat_map(Revision::serving);
        route(members.map(|member| (&member.replica, &member.health)), quorum)
    }

    fn announce(&mut self) {
        let before = std::mem::replace(&mut self.routed, self.rollout.routed());
        match (before, self.routed) {
            (Some(old), Some(new)) if new < old => {
                info!("revision {new} has the traffic back from revision {old}");
                self.shared_folder(new).inspect(|warning| info!("{warning}"));
            }
            (_, Some(new)) if before != self.routed && new != RevisionId::FIRST => {
                info!("revision {new} has the traffic")
            }
            _ => {}
        }
    }

    fn publish(&self, serving: Option<Arc<Replica>>) {
        let Some(current) = self.current() else { return };
        let is_news = |id: &RevisionId| {
            let role = self.rollout.role(*id);
            matches!(
                role,
                Some(Role::Pending | Role::Candidate | Role::Stopping(Outcome::Failed) | Role::Gone(Outcome::Failed))
            )
        };
        let attempt = self.rollout.latest().filter(|id| *id != current.id && is_news(id));
        let attempt = attempt.and_then(|id| self.records.get(&id));
        self.store.publish(Snapshot {
            revisions: self.records.values().map(|record| record.view.clone()).collect(),
            current: current.view.clone(),
            output: current.output.clone(),
            attempt: attempt.map(|record| Attempt { view: record.view.clone(), output: record.output.clone() }),
            is_scaled_to_zero: current.view.is_routed && current.summary().is_at_zero,
            serving,
            base: self.rollout.base().and_then(|id| Some(Arc::clone(&self.records.get(&id)?.spec))),
            previous: self.rollout.previous(),
        });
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

fn summary(records: &BTreeMap<RevisionId, Revision>, id: RevisionId) -> ReplicaSummary {
    records.get(&id).map(Revision::summary).unwrap_or_default()
}
