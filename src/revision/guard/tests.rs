//! Seeded simulations of how often the guard is wrong. `--nocapture` prints the table that `docs/performance.md` has.

use fastrand::Rng;

use super::*;
use crate::telemetry::answers::Source;

const PERIOD: Duration = Duration::from_secs(60);
const RUNS: usize = 200;
const HAMMER: usize = 0;

#[derive(Clone, Copy)]
struct World {
    /// Ordinary requests a second, and how many pairs of client and path they come from.
    rate: f64,
    sources: usize,
    /// The chance of a 5xx for such a request, at the earlier revision and at the new one.
    errors: (f64, f64),
    /// Requests a second of one client to one path, which the new revision always fails.
    hammer: f64,
    share: u8,
    was_busy_before: bool,
}

const USUAL: World =
    World { rate: 5.0, sources: 200, errors: (0.01, 0.01), hammer: 0.0, share: 100, was_busy_before: true };

/// The second at which the new revision is failed, if it is.
fn simulate(world: World, rng: &mut Rng) -> Option<u64> {
    let arrivals = |rate: f64, rng: &mut Rng| (0..100).filter(|_| rng.f64() < rate / 100.0).count();
    let (start, mut before) = (Instant::now(), Tally::default());
    for _ in 0..if world.was_busy_before { 60 } else { 0 } {
        for _ in 0..arrivals(world.rate, rng) {
            before.add(Source::numbered(rng.usize(1..=world.sources)), rng.f64() < world.errors.0);
        }
    }
    let settings = GuardSettings { period: PERIOD, max_errors: 50.try_into().unwrap() };
    let baseline = Baseline { tally: before, since: Some(start) };
    let guard = Guard::new(settings, world.share.try_into().unwrap(), baseline, start + PERIOD);
    let (mut own, mut earlier) = (Tally::default(), Tally::default());
    for second in 1..=PERIOD.as_secs() {
        for _ in 0..arrivals(world.rate, rng) {
            let (tally, chance) =
                if rng.u8(..100) < world.share { (&mut own, world.errors.1) } else { (&mut earlier, world.errors.0) };
            tally.add(Source::numbered(rng.usize(1..=world.sources)), rng.f64() < chance);
        }
        for _ in 0..arrivals(world.hammer, rng) {
            own.add(Source::numbered(HAMMER), true);
        }
        match guard.judge(&own, &earlier, start + PERIOD + Duration::from_secs(second)) {
            Judgement::Failed { .. } => return Some(second),
            judgement => assert_eq!(matches!(judgement, Judgement::Passed(_)), second == PERIOD.as_secs()),
        }
    }
    None
}

fn failures(name: &str, world: World) -> Vec<u64> {
    let mut rng = Rng::with_seed(1);
    let mut seconds: Vec<u64> = (0..RUNS).filter_map(|_| simulate(world, &mut rng)).collect();
    seconds.sort_unstable();
    println!("{name}: failed {} of {RUNS}, median after {:?} s", seconds.len(), seconds.get(seconds.len() / 2));
    seconds
}

#[test]
fn a_release_that_is_no_worse_is_seldom_failed() {
    for (name, world, at_most) in [
        ("1% errors in both", USUAL, 0),
        ("20% errors in both", World { errors: (0.2, 0.2), ..USUAL }, 1),
        ("40% errors in both", World { errors: (0.4, 0.4), ..USUAL }, 1),
        ("a database is down for both", World { errors: (0.9, 0.9), share: 10, ..USUAL }, 0),
        ("20% errors, and no requests before", World { errors: (0.2, 0.2), was_busy_before: false, ..USUAL }, 4),
    ] {
        assert!(failures(name, world).len() <= at_most, "{name}");
    }
}

#[test]
fn one_client_on_one_path_cannot_fail_a_release_that_serves_others() {
    let hammered = World { hammer: 50.0, ..USUAL };
    for (name, world, at_most) in [
        ("hammered", hammered, 0),
        ("hammered beside one other client", World { sources: 1, ..hammered }, 0),
        ("hammered beside a visitor every 10 s", World { rate: 0.1, ..hammered }, 4),
        ("a hammered canary", World { share: 10, ..hammered }, 0),
    ] {
        assert!(failures(name, world).len() <= at_most, "{name}");
    }
}

#[test]
fn a_broken_release_is_failed_soon() {
    let broken = World { errors: (0.01, 1.0), ..USUAL };
    for (name, world, at_least, within) in [
        ("all errors", broken, RUNS, 3),
        ("all errors, to one client on one path", World { sources: 1, ..broken }, RUNS, 3),
        ("all errors, and no requests before", World { was_busy_before: false, ..broken }, RUNS, 3),
        ("all errors, in a canary with 10%", World { share: 10, ..broken }, RUNS, 25),
        ("70% errors", World { errors: (0.01, 0.7), ..USUAL }, RUNS, 4),
        ("70% errors, after 20%", World { errors: (0.2, 0.7), ..USUAL }, RUNS, 5),
    ] {
        let seconds = failures(name, world);
        assert!(seconds.len() >= at_least && seconds[seconds.len() / 2] <= within, "{name}");
    }
}

#[test]
fn it_takes_ten_answers_and_more_errors_than_the_limit() {
    let (now, settings) = (Instant::now(), GuardSettings { period: PERIOD, max_errors: 50.try_into().unwrap() });
    let guard = Guard::new(settings, Percent::ALL, Baseline { tally: Tally::default(), since: Some(now) }, now);
    for (total, errors, fails) in [(9, 9, false), (10, 10, true), (100, 50, false), (100, 52, true)] {
        let mut own = Tally::default();
        for number in 0..total {
            own.add(Source::numbered(number), number < errors);
        }
        let judgement = guard.judge(&own, &Tally::default(), now + PERIOD);
        assert_eq!(matches!(judgement, Judgement::Failed { .. }), fails, "{errors} of {total}");
    }
}

#[test]
fn after_a_restart_a_lone_client_gets_no_verdict_before_the_end() {
    let (now, settings) = (Instant::now(), GuardSettings { period: PERIOD, max_errors: 50.try_into().unwrap() });
    let (guard, mut own) =
        (Guard::new(settings, Percent::ALL, Baseline { tally: Tally::default(), since: None }, now), Tally::default());
    for _ in 0..1000 {
        own.add(Source::numbered(HAMMER), true);
    }
    let fails = |after| matches!(guard.judge(&own, &Tally::default(), now + after), Judgement::Failed { .. });
    assert_eq!([PERIOD - Duration::from_secs(1), PERIOD].map(fails), [false, true]);
}
