//! Carries out the rollout's decisions: starts and retires revisions, and publishes the route table.

use std::{collections::BTreeMap, sync::Arc, time::SystemTime};

use bytes::Bytes;
use tokio::{
    sync::{broadcast, mpsc, oneshot},
    task::JoinSet,
    time::{Instant, sleep_until},
};
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

use super::{
    Restart, RevisionView, Settings, Snapshot, StatusStore, Strategy,
    rollout::{Fate, Id, NoRollback, Role, Rollout, Vitals},
    running::Running,
    status::{Quorum, route},
    supervisor::Shared,
};
use crate::{
    discovery::reloader,
    health::{Health, Reason, Status, Verdict},
    process::{Launcher, Output},
    upstream::{Route, Router},
};

pub struct Deployment {
    pub name: String,
    /// Set when the old revision is stopped first, and so cannot be kept.
    pub displaces: bool,
    pub output: broadcast::Receiver<Bytes>,
    /// True once routed, or why it was not.
    pub verdict: oneshot::Receiver<Verdict>,
}

pub type Rollback = Result<String, NoRollback>;

enum Command {
    Deploy(oneshot::Sender<Deployment>),
    Rollback(oneshot::Sender<Rollback>),
}

/// Gives commands to the controller. They return `None` once it is shutting down.
#[derive(Clone)]
pub struct Control(mpsc::Sender<Command>);

impl Control {
    pub async fn deploy(&self) -> Option<Deployment> {
        self.ask(Command::Deploy).await
    }

    pub async fn rollback(&self) -> Option<Rollback> {
        self.ask(Command::Rollback).await
    }

    async fn ask<T>(&self, command: fn(oneshot::Sender<T>) -> Command) -> Option<T> {
        let (reply, answer) = oneshot::channel();
        self.0.send(command(reply)).await.ok()?;
        answer.await.ok()
    }
}

/// Why anteroom has to exit, other than a signal.
pub enum Ending {
    /// The developer quit the app with its own keys.
    Quit,
    /// Under `--restart never`.
    AppFailed {
        code: i32,
        verdict: Verdict,
    },
    CannotScale,
}

struct Revision {
    view: RevisionView,
    running: Option<Running>,
    /// Its replicas' health at the start of this round, so that all decisions rest on one view of it.
    health: Vec<Health>,
    followers: Option<broadcast::Sender<Bytes>>,
    verdict: Option<oneshot::Sender<Verdict>>,
}

pub struct Controller {
    shared: &'static Shared,
    store: &'static StatusStore,
    rollout: Rollout,
    revisions: BTreeMap<Id, Revision>,
    lives: JoinSet<Id>,
    commands: mpsc::Receiver<Command>,
    routed: Option<Id>,
    told_of_restarts: bool,
}

impl Controller {
    pub fn first_name() -> String {
        Id::FIRST.to_string()
    }

    pub fn new(
        settings: Settings,
        url: String,
        launcher: &'static Launcher,
        router: &'static Router,
        store: &'static StatusStore,
    ) -> (Self, Control) {
        let rollout = Rollout::new(settings.keep_warm);
        let (quit, draining) = (CancellationToken::new(), CancellationToken::new());
        let shared =
            crate::forever(Shared { settings, url, launcher, router, changed: Arc::default(), quit, draining });
        let (control, commands) = mpsc::channel(16);
        let (revisions, lives) = (BTreeMap::new(), JoinSet::new());
        let mut controller =
            Self { shared, store, rollout, revisions, lives, commands, routed: None, told_of_restarts: false };
        controller.deploy();
        (controller, Control(control))
    }

    /// Cancel safe.
    pub async fn run(&mut self) -> Ending {
        loop {
            self.reconcile();
            if let Some(ending) = self.ending() {
                return ending;
            }
            let deadline = self.rollout.deadline();
            tokio::select! {
                () = self.shared.changed.notified() => {}
                () = self.shared.quit.cancelled() => return Ending::Quit,
                () = sleep_until(deadline.unwrap_or_else(Instant::now)), if deadline.is_some() => {}
                Some(Ok(id)) = self.lives.join_next() => self.rollout.stopped(id),
                Some(command) = self.commands.recv() => self.obey(command),
            }
        }
    }

    /// From now on no command is taken and no process restarted.
    pub fn begin_draining(&mut self) {
        self.commands.close();
        self.shared.draining.cancel();
    }

    /// Resolves when every process is gone.
    pub async fn stop(&mut self) {
        self.begin_draining();
        self.rollout.shut_down();
        self.reconcile();
        while self.lives.join_next().await.is_some() {}
    }

    fn obey(&mut self, command: Command) {
        match command {
            Command::Deploy(reply) => drop(reply.send(self.deploy())),
            Command::Rollback(reply) => {
                let rolled_back = self.rollout.rollback(|id| vitals(&self.revisions, id));
                self.reconcile();
                let _ = reply.send(rolled_back.map(|id| id.to_string()));
            }
        }
    }

    fn deploy(&mut self) -> Deployment {
        let strategy = match self.shared.settings.strategy {
            Strategy::Auto if self.cannot_run_twice() => Strategy::Restart,
            strategy => strategy,
        };
        let displaces = strategy == Strategy::Restart && self.rollout.routed().is_some();
        if displaces
            && self.shared.settings.strategy == Strategy::Auto
            && !std::mem::replace(&mut self.told_of_restarts, true)
        {
            warn!(
                "the app cannot run twice, so the old version cannot be kept: it is stopped first, and requests wait"
            );
        }
        let id = self.rollout.deploy(strategy);
        let (followers, (decide, verdict)) = (Output::followers(), oneshot::channel());
        let deployment = Deployment { name: id.to_string(), displaces, output: followers.subscribe(), verdict };
        let view = RevisionView::new(id.to_string());
        let revision =
            Revision { view, running: None, health: Vec::new(), followers: Some(followers), verdict: Some(decide) };
        self.revisions.insert(id, revision);
        deployment
    }

    /// Of the current revision only: what a failed candidate did says nothing about the app.
    fn current_has_own_port(&self) -> bool {
        self.rollout
            .current()
            .and_then(|id| self.revisions.get(&id)?.running.as_ref())
            .is_some_and(Running::has_own_port)
    }

    fn cannot_run_twice(&self) -> bool {
        self.shared.settings.port.is_some()
            || self.current_has_own_port()
            || reloader::among(&self.shared.launcher.processes()).is_some_and(reloader::locks_its_folder)
    }

    fn reconcile(&mut self) {
        for revision in self.revisions.values_mut() {
            revision.health = revision.running.as_ref().map(Running::health).unwrap_or_default();
        }
        self.rollout.step(Instant::now(), |id| vitals(&self.revisions, id));
        self.revisions.retain(|&id, _| self.rollout.role(id).is_some());
        // First, so that a revision is out of the table before it is retired, and in it before its deploy returns.
        let route = self.route();
        let serving = if let Route::Serve(replicas) = &route { replicas.first().cloned() } else { None };
        self.shared.router.publish(route);

        let mut verdicts = Vec::new();
        for (id, role) in self.rollout.roles() {
            let Some(revision) = self.revisions.get_mut(&id) else { continue };
            if role == Role::Candidate
                && let Some(followers) = revision.followers.take()
            {
                let (running, life) = Running::start(self.shared, id, &followers);
                revision.running = Some(running);
                self.lives.spawn(life);
            }
            if revision.assume(role)
                && let Some(decide) = revision.verdict.take()
            {
                verdicts.push((decide, revision.view.conditions.ready.verdict.clone()));
            }
        }
        self.announce();
        if let Some(current) = self.rollout.current().and_then(|id| self.revisions.get(&id)) {
            let troubled = current.health.iter().position(|health| !health.is_ready()).unwrap_or(0);
            let output = current.running.as_ref().and_then(|running| running.outputs.get(troubled).cloned());
            let revisions = self.revisions.values().map(|revision| revision.view.clone()).collect();
            self.store.publish(Snapshot { revisions, current: current.view.clone(), output, serving });
        }
        for (decide, verdict) in verdicts {
            let _ = decide.send(verdict);
        }
    }

    fn route(&self) -> Route<Arc<crate::upstream::Replica>> {
        let quorum = if self.rollout.routed().is_some() { Quorum::Any } else { Quorum::All };
        match self.rollout.current().and_then(|id| self.revisions.get(&id)) {
            Some(Revision { running: Some(running), health, .. }) => route(running.replicas.iter().zip(health), quorum),
            _ => Route::Hold(Reason::Deploying),
        }
    }

    fn announce(&mut self) {
        let before = std::mem::replace(&mut self.routed, self.rollout.routed());
        match (before, self.routed) {
            (Some(old), Some(new)) if new < old => info!("revision {new} has the traffic back from revision {old}"),
            (_, Some(new)) if before != self.routed && new != Id::FIRST => info!("revision {new} has the traffic"),
            _ => {}
        }
    }

    fn ending(&self) -> Option<Ending> {
        let settings = &self.shared.settings;
        if settings.min_scale.get() > 1 && self.rollout.current() == Some(Id::FIRST) && self.current_has_own_port() {
            return Some(Ending::CannotScale);
        }
        let current = self.revisions.get(&self.rollout.current()?).filter(|_| settings.restart == Restart::Never)?;
        current.health.iter().find_map(|health| {
            // As a shell reports a command that it cannot run.
            let unstartable = (health.reason() == Some(Reason::RevisionFailed)).then_some(127);
            let code = health.last_exit().map(|exit| exit.code).or(unstartable)?;
            Some(Ending::AppFailed { code, verdict: health.container_healthy() })
        })
    }
}

fn vitals(revisions: &BTreeMap<Id, Revision>, id: Id) -> Vitals {
    let health = revisions.get(&id).map_or(&[][..], |revision| &revision.health);
    Vitals {
        all_ready: !health.is_empty() && health.iter().all(Health::is_ready),
        any_ready: health.iter().any(Health::is_ready),
        failures: health.iter().map(Health::failures).sum(),
    }
}

impl Revision {
    /// Brings the view and the processes in line with the role. Returns whether a deploy of it has its verdict.
    fn assume(&mut self, role: Role) -> bool {
        self.view.is_routed = role == Role::Routed;
        match role {
            Role::Pending => false,
            Role::Candidate | Role::Routed | Role::Warm { .. } => {
                if !self.health.is_empty() {
                    self.view.refresh(&self.health, if role == Role::Candidate { Quorum::All } else { Quorum::Any });
                }
                role == Role::Routed || self.view.conditions.container_healthy.verdict.status == Status::False
            }
            Role::Stopping(fate) => {
                if self.running.as_mut().is_some_and(|running| running.retire(fate)) {
                    self.conclude(fate);
                }
                true
            }
            Role::Gone(fate) => {
                // It never started.
                if self.followers.take().is_some() {
                    self.conclude(fate);
                }
                (self.running, self.health, self.view.ready_replicas) = (None, Vec::new(), 0);
                true
            }
        }
    }

    /// The conditions that it keeps from now on.
    fn conclude(&mut self, fate: Fate) {
        let verdict = match fate {
            Fate::Failed => {
                self.view.refresh(&self.health, Quorum::All);
                warn!("revision {} failed and gets no traffic; the previous one serves", self.view.name);
                // Its process may have been restarted and be ready again already.
                let exit = self.view.last_exit.as_ref().map(|exit| exit.verdict());
                let failure =
                    Verdict::worst([self.view.conditions.container_healthy.verdict.clone()].into_iter().chain(exit));
                self.view.conditions.container_healthy.update(failure.clone(), SystemTime::now());
                failure
            }
            Fate::Superseded => {
                Verdict::fails(Reason::Superseded, "a newer command took its place before it was ready")
            }
            Fate::RolledBack => Verdict::fails(Reason::Retired, "rolled back"),
            Fate::Replaced | Fate::Displaced => Verdict::fails(Reason::Retired, "replaced by a newer revision"),
        };
        self.view.conditions.ready.update(verdict, SystemTime::now());
    }
}
