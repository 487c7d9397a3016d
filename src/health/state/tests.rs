use std::time::UNIX_EPOCH;

use proptest::prelude::*;

use super::*;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Step {
    Spawn,
    Pass,
    Fail,
    Close,
    Exit,
    Busy,
    Missing,
    Deadline,
    BackOff,
    ShortBackOff,
    Running,
}
use Step::*;

fn take(health: &mut Health, step: Step, epoch: Epoch) {
    let event = match step {
        Spawn => Event::Spawned,
        Pass => Event::ProbePassed(epoch),
        Fail => Event::ProbeFailed(epoch, "503".into()),
        Close => Event::PortClosed(epoch, "refused".into()),
        Exit => Event::Exited(super::Exit::sample(1, "boom")),
        Busy => Event::CannotStart(StartError::Passing, "busy".into()),
        Missing => Event::CannotStart(StartError::Permanent, "missing".into()),
        Deadline => Event::DeadlinePassed(Duration::from_secs(1)),
        BackOff => Event::LongBackOff,
        ShortBackOff => Event::ShortBackOff,
        Running => Event::ContainerRunning,
    };
    health.apply(event, UNIX_EPOCH);
}

/// ContainerHealthy, Ready, the reason, and what requests do.
fn row(owner: AppOwner, steps: &[Step]) -> String {
    let mut health = Health::new(owner);
    for &step in steps {
        let epoch = health.epoch();
        take(&mut health, step, epoch);
    }
    let gate = match health.gate() {
        Gate::Go => "go",
        Gate::Wait(_) => "wait",
        Gate::Refuse(_) => "refuse",
    };
    let reason = health.reason().map_or("-".into(), |reason| reason.to_string());
    format!("{:?} {:?} {reason} {gate}", health.container_healthy().status, health.ready().status)
}

#[test]
fn the_health_table_holds_row_by_row() {
    use AppOwner::*;
    let table: &[(AppOwner, &[Step], &str)] = &[
        (Supervised, &[Spawn, Close], "Unknown Unknown Deploying wait"),
        (Supervised, &[Spawn, Pass], "True True - go"),
        (Supervised, &[Spawn, Pass, Fail], "True False ProbeFailed wait"),
        (Supervised, &[Spawn, Pass, Close], "True False ProbeFailed wait"),
        (Sidecar, &[Pass, Fail], "True False ProbeFailed go"),
        (Sidecar, &[Pass, Close, Fail], "Unknown False Unreachable wait"),
        (External, &[Pass, Close], "Unknown False Unreachable wait"),
        (Supervised, &[Spawn, Pass, Exit], "False False ExitCode1 wait"),
        (Supervised, &[Spawn, Exit], "False False ExitCode1 refuse"),
        (Supervised, &[Spawn, Exit, Spawn], "False False ExitCode1 wait"),
        (Supervised, &[Spawn, Pass, Exit, Spawn, Exit], "False False ExitCode1 refuse"),
        (Supervised, &[Spawn, Exit, Spawn, Pass], "True True - go"),
        (Supervised, &[Busy], "Unknown Unknown RevisionCreationRetrying wait"),
        (Supervised, &[Missing], "False False RevisionFailed refuse"),
        (Supervised, &[Busy, Deadline, Busy], "False False ProgressDeadlineExceeded refuse"),
        (Supervised, &[Spawn, Deadline, Pass], "True True - go"),
        (Supervised, &[Spawn, Pass, Deadline], "True True - go"),
        (Sidecar, &[Pass, Exit, BackOff], "False False ExitCode1 refuse"),
        (Sidecar, &[Pass, Exit, BackOff, Running], "False False ExitCode1 wait"),
        (Sidecar, &[Pass, Exit, BackOff, ShortBackOff], "False False ExitCode1 wait"),
        (Sidecar, &[Exit, ShortBackOff], "False False ExitCode1 refuse"),
        (Sidecar, &[Pass, Exit, Pass, BackOff], "True True - go"),
    ];
    for (owner, steps, expected) in table {
        assert_eq!(row(*owner, steps), *expected, "{owner:?} {steps:?}");
    }
}

#[test]
fn a_helper_is_named_and_never_stops_traffic() {
    let mut health = Health::new(AppOwner::Sidecar);
    take(&mut health, Pass, Epoch::default());
    let exit = super::Exit { container: Some("logs".into()), ..super::Exit::sample(2, "disk full") };
    health.apply(Event::HelperDown(Some(exit.helper_verdict())), UNIX_EPOCH);
    assert_eq!(
        health.container_healthy().message.full(),
        "Container failed with: container logs exited with code 2\ndisk full"
    );
    assert_eq!((health.gate(), health.ready().status), (Gate::Go, Status::True));
}

proptest! {
    #![proptest_config(crate::properties::seeded())]

    /// The model: a failure stands until a probe passes that began after it.
    #[test]
    fn false_stays_until_a_later_probe_passes(
        owner in prop::sample::select(&[AppOwner::Supervised, AppOwner::External, AppOwner::Sidecar][..]),
        steps in prop::collection::vec(
            (prop::sample::select(&[Spawn, Pass, Pass, Fail, Close, Exit, Busy, Missing, BackOff, Running][..]), any::<bool>()),
            0..40,
        ),
    ) {
        let mut health = Health::new(owner);
        let (mut failed, mut before_failure) = (false, None);
        for (step, is_late) in steps {
            let late = before_failure.filter(|_| is_late);
            let epoch = health.epoch();
            take(&mut health, step, late.unwrap_or(epoch));
            match step {
                Exit | Missing => (failed, before_failure) = (true, Some(epoch)),
                Pass if late.is_none() => failed = false,
                _ => {}
            }
            prop_assert_eq!(health.container_healthy().status == Status::False, failed);
            prop_assert!(!failed || health.gate() != Gate::Go);
            prop_assert_eq!(health.ready().status == Status::True, health.is_ready());
        }
    }
}
