use proptest::prelude::*;

use super::{Observation::*, *};

const PERIOD: Duration = Duration::from_secs(5);

fn standard(success_threshold: u32, failure_threshold: u32) -> Timing {
    Timing {
        mode: Mode::Standard { period: PERIOD, timeout: millis(1000), failure_threshold },
        success_threshold,
        ..Timing::default()
    }
}

fn schedule(timing: Timing, owner: AppOwner) -> (Schedule, Instant) {
    let now = Instant::now();
    (Schedule::new(timing, Duration::ZERO, owner, now), now)
}

#[test]
fn a_closed_port_is_probed_fast_at_first_and_an_open_one_never() {
    let (mut schedule, start) = schedule(standard(1, 3), AppOwner::Supervised);
    let mut pause = |observation, after| {
        schedule.record(observation, Availability::Absent, start + millis(after));
        schedule.pause(Availability::Absent, Demand::None, start + millis(after)).unwrap().as_millis()
    };
    assert_eq!([0, 2000, 32_000, 3_600_000].map(|after| pause(Closed, after)), [1, 1, 60, 100]);
    assert_eq!([3_600_001, 3_600_100].map(|after| pause(NotYet, after)), [10, 50]);
}

#[test]
fn a_failing_app_is_probed_fast_only_while_somebody_waits() {
    for (owner, at_leisure) in [(AppOwner::External, Some(PERIOD)), (AppOwner::Sidecar, None)] {
        let (mut schedule, now) = schedule(standard(1, 1), owner);
        schedule.record(NotYet, Availability::Ready, now);
        assert_eq!(schedule.pause(Availability::Failing, Demand::None, now), at_leisure);
        assert_eq!(schedule.pause(Availability::Failing, Demand::Waiting, now), Some(millis(10)));
        assert_eq!(schedule.pause(Availability::Ready, Demand::Waiting, now), at_leisure);
    }
}

#[test]
fn standard_passes_are_a_period_apart_except_in_a_sidecar() {
    let (mut run, now) = schedule(standard(2, 3), AppOwner::External);
    assert!(!run.record(Passed, Availability::Absent, now));
    assert_eq!(run.pause(Availability::Absent, Demand::Waiting, now), Some(PERIOD));
    assert!(schedule(standard(2, 3), AppOwner::Sidecar).0.record(Passed, Availability::Absent, now));
}

#[test]
fn settling_starts_over_after_a_failure_and_applies_only_once() {
    let start = Instant::now();
    let mut schedule = Schedule::new(Timing::default(), millis(100), AppOwner::Supervised, start);
    let steps = [(Passed, 0), (Closed, 90), (Passed, 100), (Passed, 199), (Passed, 200), (Closed, 300), (Passed, 301)];
    let ready =
        steps.map(|(seen, after)| schedule.record(seen, Availability::Absent, start + millis(after)) && seen == Passed);
    assert_eq!(ready, [false, false, false, false, true, false, true]);
}

#[test]
fn aggressive_attempts_lengthen() {
    let (mut schedule, now) = schedule(Timing::default(), AppOwner::Sidecar);
    let timeouts = [(); 5].map(|()| {
        let timeout = schedule.timeout(Timing::default().mode);
        schedule.record(TimedOut, Availability::Absent, now);
        timeout.as_secs()
    });
    assert_eq!(timeouts, [5, 10, 20, 40, 40]);
}

#[test]
fn a_probe_with_no_period_keeps_its_timeout_and_threshold_and_the_fast_pace() {
    let mode = Mode::Aggressive { timeout: Some(millis(2000)), failure_threshold: Some(2) };
    let (mut schedule, now) = schedule(Timing { mode, ..Timing::default() }, AppOwner::Supervised);
    assert_eq!([(); 2].map(|()| schedule.record(TimedOut, Availability::Ready, now)), [false, true]);
    assert_eq!(schedule.timeout(mode), millis(2000));
    assert_eq!(schedule.pause(Availability::Absent, Demand::None, now), Some(millis(10)));
}

proptest! {
    #![proptest_config(crate::properties::seeded())]

    /// The model looks back over the results, where the schedule counts.
    #[test]
    fn readiness_follows_the_thresholds(
        successes in 1..4u32,
        failures in 1..4u32,
        results in prop::collection::vec(prop::sample::select(&[Passed, Passed, NotYet, TimedOut, Closed][..]), 0..50),
    ) {
        let (mut schedule, now) = schedule(standard(successes, failures), AppOwner::External);
        let (mut ready, mut modelled) = (false, false);
        for (index, &result) in results.iter().enumerate() {
            if schedule.record(result, if ready { Availability::Ready } else { Availability::Failing }, now) {
                ready = result == Passed;
            }
            let run = |passing| results[..=index].iter().rev().take_while(|&&seen| (seen == Passed) == passing).count() as u32;
            modelled = if modelled { result != Closed && run(false) < failures } else { run(true) >= successes };
            prop_assert_eq!(ready, modelled);
        }
    }
}
