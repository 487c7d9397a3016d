//! Giving commands to the reconciler. What has to be asked of the file system is asked here, so that it never waits.

use std::{ffi::OsString, io, sync::Arc};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::{mpsc, oneshot};

use super::{
    Deployment, Percent, Share, Snapshot, StatusStore, Strategy,
    progress::Start,
    rollout::{Change, Goal, Rejected},
};
use crate::{
    discovery::{
        fixed_ports::{FixedPorts, mentions, tells_of_clash},
        reloader,
    },
    process::{Launcher, Spec, SpecChanges, Variables},
    unblock,
    upstream::RevisionId,
};

/// How a new revision gets its traffic.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Plan {
    #[default]
    AllAtOnce,
    /// These shares, for one guard each, and then all.
    Canary(Vec<Percent>),
    NoTraffic,
}

/// What a deploy asks for.
#[derive(Default, PartialEq, Serialize, Deserialize)]
pub struct Release {
    pub changes: SpecChanges,
    pub plan: Plan,
    /// A shell command that has to succeed first.
    pub before: Option<OsString>,
}

/// Why a command changed nothing.
#[derive(Debug, thiserror::Error)]
pub enum Refused {
    #[error("{0:#}")]
    Invalid(#[from] anyhow::Error),
    #[error(transparent)]
    Rejected(#[from] Rejected),
    #[error("the change cannot be stored: {0}")]
    NotStored(io::Error),
    #[error("anteroom is shutting down")]
    ShuttingDown,
}

pub(super) struct Command {
    pub change: Change,
    /// For a deploy.
    pub new: Option<NewRevision>,
    pub preflight: Preflight,
    pub reply: oneshot::Sender<Result<Accepted, Refused>>,
}

pub(super) struct NewRevision {
    pub spec: Arc<Spec>,
    pub before: Option<OsString>,
    /// Nobody named its folder, so it is wherever the inherited symlink points.
    pub follows_link: bool,
}

/// What decides whether the routed revision has to be stopped first, and whether it may be.
#[derive(Default)]
pub(super) struct Preflight {
    /// The program's name, if the revision that may have to be started has no program.
    pub missing_program: Option<String>,
    pub obstacle: Option<Obstacle>,
}

/// What the routed revision's processes hold, and the next would need.
#[derive(Clone, Copy)]
pub(super) enum Obstacle {
    FolderLock,
    FixedPort(u16),
}

/// The revision that the command has had started, if any.
pub(super) type Accepted = Option<Start>;

#[derive(Clone)]
pub struct Control {
    pub(super) commands: mpsc::Sender<Command>,
    pub store: &'static StatusStore,
    pub launcher: &'static Launcher,
    pub(super) strategy: Strategy,
    pub(super) fixed_ports: Arc<Mutex<FixedPorts>>,
}

impl Control {
    pub async fn deploy(&self, Release { changes, plan, before }: Release) -> Result<Deployment, Refused> {
        let base = self.store.snapshot().base.clone().unwrap_or_default();
        let follows_link = changes.folder.is_none();
        let (spec, warnings) = unblock(move || {
            let mut warnings = Vec::new();
            base.with(changes, &mut warnings).map(|spec| (Arc::new(spec), warnings))
        })
        .await?;
        let goal = match plan {
            Plan::AllAtOnce => Goal::Deploy(Vec::new()),
            Plan::Canary(steps) => Goal::Deploy(steps),
            Plan::NoTraffic => Goal::Standby,
        };
        let change = Change::Deploy { goal: goal.clone(), migrates: before.is_some() };
        let mut preflight = self.preflight(Some(Arc::clone(&spec))).await;
        // The migration may be what builds the program.
        preflight.missing_program.take_if(|_| before.is_some());
        let start = self.send(change, Some(NewRevision { spec, before, follows_link }), preflight).await?;
        let id = start.as_ref().ok_or(Refused::ShuttingDown)?.id;
        Ok(Deployment::new(self.store, id, goal, start, warnings))
    }

    pub async fn rollback(&self, revision: Option<RevisionId>) -> Result<Deployment, Refused> {
        let mut snapshot = self.store.snapshot();
        if let Some(pending) = snapshot.pending_release.filter(|_| revision.is_none()) {
            match self.cancel(pending).await {
                Ok(()) => {
                    let serving = snapshot.current.id;
                    let warning = format!("revision {pending} was still starting, and is cancelled");
                    return Ok(Deployment::new(self.store, serving, Goal::Rollback, None, vec![warning]));
                }
                Err(Refused::Rejected(Rejected::HasStarted(_))) => snapshot = self.store.snapshot(),
                Err(refused) => return Err(refused),
            }
        }
        let id = revision.or(snapshot.previous).ok_or(Rejected::NoEarlier)?;
        let (spec, warnings) = self.check_return(id).await?;
        let start = self.send(Change::Rollback(id), None, self.preflight(Some(spec)).await).await?;
        Ok(Deployment::new(self.store, id, Goal::Rollback, start, warnings))
    }

    /// A revision that has stopped is started again first, and the result follows that one.
    pub async fn share(&self, shares: Vec<Share>) -> Result<Deployment, Refused> {
        let snapshot = self.store.snapshot();
        let has_stopped = |id| snapshot.revision(id).is_some_and(|view| view.role.outcome().is_some());
        let (spec, warnings) = match shares.iter().find(|it| it.percent > Percent::NONE && has_stopped(it.revision)) {
            Some(share) => self.check_return(share.revision).await.map(|(spec, warnings)| (Some(spec), warnings))?,
            None => (None, Vec::new()),
        };
        let start = self.send(Change::Traffic(shares.clone()), None, self.preflight(spec).await).await?;
        // Of those that gain, the newest is the one that a guard watches.
        let after = self.store.snapshot();
        let gainer = after.table.revisions().rfind(|&id| after.table.percent(id) > snapshot.table.percent(id));
        let id = start
            .as_ref()
            .map(|start| start.id)
            .or(gainer)
            .or(after.table.revisions().next_back())
            .unwrap_or(after.current.id);
        Ok(Deployment::new(self.store, id, Goal::Shares(shares), start, warnings))
    }

    pub async fn retire(&self, id: RevisionId) -> Result<(), Refused> {
        self.send(Change::Retire(id), None, Preflight::default()).await?;
        self.store.until(|snapshot| snapshot.is_settled.then_some(())).await;
        Ok(())
    }

    /// Whoever follows its deploy is told the result.
    pub async fn cancel(&self, id: RevisionId) -> Result<(), Refused> {
        self.send(Change::Cancel(id), None, Preflight::default()).await.map(drop)
    }

    /// For a revision that is to get traffic again. It keeps its files and its values, so the warnings say how those differ.
    async fn check_return(&self, id: RevisionId) -> Result<(Arc<Spec>, Vec<String>), Refused> {
        let snapshot = self.store.snapshot();
        let view = snapshot.revision(id).ok_or(Rejected::Unknown(id))?;
        let spec = view.spec.clone().ok_or(Rejected::Unknown(id))?;
        // A revision that is still warm may be the only way back, whatever has become of its folder.
        let is_running = view.conditions.ready.verdict.reason.is_none();
        let mut warnings = Vec::from_iter(snapshot.shared_folder(id).filter(|_| !snapshot.table.contains(id)));
        unblock(move || {
            if !is_running {
                spec.check_folder()?;
            }
            let current = spec.environment.with(Variables::new(), None, &mut Vec::new());
            match current.map(|current| spec.environment.differences(&current)) {
                Ok(names) if names.is_empty() => {}
                Ok(names) => {
                    let names = Vec::from_iter(names).join(", ");
                    warnings
                        .push(format!("revision {id} keeps its own values, but its env file differs now in {names}"));
                }
                Err(error) => warnings.push(format!("revision {id} keeps its own values; {error:#}")),
            }
            Ok((spec, warnings))
        })
        .await
    }

    /// Whether the last deploy has found a port taken, and the next would stop the revision that holds it.
    pub async fn would_make_room(&self) -> bool {
        self.strategy == Strategy::Auto
            && clash(&self.store.snapshot()).is_some()
            && self.preflight(None).await.obstacle.is_some()
    }

    async fn preflight(&self, to_start: Option<Arc<Spec>>) -> Preflight {
        let control = self.clone();
        unblock(move || Preflight {
            obstacle: control.obstacle(to_start.as_deref()),
            missing_program: to_start.filter(|spec| !spec.has_program()).map(|spec| spec.program_name()),
        })
        .await
    }

    /// It blocks on the kernel.
    fn obstacle(&self, to_start: Option<&Spec>) -> Option<Obstacle> {
        if reloader::among(&self.launcher.processes()).is_some_and(reloader::locks_its_folder) {
            return Some(Obstacle::FolderLock);
        }
        let snapshot = self.store.snapshot();
        let routed = snapshot.revisions.iter().filter(|view| snapshot.table.contains(view.id));
        let leaders: Vec<_> = routed.flat_map(|view| view.pids.iter().copied()).collect();
        let processes = self.launcher.processes_of(&leaders);
        let clash = clash(&snapshot);
        let now = snapshot.current.spec.as_deref()?.settings();
        let next = to_start.map(Spec::settings);
        let mut fixed = self.fixed_ports.lock();
        fixed.survey(&processes, &now, clash);
        // A deploy may be what moves the port.
        let is_given_up =
            |port| clash.is_none() && mentions(&now, port) && next.as_ref().is_some_and(|next| !mentions(next, port));
        fixed.held().find(|&port| !is_given_up(port)).map(Obstacle::FixedPort)
    }

    async fn send(&self, change: Change, new: Option<NewRevision>, preflight: Preflight) -> Result<Accepted, Refused> {
        let (reply, answer) = oneshot::channel();
        self.commands.send(Command { change, new, preflight, reply }).await.map_err(|_| Refused::ShuttingDown)?;
        answer.await.unwrap_or(Err(Refused::ShuttingDown))
    }
}

/// The output of the last deploy, if that has failed because a port was taken.
fn clash(snapshot: &Snapshot) -> Option<&str> {
    let exit = snapshot.attempt.as_ref()?.view.last_crash.as_ref()?;
    Some(exit.output.as_str()).filter(|output| tells_of_clash(output))
}
