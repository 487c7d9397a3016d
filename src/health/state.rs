//! The health of one replica: events in, conditions and a gate for requests out.

use std::time::{Duration, SystemTime};

use super::{Exit, Message, Reason, Status, Verdict};

/// Who runs the app, which decides what a closed port and a failed probe mean.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AppOwner {
    /// anteroom is its parent and sees every exit.
    Supervised,
    /// Something else runs it.
    External,
    /// The app is another container of the pod, and Kubernetes routes by our probe answers.
    Sidecar,
}

/// Moves whenever earlier observations of the app stop being true, so that a late one is dropped.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Epoch(u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StartError {
    Passing,
    Permanent,
}

impl StartError {
    pub fn verdict(self, detail: Message) -> Verdict {
        match self {
            Self::Passing => Verdict::unknown(Reason::RevisionCreationRetrying, detail),
            Self::Permanent => Verdict::fails(Reason::RevisionFailed, detail),
        }
    }
}

#[derive(Clone, Debug)]
pub enum Event {
    /// The supervisor started a new process.
    Spawned,
    ProbePassed(Epoch),
    ProbeFailed(Epoch, String),
    PortClosed(Epoch, String),
    Exited(Exit),
    /// An exit that is over: its successor already serves, or it was not the app's.
    ExitedEarlier(Exit),
    /// The liveness or startup probe has failed for good, and the process is about to be stopped.
    Hung(Verdict),
    /// How that process then ended.
    Killed(Exit),
    CannotStart(StartError, Message),
    DeadlinePassed(Duration),
    /// What a person could do about an app that is not found, such as correcting its port.
    Hint(Option<String>),
    /// kubelet runs the app's container again.
    ContainerRunning,
    /// kubelet will not restart the app's container before the hold ends.
    LongBackOff,
    /// kubelet will, whatever was expected before.
    ShortBackOff,
    RestartCount(u32),
    /// A container other than the app's is down, or none is any more.
    HelperDown(Option<Verdict>),
}

/// What happens to a request that arrives now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gate {
    Go,
    Wait(Reason),
    Refuse(Reason),
}

/// How the app is doing, as far as probing cares.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Availability {
    Ready,
    /// The app was ready and still listens, but fails its probe.
    Failing,
    Absent,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    Starting,
    Retrying,
    Ready,
    ProbeFailing,
    PortClosed,
    /// Down, and expected back soon enough to wait for.
    Restarting,
    Failed,
}

#[derive(Clone, Debug)]
pub struct Health {
    owner: AppOwner,
    phase: Phase,
    epoch: Epoch,
    /// The last probe result or start error.
    detail: Message,
    hint: Option<String>,
    /// Outlives later attempts until one of them passes its probe.
    failure: Option<Verdict>,
    helper_down: Option<Verdict>,
    /// For a supervised app, of the current process; otherwise ever.
    last_pass: Option<SystemTime>,
    spawned: bool,
    restarts: u32,
    failures: u64,
    last_exit: Option<Exit>,
}

impl Health {
    pub fn new(owner: AppOwner) -> Self {
        Self {
            owner,
            phase: Phase::Starting,
            epoch: Epoch::default(),
            detail: "starting".into(),
            hint: None,
            failure: None,
            helper_down: None,
            last_pass: None,
            spawned: false,
            restarts: 0,
            failures: 0,
            last_exit: None,
        }
    }

    /// Returns false when the event is known to have changed nothing that others read.
    pub fn apply(&mut self, event: Event, now: SystemTime) -> bool {
        match event {
            Event::ProbePassed(epoch) | Event::ProbeFailed(epoch, _) | Event::PortClosed(epoch, _)
                if epoch != self.epoch =>
            {
                return false;
            }
            Event::ProbePassed(_) => {
                self.last_pass = Some(now);
                self.failure = None;
                return std::mem::replace(&mut self.phase, Phase::Ready) != Phase::Ready;
            }
            Event::PortClosed(_, detail) if matches!(self.phase, Phase::Ready | Phase::ProbeFailing) => {
                self.detail = detail.into();
                self.enter(Phase::PortClosed);
            }
            Event::ProbeFailed(_, detail) if self.phase == Phase::Ready => {
                self.detail = detail.into();
                self.phase = Phase::ProbeFailing;
            }
            Event::ProbeFailed(_, detail) | Event::PortClosed(_, detail) => {
                if self.phase == Phase::Retrying || self.detail.public() == detail {
                    return false;
                }
                self.detail = detail.into();
            }
            Event::Spawned => {
                self.restarts = self.restarts.saturating_add(u32::from(self.spawned));
                self.spawned = true;
                self.last_pass = None;
                self.detail = "starting".into();
                self.hint = None;
                self.enter(Phase::Starting);
            }
            Event::Exited(exit) => {
                self.fail(exit.verdict(), if self.has_been_ready() { Phase::Restarting } else { Phase::Failed });
                self.last_exit = Some(exit);
            }
            Event::Hung(verdict) => {
                self.fail(verdict, if self.has_been_ready() { Phase::Restarting } else { Phase::Failed });
            }
            Event::ExitedEarlier(exit) | Event::Killed(exit) => {
                if self.last_exit.as_ref().is_none_or(|last| last.finished_at <= exit.finished_at) {
                    self.last_exit = Some(exit);
                }
            }
            Event::CannotStart(StartError::Permanent, detail) => {
                self.fail(StartError::Permanent.verdict(detail), Phase::Failed);
            }
            Event::CannotStart(StartError::Passing, detail) => {
                self.detail = detail;
                if self.failure_reason() != Some(Reason::ProgressDeadlineExceeded) {
                    self.phase = Phase::Retrying;
                }
            }
            Event::DeadlinePassed(deadline) if matches!(self.phase, Phase::Starting | Phase::Retrying) => {
                let deadline = humantime::format_duration(deadline);
                let message = self.detail().map(|detail| format!("not ready after {deadline}: {detail}"));
                self.fail(Verdict::fails(Reason::ProgressDeadlineExceeded, message), Phase::Failed);
            }
            Event::ContainerRunning if matches!(self.phase, Phase::Restarting | Phase::Failed | Phase::Retrying) => {
                self.phase = Phase::Starting;
            }
            Event::LongBackOff if self.phase == Phase::Restarting => self.phase = Phase::Failed,
            Event::ShortBackOff if self.phase == Phase::Failed && self.has_been_ready() && self.has_exited() => {
                self.phase = Phase::Restarting;
            }
            Event::DeadlinePassed(_) | Event::ContainerRunning | Event::LongBackOff | Event::ShortBackOff => {
                return false;
            }
            Event::Hint(hint) if self.hint == hint => return false,
            Event::Hint(hint) => self.hint = hint,
            Event::RestartCount(count) => return std::mem::replace(&mut self.restarts, count) != count,
            Event::HelperDown(verdict) if self.helper_down == verdict => return false,
            Event::HelperDown(verdict) => self.helper_down = verdict,
        }
        true
    }

    fn enter(&mut self, phase: Phase) {
        self.phase = phase;
        self.epoch.0 += 1;
    }

    fn fail(&mut self, verdict: Verdict, phase: Phase) {
        self.failure = Some(verdict);
        self.failures += 1;
        self.enter(phase);
    }

    pub fn detail(&self) -> Message {
        match &self.hint {
            Some(hint) => self.detail.map(|detail| format!("{detail}; {hint}")),
            None => self.detail.clone(),
        }
    }

    pub fn hint(&self) -> Option<&str> {
        self.hint.as_deref()
    }

    fn failure_reason(&self) -> Option<Reason> {
        self.failure.as_ref().and_then(|failure| failure.reason)
    }

    fn has_exited(&self) -> bool {
        matches!(self.failure_reason(), Some(Reason::ExitCode(_) | Reason::OomKilled))
    }

    /// Why the app is not ready, or `None` when it is.
    pub fn reason(&self) -> Option<Reason> {
        self.failure_reason().or(match self.phase {
            Phase::Ready => None,
            Phase::Starting => Some(Reason::Deploying),
            Phase::Retrying => Some(Reason::RevisionCreationRetrying),
            // A supervised app is known to be running, so its closed port is one more failed probe.
            Phase::PortClosed if self.owner != AppOwner::Supervised => Some(Reason::Unreachable),
            Phase::PortClosed | Phase::ProbeFailing => Some(Reason::ProbeFailed),
            Phase::Restarting | Phase::Failed => Some(Reason::RevisionFailed),
        })
    }

    pub fn ready(&self) -> Verdict {
        match (&self.failure, self.reason()) {
            (Some(failure), _) => failure.clone(),
            (None, None) => Verdict::holds(),
            (None, Some(reason @ (Reason::Deploying | Reason::RevisionCreationRetrying))) => {
                Verdict::unknown(reason, self.detail())
            }
            (None, Some(reason)) => Verdict::fails(reason, self.detail()),
        }
    }

    pub fn container_healthy(&self) -> Verdict {
        let app = match self.reason() {
            None | Some(Reason::ProbeFailed) => Verdict::holds(),
            Some(Reason::Unreachable) => Verdict { status: Status::Unknown, ..self.ready() },
            Some(_) => self.ready(),
        };
        Verdict::worst([app].into_iter().chain(self.helper_down.clone()))
    }

    pub fn gate(&self) -> Gate {
        match (self.reason(), self.phase) {
            (None, _) => Gate::Go,
            (_, Phase::ProbeFailing) if self.owner == AppOwner::Sidecar => Gate::Go,
            (Some(reason), Phase::Failed) => Gate::Refuse(reason),
            (Some(reason), _) => Gate::Wait(reason),
        }
    }

    pub fn availability(&self) -> Availability {
        match self.phase {
            Phase::Ready => Availability::Ready,
            Phase::ProbeFailing => Availability::Failing,
            _ => Availability::Absent,
        }
    }

    pub fn is_ready(&self) -> bool {
        self.phase == Phase::Ready
    }

    pub fn has_been_ready(&self) -> bool {
        self.last_pass.is_some()
    }

    pub fn last_pass(&self) -> Option<SystemTime> {
        self.last_pass
    }

    pub fn owner(&self) -> AppOwner {
        self.owner
    }

    pub fn epoch(&self) -> Epoch {
        self.epoch
    }

    pub fn restarts(&self) -> u32 {
        self.restarts
    }

    /// Exits, impossible starts and missed deadlines so far. A reader that compares counts misses none.
    pub fn failures(&self) -> u64 {
        self.failures
    }

    pub fn last_exit(&self) -> Option<&Exit> {
        self.last_exit.as_ref()
    }
}

#[cfg(test)]
mod tests;
