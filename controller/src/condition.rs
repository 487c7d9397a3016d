//! What should be written for a Revision, given what its replicas say. No I/O.

use std::time::SystemTime;

use crate::{
    failure::{Failure, Kind},
    fingerprint::Fingerprint,
    replicas::{Overdue, Summary},
    resources::{Condition, Revision, Status},
    unready::Cause,
};

pub const REPLICAS_HEALTHY: &str = "ReplicasHealthy";

/// Whether the controller has watched the pods for a whole recovery period. Before that it cannot know them to have been
/// sound for one.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum History {
    Partial,
    Complete,
}

/// `last` is our condition as the Revision last had it, even if another writer has since erased it.
pub fn desired(
    revision: &Revision,
    last: Option<&Condition>,
    summary: &Summary,
    history: History,
    now: SystemTime,
) -> Option<Condition> {
    let Some((status, reason, message)) = next(revision, last, summary, history) else { return last.cloned() };
    let unchanged_since = last.filter(|last| last.status == status).and_then(|last| last.last_transition_time.clone());
    Some(Condition {
        kind: REPLICAS_HEALTHY.into(),
        status,
        severity: Some("Warning".into()),
        reason,
        message,
        last_transition_time: unchanged_since.or_else(|| Some(humantime::format_rfc3339_seconds(now).to_string())),
        ..Condition::default()
    })
}

/// A status, a reason and a message.
type Report = (Status, Option<String>, Option<String>);

/// `None` leaves the last condition as it is.
fn next(revision: &Revision, last: Option<&Condition>, summary: &Summary, history: History) -> Option<Report> {
    let is_reported = last.is_some_and(|last| last.status == Status::False);
    // Once a container that could not start is running, only its wait is news.
    let is_mended =
        |failure: &&Failure| failure.kind == Kind::CannotStart && !failure.is_current && summary.overdue.is_some();
    if let Some(failure) = summary.failure.as_ref().filter(|failure| !is_mended(failure)) {
        let report = (Status::False, Some(failure.reason.clone()), Some(message(failure, summary)));
        return (!is_reported || summary.affected > 0).then_some(report);
    }
    if let Some(Overdue { pod, cause }) = &summary.overdue {
        // A model may load for minutes, so it has failed only once Knative says so.
        let status = if revision.is_given_up() && summary.ready == 0 { Status::False } else { Status::Unknown };
        let message = format!(
            "Pod {pod} is not ready ({} of {} replicas affected): {}",
            summary.late, summary.total, cause.message
        );
        return Some((status, Some(cause.reason.clone()), Some(message)));
    }
    recovery(revision, last?, summary, history)
}

/// For when no pod has anything to report now.
fn recovery(revision: &Revision, last: &Condition, summary: &Summary, history: History) -> Option<Report> {
    let has_recovered = match last.status {
        // Knative may take the pods away before it says that it has given up, or after.
        Status::Unknown if summary.ready == 0 => {
            return revision.is_given_up().then(|| (Status::False, last.reason.clone(), last.message.clone()));
        }
        Status::Unknown => summary.late == 0 && (history == History::Complete || summary.ready == summary.total),
        Status::False if history == History::Partial => false,
        Status::False if summary.ready > 0 => true,
        // An app that crashed and then served may have been scaled to zero since. One that never got ready has not served.
        Status::False => {
            summary.total == 0
                && *revision.readiness() != Status::False
                && !last.reason.as_deref().is_some_and(Cause::has_reason)
        }
        Status::True | Status::Other(_) => false,
    };
    has_recovered.then_some((Status::True, None, None))
}

fn message(failure: &Failure, summary: &Summary) -> String {
    let (affected, total) =
        if summary.affected == 0 { (1, summary.total + 1) } else { (summary.affected, summary.total) };
    let separator = if failure.detail.is_empty() { "" } else { ": " };
    let since = summary
        .overdue
        .as_ref()
        .map(|Overdue { pod, cause }| format!("\nNow pod {pod} is not ready: {}", cause.message));
    format!(
        "{} ({affected} of {total} replicas affected){separator}{}{}",
        failure.summary,
        failure.detail,
        since.unwrap_or_default()
    )
}

/// The value for the label that wakes Knative, if it should be woken. It changes with each further failed start.
///
/// A Revision that has been ready is left alone. Knative would mark its Service as not ready, and stop minding its
/// `min-scale`, for a crash that the next start may well mend.
pub fn wake_up(summary: &Summary, may_have_been_ready: bool, fail_after: u32) -> Option<Fingerprint> {
    let failure = summary.most_failed.as_ref().filter(|_| !may_have_been_ready)?;
    let is_due = summary.ready == 0 && fail_after > 0 && failure.failed_starts >= fail_after;
    is_due.then(|| Fingerprint::of(&[&failure.id.to_string(), &failure.is_visible_to_knative.to_string()]))
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use serde_json::json;

    use super::*;

    fn failing(affected: usize, ready: usize, failed_starts: u32) -> Summary {
        let failure = Failure {
            kind: Kind::Exited,
            id: Fingerprint::of(&["a"]),
            series: Fingerprint::of(&["a"]),
            reason: "ExitCode1".into(),
            summary: "Container app of pod a exited with code 1".into(),
            detail: "no database".into(),
            finished: None,
            is_current: true,
            failed_starts,
            is_visible_to_knative: true,
        };
        Summary {
            total: 2,
            ready,
            affected,
            failure: Some(failure.clone()),
            most_failed: Some(failure),
            ..Summary::default()
        }
    }

    fn at(second: u64) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_secs(second)
    }

    #[test]
    fn it_is_absent_until_a_failure_and_true_only_after_a_whole_period_was_watched() {
        let (revision, sound) = (Revision::default(), Summary { total: 2, ready: 2, ..Summary::default() });
        assert_eq!(desired(&revision, None, &sound, History::Complete, at(0)), None);
        let first = desired(&revision, None, &failing(1, 1, 1), History::Partial, at(1)).unwrap();
        let expected = "Container app of pod a exited with code 1 (1 of 2 replicas affected): no database";
        assert_eq!((&first.status, first.message.as_deref()), (&Status::False, Some(expected)));
        let next = |summary, history| desired(&revision, Some(&first), summary, history, at(2)).unwrap();
        let (both, departed) = (failing(2, 0, 1), failing(0, 2, 1));
        assert_eq!(next(&both, History::Complete).last_transition_time, first.last_transition_time);
        assert_eq!(next(&departed, History::Complete), first);
        assert_eq!(next(&sound, History::Partial), first);
        let recovered = next(&sound, History::Complete);
        assert_eq!((recovered.status, recovered.reason), (Status::True, None));
        assert_eq!(recovered.last_transition_time.as_deref(), Some("1970-01-01T00:00:02Z"));
    }

    #[test]
    fn having_no_pods_is_a_recovery_unless_knative_has_given_up() {
        let reported = desired(&Revision::default(), None, &failing(1, 1, 1), History::Complete, at(1));
        for (ready, expected) in [("True", Status::True), ("False", Status::False)] {
            let revision = json!({"status": {"conditions": [{"type": "Ready", "status": ready}]}});
            let revision = serde_json::from_value(revision).unwrap();
            let condition = desired(&revision, reported.as_ref(), &Summary::default(), History::Complete, at(2));
            assert_eq!(condition.unwrap().status, expected);
        }
    }

    #[test]
    fn knative_is_woken_only_with_no_replica_ready_and_enough_failed_starts() {
        for (ready, failed_starts, fail_after, is_woken) in
            [(0, 2, 2, true), (0, 3, 2, true), (0, 1, 2, false), (1, 9, 2, false), (0, 9, 0, false)]
        {
            assert_eq!(wake_up(&failing(1, ready, failed_starts), false, fail_after).is_some(), is_woken);
            assert_eq!(wake_up(&failing(1, ready, failed_starts), true, fail_after), None);
        }
    }

    #[test]
    fn a_failure_that_is_over_does_not_hide_the_wait_after_it() {
        for (kind, expected) in [(Kind::CannotStart, "PortClosed"), (Kind::Exited, "ExitCode1")] {
            let mut summary = failing(1, 0, 1);
            summary.failure = summary.failure.map(|failure| Failure { kind, is_current: false, ..failure });
            summary.overdue = Some(Overdue { pod: "a".into(), cause: Cause::new("PortClosed", "nothing on 80") });
            let condition = desired(&Revision::default(), None, &summary, History::Complete, at(1)).unwrap();
            assert!(condition.reason.unwrap() == expected && condition.message.unwrap().ends_with("nothing on 80"));
        }
    }

    #[test]
    fn an_overdue_pod_is_unknown_until_it_is_ready_or_knative_gives_up_and_its_cause_outlives_it() {
        let revision = |ready: &str, active: &str, why: &str| {
            let conditions =
                json!([{"type": "Ready", "status": ready}, {"type": "Active", "status": active, "reason": why}]);
            serde_json::from_value::<Revision>(json!({"status": {"conditions": conditions}})).unwrap()
        };
        let (deploying, failed) = (revision("Unknown", "Unknown", "Queued"), revision("False", "False", "NoTraffic"));
        let overdue = Some(Overdue { pod: "a".into(), cause: Cause::new("PortClosed", "nothing on 80") });
        let (waiting, gone) = (Summary { total: 1, late: 1, overdue, ..Summary::default() }, Summary::default());
        let first = desired(&deploying, None, &waiting, History::Partial, at(1)).unwrap();
        assert_eq!(first.message.as_deref(), Some("Pod a is not ready (1 of 1 replicas affected): nothing on 80"));
        for (revision, summary, expected) in [
            (&deploying, &waiting, Status::Unknown),
            (&deploying, &gone, Status::Unknown),
            (&deploying, &Summary { total: 1, ready: 1, ..Summary::default() }, Status::True),
            (&failed, &waiting, Status::False),
            (&failed, &gone, Status::False),
            (&revision("True", "Unknown", "Queued"), &gone, Status::Unknown),
            (&revision("True", "False", "TimedOut"), &gone, Status::False),
            (&revision("True", "False", "NoTraffic"), &gone, Status::False),
            (
                &revision("True", "True", ""),
                &Summary { total: 3, ready: 2, late: 1, ..Summary::default() },
                Status::Unknown,
            ),
        ] {
            let next = desired(revision, Some(&first), summary, History::Complete, at(2)).unwrap();
            assert_eq!((&next.status, next.message == first.message), (&expected, expected != Status::True));
            assert_eq!(desired(revision, Some(&next), summary, History::Complete, at(3)), Some(next));
        }
    }
}
