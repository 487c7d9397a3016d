//! `--then`: running the user's tests once the app is ready.

use std::{ffi::OsString, process::ExitCode, time::Duration};

use anyhow::{Context, anyhow};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tracing::info;

use super::supervised::exit_code;
use crate::{
    health::{Status, Verdict},
    process::Launcher,
    revision::{Snapshot, StatusStore},
    unblock,
};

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
        let verdict = verdict.unwrap_or_else(|_| store.snapshot().current.conditions.ready.verdict.clone());
        if verdict.reason.is_some() {
            return Err(not_run(&verdict));
        }
        info!("running --then");
        let spawning = unblock(move || launcher.spawn_script(&script, ("ANTEROOM_URL", &url)));
        let mut child = spawning.await.context("cannot run --then")?;
        self.interrupted.run_until_cancelled(child.ended()).await;
        child.stop(self.stop_timeout).await;
        Ok(exit_code(child.exit().await.code))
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
