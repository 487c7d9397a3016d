//! Following a deploy, a rollback or a change of shares in the status, until it has a result.

use std::time::Duration;

use tokio::time::{Instant, timeout_at};

use super::{
    Percent, RevisionView, Snapshot, StatusStore,
    rollout::{Goal, Outcome, Role},
    status::GuardStatus,
};
use crate::{
    health::{Reason, Status, Verdict},
    process::Follower,
    upstream::RevisionId,
};

/// A start that is over sooner needs no explanation, and one that goes on gets no more than a line in this time.
const NEWS_PAUSE: Duration = Duration::from_secs(1);

pub struct Start {
    pub id: RevisionId,
    /// Set when the old revision is stopped first, and so cannot be kept.
    pub displaces: bool,
    pub output: Follower,
}

/// How long a command waits.
#[derive(Clone, Copy, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Until {
    /// The revision has the traffic that it is meant to have.
    #[default]
    Routed,
    /// And the guard has passed it.
    Judged,
}

pub enum Progress {
    /// Why the revision is not ready yet.
    Waiting(String),
    /// The revision has this share, and is watched for this long.
    Watched(Percent, Duration),
    /// What a guard that has not failed it says, to follow the revision's name.
    Passed(String),
    Ended(Verdict),
}

/// A command that is under way.
pub struct Deployment {
    pub id: RevisionId,
    /// `None` when the revision runs already.
    pub start: Option<Start>,
    pub warnings: Vec<String>,
    store: &'static StatusStore,
    goal: Goal,
    /// What has been told so far, and when.
    told: (String, Instant),
    told_share: Percent,
    /// The last trial whose end is no news.
    told_trial: Option<u64>,
}

impl Deployment {
    pub(super) fn new(
        store: &'static StatusStore,
        id: RevisionId,
        goal: Goal,
        start: Option<Start>,
        warnings: Vec<String>,
    ) -> Self {
        let told_trial = store.snapshot().revision(id).and_then(|view| Some(view.last_pass.as_ref()?.0));
        Self {
            id,
            start,
            warnings,
            store,
            goal,
            told: (String::new(), Instant::now()),
            told_share: Percent::NONE,
            told_trial,
        }
    }

    /// Nothing is told before it is on disk. Cancel safe.
    pub async fn next(&mut self, until: Until) -> Progress {
        let store = self.store;
        let quiet_until = self.told.1 + NEWS_PAUSE;
        let mut look = |snapshot: &Snapshot| snapshot.is_settled.then(|| self.news(snapshot, until)).flatten();
        match timeout_at(quiet_until, store.until(&mut look)).await {
            Ok(progress) => progress,
            // What was held back as too soon is news now, though the status may not change again.
            Err(_) => store.until(&mut look).await,
        }
    }

    fn news(&mut self, snapshot: &Snapshot, until: Until) -> Option<Progress> {
        let Some(view) = snapshot.revision(self.id) else {
            return Some(Progress::Ended(Verdict::fails(Reason::Superseded, "newer revisions have taken its place")));
        };
        if let Some((trial, verdict)) = view.last_pass.clone().filter(|(trial, _)| Some(*trial) != self.told_trial) {
            self.told_trial = Some(trial);
            return Some(Progress::Passed(verdict));
        }
        if let Some(verdict) = self.result(view, snapshot, until) {
            return Some(Progress::Ended(verdict));
        }
        if let Some(time) = view.guard_time_left() {
            let share = snapshot.table.percent(self.id);
            return (std::mem::replace(&mut self.told_share, share) != share).then_some(Progress::Watched(share, time));
        }
        let ready = &view.conditions.ready.verdict;
        let now = Instant::now();
        let is_news = ready.reason.is_some() && ready.message.summary() != self.told.0;
        if !is_news || now < self.told.1 + NEWS_PAUSE {
            return None;
        }
        self.told = (ready.message.summary().into(), now);
        Some(Progress::Waiting(self.told.0.clone()))
    }

    fn result(&self, view: &RevisionView, snapshot: &Snapshot, until: Until) -> Option<Verdict> {
        let share = snapshot.table.percent(self.id);
        let ready = || view.conditions.ready.verdict.clone();
        let is_canary = self.goal.is_canary();
        let awaits_guard = until == Until::Judged || is_canary;
        match (view.role, &view.guard) {
            // With nothing else to serve it keeps trying, but whoever deployed it has to know.
            (Role::Candidate, _) if view.conditions.container_healthy.verdict.status == Status::False => Some(ready()),
            (Role::Migrating | Role::Pending | Role::Candidate, _) => None,
            (Role::Standby, _) => Some(Verdict::holds()),
            (Role::Routed, _) if view.is_being_reverted || view.has_next_step => None,
            (Role::Routed, Some(GuardStatus::Failed(failure)))
                if awaits_guard || matches!(self.goal, Goal::Deploy(_)) =>
            {
                let cause = failure.message.summary();
                let message = format!("{cause}; it keeps the traffic, since the earlier revision did not start");
                Some(Verdict { message: message.into(), ..failure.clone() })
            }
            (Role::Routed, _) if is_canary && share < Percent::ALL => {
                let cause = snapshot.store_error.as_deref().unwrap_or("another command has moved the traffic");
                Some(Verdict::fails(Reason::Superseded, format!("the canary stops here ({cause})")))
            }
            (Role::Routed, Some(GuardStatus::Watching { .. })) if awaits_guard => None,
            (Role::Routed, _) => Some(Verdict::holds()),
            (role, guard) if role.outcome().is_none_or(|it| matches!(it, Outcome::Replaced | Outcome::Displaced)) => {
                let was_cut_short = awaits_guard && matches!(guard, Some(GuardStatus::Watching { .. }));
                let cut_short = || Verdict::fails(Reason::Superseded, "it lost its traffic before the guard's verdict");
                Some(if was_cut_short { cut_short() } else { Verdict::holds() })
            }
            _ => Some(ready()),
        }
    }
}
