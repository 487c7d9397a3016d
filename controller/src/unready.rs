//! Why a pod is not ready, when none of its containers is failing. No I/O.

use std::{net::IpAddr, time::Duration};

use serde::Deserialize;
use tokio::time::Instant;

use crate::{
    container::WaitCause,
    fingerprint::Fingerprint,
    resources::{Pod, Role},
};

/// Most apps are ready by then, and are spared all that follows.
const GRACE: Duration = Duration::from_secs(10);
const MAX_MESSAGE_CHARS: usize = 1000;
const SIDECAR: &str = "queue-proxy";
pub const FAILED_MOUNT: &str = "FailedMount";
const UNSCHEDULABLE: &str = "Unschedulable";
const CREATING: &str = "ContainerCreating";
const INITIALIZING: &str = "ContainersNotInitialized";
const NOT_READY: &str = "ContainersNotReady";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cause {
    pub reason: String,
    /// The message holds none of the app's output.
    pub message: String,
}

impl Cause {
    /// Whether a condition's reason is that of a wait, as against a failure.
    pub fn has_reason(reason: &str) -> bool {
        let of_the_pod = [UNSCHEDULABLE, FAILED_MOUNT, CREATING, INITIALIZING, NOT_READY];
        of_the_pod.contains(&reason) || serde_json::from_value::<SidecarReason>(reason.into()).is_ok()
    }

    pub fn new(reason: &str, message: &str) -> Self {
        let message = message.chars().take(MAX_MESSAGE_CHARS).map(|it| if it.is_control() { ' ' } else { it });
        Self { reason: reason.into(), message: message.collect() }
    }
}

/// What anteroom's sidecar answers. Any process of the pod could be behind its port, so no other reason is taken.
#[derive(Deserialize)]
pub struct SidecarAnswer {
    reason: SidecarReason,
    message: String,
}

#[derive(Debug, Deserialize)]
enum SidecarReason {
    PortClosed,
    ProbeFailed,
    ProbeTimeout,
}

impl From<SidecarAnswer> for Cause {
    fn from(SidecarAnswer { reason, message }: SidecarAnswer) -> Self {
        Self::new(&format!("{reason:?}"), &message)
    }
}

/// How far a pod has got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Scheduling,
    /// Only kubelet's Events can say why that takes long.
    Mounting,
    Starting,
    /// With the address of its sidecar.
    Running(Option<IpAddr>),
}

pub struct Unready {
    pub stage: Stage,
    /// What the Pod shows, for when nobody says more.
    pub shown: Cause,
    pub pod_uid: Fingerprint,
    /// When it has been at this stage for long enough to ask why. By our clock, since a node's may be off.
    pub overdue_at: Instant,
    was_overdue: bool,
}

impl Unready {
    /// `earlier` is from the pod's last version.
    pub fn of(pod: &Pod, earlier: Option<&Self>, now: Instant) -> Option<Self> {
        let (stage, shown) = if pod.is_ready() { return None } else { stage(pod)? };
        let overdue_at = earlier.filter(|earlier| earlier.stage == stage).map_or(now + GRACE, |same| same.overdue_at);
        let pod_uid = Fingerprint::of(&[pod.metadata.uid.as_deref().unwrap_or_default()]);
        Some(Self {
            stage,
            shown,
            pod_uid,
            overdue_at,
            was_overdue: earlier.is_some_and(|earlier| earlier.is_late(now)),
        })
    }

    /// Whether it is overdue, or was at an earlier stage.
    pub fn is_late(&self, now: Instant) -> bool {
        self.was_overdue || self.overdue_at <= now
    }
}

/// `None` while a container is failing, and before kubelet has seen the pod.
fn stage(pod: &Pod) -> Option<(Stage, Cause)> {
    if let Some(refusal) = pod.scheduling_refusal() {
        let message = format!("no node takes it: {}", refusal.message.as_deref().unwrap_or_default());
        return Some((Stage::Scheduling, Cause::new(UNSCHEDULABLE, &message)));
    }
    if let Some((init, _)) =
        pod.containers().find(|(status, role)| *role == Role::Init && status.state.running.is_some())
    {
        return Some((
            Stage::Starting,
            Cause::new(INITIALIZING, &format!("init container {} has not finished", init.name)),
        ));
    }
    let servers = || pod.containers().filter(|(_, role)| *role == Role::Server).map(|(status, _)| status);
    let mut waits = pod.containers().filter_map(|(status, _)| status.state.waiting.as_ref()).peekable();
    if servers().next().is_none() || servers().any(|status| status.state.terminated.is_some()) {
        return None;
    }
    if waits.peek().is_some() {
        let stage = if pod.has_its_volumes() { Stage::Starting } else { Stage::Mounting };
        let cause = Cause::new(CREATING, "kubelet is still pulling its images or preparing its containers");
        return waits.all(|waiting| waiting.cause() == WaitCause::Starting).then_some((stage, cause));
    }
    let message = match servers().filter(|status| !status.ready).min_by_key(|status| status.name == SIDECAR) {
        Some(status) if status.started == Some(false) => {
            format!("container {} has not passed its startup probe", status.name)
        }
        Some(status) if status.name == SIDECAR => {
            let port = pod.app_port().map(|port| format!(" {port}")).unwrap_or_default();
            format!(
                "{SIDECAR} is not ready, so the app does not listen on its port{port}, or fails its readiness probe"
            )
        }
        Some(status) => format!("container {} does not pass its readiness probe", status.name),
        None => "its containers are ready, but its node or a readiness gate is not".into(),
    };
    Some((Stage::Running(pod.address()), Cause::new(NOT_READY, &message)))
}
