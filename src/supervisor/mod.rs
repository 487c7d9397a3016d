//! Keeping one replica's process running.

mod locate;
mod management;
mod shared;

use std::{convert::Infallible, future::pending, io, pin::pin, sync::Arc, time::Duration};

use parking_lot::Mutex;
use rustix::process::Pid;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;
use tracing::{debug, info};

use self::locate::PortLocator;
pub use self::{
    locate::KnownPort,
    shared::{Audience, Ending, Restart, Shared, SupervisorSettings},
};
use crate::{
    client::BackOff,
    discovery::ports,
    health::{Event, Exit, Health, Message, StartError, Verdict},
    probe::{Destination, Hang, NamedPorts, Prober},
    process::{self, Child, Output, Spec, Tree},
    unblock,
    upstream::Replica,
};

/// The longest pause is short, since a developer who has repaired the app waits for it.
const BACK_OFF: BackOff = BackOff { first: Duration::from_millis(250), max: Duration::from_secs(5) };
/// A process that got ready and ran this long starts the back-off afresh.
const STABLE_RUN: Duration = Duration::from_secs(10);
const SPAWN_RETRY: Duration = Duration::from_millis(100);
/// For what an exited process leaves behind. Requests are waiting for the restart meanwhile.
const MAX_ORPHAN_GRACE: Duration = Duration::from_secs(2);
const FIRST_PROGRESS_LINE: Duration = Duration::from_secs(5);
/// A run that outlasts the last one by this, or stays ready this long, is not the same crash again.
const REPEAT_MARGIN: Duration = Duration::from_secs(1);
/// What a shell exits with when it finds no such command.
const NOT_FOUND: i32 = 127;

pub type MainProcess = Mutex<Option<Pid>>;

pub struct Supervisor {
    pub shared: &'static Shared,
    pub spec: Arc<Spec>,
    pub replica: Arc<Replica>,
    pub output: Arc<Output>,
    pub stop: CancellationToken,
    pub known_port: Arc<Mutex<KnownPort>>,
    pub process: Arc<MainProcess>,
    /// Whether it makes anteroom's very first start.
    pub is_first: bool,
}

/// What a supervisor remembers from one process to the next.
#[derive(Default)]
struct History {
    reservation: Option<ports::Reservation>,
    runs: u32,
    quick_exits: u32,
    /// The code of the last exit and the length of its run, unless that was a stable one.
    last_crash: Option<(i32, Duration)>,
    /// How often that crash has come again, with the same output.
    repeats: u32,
}

/// Why the watch over a process ended.
enum RunEnd {
    Exited,
    Hung(Hang),
    Stopped,
}

impl Supervisor {
    pub async fn run(self) {
        let Self { shared, replica, stop, .. } = &self;
        let mut history = History::default();
        loop {
            let began = Instant::now();
            if let Some(ending) = self.attempt(&mut history).await {
                return shared.end.try_send(ending).unwrap_or_else(|_| debug!("anteroom is ending already"));
            }
            let was_ready = replica.monitor.health().has_been_ready();
            if was_ready && began.elapsed() >= STABLE_RUN {
                history.quick_exits = 0;
                history.last_crash = None;
            }
            let pause = BACK_OFF.after(history.quick_exits + u32::from(!was_ready));
            history.quick_exits = history.quick_exits.saturating_add(1);
            history.runs = history.runs.saturating_add(1);
            if shared.settings.restart == Restart::Never {
                return;
            }
            tokio::select! {
                biased;
                () = stop.cancelled() => return,
                () = shared.draining.cancelled() => return,
                () = sleep(pause) => {}
            }
            if history.repeats == 0 {
                info!("{}restarting the app", replica.monitor.prefix());
            }
        }
    }

    /// Runs one process to its end, and all that it started.
    async fn attempt(&self, history: &mut History) -> Option<Ending> {
        let Self { shared, replica, output, .. } = self;
        let mut overdue = pin!(self.mind_the_deadline());
        output.begin_run(history.last_crash.is_some());
        let started = tokio::select! {
            started = self.start(&mut history.reservation) => started?,
            never = &mut overdue => match never {},
        };
        let (mut child, port) = match started {
            Ok(started) => started,
            Err(error) => return self.cannot_start(&error, history),
        };
        let tree = child.tree();
        let began = Instant::now();
        *self.process.lock() = Some(tree.leader());
        replica.monitor.report(Event::Spawned);
        let locator = PortLocator { shared, replica, known_port: &self.known_port, expected: port };
        let end = tokio::select! {
            // An exit is looked at before a probe result that came at the same moment.
            biased;
            () = child.ended() => RunEnd::Exited,
            () = self.stop.cancelled() => RunEnd::Stopped,
            hang = self.probe(tree.clone()) => RunEnd::Hung(hang),
            never = locator.run(tree) => match never {},
            never = self.tell_progress() => match never {},
            never = self.release_output(history.last_crash) => match never {},
            never = overdue => match never {},
        };
        replica.close_idle_connections();
        let stop_timeout = shared.settings.stop_timeout;
        let mut ending = None;
        match end {
            RunEnd::Exited => {
                let exit = child.exit().await;
                *self.process.lock() = None;
                ending = if child.was_quit(&exit) { Some(Ending::Quit) } else { self.exited(exit, began, history) };
                child
                    .stop(if matches!(ending, Some(Ending::Quit)) {
                        stop_timeout
                    } else {
                        stop_timeout.min(MAX_ORPHAN_GRACE)
                    })
                    .await;
            }
            RunEnd::Hung(Hang { reason, detail, grace }) => {
                output.release();
                history.last_crash = None;
                history.repeats = 0;
                replica
                    .monitor
                    .report(Event::Hung(Verdict::fails(reason, Message::with_output(detail, &output.text()))));
                child.stop(grace.unwrap_or(stop_timeout)).await;
                replica.monitor.report(Event::Killed(child.exit().await));
            }
            RunEnd::Stopped => {
                output.release();
                child.stop(stop_timeout).await;
            }
        }
        *self.process.lock() = None;
        ending
    }

    /// `None` if it is told to stop first. It must not be dropped, or a process could be started that nobody watches.
    async fn start(&self, reservation: &mut Option<ports::Reservation>) -> Option<io::Result<(Child, u16)>> {
        let Self { shared, replica, .. } = self;
        while !self.stop.is_cancelled() {
            let spawning = async {
                let port = shared.settings.port.map_or_else(|| reserve(reservation), Ok)?;
                let known_port = self.known_port.lock().clone();
                replica.dialer.retarget(known_port.first_guess(port));
                let launcher = shared.launcher;
                let spec = Arc::clone(&self.spec);
                let output = Arc::clone(&self.output);
                let number = [("ANTEROOM_REPLICA", replica.number.to_string())];
                Ok((unblock(move || launcher.spawn(&spec, port, &number, &output)).await?, port))
            };
            match spawning.await {
                Err(error) if process::classify_start_error(&error) == StartError::Passing => {
                    replica.monitor.report(Event::CannotStart(StartError::Passing, self.explain(&error)));
                    sleep(SPAWN_RETRY).await;
                }
                result => return Some(result),
            }
        }
        None
    }

    fn explain(&self, error: &io::Error) -> Message {
        let why = match error.kind() {
            io::ErrorKind::NotFound if self.spec.begins_with_variable() => {
                "its command begins with a variable, which only a shell can set; give that with --env".into()
            }
            io::ErrorKind::NotFound => "the command, its interpreter or its folder was not found".into(),
            io::ErrorKind::PermissionDenied => "it is not an executable file; check its permissions".into(),
            _ => error.to_string(),
        };
        let place = if error.kind() == io::ErrorKind::NotFound {
            format!(" ({})", self.spec.folder.display())
        } else {
            String::new()
        };
        Message::private(
            format!("cannot start the app: {why}"),
            format!("cannot start {}: {why}{place}", self.spec.program_name()),
        )
    }

    fn cannot_start(&self, error: &io::Error, history: &mut History) -> Option<Ending> {
        self.replica.monitor.report(Event::CannotStart(StartError::Permanent, self.explain(error)));
        history.last_crash = None;
        history.repeats = 1;
        self.typo(error.kind() == io::ErrorKind::NotFound, history)
    }

    fn exited(&self, exit: Exit, began: Instant, history: &mut History) -> Option<Ending> {
        let monitor = &self.replica.monitor;
        let code = exit.code;
        let last = history.last_crash.replace((code, began.elapsed()));
        if last.is_some_and(|(last, _)| last == code) && self.output.is_repeat() {
            history.repeats = history.repeats.saturating_add(1);
            let times = history.repeats.saturating_add(1);
            // Ever more rarely, so that the output stays on the screen.
            if times < 4 || times.is_power_of_two() {
                info!(
                    "{}{}: the same exit and output, {times} times in a row; still restarting",
                    monitor.prefix(),
                    exit.reason()
                );
            }
            monitor.report_unlogged(Event::Exited(exit));
        } else {
            history.repeats = 0;
            self.output.release();
            monitor.report(Event::Exited(exit));
        }
        self.typo(code == NOT_FOUND && !monitor.health().has_been_ready(), history)
    }

    fn typo(&self, is_not_found: bool, history: &History) -> Option<Ending> {
        let verdict = self.replica.monitor.health().container_healthy();
        let is_typo = is_not_found && self.is_first && history.runs == 0 && self.shared.audience == Audience::Terminal;
        is_typo.then_some(Ending::AppFailed { code: NOT_FOUND, verdict })
    }

    /// The startup probe holds the other two back, as kubelet's does.
    async fn probe(&self, tree: Tree) -> Hang {
        let Replica { dialer, monitor, .. } = &*self.replica;
        let settings = &self.shared.settings;
        let spawned = Instant::now();
        let holding = self.shared.router.holding();
        let named_ports = match settings.port {
            Some(_) => NamedPorts::AsGiven,
            None => NamedPorts::IfOpenedBy {
                tree,
                log_prefix: monitor.prefix().into(),
                seen: self.shared.management_ports.of(self.replica.revision),
            },
        };
        let destination = |port| Destination::new(Arc::clone(dialer), port, &named_ports);
        let readiness = Prober::new(&settings.probing, Arc::clone(dialer), &named_ports, Arc::clone(monitor), holding);
        if let Some(startup) = &settings.startup
            && let Err(hang) = startup.await_startup(&destination(startup.port), monitor).await
        {
            return hang;
        }
        let liveness = async {
            let probe = settings.liveness.as_ref()?;
            Some(probe.await_hang(&destination(probe.port), monitor, spawned).await)
        };
        tokio::select! {
            Some(hang) = liveness => hang,
            never = readiness.run() => match never {},
        }
    }

    async fn release_output(&self, last_crash: Option<(i32, Duration)>) -> Infallible {
        if let Some((_, last_run)) = last_crash {
            let mut health = self.replica.monitor.subscribe();
            tokio::select! {
                () = sleep(last_run) => {}
                _ = health.wait_for(Health::is_ready) => {}
            }
            sleep(REPEAT_MARGIN).await;
            self.output.release();
        }
        pending().await
    }

    async fn mind_the_deadline(&self) -> Infallible {
        let deadline = self.shared.settings.progress_deadline;
        sleep(deadline).await;
        self.replica.monitor.report(Event::DeadlinePassed(deadline));
        pending().await
    }

    async fn tell_progress(&self) -> Infallible {
        let monitor = &self.replica.monitor;
        let began = Instant::now();
        sleep(FIRST_PROGRESS_LINE).await;
        while !monitor.health().has_been_ready() {
            let seconds = began.elapsed().as_secs();
            let detail = monitor.health().detail();
            info!("{}still waiting for the app after {seconds}s: {}", monitor.prefix(), detail.summary());
            sleep(began.elapsed()).await;
        }
        pending().await
    }
}

/// A replica keeps its port across restarts, unless something else has taken it.
fn reserve(reservation: &mut Option<ports::Reservation>) -> io::Result<u16> {
    match reservation {
        Some(kept) if ports::is_free(kept.port())? => Ok(kept.port()),
        _ => Ok(reservation.insert(ports::Reservation::new()?).port()),
    }
}
