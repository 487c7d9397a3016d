//! Turns each version of the Pod into changes, naming every exit once. No I/O.

use std::{
    collections::{HashMap, VecDeque},
    time::{Duration, SystemTime},
};

use super::{
    container::{ContainerStatus, Ending, Terminated, WaitCause, Waiting, parse_time},
    model::{Container, Pod},
};
use crate::health::{Exit, Message, Reason, StartError, Verdict};

const OWN_NAMES: [&str; 2] = ["queue-proxy", "anteroom"];
const KNATIVE_PORT_NAME: &str = "user-port";
/// An exit shows in `state`, then in `lastState`, and a stale cache may show an older one again.
const REMEMBERED_EXITS: usize = 4;
/// By default kubelet restarts at once the first time, then waits this long and doubles it, until a run lasts ten minutes.
const FIRST_BACK_OFF: Duration = Duration::from_secs(10);
const MAX_BACK_OFF: Duration = Duration::from_secs(300);
const STABLE_RUN: Duration = Duration::from_secs(600);

#[derive(Debug, PartialEq, Eq)]
pub struct PodChanges {
    /// Not named before, oldest first.
    pub exits: Vec<ContainerExit>,
    pub app: AppState,
    pub restarts: u32,
    /// What is wrong with another container, if anything.
    pub helper_down: Option<Verdict>,
}

#[derive(Debug, PartialEq, Eq)]
pub struct ContainerExit {
    pub exit: Exit,
    pub of_app: bool,
    /// The same for every watcher of this exit.
    pub id: String,
}

#[derive(Debug, PartialEq, Eq)]
pub enum AppState {
    Unknown,
    Running,
    BackingOff(Duration),
    CannotStart(StartError, Message),
}

pub struct Tracker {
    app_port: u16,
    app: Option<String>,
    /// Init containers that keep running, and so are helpers like any other.
    native_sidecars: Vec<String>,
    named: HashMap<String, VecDeque<String>>,
    /// The last back-off that kubelet stated, with the restart count at that time.
    stated: Option<(Duration, u32)>,
}

impl Tracker {
    pub fn new(app_port: u16) -> Self {
        Self { app_port, app: None, native_sidecars: Vec::new(), named: HashMap::new(), stated: None }
    }

    pub fn observe(&mut self, pod: &Pod) -> PodChanges {
        self.learn_roles(pod);
        let mut changes = PodChanges { exits: Vec::new(), app: AppState::Unknown, restarts: 0, helper_down: None };
        let sidecars =
            pod.status.init_container_statuses.iter().filter(|status| self.native_sidecars.contains(&status.name));
        let statuses = pod.status.container_statuses.iter().chain(sidecars);
        let statuses: Vec<_> = statuses.filter(|status| !OWN_NAMES.contains(&status.name.as_str())).collect();
        let mut helpers = Vec::new();
        for status in statuses {
            let of_app = self.app.as_ref() == Some(&status.name);
            let named = self.named.entry(status.name.clone()).or_default();
            for end in status.ended_runs().filter(|end| is_exit(end, of_app)) {
                let id = format!("{} {}", status.name, end.id());
                if !named.contains(&id) {
                    named.push_front(id.clone());
                    named.truncate(REMEMBERED_EXITS);
                    changes.exits.push(ContainerExit { exit: exit(&status.name, end), of_app, id });
                }
            }
            if of_app {
                changes.app = self.app_state(status);
                changes.restarts = status.restart_count;
            } else {
                helpers.extend(helper_trouble(status));
            }
        }
        changes.helper_down = (!helpers.is_empty()).then(|| Verdict::worst(helpers.into_iter()));
        changes
    }

    fn app_state(&mut self, status: &ContainerStatus) -> AppState {
        match (&status.state.terminated, &status.state.waiting) {
            (Some(end), _) => match end.ending() {
                Ending::NeverStarted(_) => {
                    AppState::CannotStart(StartError::Permanent, cannot_start(status, &end.reason, &end.message))
                }
                Ending::Lost => AppState::Unknown,
                // Nearly all of a back-off shows as `terminated`, so its length has to be worked out.
                Ending::Exited(_) | Ending::OomKilled => AppState::BackingOff(self.expected_back_off(status, end)),
            },
            (None, Some(waiting)) if waiting.cause() == WaitCause::BackOff => {
                let stated = waiting.message.strip_prefix("back-off ").and_then(|rest| rest.split(' ').next());
                let stated = stated.and_then(|it| humantime::parse_duration(it).ok());
                self.stated = stated.map(|back_off| (back_off, status.restart_count)).or(self.stated);
                AppState::BackingOff(stated.unwrap_or(FIRST_BACK_OFF))
            }
            (None, Some(waiting)) => {
                start_error(status, waiting).map_or(AppState::Unknown, |(kind, why)| AppState::CannotStart(kind, why))
            }
            (None, None) if status.state.running.is_some() => AppState::Running,
            (None, None) => AppState::Unknown,
        }
    }

    /// A kubelet can be set to shorter back-offs, so the next is at most double the last one that it stated.
    fn expected_back_off(&self, status: &ContainerStatus, end: &Terminated) -> Duration {
        let stated =
            self.stated.map(|(stated, restarts)| doubled(stated, status.restart_count.saturating_sub(restarts)));
        default_back_off(status, end).min(stated.unwrap_or(MAX_BACK_OFF))
    }

    /// The app is the container that declares its port, or else the first. KServe may put its agent between the two, and
    /// then gives us the agent's port. The port that Knative names still marks the model.
    fn learn_roles(&mut self, pod: &Pod) {
        if self.app.is_none() {
            let containers =
                || pod.spec.containers.iter().filter(|container| !OWN_NAMES.contains(&container.name.as_str()));
            let named = |it: &&Container| it.ports.iter().any(|port| port.name == KNATIVE_PORT_NAME);
            let dialled = |it: &&Container| it.ports.iter().any(|port| port.container_port == self.app_port);
            let app = containers().find(named).or(containers().find(dialled)).or(containers().next());
            self.app = app.map(|container| container.name.clone());
            let sidecars = pod.spec.init_containers.iter().filter(|it| it.restart_policy.as_deref() == Some("Always"));
            self.native_sidecars = sidecars.map(|container| container.name.clone()).collect();
        }
    }
}

/// An app that never started is reported as a start error instead.
fn is_exit(end: &Terminated, of_app: bool) -> bool {
    match end.ending() {
        Ending::Exited(_) | Ending::OomKilled => true,
        Ending::NeverStarted(_) => !of_app,
        Ending::Lost => false,
    }
}

fn exit(container: &str, end: &Terminated) -> Exit {
    Exit {
        daemonised: false,
        code: end.exit_code,
        signal: end.signal.filter(|&signal| signal > 0).or(Exit::signal_in_code(end.exit_code)),
        oom_killed: end.ending() == Ending::OomKilled,
        finished_at: end.finished().unwrap_or_else(SystemTime::now),
        container: Some(container.into()),
        output: end.message.clone(),
    }
}

/// kubelet's message can quote the container's command.
fn cannot_start(status: &ContainerStatus, reason: &str, message: &str) -> Message {
    let public = format!("container {} cannot start: {reason}", status.name);
    Message::private(public.clone(), format!("{public}: {message}"))
}

fn start_error(status: &ContainerStatus, waiting: &Waiting) -> Option<(StartError, Message)> {
    let kind = match waiting.cause() {
        WaitCause::Starting | WaitCause::BackOff => return None,
        WaitCause::PassingError => StartError::Passing,
        WaitCause::PermanentError => StartError::Permanent,
    };
    Some((kind, cannot_start(status, &waiting.reason, &waiting.message)))
}

fn helper_trouble(status: &ContainerStatus) -> Option<Verdict> {
    if let Some((kind, why)) = status.state.waiting.as_ref().and_then(|waiting| start_error(status, waiting)) {
        return Some(kind.verdict(why));
    }
    let end = status.ended_runs().next_back().filter(|_| status.state.running.is_none())?;
    Some(if end.ending() == Ending::Lost {
        Verdict::unknown(Reason::Unreachable, format!("kubelet has lost track of container {}", status.name))
    } else {
        exit(&status.name, end).helper_verdict()
    })
}

fn doubled(time: Duration, times: u32) -> Duration {
    MAX_BACK_OFF.min(time.saturating_mul(2u32.saturating_pow(times)))
}

fn default_back_off(status: &ContainerStatus, end: &Terminated) -> Duration {
    let was_stable = |end: &Terminated| {
        let times = end.finished().zip(parse_time(end.started_at.as_deref()));
        times.and_then(|(finished, started)| finished.duration_since(started).ok()).is_some_and(|run| run >= STABLE_RUN)
    };
    match status.restart_count.checked_sub(1) {
        Some(_) if was_stable(end) => Duration::ZERO,
        Some(_) if status.last_state.terminated.as_ref().is_some_and(was_stable) => FIRST_BACK_OFF,
        Some(doublings) => doubled(FIRST_BACK_OFF, doublings),
        None => Duration::ZERO,
    }
}

#[cfg(test)]
mod tests;
