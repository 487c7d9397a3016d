//! The replicas of every Revision, and since when each has been sound. No I/O.

use std::{
    collections::HashMap,
    net::IpAddr,
    time::{Duration, SystemTime},
};

use kube::runtime::reflector::ObjectRef;
use tokio::time::Instant;

use crate::{
    failure::{Failure, failures},
    fingerprint::Fingerprint,
    kubelet_events::KubeletEvents,
    resources::{Pod, Revision},
    unready::{Cause, Stage, Unready},
};

/// A list shows exits of any age. Those this recent may have come while no controller was acting, and still get Events.
const EVENT_HORIZON: Duration = Duration::from_secs(300);
/// kubelet marks a pod as not ready within this time of an exit.
const READINESS_LAG: Duration = Duration::from_secs(5);

/// Between two questions about one Revision. It starts afresh when the answer changes.
const ASKING_PAUSE: (Duration, Duration) = (Duration::from_secs(2), Duration::from_secs(16));

pub struct Replicas {
    pub kubelet_events: KubeletEvents,
    recovery_period: Duration,
    revisions: HashMap<ObjectRef<Revision>, ReplicaSet>,
    /// Counts the lists, so that a pod which the latest did not show can be told apart.
    list: u32,
}

#[derive(Default)]
struct ReplicaSet {
    /// By name.
    pods: HashMap<String, Replica>,
    /// The latest trouble of a pod that has since gone.
    departed: Option<Box<Trouble>>,
    inquiry: Option<Box<Inquiry>>,
}

/// The pods of a Revision are alike, so only the one that has been overdue the longest is asked.
struct Inquiry {
    pod: String,
    cause: Option<Cause>,
    /// Whether that is the sidecar's word, which one missed answer does not undo.
    is_told: bool,
    next: Instant,
    pause: Duration,
}

pub struct Question {
    revision: ObjectRef<Revision>,
    pub pod: String,
    /// `None` if it has no sidecar running.
    pub address: Option<IpAddr>,
}

/// The pod that has been asked about.
#[derive(Debug, PartialEq, Eq)]
pub struct Overdue {
    pub pod: String,
    pub cause: Cause,
}

struct Replica {
    /// A deleted Revision's pods can outlive it, beside those of a new one with its name.
    revision_uid: Option<Fingerprint>,
    list: u32,
    is_ready: bool,
    /// The failures that its status showed last time.
    seen: Vec<Fingerprint>,
    trouble: Option<Box<Trouble>>,
    unready: Option<Box<Unready>>,
}

struct Trouble {
    failure: Failure,
    revision_uid: Option<Fingerprint>,
    /// When it stops counting. `None` until its pod is sound again.
    expires: Option<Instant>,
}

/// How the controller came to see a version of a pod.
#[derive(Clone, Copy)]
pub enum Source {
    Watch,
    /// At this time of day. What the status shows may be long past.
    List(SystemTime),
}

/// What a Revision's replicas say now.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Summary {
    pub total: usize,
    pub ready: usize,
    /// Whether a pod's status shows a failure, however old.
    pub shows_failures: bool,
    /// The pods that are failing, or were within the recovery period.
    pub affected: usize,
    /// The one to report. With none affected, it is that of a pod which has gone.
    pub failure: Option<Failure>,
    /// Of the pods that are failing now, the one that has failed most often.
    pub most_failed: Option<Failure>,
    /// The pods that are taking long to get ready.
    pub late: usize,
    pub overdue: Option<Overdue>,
    /// When this changes by itself.
    pub expires: Option<Instant>,
}

impl Replicas {
    pub fn new(recovery_period: Duration) -> Self {
        Self { kubelet_events: KubeletEvents::default(), recovery_period, revisions: HashMap::new(), list: 0 }
    }

    /// Returns the failures that are news.
    pub fn observe(&mut self, pod: &Pod, source: Source, now: Instant) -> Vec<Failure> {
        let (Some(revision), Some(name), false) = (pod.revision_ref(), &pod.metadata.name, pod.is_leaving()) else {
            self.remove(pod, now);
            return Vec::new();
        };
        let pods = &mut self.revisions.entry(revision).or_default().pods;
        let revision_uid = pod.revision().and_then(|owner| owner.uid).map(|uid| Fingerprint::of(&[&uid]));
        let known = pods.remove(name);
        let unready = Unready::of(pod, known.as_ref().and_then(|known| known.unready.as_deref()), now).map(Box::new);
        let (seen, mut trouble, source) = match known {
            // Whatever a known pod shows anew has happened since we last saw it.
            Some(known) => (known.seen, known.trouble, Source::Watch),
            None => (Vec::new(), None, source),
        };
        let shown = failures(pod, &self.kubelet_events);
        let is_sound = pod.is_ready() && !shown.iter().any(|failure| failure.is_current);
        let age = |failure: &Failure| match source {
            Source::List(time) if !failure.is_current && !has_kept_unready(pod, failure) => {
                failure.finished.map_or(Duration::MAX, |finished| time.duration_since(finished).unwrap_or_default())
            }
            _ => Duration::ZERO,
        };
        let is_new = |failure: &&Failure| !seen.contains(&failure.id);
        let news = shown.iter().filter(is_new).filter(|failure| age(failure) < EVENT_HORIZON).cloned().collect();

        let is_known = |failure: &&Failure| trouble.as_ref().is_some_and(|it| it.failure.id == failure.id);
        let relevant = shown.iter().filter(|failure| failure.is_current || is_new(failure) || is_known(failure));
        if let Some(failure) = relevant.max_by_key(|failure| (failure.is_current, failure.finished)) {
            let left = self.recovery_period.checked_sub(age(failure));
            let expires = if is_new(&failure) || failure.is_current {
                left.filter(|_| is_sound).map(|left| now + left)
            } else {
                trouble.as_ref().and_then(|known| known.expires)
            };
            trouble = left.map(|_| Box::new(Trouble { failure: failure.clone(), revision_uid, expires }));
        }
        if let Some(trouble) = trouble.as_mut() {
            trouble.failure.is_current &= shown.iter().any(|failure| failure.id == trouble.failure.id);
        }
        if let Some(trouble) = trouble.as_mut().filter(|_| is_sound) {
            trouble.expires.get_or_insert(now + self.recovery_period);
        }
        let seen = shown.iter().map(|failure| failure.id).collect();
        pods.insert(
            name.clone(),
            Replica { revision_uid, list: self.list, is_ready: pod.is_ready(), seen, trouble, unready },
        );
        news
    }

    pub fn remove(&mut self, pod: &Pod, now: Instant) {
        if let Some(set) = pod.revision_ref().and_then(|revision| self.revisions.get_mut(&revision))
            && let Some(replica) = pod.metadata.name.as_ref().and_then(|name| set.pods.remove(name))
        {
            set.depart(replica, now + self.recovery_period);
        }
    }

    pub fn begin_list(&mut self) {
        self.list = self.list.wrapping_add(1);
    }

    /// Removes the pods that the list did not show, and returns their Revisions.
    pub fn end_list(&mut self, now: Instant) -> Vec<ObjectRef<Revision>> {
        let mut changed = Vec::new();
        for (revision, set) in &mut self.revisions {
            let gone: Vec<_> = set.pods.extract_if(|_, replica| replica.list != self.list).collect();
            if !gone.is_empty() {
                changed.push(revision.clone());
            }
            for (_, replica) in gone {
                set.depart(replica, now + self.recovery_period);
            }
        }
        changed
    }

    /// Up to `most` questions, the longest due first. No pod that is ready, new or failing is asked.
    pub fn questions(&mut self, now: Instant, most: usize) -> Vec<Question> {
        let mut due = Vec::new();
        for (revision, set) in &mut self.revisions {
            let overdue = set.pods.iter().filter_map(|(name, replica)| Some((name, replica.overdue(now)?)));
            // A pod that runs has the most to tell.
            let Some((pod, unready)) =
                overdue.min_by_key(|(name, it)| (!matches!(it.stage, Stage::Running(_)), it.overdue_at, *name))
            else {
                set.inquiry = None;
                continue;
            };
            set.inquiry.take_if(|inquiry| inquiry.pod != *pod);
            let first = || {
                Box::new(Inquiry { pod: pod.clone(), cause: None, is_told: false, next: now, pause: ASKING_PAUSE.0 })
            };
            let next = set.inquiry.get_or_insert_with(first).next;
            let address = if let Stage::Running(address) = unready.stage { address } else { None };
            if next <= now {
                due.push((next, revision, pod, address));
            }
        }
        due.sort_by_key(|(next, ..)| *next);
        let questions = due.into_iter().take(most);
        questions
            .map(|(_, revision, pod, address)| Question { revision: revision.clone(), pod: pod.clone(), address })
            .collect()
    }

    /// `told` is what the sidecar said. Returns the Revision if that changes its cause.
    pub fn answer(&mut self, question: Question, told: Option<Cause>, now: Instant) -> Option<ObjectRef<Revision>> {
        let set = self.revisions.get_mut(&question.revision)?;
        let unready = set.pods.get(&question.pod)?.unready.as_ref()?;
        let inquiry = set.inquiry.as_mut()?;
        let known = match unready.stage {
            Stage::Scheduling | Stage::Starting => None,
            Stage::Mounting => self.kubelet_events.failed_mount(unready.pod_uid),
            Stage::Running(_) => told.or_else(|| inquiry.cause.clone().filter(|_| inquiry.is_told)),
        };
        inquiry.is_told = known.is_some() && matches!(unready.stage, Stage::Running(_));
        let cause = Some(known.unwrap_or_else(|| unready.shown.clone()));
        let has_changed = cause != inquiry.cause;
        inquiry.pause = if has_changed { ASKING_PAUSE.0 } else { ASKING_PAUSE.1.min(inquiry.pause * 2) };
        inquiry.cause = cause;
        inquiry.next = now + inquiry.pause;
        has_changed.then_some(question.revision)
    }

    /// Lets go of what no longer counts.
    pub fn prune(&mut self, now: Instant) {
        self.revisions.retain(|_, set| {
            for trouble in set.pods.values_mut().map(|replica| &mut replica.trouble).chain([&mut set.departed]) {
                trouble.take_if(|trouble| !trouble.counts(now));
            }
            !set.pods.is_empty() || set.departed.is_some()
        });
    }

    pub fn count(&self) -> usize {
        self.revisions.values().map(|set| set.pods.len()).sum()
    }

    pub fn summary(&self, revision: &Revision, now: Instant) -> Summary {
        let Some(set) = self.revisions.get(&ObjectRef::from_obj(revision)) else { return Summary::default() };
        let uid = revision.metadata.uid.as_ref().map(|uid| Fingerprint::of(&[uid]));
        let is_its = |labelled: Option<Fingerprint>| labelled.is_none() || labelled == uid;
        let pods = || set.pods.values().filter(|replica| is_its(replica.revision_uid));
        let troubles = || pods().filter_map(|replica| replica.trouble.as_deref()).filter(|it| it.counts(now));
        let departed = set.departed.as_deref().filter(|it| is_its(it.revision_uid) && it.counts(now));
        // The ids make each choice the same in every process.
        let newest = troubles().max_by_key(|it| (it.expires.is_none(), it.failure.finished, it.failure.id));
        let failing = troubles().filter(|trouble| trouble.expires.is_none()).map(|trouble| &trouble.failure);
        let overdue = set.inquiry.as_ref().and_then(|inquiry| {
            set.pods.get(&inquiry.pod).filter(|replica| is_its(replica.revision_uid))?.overdue(now)?;
            Some(Overdue { pod: inquiry.pod.clone(), cause: inquiry.cause.clone()? })
        });
        Summary {
            shows_failures: pods().any(|replica| !replica.seen.is_empty()),
            late: pods().filter(|replica| replica.unready.as_ref().is_some_and(|it| it.is_late(now))).count(),
            overdue,
            total: pods().count(),
            ready: pods().filter(|replica| replica.is_ready).count(),
            affected: troubles().count(),
            failure: newest.or(departed).map(|trouble| trouble.failure.clone()),
            most_failed: failing.max_by_key(|it| (it.failed_starts, it.finished, it.id)).cloned(),
            expires: troubles().chain(departed).filter_map(|trouble| trouble.expires).min(),
        }
    }
}

impl ReplicaSet {
    fn depart(&mut self, replica: Replica, expires: Instant) {
        let Some(mut trouble) = replica.trouble else { return };
        trouble.expires.get_or_insert(expires);
        if self.departed.as_ref().is_none_or(|earlier| earlier.expires <= trouble.expires) {
            self.departed = Some(trouble);
        }
    }
}

impl Replica {
    fn overdue(&self, now: Instant) -> Option<&Unready> {
        self.unready.as_deref().filter(|unready| unready.overdue_at <= now)
    }
}

impl Trouble {
    fn counts(&self, now: Instant) -> bool {
        self.expires.is_none_or(|expires| now < expires)
    }
}

/// Whether the pod has not been ready at any time since this exit.
fn has_kept_unready(pod: &Pod, failure: &Failure) -> bool {
    let times = pod.readiness_changed().zip(failure.finished);
    !pod.is_ready() && times.is_some_and(|(changed, finished)| changed <= finished + READINESS_LAG)
}

#[cfg(test)]
mod tests;
