use std::{
    collections::VecDeque,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use proptest::prelude::*;

use super::*;

const HOLD: Duration = Duration::from_secs(10);

impl Endpoint for u8 {
    fn revision(&self) -> RevisionId {
        RevisionId::FIRST
    }

    fn number(&self) -> ReplicaNumber {
        ReplicaNumber::FIRST
    }
}

fn arrive(admission: &mut Admission<u8, ()>, queueing: Queueing, now: Instant) -> (Ticket, Decision<u8, ()>) {
    static TICKETS: AtomicU64 = AtomicU64::new(0);
    let ticket = Ticket::new(TICKETS.fetch_add(1, Relaxed), now, queueing, false);
    (ticket, admission.arrive(ticket, None, || ((), ())))
}

fn admission(concurrency: usize, hold_clock: HoldClock) -> (Admission<u8, ()>, Instant) {
    let limits = Limits {
        concurrency: NonZeroUsize::new(concurrency),
        queue_depth: 2,
        hold_limit: 4,
        hold_timeout: HOLD,
        hold_clock,
    };
    let now = Instant::now();
    (Admission::new(limits, now), now)
}

#[test]
fn a_sidecars_hold_is_for_the_outage_and_runs_for_each_request() {
    for (clock, late_comer_waits) in [(HoldClock::PerOutage, false), (HoldClock::PerRequest, true)] {
        let (mut admission, start) = admission(0, clock);
        arrive(&mut admission, Queueing::InTurn, start);
        admission.publish(Route::Hold(Reason::ExitCode(1)), start + HOLD / 2);
        assert_eq!(admission.deadline(), Some(start + HOLD));
        assert_eq!(admission.next(|| start + HOLD).unwrap().2, Err(Refusal::HoldTimeout(Reason::ExitCode(1))));
        assert_eq!(
            matches!(arrive(&mut admission, Queueing::InTurn, start + HOLD).1, Decision::Wait(())),
            late_comer_waits
        );
    }
}

#[test]
fn a_request_that_comes_back_keeps_its_place() {
    let (mut admission, now) = admission(1, HoldClock::PerRequest);
    admission.publish(Route::Serve(vec![7]), now);
    let [(first, _), _] = [(); 2].map(|()| arrive(&mut admission, Queueing::InTurn, now));
    admission.publish(Route::Hold(Reason::Unreachable), now);
    admission.enqueue(first, None, ());
    admission.release(&7, Class::Ordinary, Queueing::InTurn);
    assert!(admission.next(|| now).is_none());
    admission.publish(Route::Serve(vec![7]), now);
    assert_eq!(admission.next(|| now).map(|(ticket, (), result)| (ticket, result)), Some((first, Ok(7))));
}

#[test]
fn a_bypass_waits_for_readiness_but_neither_for_a_slot_nor_behind_others() {
    let (mut admission, now) = admission(1, HoldClock::PerRequest);
    let queueings = [Queueing::InTurn, Queueing::InTurn, Queueing::Bypass];
    let [first, _, bypass] = queueings.map(|queueing| {
        let (ticket, decision) = arrive(&mut admission, queueing, now);
        assert!(matches!(decision, Decision::Wait(())));
        ticket
    });
    admission.publish(Route::Serve(vec![7]), now);
    let released: Vec<_> = std::iter::from_fn(|| admission.next(|| now)).map(|(ticket, ..)| ticket).collect();
    assert_eq!((released, admission.demand()), (vec![first, bypass], 2));
    assert!(matches!(arrive(&mut admission, Queueing::Bypass, now).1, Decision::Go(7)));
}

#[derive(Clone, Debug)]
enum Step {
    Arrive,
    Finish(usize),
    Leave(usize),
    Serve(Vec<u8>),
    Fail,
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let step = prop_oneof![
        6 => Just(Step::Arrive),
        3 => any::<usize>().prop_map(Step::Finish),
        1 => any::<usize>().prop_map(Step::Leave),
        2 => prop::sample::subsequence(vec![0, 1, 2], 0..=3).prop_map(Step::Serve),
        1 => Just(Step::Fail),
    ];
    prop::collection::vec(step, 0..80)
}

proptest! {
    #![proptest_config(crate::properties::seeded())]

    /// The model is a list of running requests and a line of waiting ones.
    #[test]
    fn admission_is_fair_bounded_and_wastes_no_slot(limit in 1..3usize, steps in steps()) {
        let (mut admission, now) = admission(limit, HoldClock::PerRequest);
        let (mut running, mut line, mut routed, mut failed) = (Vec::<u8>::new(), VecDeque::new(), Vec::new(), false);
        let load = |running: &[u8], replica: u8| running.iter().filter(|&&at| at == replica).count();
        let least = |running: &[u8], routed: &[u8]| routed.iter().map(|&it| load(running, it)).min().filter(|&least| least < limit);
        for step in steps {
            match step {
                Step::Arrive => match arrive(&mut admission, Queueing::InTurn, now) {
                    (_, Decision::Go(replica)) => {
                        prop_assert!(line.is_empty() && routed.contains(&replica));
                        prop_assert_eq!(Some(load(&running, replica)), least(&running, &routed));
                        running.push(replica);
                    }
                    (ticket, Decision::Wait(())) => {
                        let bound = if routed.is_empty() { 4 } else { 2 };
                        prop_assert!(line.len() < bound && !failed);
                        line.push_back(ticket);
                    }
                    (_, Decision::Refuse(Refusal::QueueFull)) => prop_assert!(line.len() >= 2 && !routed.is_empty()),
                    (_, Decision::Refuse(Refusal::HoldLimit(_))) => prop_assert!(line.len() >= 4 && routed.is_empty()),
                    (_, Decision::Refuse(_)) => prop_assert!(failed),
                },
                Step::Finish(index) if !running.is_empty() => admission.release(&running.remove(index % running.len()), Class::Ordinary, Queueing::InTurn),
                Step::Leave(index) if !line.is_empty() => prop_assert!(admission.cancel(line.remove(index % line.len()).unwrap()).is_some()),
                Step::Serve(replicas) => {
                    admission.publish(Route::Serve(replicas.clone()), now);
                    (routed, failed) = (replicas, false);
                }
                Step::Fail => {
                    admission.publish(Route::Refuse(Reason::ExitCode(1)), now);
                    (routed, failed) = (Vec::new(), true);
                }
                _ => {}
            }
            while let Some((ticket, (), result)) = admission.next(|| now) {
                prop_assert_eq!(Some(ticket), line.pop_front());
                prop_assert_eq!(result.is_err(), failed);
                if let Ok(replica) = result {
                    prop_assert!(routed.contains(&replica));
                    prop_assert_eq!(Some(load(&running, replica)), least(&running, &routed));
                    running.push(replica);
                }
            }
            prop_assert!(line.is_empty() || (!failed && least(&running, &routed).is_none()));
            prop_assert_eq!((admission.waiting(), admission.running(Class::Endless, |_| true)), (line.len(), running.len()));
            prop_assert!(admission.loads.iter().all(|it| routed.contains(&it.replica) || running.contains(&it.replica)));
        }
    }
}
