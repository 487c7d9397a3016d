//! Keeping one replica's process running.

use std::{
    convert::Infallible,
    io,
    pin::pin,
    sync::{Arc, atomic::AtomicBool},
    time::Duration,
};

use tokio::{
    sync::Notify,
    time::{Instant, sleep},
};
use tokio_util::sync::CancellationToken;
use tracing::info;

use super::{Settings, locate::locate};
use crate::{
    discovery::ports,
    health::{Event, Exit, StartError},
    net::loopbacks,
    probe::Prober,
    process::{self, Child, Launcher, Output},
    upstream::{Replica, Router},
};

const FIRST_BACK_OFF: Duration = Duration::from_millis(250);
/// Short, since a developer who has repaired the app waits for it.
const MAX_BACK_OFF: Duration = Duration::from_secs(5);
/// A process that got ready and ran this long starts the back-off afresh.
const STABLE_RUN: Duration = Duration::from_secs(10);
const SPAWN_RETRY: Duration = Duration::from_millis(100);
/// For what an exited process leaves behind. Requests are waiting for the restart meanwhile.
const MAX_ORPHAN_GRACE: Duration = Duration::from_secs(2);
const FIRST_PROGRESS_LINE: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Restart {
    #[default]
    Always,
    /// Exit with the app's code instead
    Never,
}

/// What all supervisors have in common.
pub struct Shared {
    pub settings: Settings,
    pub launcher: &'static Launcher,
    pub router: &'static Router,
    /// Where a browser reaches anteroom.
    pub url: String,
    /// Wakes the controller.
    pub changed: Arc<Notify>,
    /// Cancelled when the developer quits the app with its own keys.
    pub quit: CancellationToken,
    /// Cancelled when anteroom begins to shut down, after which no process is started again.
    pub draining: CancellationToken,
}

pub struct Supervisor {
    pub shared: &'static Shared,
    pub replica: Arc<Replica>,
    pub output: Arc<Output>,
    pub stop: CancellationToken,
    /// Shared by the revision's replicas: one was found listening elsewhere than on `$PORT`.
    pub has_own_port: Arc<AtomicBool>,
}

impl Supervisor {
    pub async fn run(self) {
        let Self { shared, replica, stop, .. } = &self;
        let mut reservation = None;
        let mut quick_exits = 0;
        loop {
            let began = Instant::now();
            if let Some(exit) = self.attempt(&mut reservation).await {
                replica.monitor.report(exit);
            }
            let was_ready = replica.monitor.health().has_been_ready();
            if was_ready && began.elapsed() >= STABLE_RUN {
                quick_exits = 0;
            }
            let pause = back_off(quick_exits + u32::from(!was_ready));
            quick_exits = quick_exits.saturating_add(1);
            if shared.settings.restart == Restart::Never {
                return;
            }
            tokio::select! {
                biased;
                () = stop.cancelled() => return,
                () = shared.draining.cancelled() => return,
                () = shared.quit.cancelled() => return,
                () = sleep(pause) => info!("{}restarting the app", replica.monitor.prefix()),
            }
        }
    }

    /// Runs one process to its end, and all that it started. Returns why none could be started.
    async fn attempt(&self, reservation: &mut Option<ports::Reservation>) -> Option<Event> {
        let Self { shared, replica, stop, .. } = self;
        let mut overdue = pin!(self.mind_the_deadline());
        let (mut child, port) = tokio::select! {
            biased;
            () = stop.cancelled() => return None,
            started = self.start(reservation) => match started {
                Ok(started) => started,
                Err(why) => return Some(Event::CannotStart(StartError::Permanent, why)),
            },
            never = &mut overdue => match never {},
        };
        replica.dialer.retarget(loopbacks(port));
        replica.monitor.report(Event::Spawned);
        let (monitor, holding) = (Arc::clone(&replica.monitor), shared.router.holding());
        let prober = Prober::new(&shared.settings.probing, Arc::clone(&replica.dialer), monitor, holding);
        let tree = child.tree();
        let exit: Option<Exit> = tokio::select! {
            // An exit is looked at before a probe result that came at the same moment.
            biased;
            exit = child.exited() => Some(exit),
            () = stop.cancelled() => None,
            never = prober.run() => match never {},
            never = locate(self, tree, port) => match never {},
            never = self.tell_progress() => match never {},
            never = overdue => match never {},
        };
        replica.close_idle_connections();
        let mut grace = shared.settings.stop_timeout;
        match exit {
            Some(exit) if child.was_quit(&exit) => shared.quit.cancel(),
            Some(exit) => {
                grace = grace.min(MAX_ORPHAN_GRACE);
                replica.monitor.report(Event::Exited(exit));
            }
            None => {}
        }
        child.stop(grace).await;
        None
    }

    async fn start(&self, reservation: &mut Option<ports::Reservation>) -> Result<(Child, u16), String> {
        let Self { shared, replica, output, .. } = self;
        loop {
            let port = shared.settings.port.map_or_else(|| reserve(reservation), Ok);
            let error = match port.and_then(|port| Ok((shared.launcher.spawn(port, output)?, port))) {
                Ok(started) => return Ok(started),
                Err(error) => error,
            };
            let why = match error.kind() {
                io::ErrorKind::NotFound => "the command, or the interpreter that it names, was not found".into(),
                io::ErrorKind::PermissionDenied => "it is not an executable file; check its permissions".into(),
                _ => error.to_string(),
            };
            let why = format!("cannot start {}: {why}", shared.launcher.program());
            if process::classify_start_error(&error) == StartError::Permanent {
                return Err(why);
            }
            replica.monitor.report(Event::CannotStart(StartError::Passing, why));
            sleep(SPAWN_RETRY).await;
        }
    }

    async fn mind_the_deadline(&self) -> Infallible {
        let deadline = self.shared.settings.progress_deadline;
        sleep(deadline).await;
        self.replica.monitor.report(Event::DeadlinePassed(deadline));
        std::future::pending().await
    }

    async fn tell_progress(&self) -> Infallible {
        let (monitor, began) = (&self.replica.monitor, Instant::now());
        sleep(FIRST_PROGRESS_LINE).await;
        while !monitor.health().has_been_ready() {
            let detail = monitor.health().detail();
            info!("{}still waiting for the app after {}s: {detail}", monitor.prefix(), began.elapsed().as_secs());
            sleep(began.elapsed()).await;
        }
        std::future::pending().await
    }
}

/// A replica keeps its port across restarts, unless something else has taken it.
fn reserve(reservation: &mut Option<ports::Reservation>) -> io::Result<u16> {
    match reservation {
        Some(kept) if ports::is_free(kept.port())? => Ok(kept.port()),
        _ => Ok(reservation.insert(ports::Reservation::new()?).port()),
    }
}

fn back_off(quick_exits: u32) -> Duration {
    quick_exits.checked_sub(1).map_or(Duration::ZERO, |doublings| {
        MAX_BACK_OFF.min(FIRST_BACK_OFF.saturating_mul(2u32.saturating_pow(doublings)))
    })
}
