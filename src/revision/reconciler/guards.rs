//! Running the guard of each revision that is on trial, and acting on its judgement.

use std::{future::pending, time::Duration};

use tokio::time::{Instant, sleep};
use tracing::{info, warn};

use super::{Reconciler, Records, summaries};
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

/// Resolves when a guard is worth a round of the reconciler. One for each look would add several percent to the CPU.
pub fn verdict_is_near(records: &Records) -> impl Future<Output = ()> {
    let watches: Vec<&GuardWatch> = records.values().filter_map(|record| record.watch.as_ref()).collect();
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
            let Some(record) = self.records.get_mut(&id) else { continue };
            record.watch = watch;
            let Some((watch, trial)) = record.watch.as_ref().zip(trial) else {
                record
                    .view
                    .guard
                    .take_if(|status| role == Role::Routed && matches!(status, GuardStatus::Watching { .. }));
                continue;
            };
            let failure = match watch.judge(now) {
                Judgement::Watching { until } => {
                    record.view.guard = Some(GuardStatus::Watching { until });
                    continue;
                }
                // It has given no bad answers only because it has given none.
                Judgement::Passed(_) if record.summary().is_down => record.why_not_ready(),
                Judgement::Passed(count) => {
                    let verdict = guard::explain_pass(count);
                    info!("revision {id} {verdict}");
                    record.view.last_pass = Some((trial.serial, verdict));
                    (record.view.guard, record.watch) = (None, None);
                    self.rollout.pass(id);
                    continue;
                }
                Judgement::Failed { own, earlier } => {
                    Verdict::fails(Reason::ErrorRateExceeded, guard::explain(own, earlier))
                }
            };
            let reason = failure.reason.unwrap_or(Reason::RevisionFailed);
            warn!(%reason, "revision {id} has not passed the guard: {reason}: {}", failure.message.summary());
            (record.view.guard, record.failure) = (Some(GuardStatus::Failed(failure.clone())), Some(failure));
            self.rollout.condemn(id, trial.baseline, self.strategy(), now, &summaries(&self.records));
            // Whatever has to start in its place does so in the next round.
            self.shared.changed.notify_one();
        }
    }

    /// The one that the trial has, or a new one. Its time begins once the revision is ready.
    fn watch(&mut self, id: RevisionId, trial: &Trial, now: Instant) -> Option<GuardWatch> {
        let record = self.records.get_mut(&id).filter(|record| record.summary().has_been_ready)?;
        if let Some(watch) = record.watch.take().filter(|watch| watch.trial == trial.serial) {
            return Some(watch);
        }
        // The revision before it may be just as bad, and have been replaced before its own guard could tell.
        let earlier = self.rollout.baselines(trial.baseline).filter_map(|id| self.records.get(&id));
        let earlier = earlier.map(|record| (record, record.answers.last_tally()));
        let (best, (tally, since)) =
            earlier.min_by(|(_, one), (_, other)| one.0.all().error_rate().total_cmp(&other.0.all().error_rate()))?;
        let baseline = Baseline { tally, since: best.summary().has_been_ready.then_some(since) };
        let guard = Guard::new(self.settings.guard, self.rollout.intended_table().percent(id), baseline, now);
        Some(GuardWatch::new(trial.serial, guard, &self.records.get(&id)?.answers, &best.answers))
    }
}
