use proptest::prelude::{Just, ProptestConfig, any, prop, prop_assert, prop_assert_eq, prop_oneof, proptest};
use proptest::strategy::Strategy as _;

use super::*;

const KEEP_WARM: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug)]
enum Step {
    Deploy(Strategy),
    Rollback,
    /// Each picks among the revisions that run.
    BecomeReady(usize),
    Crash(usize),
    FinishStopping,
    Wait(u64),
}

fn is_running(role: Role) -> bool {
    matches!(role, Role::Candidate | Role::Routed | Role::Warm { .. })
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 1000, ..crate::properties::seeded() })]

    /// The model is each revision's vitals, and what may happen to the traffic given them.
    #[test]
    fn traffic_moves_only_to_a_working_revision(steps in prop::collection::vec(
        prop_oneof![
            4 => Just(Step::Deploy(Strategy::Overlap)),
            1 => Just(Step::Deploy(Strategy::Restart)),
            1 => Just(Step::Rollback),
            6 => any::<usize>().prop_map(Step::BecomeReady),
            2 => any::<usize>().prop_map(Step::Crash),
            3 => Just(Step::FinishStopping),
            2 => (1..12u64).prop_map(Step::Wait),
        ],
        0..120,
    )) {
        let (mut rollout, mut now) = (Rollout::new(KEEP_WARM), Instant::now());
        let (mut world, mut newest) = (BTreeMap::<Id, Vitals>::new(), None);
        for step in steps {
            let (routed, warm) = (rollout.routed(), rollout.warm());
            let running: Vec<Id> = rollout.roles().filter(|(_, role)| is_running(*role)).map(|(id, _)| id).collect();
            let pick = |index: usize| running.get(index % running.len().max(1)).copied();
            let mut crashed = None;
            match step {
                Step::Deploy(strategy) => newest = Some(rollout.deploy(strategy)),
                Step::Rollback => {
                    let expected = warm.filter(|warm| world[warm].any_ready);
                    prop_assert_eq!(rollout.rollback(|id| world[&id]).ok(), expected);
                }
                Step::BecomeReady(index) => if let Some(vitals) = pick(index).and_then(|id| world.get_mut(&id)) {
                    (vitals.all_ready, vitals.any_ready) = (true, true);
                },
                Step::Crash(index) => {
                    crashed = pick(index);
                    world.extend(crashed.map(|id| (id, Vitals { failures: world[&id].failures + 1, ..Vitals::default() })));
                }
                Step::FinishStopping => world.keys().for_each(|&id| rollout.stopped(id)),
                Step::Wait(seconds) => now += Duration::from_secs(seconds),
            }
            newest.map(|id| world.entry(id).or_default());
            rollout.step(now, |id| world[&id]);

            match (routed, rollout.routed()) {
                (old, Some(new)) if old < Some(new) => {
                    prop_assert!(Some(new) == newest && world[&new].all_ready);
                    prop_assert!(old.is_none() || world[&new].failures == 0);
                    prop_assert_eq!(rollout.warm(), old);
                }
                (Some(old), Some(new)) if new < old => {
                    prop_assert!(Some(new) == warm && world[&new].any_ready);
                    prop_assert!(crashed == Some(old) || matches!(step, Step::Rollback));
                }
                (Some(_), None) => prop_assert!(matches!(step, Step::Deploy(Strategy::Restart))),
                _ => prop_assert!(crashed.is_none() || crashed != routed || warm.is_none_or(|warm| !world[&warm].any_ready)),
            }
            let count = |is: fn(Role) -> bool| rollout.roles().filter(|(_, role)| is(*role)).count();
            prop_assert!(count(is_running) <= 3 && count(|role| role == Role::Routed) <= 1);
            prop_assert!(count(|role| matches!(role, Role::Gone(_))) <= HISTORY);
            prop_assert!(rollout.deadline().is_none_or(|until| now < until && until <= now + KEEP_WARM));
            if rollout.routed().is_none() && count(|role| role == Role::Candidate) > 0 {
                prop_assert_eq!(count(|role| matches!(role, Role::Stopping(_))), 0);
            }
        }
    }
}
