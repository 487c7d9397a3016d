use proptest::prelude::{Just, ProptestConfig, any, prop, prop_assert, prop_assert_eq, prop_oneof, proptest};
use proptest::strategy::Strategy as _;

use super::*;

const KEEP_WARM: Duration = Duration::from_secs(10);
const READY: ReplicaSummary =
    ReplicaSummary { all_ready: true, any_ready: true, is_at_zero: false, failures: 0, is_alive: true };

#[derive(Clone, Copy, Debug)]
enum Step {
    Deploy(Strategy),
    Rollback(Strategy),
    /// Each picks among the revisions that run.
    BecomeReady(usize),
    Crash(usize),
    FinishStopping,
    Wait(u64),
}

fn is_running(role: Role) -> bool {
    matches!(role, Role::Candidate | Role::Routed | Role::Warm { .. })
}

/// Lets whatever is a candidate start with these summary, and whatever stops be gone.
fn settle(rollout: &mut Rollout, candidate: ReplicaSummary) {
    for _ in 0..3 {
        let roles: BTreeMap<_, _> = rollout.roles().collect();
        rollout.step(Instant::now(), |id| match roles[&id] {
            Role::Candidate => candidate,
            Role::Routed => READY,
            _ => ReplicaSummary::default(),
        });
    }
}

#[test]
fn rollbacks_walk_back_through_what_served_however_many_deploys_failed() {
    let mut rollout = Rollout::new(Duration::ZERO);
    let mut deploy = |summary| {
        let id = rollout.deploy(Strategy::Overlap);
        settle(&mut rollout, summary);
        id
    };
    let broken = ReplicaSummary { failures: 1, ..ReplicaSummary::default() };
    let [first, _, third, _] = [READY, broken, READY, READY].map(&mut deploy);
    for expected in [third, first] {
        assert_eq!(rollout.previous(), Some(expected));
        assert_eq!(rollout.rollback(expected, Strategy::Overlap, ReplicaSummary::default()), Ok(Return::ByRestart));
        settle(&mut rollout, READY);
        assert_eq!(rollout.routed(), Some(expected));
    }
    assert_eq!(rollout.previous(), None);
    for summary in [READY].into_iter().chain([broken; 3 * HISTORY]) {
        rollout.deploy(Strategy::Overlap);
        settle(&mut rollout, summary);
    }
    assert_eq!((rollout.previous(), rollout.role(first)), (Some(first), Some(Role::Gone(Outcome::Replaced))));
    assert_eq!(rollout.rollback(third, Strategy::Overlap, ReplicaSummary::default()), Err(NoRollback::Unknown(third)));
}

#[test]
fn a_revision_at_zero_gets_the_traffic_back_only_once_it_is_ready() {
    let at_zero = ReplicaSummary { is_at_zero: true, ..ReplicaSummary::default() };
    let (crashed, now) = (ReplicaSummary { failures: 1, ..READY }, Instant::now());
    for (woken, does_start) in [(READY, true), (ReplicaSummary { failures: 1, ..ReplicaSummary::default() }, false)] {
        let mut rollout = Rollout::new(KEEP_WARM);
        let [old, new] = [(); 2].map(|()| {
            let id = rollout.deploy(Strategy::Overlap);
            rollout.step(now, |other| if other == id { ReplicaSummary::default() } else { at_zero });
            rollout.step(now, |other| if other == id { READY } else { at_zero });
            id
        });
        rollout.step(now, |id| if id == old { at_zero } else { crashed });
        assert_eq!((rollout.routed(), rollout.role(old)), (Some(new), Some(Role::Candidate)));
        rollout.step(now, |id| if id == old { woken } else { crashed });
        let (winner, loser) = if does_start { (old, new) } else { (new, old) };
        assert_eq!((rollout.routed(), rollout.role(loser)), (Some(winner), Some(Role::Stopping(Outcome::Failed))));
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 1000, ..crate::properties::seeded() })]

    /// The model is each revision's summary, and what may happen to the traffic given them.
    #[test]
    fn traffic_moves_only_to_a_working_revision(steps in prop::collection::vec(
        prop_oneof![
            4 => Just(Step::Deploy(Strategy::Overlap)),
            1 => Just(Step::Deploy(Strategy::Restart)),
            2 => prop::sample::select(&[Strategy::Overlap, Strategy::Restart][..]).prop_map(Step::Rollback),
            6 => any::<usize>().prop_map(Step::BecomeReady),
            2 => any::<usize>().prop_map(Step::Crash),
            3 => Just(Step::FinishStopping),
            2 => (1..12u64).prop_map(Step::Wait),
        ],
        0..120,
    )) {
        let (mut rollout, mut now) = (Rollout::new(KEEP_WARM), Instant::now());
        let (mut world, mut asked_for) = (BTreeMap::<Id, ReplicaSummary>::new(), None);
        for step in steps {
            let (routed, warm) = (rollout.routed(), rollout.warm());
            let running: Vec<Id> = rollout.roles().filter(|(_, role)| is_running(*role)).map(|(id, _)| id).collect();
            let pick = |index: usize| running.get(index % running.len().max(1)).copied();
            let mut crashed = None;
            match step {
                Step::Deploy(strategy) => asked_for = Some(rollout.deploy(strategy)),
                Step::Rollback(strategy) => if let Some(id) = rollout.previous().filter(|&id| rollout.role(id).is_some()) {
                    let is_instant = warm == Some(id) && world[&id].any_ready;
                    prop_assert_eq!(rollout.rollback(id, strategy, world[&id]) == Ok(Return::AtOnce), is_instant);
                    if !is_instant {
                        world.insert(id, ReplicaSummary { is_alive: world[&id].is_alive, ..ReplicaSummary::default() });
                    }
                    asked_for = Some(id);
                },
                Step::BecomeReady(index) => if let Some(summary) = pick(index).and_then(|id| world.get_mut(&id)) {
                    (summary.all_ready, summary.any_ready) = (true, true);
                },
                Step::Crash(index) => {
                    crashed = pick(index);
                    let after = |id| ReplicaSummary { failures: world[&id].failures + 1, is_alive: true, ..ReplicaSummary::default() };
                    world.extend(crashed.map(|id| (id, after(id))));
                }
                Step::FinishStopping => world.iter_mut().for_each(|(id, summary)| summary.is_alive = running.contains(id)),
                Step::Wait(seconds) => now += Duration::from_secs(seconds),
            }
            asked_for.map(|id| world.entry(id).or_default());
            let pending = rollout.find(|role| role == Role::Pending);
            rollout.step(now, |id| world[&id]);
            if let Some(started) = pending.filter(|&id| rollout.role(id) == Some(Role::Candidate)) {
                prop_assert!(rollout.routed().is_some() || world.values().all(|summary| !summary.is_alive));
                world.insert(started, ReplicaSummary { is_alive: true, ..ReplicaSummary::default() });
            }

            match (routed, rollout.routed()) {
                (old, Some(new)) if old != Some(new) && Some(new) == warm => {
                    prop_assert!(world[&new].any_ready && (crashed == old || matches!(step, Step::Rollback(_))));
                }
                (old, Some(new)) if old != Some(new) => {
                    prop_assert!(Some(new) == asked_for && world[&new].all_ready);
                    prop_assert!(old.is_none() || world[&new].failures == 0);
                    prop_assert_eq!(rollout.warm(), old.filter(|&old| old < new));
                }
                (Some(_), None) => {
                    prop_assert!(matches!(step, Step::Deploy(Strategy::Restart) | Step::Rollback(Strategy::Restart)));
                }
                _ => prop_assert!(crashed.is_none() || crashed != routed || warm.is_none_or(|warm| !world[&warm].any_ready)),
            }
            let count = |is: fn(Role) -> bool| rollout.roles().filter(|(_, role)| is(*role)).count();
            prop_assert!(count(is_running) <= 3 && count(|role| role == Role::Routed) <= 1);
            prop_assert!(count(|role| matches!(role, Role::Gone(_))) <= HISTORY);
            prop_assert!(rollout.deadline().is_none_or(|until| now < until && until <= now + KEEP_WARM));
        }
    }
}
