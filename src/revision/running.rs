//! The replicas of a revision that runs: starting them, giving up spare ones, and retiring them all.

use std::sync::Arc;

use parking_lot::Mutex;
use rustix::process::Pid;
use tokio::time::timeout;
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tracing::{debug, info, warn};

use super::RevisionSettings;
use crate::{
    health::{AppOwner, Exit, Health},
    monitor::HealthMonitor,
    net::Dialer,
    process::{Log, Output, Spec},
    supervisor::{KnownPort, MainProcess, Shared, Supervisor},
    telemetry::answers::Answers,
    upstream::{Class, Membership, Replica, ReplicaNumber, RevisionId},
};

/// How soon a revision that is retired has to be gone.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Urgency {
    AtLeisure,
    /// Nothing serves until it has.
    InTheWay,
}

pub struct Running {
    settings: &'static RevisionSettings,
    shared: &'static Shared,
    id: RevisionId,
    spec: Arc<Spec>,
    log: Arc<Log>,
    answers: Arc<Answers>,
    /// Where a browser reaches it.
    url: String,
    /// Outlives this, so that the revision is known to be alive until its last process has gone.
    tasks: TaskTracker,
    members: Vec<Member>,
    started: usize,
    /// The failures and restarts of replicas that have been given up.
    departed: (u64, u32),
    known_port: Arc<Mutex<KnownPort>>,
    stop: CancellationToken,
}

pub struct Member {
    pub replica: Arc<Replica>,
    pub output: Arc<Output>,
    /// As of the last `look`, so that all decisions of a round rest on one view of it.
    pub health: Health,
    state: ReplicaState,
    process: Arc<MainProcess>,
    stop: CancellationToken,
    task: TaskTracker,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum ReplicaState {
    Serving,
    /// Spare, and left to finish its requests however long they take. It serves again if it is needed first.
    Draining,
    Stopping,
}

impl Running {
    pub fn new(
        settings: &'static RevisionSettings,
        shared: &'static Shared,
        id: RevisionId,
        (spec, log, answers): (Arc<Spec>, Arc<Log>, Arc<Answers>),
        url: String,
        tasks: TaskTracker,
    ) -> Self {
        let (members, started, departed, known_port, stop) = Default::default();
        Self { settings, shared, id, spec, log, answers, url, tasks, members, started, departed, known_port, stop }
    }

    pub fn look(&mut self) {
        for member in &mut self.members {
            member.health = member.replica.monitor.health().clone();
        }
        for gone in
            self.members.extract_if(.., |member| member.state == ReplicaState::Stopping && member.task.is_empty())
        {
            self.departed.0 += gone.health.failures();
            self.departed.1 = self.departed.1.saturating_add(gone.health.restarts());
        }
    }

    pub fn serving(&self) -> impl Iterator<Item = &Member> + Clone {
        self.members.iter().filter(|member| member.state == ReplicaState::Serving)
    }

    pub fn is_at_zero(&self) -> bool {
        self.serving().next().is_none()
    }

    pub fn failures(&self) -> u64 {
        self.members.iter().map(|member| member.health.failures()).sum::<u64>() + self.departed.0
    }

    pub fn restarts(&self) -> u32 {
        self.members.iter().map(|member| member.health.restarts()).fold(self.departed.1, u32::saturating_add)
    }

    pub fn last_exits(&self) -> impl Iterator<Item = &Exit> {
        self.members.iter().filter_map(|member| member.health.last_exit())
    }

    pub fn pids(&self) -> Vec<Pid> {
        self.members.iter().filter_map(|member| *member.process.lock()).collect()
    }

    pub fn has_own_port(&self) -> bool {
        self.known_port.lock().is_own()
    }

    pub fn has_draining(&self) -> bool {
        self.members.iter().any(|member| member.state == ReplicaState::Draining)
    }

    /// There are never more processes than `--max-scale`, so a new replica may have to wait for a stopping one.
    pub fn resize(&mut self, wanted: usize) {
        let before = self.serving().count();
        let router = self.shared.router;
        let limit = if self.has_own_port() { 1 } else { self.settings.scale.max.get() };
        for _ in wanted..before {
            let serving = self.members.iter_mut().filter(|member| member.state == ReplicaState::Serving);
            if let Some(spare) = serving.min_by_key(|it| (it.health.is_ready(), router.running_at(&it.replica))) {
                spare.state = ReplicaState::Draining;
            }
        }
        for _ in before..wanted.min(limit) {
            if let Some(member) = self.members.iter_mut().find(|member| member.state == ReplicaState::Draining) {
                member.state = ReplicaState::Serving;
            } else if self.members.len() < limit {
                self.start_replica();
            }
        }
        let after = self.serving().count();
        if after != before && self.started > after - before.min(after) {
            info!("revision {} scales from {before} to {after} replica(s)", self.id);
        }
    }

    /// Call it once they are out of the route table.
    pub fn stop_drained(&mut self) {
        let router = self.shared.router;
        for member in self.members.iter_mut().filter(|member| member.state == ReplicaState::Draining) {
            if router.running_at(&member.replica) == 0 {
                member.state = ReplicaState::Stopping;
                member.stop.cancel();
            }
        }
    }

    fn start_replica(&mut self) {
        let Self { settings, shared, id, .. } = *self;
        self.started += 1;
        let number = ReplicaNumber::lowest_free(|number| self.members.iter().any(|it| it.replica.number == number));
        let prefix = match (id, settings.scale.max.get()) {
            (RevisionId::FIRST, 1) => String::new(),
            (_, 1) => format!("revision {id}: "),
            _ => format!("revision {id}, replica {number}: "),
        };
        let monitor = HealthMonitor::new(AppOwner::Supervised, prefix, Arc::clone(&shared.changed));
        let monitor = monitor.with_url((self.started == 1).then(|| self.url.clone()));
        let health = monitor.health().clone();
        let membership = Membership { revision: id, number, answers: Some(Arc::clone(&self.answers)) };
        let supervisor = Supervisor {
            shared,
            spec: Arc::clone(&self.spec),
            replica: Replica::new(membership, Dialer::new(Vec::new()), monitor, settings.upstream),
            output: Output::new(Arc::clone(&self.log)),
            stop: self.stop.child_token(),
            known_port: Arc::clone(&self.known_port),
            process: Arc::default(),
            is_first: id == RevisionId::FIRST && self.started == 1,
        };
        let task = TaskTracker::new();
        let running = task.token();
        self.members.push(Member {
            replica: Arc::clone(&supervisor.replica),
            output: Arc::clone(&supervisor.output),
            health,
            state: ReplicaState::Serving,
            process: Arc::clone(&supervisor.process),
            stop: supervisor.stop.clone(),
            task,
        });
        spawn_tracked(&self.tasks, shared, async move {
            supervisor.run().await;
            drop(running);
        });
    }

    /// The revision must be out of the route table by now.
    pub fn retire(&self, urgency: Urgency) {
        let replicas: Vec<_> = self.members.iter().map(|member| Arc::clone(&member.replica)).collect();
        let settings = self.settings;
        let shared = self.shared;
        let stop = self.stop.clone();
        spawn_tracked(&self.tasks, shared, async move {
            // A shutdown has had its own wait for requests.
            shared.stopping.run_until_cancelled(finish_requests(settings, shared, &replicas, urgency)).await;
            stop.cancel();
        });
    }
}

/// The reconciler is woken when it ends.
pub fn spawn_tracked(tasks: &TaskTracker, shared: &'static Shared, work: impl Future<Output = ()> + Send + 'static) {
    let running = tasks.token();
    tokio::spawn(async move {
        work.await;
        drop(running);
        shared.changed.notify_one();
    });
}

async fn finish_requests(settings: &RevisionSettings, shared: &Shared, replicas: &[Arc<Replica>], urgency: Urgency) {
    for replica in replicas {
        replica.begin_retiring();
    }
    let stop_timeout = shared.settings.stop_timeout;
    let vacated = |class| shared.router.vacated(replicas, class);
    let limit = match urgency {
        Urgency::InTheWay => settings.displace_timeout.min(settings.drain_timeout),
        Urgency::AtLeisure => settings.drain_timeout,
    };
    let finished = async {
        vacated(Class::Ordinary).await;
        // Somebody waits for a displaced revision to go, and a hot-reload socket would never let it.
        if urgency == Urgency::AtLeisure && timeout(stop_timeout, vacated(Class::Endless)).await.is_err() {
            debug!("a retired revision still has streams");
            // A stream may have begun to deliver again.
            vacated(Class::Ordinary).await;
        }
    };
    if timeout(limit, finished).await.is_err() {
        warn!("stopping a revision whose requests have not finished within {limit:?}");
    }
}
