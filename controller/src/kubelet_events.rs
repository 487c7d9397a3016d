//! What only kubelet's Events say: that a probe had a container killed, or why a volume cannot be mounted. No I/O.

use std::{
    collections::HashMap,
    time::{Duration, SystemTime},
};

use crate::{
    container::{Terminated, parse_time},
    fingerprint::Fingerprint,
    resources::KubeletEvent,
    unready::{Cause, FAILED_MOUNT},
};

pub const KILLING: &str = "Killing";
/// Of each kind. Beyond that, an exit is named by its code.
const MAX_EVENTS: usize = 20_000;
/// As long as the API server keeps an Event by default.
const KILL_LIFE: Duration = Duration::from_secs(3600);
/// kubelet tries a mount again at least every two minutes, but reports only one attempt in five minutes after a while.
const MOUNT_LIFE: Duration = Duration::from_secs(600);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Probe {
    Liveness,
    Startup,
}

#[derive(Clone, Copy, PartialEq)]
struct Kill {
    probe: Probe,
    at: SystemTime,
}

#[derive(Default)]
pub struct KubeletEvents {
    /// By pod and container. A pod's status shows two exits, so there are the last two, the newer first.
    kills: HashMap<Fingerprint, [Kill; 2]>,
    /// By pod.
    mounts: HashMap<Fingerprint, (Cause, SystemTime)>,
}

impl KubeletEvents {
    pub fn note(&mut self, event: &KubeletEvent) {
        let (Some(at), uid) = (parse_time(event.last_timestamp.as_deref()), &event.involved_object.uid) else { return };
        if event.reason == FAILED_MOUNT && self.mounts.len() < MAX_EVENTS {
            self.mounts.insert(Fingerprint::of(&[uid]), (Cause::new(FAILED_MOUNT, &event.message), at));
        }
        let (container, probe) = match event.message.split(' ').collect::<Vec<_>>()[..] {
            ["Container", container, "failed", "liveness", ..] => (container, Probe::Liveness),
            ["Container", container, "failed", "startup", ..] => (container, Probe::Startup),
            _ => return,
        };
        if event.reason == KILLING && self.kills.len() < MAX_EVENTS {
            let kill = Kill { probe, at };
            let known = self.kills.entry(Fingerprint::of(&[uid, container])).or_insert([kill; 2]);
            if at > known[0].at {
                *known = [kill, known[0]];
            }
        }
    }

    /// The probe for which kubelet ended this run.
    pub fn killer(&self, pod_uid: &str, container: &str, run: &Terminated) -> Option<Probe> {
        let started = parse_time(run.started_at.as_deref())?;
        let finished = run.finished()?;
        let kills = self.kills.get(&Fingerprint::of(&[pod_uid, container]))?;
        // The times are in whole seconds, and the next run can start in the second of the kill.
        kills.iter().find(|kill| started < kill.at && kill.at <= finished).map(|kill| kill.probe)
    }

    pub fn failed_mount(&self, pod_uid: Fingerprint) -> Option<Cause> {
        self.mounts.get(&pod_uid).map(|(cause, _)| cause.clone())
    }

    pub fn prune(&mut self, now: SystemTime) {
        self.kills.retain(|_, [newest, _]| now < newest.at + KILL_LIFE);
        self.mounts.retain(|_, (_, at)| now < *at + MOUNT_LIFE);
    }
}
