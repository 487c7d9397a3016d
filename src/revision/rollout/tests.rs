use proptest::prelude::{Just, ProptestConfig, any, prop, prop_assert, prop_assert_eq, prop_oneof, proptest};
use proptest::strategy::Strategy as _;

use super::*;
use crate::revision::table::tests::shares;

const KEEP_WARM: Duration = Duration::from_secs(10);

/// A rollout, with replicas that do as the test says.
struct World {
    rollout: Rollout,
    replicas: BTreeMap<Id, ReplicaSummary>,
    strategy: Strategy,
    now: Instant,
}

fn runs(role: Role) -> bool {
    role.outcome().is_none() && role != Role::Pending
}

impl World {
    /// Revision 1 has the traffic.
    fn new() -> Self {
        let (rollout, now) = (Rollout::new(KEEP_WARM, true), Instant::now());
        let mut world = Self { rollout, replicas: BTreeMap::new(), strategy: Strategy::Overlap, now };
        world.release(Goal::Deploy(Vec::new()));
        world
    }

    fn summaries(&self) -> impl Fn(Id) -> ReplicaSummary + use<> {
        let replicas = self.replicas.clone();
        move |id| replicas.get(&id).copied().unwrap_or_default()
    }

    /// As the reconciler does.
    fn reconcile(&mut self) {
        loop {
            self.rollout.step(self.now, &self.summaries());
            for (id, entry) in self.rollout.entries() {
                let replicas = self.replicas.entry(id).or_default();
                let ReplicaSummary { failures, is_alive, .. } = *replicas;
                *replicas = if runs(entry.role) {
                    ReplicaSummary { is_alive: true, ..*replicas }
                } else {
                    ReplicaSummary { failures, is_alive, ..ReplicaSummary::default() }
                };
            }
            let Some(due) = self.rollout.due(&self.summaries()) else { return };
            if self.rollout.apply(&due, self.strategy, self.now, &self.summaries()).is_err() {
                self.rollout.give_up(&due);
            }
        }
    }

    fn apply(&mut self, change: Change) -> Result<(), Rejected> {
        let before = self.describe();
        let result = self.rollout.apply(&change, self.strategy, self.now, &self.summaries());
        assert!(result.is_ok() || self.describe() == before, "{result:?} changed something");
        self.reconcile();
        result
    }

    fn describe(&self) -> String {
        format!("{:?} {:?} {:?}", self.rollout.entries, self.rollout.shares, self.rollout.standby)
    }

    fn change(&mut self, id: u64, change: impl FnOnce(&mut ReplicaSummary)) {
        change(self.replicas.get_mut(&id.into()).unwrap());
        self.reconcile();
    }

    fn ready(&mut self, id: u64) {
        self.change(id, |it| {
            *it = ReplicaSummary {
                all_ready: true,
                any_ready: true,
                has_been_ready: true,
                is_at_zero: false,
                is_down: false,
                ..*it
            }
        });
    }

    fn crash(&mut self, id: u64) {
        self.change(id, |it| {
            (it.all_ready, it.any_ready, it.is_down, it.failures) = (false, false, true, it.failures + 1)
        });
    }

    fn finish_stopping(&mut self) {
        for (id, replicas) in &mut self.replicas {
            replicas.is_alive &= self.rollout.role(*id).is_some_and(runs);
        }
        self.reconcile();
    }

    fn cool(&mut self) {
        self.now += KEEP_WARM;
        self.reconcile();
        self.finish_stopping();
    }

    fn deploy(&mut self, goal: Goal) -> u64 {
        let id = self.rollout.next_id;
        self.apply(Change::Deploy { goal, migrates: false }).unwrap();
        self.finish_stopping();
        id.into()
    }

    fn release(&mut self, goal: Goal) -> u64 {
        let id = self.deploy(goal);
        self.ready(id);
        id
    }

    fn fail_guard(&mut self, id: u64) {
        let baseline = self.rollout.entries[&id.into()].trial.as_ref().unwrap().baseline;
        self.rollout.revert(id.into(), baseline, self.strategy, self.now, &self.summaries());
        self.reconcile();
    }

    fn pass_guard(&mut self, id: u64) {
        self.rollout.pass(id.into());
        self.reconcile();
    }

    fn table(&self) -> String {
        self.rollout.routed_table().map(|table| table.to_string().replace("0000", "")).unwrap_or_default()
    }

    fn outcome(&self, id: u64) -> Option<Outcome> {
        self.rollout.role(id.into()).unwrap().outcome()
    }
}

fn all() -> Goal {
    Goal::Deploy(Vec::new())
}

fn canary(steps: &[u8]) -> Goal {
    Goal::Deploy(steps.iter().map(|&step| step.try_into().unwrap()).collect())
}

#[test]
fn rollbacks_walk_back_through_what_served_however_many_deploys_failed() {
    let mut world = World::new();
    let fail = |world: &mut World| {
        let id = world.deploy(all());
        world.crash(id);
        world.cool();
    };
    fail(&mut world);
    assert_eq!([world.release(all()), world.release(all())], [3, 4]);
    for expected in [3, 1] {
        world.cool();
        assert_eq!(world.rollout.previous(), Some(expected.into()));
        world.apply(Change::Rollback(expected.into())).unwrap();
        world.ready(expected);
        assert_eq!(world.table(), format!("{expected} 100%"));
    }
    assert_eq!(world.rollout.previous(), None);
    world.release(all());
    for _ in 0..3 * HISTORY {
        fail(&mut world);
    }
    assert_eq!((world.rollout.previous(), world.outcome(1)), (Some(Id::FIRST), Some(Outcome::Replaced)));
    assert_eq!(world.apply(Change::Rollback(3.into())), Err(Rejected::Unknown(3.into())));
}

#[test]
fn a_revision_that_is_not_running_gets_the_traffic_back_only_once_it_is_ready() {
    for (is_at_zero, does_start) in [(true, true), (true, false), (false, true), (false, false)] {
        let mut world = World::new();
        world.release(all());
        if is_at_zero {
            world.change(1, |it| (it.all_ready, it.any_ready, it.is_at_zero) = (false, false, true));
            world.crash(2);
        } else {
            world.cool();
            world.fail_guard(2);
        }
        assert_eq!(
            (world.table().as_str(), world.rollout.intended_table()),
            ("2 100%", TrafficTable::all_to(Id::FIRST))
        );
        if does_start {
            world.ready(1)
        } else {
            world.crash(1)
        }
        let (winner, loser) = if does_start { (1, 2) } else { (2, 1) };
        assert_eq!((world.table(), world.outcome(loser)), (format!("{winner} 100%"), Some(Outcome::Failed)));
    }
}

#[test]
fn an_app_that_cannot_run_twice_always_gets_a_revision_back() {
    let mut world = World::new();
    world.strategy = Strategy::Restart;
    assert_eq!(world.apply(Change::Deploy { goal: Goal::Standby, migrates: false }), Err(Rejected::CannotRunTwice));
    world.deploy(all());
    world.apply(Change::Cancel(2.into())).unwrap();
    world.finish_stopping();
    assert_eq!(world.table(), "1 100%");
    world.ready(1);
    for (id, does_start, expected) in [(3, true, "1 100%"), (4, false, "4 100%")] {
        world.release(all());
        world.fail_guard(id);
        assert_eq!(world.table(), "");
        world.finish_stopping();
        if does_start {
            world.ready(1)
        } else {
            world.crash(1)
        }
        world.finish_stopping();
        assert_eq!(world.table(), expected);
    }
}

#[test]
fn a_canary_takes_a_step_for_each_guard_until_somebody_else_moves_the_traffic() {
    let mut world = World::new();
    world.release(canary(&[10, 50]));
    for expected in ["1 90%, 2 10%", "1 50%, 2 50%", "2 100%"] {
        assert_eq!(world.table(), expected);
        world.pass_guard(2);
    }
    assert_eq!((&world.rollout.entries[&2.into()].trial, world.rollout.previous()), (&None, Some(Id::FIRST)));

    world.release(canary(&[10, 50]));
    world.rollout.pass(3.into());
    world.apply(Change::Traffic(shares("3=5"))).unwrap();
    world.pass_guard(3);
    assert_eq!((world.table().as_str(), world.rollout.previous()), ("2 95%, 3 5%", Some(2.into())));
}

#[test]
fn a_canary_that_fails_is_out_for_good_and_the_oldest_revision_is_only_restarted() {
    let mut world = World::new();
    world.release(canary(&[20]));
    world.release(canary(&[50]));
    world.crash(1);
    world.crash(2);
    assert_eq!(world.table(), "1 40%, 2 10%, 3 50%");
    world.ready(1);
    world.crash(3);
    assert_eq!((world.table().as_str(), world.outcome(3)), ("1 80%, 2 20%", Some(Outcome::Failed)));
    assert_eq!(world.apply(Change::Traffic(shares("3=1"))), Err(Rejected::HasFailed(3.into())));
}

#[test]
fn a_fix_that_arrives_during_a_revert_never_falls_back_on_the_failed_revision() {
    let mut world = World::new();
    world.release(all());
    world.cool();
    world.fail_guard(2);
    world.release(all());
    assert_eq!((world.table().as_str(), world.outcome(2)), ("3 100%", Some(Outcome::Failed)));
    assert_eq!((world.rollout.previous(), world.outcome(1)), (Some(Id::FIRST), Some(Outcome::Superseded)));
}

#[test]
fn a_standby_stays_until_a_newer_release_is_ready() {
    let mut world = World::new();
    world.release(Goal::Standby);
    world.deploy(all());
    world.crash(3);
    assert_eq!((world.table().as_str(), world.outcome(2)), ("1 100%", None));
    world.release(Goal::Standby);
    assert_eq!((world.outcome(2), world.rollout.standby), (Some(Outcome::Superseded), Some(4.into())));
}

#[test]
fn no_command_moves_traffic_to_a_revision_that_is_down_or_was_never_finished() {
    let mut world = World::new();
    world.release(canary(&[50]));
    world.crash(1);
    for change in [Change::Rollback(Id::FIRST), Change::Traffic(shares("2=10"))] {
        assert_eq!(world.apply(change), Err(Rejected::NotReady(Id::FIRST)));
    }
    world.apply(Change::Deploy { goal: all(), migrates: true }).unwrap();
    world.apply(Change::Cancel(3.into())).unwrap();
    assert_eq!(world.apply(Change::Traffic(shares("3=100"))), Err(Rejected::Unfinished(3.into())));
}

#[test]
fn two_bad_releases_in_a_row_are_both_judged() {
    for (second, order) in [(all(), [3, 2]), (canary(&[10]), [2, 3])] {
        let mut world = World::new();
        world.release(all());
        world.release(second);
        assert_eq!(Vec::from_iter(world.rollout.baselines(3.into()).map(u64::from)), [3, 2, 1]);
        for id in order {
            world.fail_guard(id);
        }
        world.ready(1);
        assert_eq!(world.table(), "1 100%");
    }
}

#[test]
fn a_failure_outlasts_whatever_interrupts_its_revert_or_its_next_start() {
    let mut world = World::new();
    world.strategy = Strategy::Restart;
    world.release(all());
    world.fail_guard(2);
    assert_eq!(world.apply(Change::Cancel(Id::FIRST)), Err(Rejected::IsNeeded(Id::FIRST)));
    world.release(all());
    assert_eq!((world.rollout.previous(), world.outcome(2)), (Some(Id::FIRST), Some(Outcome::Failed)));
    world.apply(Change::Rollback(2.into())).unwrap();
    world.apply(Change::Cancel(2.into())).unwrap();
    assert_eq!(world.apply(Change::Traffic(shares("2=100"))), Err(Rejected::HasFailed(2.into())));
}

#[derive(Clone, Debug)]
enum Step {
    Deploy(Goal, bool),
    Rollback,
    /// Each picks among the revisions that are known.
    RollbackTo(usize),
    Share(usize, u8),
    Retire(usize),
    Cancel(usize),
    /// Each picks among those that run.
    BecomeReady(usize),
    Crash(usize),
    Judge(usize, bool),
    FinishStopping,
    Wait(u64),
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 500, ..crate::properties::seeded() })]

    #[test]
    fn traffic_moves_only_to_a_working_revision(can_run_twice in prop::bool::weighted(0.8), steps in prop::collection::vec(
        prop_oneof![
            5 => (prop::sample::select(vec![all(), all(), canary(&[10, 50]), Goal::Standby]), prop::bool::weighted(0.2)).prop_map(|(goal, migrates)| Step::Deploy(goal, migrates)),
            1 => Just(Step::Rollback),
            1 => any::<usize>().prop_map(Step::RollbackTo),
            3 => (any::<usize>(), prop::sample::select(&[0, 30, 100][..])).prop_map(|(index, percent)| Step::Share(index, percent)),
            1 => any::<usize>().prop_map(Step::Retire),
            1 => any::<usize>().prop_map(Step::Cancel),
            10 => any::<usize>().prop_map(Step::BecomeReady),
            2 => any::<usize>().prop_map(Step::Crash),
            4 => (any::<usize>(), any::<bool>()).prop_map(|(index, passes)| Step::Judge(index, passes)),
            4 => Just(Step::FinishStopping),
            2 => (1..12u64).prop_map(Step::Wait),
        ],
        0..120,
    )) {
        let mut world = World::new();
        world.strategy = if can_run_twice { Strategy::Overlap } else { Strategy::Restart };
        for step in steps {
            let before = world.rollout.clone();
            let pick = |ids: Vec<Id>, index: usize| ids.iter().rev().nth(index % ids.len().clamp(1, 4)).copied();
            let known = |index| pick(before.all(|_| true), index).unwrap();
            let running = |index| pick(before.all(|entry| runs(entry.role)), index).map(u64::from);
            match step.clone() {
                Step::Deploy(goal, migrates) => drop(world.apply(Change::Deploy { goal, migrates })),
                Step::Rollback => drop(before.previous().map(|id| world.apply(Change::Rollback(id)))),
                Step::RollbackTo(index) => drop(world.apply(Change::Rollback(known(index)))),
                Step::Share(index, percent) => drop(world.apply(Change::Traffic(shares(&format!("{}={percent}", known(index)))))),
                Step::Retire(index) => drop(world.apply(Change::Retire(known(index)))),
                Step::Cancel(index) => drop(world.apply(Change::Cancel(known(index)))),
                Step::BecomeReady(index) => match running(index) {
                    Some(id) if before.role(id.into()) == Some(Role::Migrating) => world.change(id, |it| (it.has_migrated, it.is_alive) = (true, false)),
                    id => id.into_iter().for_each(|id| world.ready(id)),
                },
                Step::Crash(index) => running(index).into_iter().for_each(|id| world.crash(id)),
                Step::Judge(index, passes) => if let Some(id) = pick(before.all(|it| it.role == Role::Routed && it.trial.is_some()), index) {
                    if passes { world.pass_guard(id.into()) } else { world.fail_guard(id.into()) }
                },
                Step::FinishStopping => world.finish_stopping(),
                Step::Wait(seconds) => {
                    world.now += Duration::from_secs(seconds);
                    world.reconcile();
                }
            }

            let World { rollout, replicas, now, .. } = &world;
            let routed = rollout.all(|entry| entry.role == Role::Routed);
            prop_assert_eq!(&routed, &Vec::from_iter(rollout.routed_table().into_iter().flat_map(TrafficTable::revisions)));
            prop_assert!(!can_run_twice || !routed.is_empty());
            prop_assert!(rollout.current().is_some() && rollout.shares.revisions().all(|id| rollout.role(id).is_some()));
            for id in routed.into_iter().filter(|&id| !before.shares.contains(id)) {
                prop_assert!(replicas[&id].any_ready, "{} after {:?}", id, step);
            }
            for id in rollout.all(|entry| entry.role.outcome().is_none()) {
                let had_failed = before.role(id).and_then(Role::outcome) == Some(Outcome::Failed);
                let is_asked_for = matches!(step, Step::Rollback | Step::RollbackTo(_) | Step::Judge(_, false));
                prop_assert!(!had_failed || is_asked_for || before.routed_table().is_none(), "{} after {:?}", id, step);
            }
            let count = |is: fn(&Entry) -> bool| rollout.all(is).len();
            let apps = rollout.entries().filter(|(id, entry)| replicas[id].is_alive && entry.role != Role::Migrating && runs(entry.role));
            prop_assert!(can_run_twice || apps.count() <= 1);
            prop_assert_eq!(rollout.all(|entry| entry.role == Role::Standby), Vec::from_iter(rollout.standby.filter(|&id| rollout.role(id) == Some(Role::Standby))));
            let warm = count(|it| matches!(it.role, Role::Warm { .. }));
            prop_assert!(count(|it| it.role.is_starting()) <= 2 && warm <= 1);
            prop_assert!(count(|it| matches!(it.role, Role::Gone(_))) <= HISTORY);
            prop_assert!(rollout.deadline().is_none_or(|until| *now < until && until <= *now + KEEP_WARM));
        }
    }
}
