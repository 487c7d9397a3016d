//! Running the guard of each revision that is on trial, and acting on its judgement.

use std::{future::pending, time::Duration};

use tokio::time::{Instant, sleep};
use tracing::{info, warn};

use super::model::{Reconciler, Revisions, summaries};
use crate::{
    health::{Reason, Verdict},
    revision::{
        guard::{self, Baseline, Guard, GuardWatch, Judgement},
        rollout::{Role, Trial},
        status::GuardStatus,
    },
    upstream::RevisionId,
};

/// How often a guard looks at the answers.
const PAUSE: Duration = Duration::from_millis(100);

/// Resolves when a guard is worth a round of the reconciler. A round builds the whole status, so a look does not.
pub fn verdict_is_near(revisions: &Revisions) -> impl Future<Output = ()> {
    let watches: Vec<&GuardWatch> = revisions.values().filter_map(|revision| revision.watch.as_ref()).collect();
    async move {
        while !watches.is_empty() {
            sleep(PAUSE).await;
            if watches.iter().any(|watch| watch.may_have_verdict(Instant::now())) {
                return;
            }
        }
        pending().await
    }
}

impl Reconciler {
    pub(super) fn judge(&mut self, now: Instant) {
        let entries: Vec<_> = self.rollout.entries().map(|(id, entry)| (id, entry.role, entry.trial.clone())).collect();
        for (id, role, trial) in entries {
            let trial = trial.filter(|trial| role == Role::Routed && !trial.has_passed);
            let watch = trial.as_ref().and_then(|trial| self.watch(id, trial, now));
            let Some(revision) = self.revisions.get_mut(&id) else { continue };
            revision.watch = watch;
            let Some((watch, trial)) = revision.watch.as_ref().zip(trial) else {
                revision
                    .view
                    .guard
                    .take_if(|status| role == Role::Routed && matches!(status, GuardStatus::Watching { .. }));
                continue;
            };
            let failure = match watch.judge(now) {
                Judgement::Watching { until } => {
                    revision.view.guard = Some(GuardStatus::Watching { until });
                    continue;
                }
                // The revision has given no bad answers only because it has given none.
                Judgement::Passed(_) if revision.summary().is_down => revision.why_not_ready(),
                Judgement::Passed(count) => {
                    let verdict = guard::explain_pass(count);
                    info!("revision {id} {verdict}");
                    revision.view.last_pass = Some((trial.serial, verdict));
                    revision.view.guard = None;
                    revision.watch = None;
                    self.rollout.pass(id);
                    continue;
                }
                Judgement::Failed { own, earlier } => {
                    Verdict::fails(Reason::ErrorRateExceeded, guard::explain(own, earlier))
                }
            };
            let reason = failure.reason.unwrap_or(Reason::RevisionFailed);
            warn!(%reason, "revision {id} has not passed the guard: {reason}: {}", failure.message.summary());
            revision.view.guard = Some(GuardStatus::Failed(failure.clone()));
            revision.failure = Some(failure);
            self.rollout.revert(id, trial.baseline, self.strategy(), now, &summaries(&self.revisions));
            // Whatever has to start in its place does so in the next round.
            self.shared.changed.notify_one();
        }
    }

    /// The one that the trial has, or a new one. Its time begins once the revision is ready.
    fn watch(&mut self, id: RevisionId, trial: &Trial, now: Instant) -> Option<GuardWatch> {
        let revision = self.revisions.get_mut(&id).filter(|revision| revision.summary().has_been_ready)?;
        if let Some(watch) = revision.watch.take().filter(|watch| watch.trial == trial.serial) {
            return Some(watch);
        }
        // The revision before it may be just as bad, and have been replaced before its own guard could tell.
        let earlier = self.rollout.baselines(trial.baseline).filter_map(|id| self.revisions.get(&id));
        let earlier = earlier.map(|revision| (revision, revision.answers.last_tally()));
        let (best, (tally, since)) =
            earlier.min_by(|(_, one), (_, other)| one.0.all().error_rate().total_cmp(&other.0.all().error_rate()))?;
        let baseline = Baseline { tally, since: best.summary().has_been_ready.then_some(since) };
        let guard = Guard::new(self.settings.guard, self.rollout.intended_table().percent(id), baseline, now);
        Some(GuardWatch::new(trial.serial, guard, &self.revisions.get(&id)?.answers, &best.answers))
    }
}
