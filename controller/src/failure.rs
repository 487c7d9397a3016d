//! What a pod's status says has gone wrong. No I/O.

use std::time::SystemTime;

use crate::{
    container::{ContainerStatus, Ending, Terminated, WaitCause},
    fingerprint::Fingerprint,
    kubelet_events::{KubeletEvents, Probe},
    resources::{Pod, Role},
};

/// kubelet's own limit on a termination message.
const MAX_DETAIL_BYTES: usize = 4096;

/// A reason, coarse enough to be a metric's label.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Exited,
    OomKilled,
    LivenessProbe,
    StartupProbe,
    CannotStart,
    Lost,
}

impl Kind {
    pub const ALL: [Self; 6] =
        [Self::Exited, Self::OomKilled, Self::LivenessProbe, Self::StartupProbe, Self::CannotStart, Self::Lost];

    pub fn label(self) -> &'static str {
        match self {
            Self::Exited => "exited",
            Self::OomKilled => "oom_killed",
            Self::LivenessProbe => "liveness_probe",
            Self::StartupProbe => "startup_probe",
            Self::CannotStart => "cannot_start",
            Self::Lost => "lost",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Failure {
    pub kind: Kind,
    pub id: Fingerprint,
    /// The same for all failures of one container with one reason.
    pub series: Fingerprint,
    pub reason: String,
    /// Names the pod and the container, and holds none of the app's output.
    pub summary: String,
    /// The termination message, or kubelet's for a container that cannot start.
    pub detail: String,
    /// `None` for a container that cannot start.
    pub finished: Option<SystemTime>,
    /// Whether its container has not run since.
    pub is_current: bool,
    /// The runs of its container that have ended so far.
    pub failed_starts: u32,
    /// Whether `lastState` has an exit, which is the only place where Knative looks for one.
    pub is_visible_to_knative: bool,
}

/// For each container, oldest first.
pub fn failures(pod: &Pod, kubelet_events: &KubeletEvents) -> Vec<Failure> {
    pod.containers().flat_map(|(status, role)| of_container(pod, status, role, kubelet_events)).collect()
}

fn of_container(pod: &Pod, status: &ContainerStatus, role: Role, kubelet_events: &KubeletEvents) -> Vec<Failure> {
    let name = pod.metadata.name.as_deref().unwrap_or_default();
    let uid = pod.metadata.uid.as_deref().unwrap_or_default();
    let is_failure = |end: &Terminated| role == Role::Server || end.ending() != Ending::Exited(0);
    let is_down = status.state.running.is_none() && status.state.terminated.as_ref().is_none_or(is_failure);
    let has_ended = status.ended_runs().any(is_failure);
    let failure = |kind, reason: String, id: [&str; 2], what: &str, detail: &str, finished| Failure {
        kind,
        id: Fingerprint::of(&[uid, &status.name, id[0], id[1]]),
        series: Fingerprint::of(&[uid, &status.name, &reason]),
        reason,
        summary: format!("Container {} of pod {name} {what}", status.name),
        detail: detail[detail.ceil_char_boundary(detail.len().saturating_sub(MAX_DETAIL_BYTES))..].to_owned(),
        finished,
        is_current: false,
        failed_starts: status.restart_count.saturating_add(u32::from(is_down && has_ended)),
        is_visible_to_knative: status.last_state.terminated.is_some(),
    };
    let mut failures = Vec::new();
    for end in status.ended_runs().filter(|end| is_failure(end)) {
        let ending = end.ending();
        let own_reason = ending.to_string();
        let (kind, what) = match (ending, kubelet_events.killer(uid, &status.name, end)) {
            (Ending::Exited(_), Some(Probe::Liveness)) => {
                (Kind::LivenessProbe, "failed its liveness probe and was killed".into())
            }
            (Ending::Exited(_), Some(Probe::Startup)) => {
                (Kind::StartupProbe, "failed its startup probe and was killed".into())
            }
            (Ending::Exited(code), None) => (Kind::Exited, format!("exited with code {code}")),
            (Ending::OomKilled, _) => (Kind::OomKilled, "ran out of memory and was killed".into()),
            (Ending::NeverStarted(_), _) => (Kind::CannotStart, "could not be started".into()),
            (Ending::Lost, _) => (Kind::Lost, "can no longer be found by kubelet".into()),
        };
        let reason = match kind {
            Kind::LivenessProbe => "LivenessProbeFailed".into(),
            Kind::StartupProbe => "StartupProbeFailed".into(),
            _ => own_reason.clone(),
        };
        // The id stays the same when kubelet's Event comes late, or expires.
        failures.push(failure(kind, reason, [&own_reason, &end.id()], &what, &end.message, end.finished()));
    }
    if let Some(waiting) = &status.state.waiting {
        let is_stuck = match waiting.cause() {
            WaitCause::Starting => false,
            // kubelet forgets the exit when the dead container is collected.
            WaitCause::BackOff => !has_ended,
            WaitCause::PassingError | WaitCause::PermanentError => true,
        };
        if is_stuck {
            // A config error names a missing Secret, ConfigMap or key, and never a value. Others can quote the command.
            let (what, detail) = match waiting.reason.as_str() {
                "CreateContainerConfigError" => (format!("cannot start: {:.500}", waiting.message), ""),
                _ => ("cannot start".into(), waiting.message.as_str()),
            };
            failures.push(failure(
                Kind::CannotStart,
                waiting.reason.clone(),
                [&waiting.reason, ""],
                &what,
                detail,
                None,
            ));
        }
    }
    if let Some(latest) = failures.last_mut() {
        latest.is_current = is_down;
    }
    failures
}
