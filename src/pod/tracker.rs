//! Turns each version of the Pod into changes, naming every exit once. No I/O.

use std::{
    collections::{HashMap, VecDeque},
    time::{Duration, SystemTime},
};

use super::model::{ContainerStatus, Pod, Terminated, Waiting};
use crate::health::{Exit, StartError};

const OWN_NAMES: [&str; 2] = ["queue-proxy", "anteroom"];
/// An exit shows in `state`, then in `lastState`, and a stale cache may show an older one again.
const REMEMBERED_EXITS: usize = 4;
/// kubelet restarts at once the first time, then waits this long and doubles it, until a run lasts ten minutes.
const FIRST_BACK_OFF: Duration = Duration::from_secs(10);
const MAX_BACK_OFF: Duration = Duration::from_secs(300);
const STABLE_RUN: Duration = Duration::from_secs(600);

#[derive(Debug, PartialEq, Eq)]
pub struct PodChanges {
    /// Not named before, oldest first.
    pub exits: Vec<ContainerExit>,
    pub app: AppState,
    pub restarts: u32,
    pub helper_down: Option<Exit>,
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
    CannotStart(StartError, String),
}

pub struct Tracker {
    app_port: u16,
    app: Option<String>,
    /// Init containers that keep running, and so are helpers like any other.
    native_sidecars: Vec<String>,
    named: HashMap<String, VecDeque<String>>,
}

impl Tracker {
    pub fn new(app_port: u16) -> Self {
        Self { app_port, app: None, native_sidecars: Vec::new(), named: HashMap::new() }
    }

    pub fn observe(&mut self, pod: &Pod) -> PodChanges {
        self.learn_roles(pod);
        let mut changes = PodChanges { exits: Vec::new(), app: AppState::Unknown, restarts: 0, helper_down: None };
        let sidecars =
            pod.status.init_container_statuses.iter().filter(|status| self.native_sidecars.contains(&status.name));
        let statuses = pod.status.container_statuses.iter().chain(sidecars);
        for status in statuses.filter(|status| !OWN_NAMES.contains(&status.name.as_str())) {
            let of_app = self.app.as_ref() == Some(&status.name);
            let ends: Vec<&Terminated> = status.last_state.terminated.iter().chain(&status.state.terminated).collect();
            let named = self.named.entry(status.name.clone()).or_default();
            for end in ends.iter().filter(|end| !of_app || !never_started(end)) {
                let id = format!("{} {} {:?}", status.name, end.container_id, end.finished_at);
                if !named.contains(&id) {
                    named.push_front(id.clone());
                    named.truncate(REMEMBERED_EXITS);
                    changes.exits.push(ContainerExit { exit: exit(&status.name, end), of_app, id });
                }
            }
            if of_app {
                (changes.app, changes.restarts) = (app_state(status), status.restart_count);
            } else if status.state.running.is_none() && changes.helper_down.is_none() {
                changes.helper_down = ends.last().map(|end| exit(&status.name, end));
            }
        }
        changes
    }

    /// The app is the container that declares its port, or else the first.
    fn learn_roles(&mut self, pod: &Pod) {
        if self.app.is_none() {
            let mut containers =
                pod.spec.containers.iter().filter(|container| !OWN_NAMES.contains(&container.name.as_str()));
            let serving =
                containers.clone().find(|it| it.ports.iter().any(|port| port.container_port == self.app_port));
            self.app = serving.or(containers.next()).map(|container| container.name.clone());
            let sidecars = pod.spec.init_containers.iter().filter(|it| it.restart_policy.as_deref() == Some("Always"));
            self.native_sidecars = sidecars.map(|container| container.name.clone()).collect();
        }
    }
}

fn time(text: Option<&String>) -> Option<SystemTime> {
    humantime::parse_rfc3339_weak(text?).ok()
}

fn exit(container: &str, end: &Terminated) -> Exit {
    Exit {
        code: end.exit_code,
        signal: end.signal.filter(|&signal| signal > 0).or(Exit::signal_in_code(end.exit_code)),
        oom_killed: end.reason == "OOMKilled",
        finished_at: time(end.finished_at.as_ref()).unwrap_or_else(SystemTime::now),
        container: Some(container.into()),
        output: end.message.clone(),
    }
}

/// The runtime reports this as exit code 128, though nothing ran.
fn never_started(end: &Terminated) -> bool {
    ["StartError", "ContainerCannotRun"].contains(&end.reason.as_str())
}

fn app_state(status: &ContainerStatus) -> AppState {
    let cannot_start = |kind, reason: &str, message: &str| {
        AppState::CannotStart(kind, format!("container {} cannot start: {reason}: {message}", status.name))
    };
    match (&status.state.terminated, &status.state.waiting) {
        (Some(end), _) if never_started(end) => cannot_start(StartError::Permanent, &end.reason, &end.message),
        // Nearly all of a back-off shows as `terminated`, so its length has to be worked out.
        (Some(end), _) => AppState::BackingOff(expected_back_off(status, end)),
        (None, Some(Waiting { reason, message })) => match reason.as_str() {
            "CrashLoopBackOff" => {
                let stated = message.strip_prefix("back-off ").and_then(|rest| rest.split(' ').next());
                AppState::BackingOff(stated.and_then(|it| humantime::parse_duration(it).ok()).unwrap_or(FIRST_BACK_OFF))
            }
            "" | "ContainerCreating" | "PodInitializing" => AppState::Unknown,
            "InvalidImageName" | "ErrImageNeverPull" | "RunContainerError" => {
                cannot_start(StartError::Permanent, reason, message)
            }
            _ => cannot_start(StartError::Passing, reason, message),
        },
        (None, None) if status.state.running.is_some() => AppState::Running,
        (None, None) => AppState::Unknown,
    }
}

fn expected_back_off(status: &ContainerStatus, end: &Terminated) -> Duration {
    let was_stable = |end: &Terminated| {
        let times = time(end.finished_at.as_ref()).zip(time(end.started_at.as_ref()));
        times.and_then(|(finished, started)| finished.duration_since(started).ok()).is_some_and(|run| run >= STABLE_RUN)
    };
    match status.restart_count.checked_sub(1) {
        Some(_) if was_stable(end) => Duration::ZERO,
        Some(_) if status.last_state.terminated.as_ref().is_some_and(was_stable) => FIRST_BACK_OFF,
        Some(doublings) => MAX_BACK_OFF.min(FIRST_BACK_OFF.saturating_mul(2u32.saturating_pow(doublings))),
        None => Duration::ZERO,
    }
}

#[cfg(test)]
mod tests;
