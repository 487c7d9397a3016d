//! Telling systemd how the app is doing, in a unit with `Type=notify`.

use std::time::Duration;

use tokio::time::sleep;

use crate::revision::{Percent, Snapshot, StatusStore};

#[cfg_attr(not(target_os = "linux"), expect(dead_code, reason = "only Linux has a systemd to tell"))]
enum Notice {
    Ready,
    Status(String),
    Stopping,
    Watchdog,
}

fn is_listening() -> bool {
    std::env::var_os("NOTIFY_SOCKET").is_some()
}

/// Runs until anteroom exits.
pub async fn report(store: &'static StatusStore) {
    let mut told = String::new();
    let mut has_been_ready = false;
    while is_listening() {
        let is_ready;
        (told, is_ready) = store.until(|snapshot| Some(summary(snapshot)).filter(|(line, _)| *line != told)).await;
        let is_first_readiness = is_ready && !std::mem::replace(&mut has_been_ready, true);
        notify([Notice::Status(told.clone())].into_iter().chain(is_first_readiness.then_some(Notice::Ready)).collect())
            .await;
    }
}

/// For a unit with `WatchdogSec`. It shows that the event loop turns, whatever the app does: a failed app is anteroom's to
/// restart. Runs until anteroom exits.
pub async fn feed_watchdog() {
    let Some(limit) = watchdog_limit().filter(|limit| !limit.is_zero()) else { return };
    loop {
        notify(vec![Notice::Watchdog]).await;
        // systemd advises half. A third leaves room for one slow turn.
        sleep(limit / 3).await;
    }
}

pub async fn stopping() {
    if is_listening() {
        notify(vec![Notice::Stopping, Notice::Status("Draining".into())]).await;
    }
}

/// One line without the app's command or output, since every user may read a unit's status, and whether the app is ready.
fn summary(snapshot: &Snapshot) -> (String, bool) {
    let name = &snapshot.current.name;
    let ready = &snapshot.current.conditions.ready.verdict;
    match ready.reason {
        Some(reason) => (format!("{reason}: {}", ready.message.public_summary()).replace(char::is_control, " "), false),
        None if snapshot.current.is_at_zero => (format!("Ready: revision {name} is scaled to zero"), true),
        None if snapshot.current.percent < Percent::ALL => {
            (format!("Ready: revision {name} has {} of the traffic", snapshot.current.percent), true)
        }
        None => (format!("Ready: revision {name} has the traffic"), true),
    }
}

#[cfg(target_os = "linux")]
async fn notify(notices: Vec<Notice>) {
    use libsystemd::daemon::{self, NotifyState};
    let convert = |notice| match notice {
        Notice::Ready => NotifyState::Ready,
        Notice::Status(line) => NotifyState::Status(line),
        Notice::Stopping => NotifyState::Stopping,
        Notice::Watchdog => NotifyState::Watchdog,
    };
    let states: Vec<_> = notices.into_iter().map(convert).collect();
    let sending = crate::unblock(move || daemon::notify(false, &states).map_err(|error| error.to_string()));
    // A reader that has stalled must not hold up a shutdown.
    if let Err(error) =
        tokio::time::timeout(Duration::from_secs(1), sending).await.unwrap_or(Err("it takes nothing".into()))
    {
        tracing::warn!("cannot notify systemd: {error}");
    }
}

#[cfg(target_os = "linux")]
fn watchdog_limit() -> Option<Duration> {
    libsystemd::daemon::watchdog_enabled(false)
}

#[cfg(not(target_os = "linux"))]
fn watchdog_limit() -> Option<Duration> {
    None
}

#[cfg(not(target_os = "linux"))]
async fn notify(_: Vec<Notice>) {}
