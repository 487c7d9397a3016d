use proptest::prelude::*;

use super::*;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Step {
    Hook,
    Signal,
    Request,
}

proptest! {
    #![proptest_config(crate::properties::seeded())]

    /// The model searches the whole history.
    #[test]
    fn the_quiet_period_runs_from_the_drains_start_or_the_last_request(
        steps in prop::collection::vec((prop::sample::select(&[Step::Hook, Step::Hook, Step::Request, Step::Signal][..]), 1..1500u64), 0..12),
    ) {
        let quiet_period = Duration::from_secs(30);
        let (mut state, mut now, mut history) = (State::default(), Instant::now(), Vec::<(Step, Instant)>::new());
        let is_draining = |history: &[(Step, Instant)], now: Instant| {
            history.iter().any(|&(step, at)| step == Step::Signal || (step == Step::Hook && now - at < HOOK_GRACE))
        };
        for (step, gap) in steps {
            now += Duration::from_millis(gap);
            prop_assert_eq!(state.is_draining(now), is_draining(&history, now));
            match step {
                Step::Hook => prop_assert_eq!(state.hook(now), now + HOOK_GRACE),
                Step::Signal => state.signal(now),
                Step::Request => state.request(now),
            }
            history.push((step, now));
            let restarts = |&(index, &(step, at)): &(usize, &(Step, Instant))| step == Step::Request || !is_draining(&history[..index], at);
            let since = history.iter().enumerate().rfind(restarts).map(|(_, &(_, at))| at);
            let is_signalled = history.iter().any(|(step, _)| *step == Step::Signal);
            prop_assert_eq!(state.quiet_at(quiet_period), since.filter(|_| is_signalled).map(|since| since + quiet_period));
        }
    }
}
