//! `--then`: running the user's tests once the app is ready.

use std::{ffi::OsString, process::ExitCode, time::Duration};

use anyhow::{Context, anyhow};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tracing::{debug, info};

use super::supervised::exit_code;
use crate::{
    health::{Reason, Status, Verdict},
    probe,
    process::Launcher,
    revision::{Snapshot, StatusStore},
    unblock,
};

/// For an app to get from its last answer to its death, with a stack trace to print.
const CRASH_DELAY: Duration = Duration::from_millis(200);
/// For a wrapper such as `npm` to follow its child.
const WRAPPER_EXIT: Duration = Duration::from_secs(2);

pub struct Then {
    pub script: OsString,
    pub url: String,
    pub launcher: &'static Launcher,
    pub store: &'static StatusStore,
    pub progress_deadline: Duration,
    /// From SIGTERM to SIGKILL, for the script and whatever it leaves behind.
    pub stop_timeout: Duration,
    /// Cancelled when anteroom has to stop before the script has.
    pub interrupted: CancellationToken,
}

impl Then {
    /// Resolves with the script's exit code, or with an error as soon as the app has failed to start.
    pub async fn run(self) -> anyhow::Result<ExitCode> {
        let Self { script, url, launcher, store, .. } = self;
        let decided = |snapshot: &Snapshot| {
            let conditions = &snapshot.current.conditions;
            let has_failed = conditions.container_healthy.verdict.status == Status::False;
            (has_failed || conditions.ready.verdict.status == Status::True).then(|| conditions.ready.verdict.clone())
        };
        let starting = timeout(self.progress_deadline, store.until(decided));
        let Some(verdict) = self.interrupted.run_until_cancelled(starting).await else { return Ok(ExitCode::FAILURE) };
        let verdict = verdict.unwrap_or_else(|_| {
            let ready = store.snapshot().current.conditions.ready.verdict.clone();
            Verdict { reason: ready.reason.and(Some(Reason::ProgressDeadlineExceeded)), ..ready }
        });
        if verdict.reason.is_some() {
            return Err(not_run(&verdict));
        }
        info!("running --then");
        let spawning = unblock(move || launcher.spawn_script(&script, ("ANTEROOM_URL", &url)));
        let mut child = spawning.await.context("cannot run --then")?;
        self.interrupted.run_until_cancelled(child.ended()).await;
        child.stop(self.stop_timeout).await;
        let code = child.exit().await.code;
        self.interrupted.run_until_cancelled(await_late_crash(store)).await;
        Ok(exit_code(code))
    }
}

/// The last test may have had its answer from an app that was about to crash. An exit after the stop has begun would
/// be taken for that stop.
async fn await_late_crash(store: &StatusStore) {
    sleep(CRASH_DELAY).await;
    let snapshot = store.snapshot();
    let Some(replica) = snapshot.serving.as_ref().filter(|_| snapshot.current.spec.is_some()) else { return };
    if matches!(timeout(CRASH_DELAY, probe::accepts(&replica.dialer)).await, Ok(Err(_))) {
        let crash = store.until(|snapshot| check_for_crashes(snapshot).err());
        if timeout(WRAPPER_EXIT, crash).await.is_err() {
            debug!("the app has closed its port, but has not exited");
        }
    }
}

/// The app's output has been printed as it came, so the reason is enough.
pub fn not_run(failure: &Verdict) -> anyhow::Error {
    let reason = failure.reason.map(|reason| reason.to_string()).unwrap_or_default();
    anyhow!("the app did not start, so --then was not run: {reason}: {}", failure.message.summary())
}

/// A restart can hide a crash from the tests, and their output can hide it from the reader.
pub fn check_for_crashes(snapshot: &Snapshot) -> anyhow::Result<()> {
    // The tests may have deployed a revision that is meant to fail.
    let served = snapshot.revisions.iter().filter(|view| view.has_served());
    match served.filter_map(|view| view.last_crash.as_ref()).max_by_key(|exit| exit.finished_at) {
        Some(exit) => Err(anyhow!("the app crashed while --then ran: {}: {}", exit.reason(), exit.summary())),
        None => Ok(()),
    }
}
