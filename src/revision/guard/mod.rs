//! Judges a revision that has just gained traffic by its answers, against those of the revision before it. No I/O.

use std::{sync::Arc, time::Duration};

use tokio::time::Instant;

use super::Percent;
use crate::telemetry::answers::{Answers, Count, Tally};

/// Fewer prove nothing.
const MIN_ANSWERS: u64 = 10;
/// The least time that other clients get to show up, when all errors are one client's on one path.
const MIN_WAIT_FOR_OTHERS: Duration = Duration::from_secs(3);
/// The answers are looked at hundreds of times, so the gap has to be wider than for a single test.
const STANDARD_ERRORS: f64 = 4.0;

#[derive(Clone, Copy, Debug)]
pub struct GuardSettings {
    /// Zero is off.
    pub period: Duration,
    pub max_errors: Percent,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Judgement {
    Watching { until: Instant },
    Passed(Count),
    Failed { own: Count, earlier: Count },
}

/// What the earlier revision answered before the guard began.
pub struct Baseline {
    pub tally: Tally,
    /// `None` if it has not run since anteroom started, so that nothing is known of the visitors.
    pub since: Option<Instant>,
}

pub struct Guard {
    settings: GuardSettings,
    began: Instant,
    /// The share of the revision that is judged.
    share: Percent,
    before: Baseline,
}

impl Guard {
    pub fn new(settings: GuardSettings, share: Percent, before: Baseline, now: Instant) -> Self {
        Self { settings, began: now, share, before }
    }

    /// `own` and `earlier` are what the two revisions have answered since the guard began.
    pub fn judge(&self, own: &Tally, earlier: &Tally, now: Instant) -> Judgement {
        // Beside a canary the earlier revision meets the same clients and the same database, which is the fairest test.
        let earlier =
            if earlier.all().total >= MIN_ANSWERS && self.share < Percent::ALL { earlier } else { &self.before.tally };
        let until = self.began + self.settings.period;
        if self.is_failing(own, earlier, now) {
            Judgement::Failed { own: own.all(), earlier: earlier.all() }
        } else if now >= until {
            Judgement::Passed(own.all())
        } else {
            Judgement::Watching { until }
        }
    }

    /// One client on one path may be hammering a broken corner, so the others have to be badly served too, or be absent.
    fn is_failing(&self, own: &Tally, earlier: &Tally, now: Instant) -> bool {
        let all = own.all();
        let worst = own.source_of_most_errors();
        let others = own.without(worst);
        if !self.looks_bad(all) {
            return false;
        }
        if others.total >= MIN_ANSWERS {
            return self.has_too_many_errors(others) && is_clearly_better(earlier.without(worst), others);
        }
        now >= self.began + self.wait_for_others(self.before.tally.without(worst))
            && (others.total == 0 || self.has_too_many_errors(others))
            && is_clearly_better(earlier.all(), all)
    }

    fn looks_bad(&self, all: Count) -> bool {
        all.total >= MIN_ANSWERS && self.has_too_many_errors(all)
    }

    fn has_too_many_errors(&self, count: Count) -> bool {
        count.errors * 100 > count.total * u64::from(self.settings.max_errors.get())
    }

    /// How long enough other answers would take, at the rate at which they came before.
    fn wait_for_others(&self, others_before: Count) -> Duration {
        let wait = match (self.before.since, others_before.total) {
            (None, _) => self.settings.period,
            (Some(_), 0) => Duration::ZERO,
            (Some(since), total) => (self.began - since)
                .mul_f64(MIN_ANSWERS as f64 / total as f64 * 100.0 / f64::from(self.share.get().max(1))),
        };
        wait.max(MIN_WAIT_FOR_OTHERS).min(self.settings.period)
    }
}

/// A guard on two revisions' running counts.
pub struct GuardWatch {
    /// The serial of the trial that it is for.
    pub trial: u64,
    guard: Guard,
    /// Each with where it stood when the guard began.
    own: (Arc<Answers>, Tally),
    earlier: (Arc<Answers>, Tally),
}

impl GuardWatch {
    pub fn new(trial: u64, guard: Guard, own: &Arc<Answers>, earlier: &Arc<Answers>) -> Self {
        Self { trial, guard, own: (Arc::clone(own), own.tally()), earlier: (Arc::clone(earlier), earlier.tally()) }
    }

    /// False if `judge` would certainly go on watching. It is cheap enough to ask often.
    pub fn may_have_verdict(&self, now: Instant) -> bool {
        let guard = &self.guard;
        let (answers, start) = &self.own;
        now >= guard.began + guard.settings.period || guard.looks_bad(answers.tally_sum() - start.all())
    }

    pub fn judge(&self, now: Instant) -> Judgement {
        let [own, earlier] = [&self.own, &self.earlier].map(|(answers, start)| answers.tally().since(start));
        self.guard.judge(&own, &earlier, now)
    }
}

/// For a revision that the guard has not failed.
pub fn explain_pass(Count { total, errors }: Count) -> String {
    let verdict = if total < MIN_ANSWERS { "gave too few answers to be judged" } else { "has passed the guard" };
    format!("{verdict}: {errors} of its {total} answers were 5xx")
}

pub fn explain(own: Count, earlier: Count) -> String {
    let before = match earlier {
        Count { total: 0, .. } => "the revision before it had no requests".into(),
        Count { total, errors } => format!("the revision before it had {errors} in {total}"),
    };
    format!("{} of its {} answers were 5xx, and {before}", own.errors, own.total)
}

/// The earlier revision had no requests, or at most half the rate of errors, and the gap is more than chance would make.
fn is_clearly_better(earlier: Count, own: Count) -> bool {
    if earlier.total == 0 {
        return true;
    }
    let good = earlier.error_rate();
    let bad = own.error_rate();
    let standard_error = (good * (1.0 - good) * (1.0 / earlier.total as f64 + 1.0 / own.total as f64)).sqrt();
    good <= bad / 2.0 && bad - good > STANDARD_ERRORS * standard_error
}

#[cfg(test)]
mod tests;
