use std::{num::NonZeroUsize, time::Duration};

use super::*;
use crate::upstream::{HoldClock, admission::FakeReplica};

const HOLD: Duration = Duration::from_secs(10);

fn replica(revision: u64, number: u8) -> FakeReplica {
    FakeReplica(revision.into(), number.to_string().parse().unwrap())
}

/// Its private port has its number.
fn serving(revision: u64, percent: u8, replicas: u8) -> Target<FakeReplica> {
    let route = Route::Serve((1..=replicas).map(|number| replica(revision, number)).collect());
    Target { revision: revision.into(), percent, private_port: Some(revision as u16), route }
}

struct Fixture {
    split: Split<FakeReplica, usize>,
    now: Instant,
    arrivals: usize,
}

impl Fixture {
    fn new(concurrency: usize, table: Vec<Target<FakeReplica>>) -> Self {
        let (concurrency, hold_clock, now) = (NonZeroUsize::new(concurrency), HoldClock::PerRequest, Instant::now());
        let limits = Limits { concurrency, queue_depth: 2, hold_limit: 4, hold_timeout: HOLD, hold_clock };
        let mut split = Split::new(limits, fastrand::Rng::with_seed(1), now);
        split.publish(table, now);
        Self { split, now, arrivals: 0 }
    }

    /// A waiter is known by the number of its arrival.
    fn arrive(&mut self, affinity: Affinity) -> Decision<FakeReplica, ()> {
        self.arrivals += 1;
        self.split.arrive((affinity, Queueing::InTurn), false, self.now, || (self.arrivals, ())).1
    }

    fn finish(&mut self, replica: FakeReplica) {
        self.split.queue_of(&replica).unwrap().release(&replica, Class::Ordinary, Queueing::InTurn);
    }

    fn released(&mut self) -> Vec<(usize, Result<FakeReplica, Refusal>)> {
        std::iter::from_fn(|| self.split.next(|| self.now)).map(|(_, waiter, result)| (waiter, result)).collect()
    }
}

fn sticky(FakeReplica(revision, number): FakeReplica) -> Affinity {
    Affinity::Sticky(revision, number)
}

#[test]
fn each_hundred_is_shared_exactly_and_in_no_fixed_order() {
    let table = || vec![serving(1, 90, 1), serving(2, 10, 1), serving(3, 0, 1)];
    let (mut fixture, mut places) = (Fixture::new(0, table()), std::collections::BTreeSet::new());
    for _ in 0..10 {
        let mut counts = [0; 4];
        for place in 0..100 {
            fixture.split.publish(table(), fixture.now);
            let Decision::Go(FakeReplica(revision, _)) = fixture.arrive(Affinity::Any) else { panic!() };
            counts[u64::from(revision) as usize] += 1;
            places.extend((revision == 2.into()).then_some(place % 10));
        }
        assert_eq!(counts, [0, 90, 10, 0]);
    }
    assert_eq!(places.len(), 10);
}

#[test]
fn a_full_canary_blocks_nobody_and_its_waiters_move_with_its_share() {
    let mut fixture = Fixture::new(1, vec![serving(1, 50, 1), serving(2, 50, 1)]);
    let canary = [sticky(replica(2, 1)), sticky(replica(2, 1)), Affinity::Private(2), sticky(replica(2, 1))];
    let decisions = canary.map(|affinity| fixture.arrive(affinity));
    assert_eq!(
        decisions,
        [Decision::Go(replica(2, 1)), Decision::Wait(()), Decision::Wait(()), Decision::Refuse(Refusal::QueueFull)]
    );
    assert_eq!(fixture.arrive(sticky(replica(1, 1))), Decision::Go(replica(1, 1)));
    assert_eq!(fixture.arrive(sticky(replica(1, 1))), Decision::Wait(()));

    fixture.split.publish(vec![serving(1, 100, 1)], fixture.now);
    assert_eq!(fixture.released(), [(3, Err(Refusal::Failed(Reason::Retired)))]);
    for waiter in [2, 6] {
        fixture.finish(replica(1, 1));
        assert_eq!(fixture.released(), [(waiter, Ok(replica(1, 1)))]);
    }
    assert_eq!(fixture.arrive(Affinity::Private(2)), Decision::Refuse(Refusal::Failed(Reason::Retired)));
    fixture.finish(replica(2, 1));
    fixture.split.publish(vec![serving(1, 100, 1)], fixture.now);
    assert_eq!(fixture.split.queues.len(), 1);
}

#[test]
fn a_cookie_waits_for_its_replica_while_that_lasts_and_never_reaches_a_revision_without_a_share() {
    let mut fixture = Fixture::new(1, vec![serving(1, 100, 3), serving(2, 0, 1)]);
    assert_eq!(fixture.arrive(sticky(replica(1, 3))), Decision::Go(replica(1, 3)));
    assert_eq!([(); 2].map(|()| fixture.arrive(sticky(replica(1, 3)))), [Decision::Wait(()), Decision::Wait(())]);
    assert_eq!((fixture.released(), fixture.arrive(sticky(replica(2, 1)))), (vec![], Decision::Go(replica(1, 1))));
    fixture.finish(replica(1, 3));
    assert_eq!(fixture.released(), [(2, Ok(replica(1, 3)))]);
    fixture.split.publish(vec![serving(1, 100, 2)], fixture.now);
    assert_eq!(fixture.released(), [(3, Ok(replica(1, 2)))]);
}

#[test]
fn a_hold_is_not_extended_by_the_next_deploy() {
    let mut fixture = Fixture::new(0, vec![serving(1, 100, 0)]);
    assert_eq!(fixture.arrive(Affinity::Any), Decision::Wait(()));
    fixture.split.publish(vec![serving(2, 100, 0)], fixture.now + HOLD / 2);
    assert_eq!(fixture.split.deadline(), Some(fixture.now + HOLD));
}

#[test]
fn each_revision_has_its_own_demand() {
    let mut fixture = Fixture::new(1, vec![serving(1, 100, 1), serving(2, 0, 0)]);
    let peaks = |fixture: &mut Fixture| [1, 2].map(|revision| fixture.split.take_peak_demand(revision.into()));
    fixture.split.begin_receiving(Affinity::Any, Queueing::InTurn, fixture.now).unwrap();
    assert_eq!(peaks(&mut fixture), [1, 0]);
    fixture.split.end_receiving(Queueing::InTurn);
    assert_eq!([(); 2].map(|()| fixture.arrive(Affinity::Private(2))), [Decision::Wait(()), Decision::Wait(())]);
    assert_eq!([peaks(&mut fixture), peaks(&mut fixture)], [[1, 2], [0, 2]]);
}
