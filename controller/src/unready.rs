//! A pod that has no failure, and is not ready either. No I/O.

use std::{net::IpAddr, time::Duration};

use serde::Deserialize;
use tokio::time::Instant;

use crate::{
    failure::Mark,
    resources::{Pod, Role},
};

/// Most apps are ready by then, and are spared all that follows.
const GRACE: Duration = Duration::from_secs(10);
const MAX_MESSAGE_CHARS: usize = 1000;
const SIDECAR: &str = "queue-proxy";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cause {
    pub reason: String,
    /// It holds none of the app's output.
    pub message: String,
}

impl Cause {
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
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Stage {
    Unscheduled(Cause),
    /// Its volumes are mounted and its images pulled, which only kubelet's Events tell apart.
    Creating,
    /// With what the Pod shows, for when its sidecar says nothing.
    Running {
        address: Option<IpAddr>,
        shown: Cause,
    },
}

pub struct Unready {
    pub stage: Stage,
    pub pod_uid: Mark,
    /// When it has been at this stage for long enough to ask why. By our clock, since a node's may be off.
    pub overdue_at: Instant,
}

impl Unready {
    /// `earlier` is from the pod's last version.
    pub fn of(pod: &Pod, earlier: Option<&Self>, now: Instant) -> Option<Self> {
        let stage = stage(pod).filter(|_| !pod.is_ready())?;
        let same = earlier.filter(|earlier| std::mem::discriminant(&earlier.stage) == std::mem::discriminant(&stage));
        let pod_uid = Mark::of(&[pod.metadata.uid.as_deref().unwrap_or_default()]);
        Some(Self { stage, pod_uid, overdue_at: same.map_or(now + GRACE, |same| same.overdue_at) })
    }
}

fn stage(pod: &Pod) -> Option<Stage> {
    if let Some(refusal) = pod.scheduling_refusal() {
        let message = format!("no node takes it: {}", refusal.message.as_deref().unwrap_or_default());
        return Some(Stage::Unscheduled(Cause::new(refusal.reason.as_deref().unwrap_or("Unschedulable"), &message)));
    }
    let servers = || pod.containers().filter(|(_, role)| *role == Role::Server).map(|(status, _)| status);
    if pod.containers().all(|(status, _)| status.state.waiting.is_some() && status.restart_count == 0) {
        return Some(Stage::Creating);
    }
    if !servers().all(|status| status.state.running.is_some()) {
        return None;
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
    Some(Stage::Running { address: pod.address(), shown: Cause::new("ContainersNotReady", &message) })
}
