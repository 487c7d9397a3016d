//! Keeping a replica's dialer pointed at the port that its process really opened.

use std::{convert::Infallible, sync::atomic::Ordering::Relaxed, time::Duration};

use tokio::time::{Instant, sleep};
use tracing::info;

use super::supervisor::Supervisor;
use crate::{
    discovery::ports::{Finding, Search, Survey},
    health::{Availability, Event},
    process::Tree,
};

/// Reading `/proc` costs about a millisecond, so it is done far less often than connecting.
const PAUSE: (Duration, Duration) = (Duration::from_millis(50), Duration::from_secs(1));
/// An app that opens a side port first may still come to open `$PORT`.
const SECOND_THOUGHTS: Duration = Duration::from_secs(30);

/// `expected` is the port in the process's `$PORT`.
pub async fn locate(supervisor: &Supervisor, tree: Tree, expected: u16) -> Infallible {
    let replica = &supervisor.replica;
    let (mut search, mut health) = (Search::new(expected), replica.monitor.subscribe());
    let (mut since, mut told) = (Instant::now(), Finding::Nothing);
    loop {
        sleep((since.elapsed() / 50).clamp(PAUSE.0, PAUSE.1)).await;
        let is_settled = replica.dialer.address().port() == expected || since.elapsed() > SECOND_THOUGHTS;
        if is_settled && health.borrow().availability() != Availability::Absent {
            let _ = health.wait_for(|health| health.availability() == Availability::Absent).await;
            since = Instant::now();
            continue;
        }
        let tree = tree.clone();
        let survey = tokio::task::spawn_blocking(move || Survey::take(&tree.processes())).await.unwrap_or_default();
        let finding = search.judge(&survey, Instant::now());
        if finding != told {
            act(supervisor, expected, &finding);
            told = finding;
        }
    }
}

fn act(supervisor: &Supervisor, expected: u16, finding: &Finding) {
    let Supervisor { shared, replica, .. } = supervisor;
    let ports = match finding {
        Finding::Nothing => Vec::new(),
        Finding::Found(addresses) => addresses.iter().take(1).map(|address| address.port()).collect(),
        Finding::Ambiguous(ports) => ports.clone(),
    };
    let list = ports.iter().map(u16::to_string).collect::<Vec<_>>().join(" and ");
    let hint = match finding {
        Finding::Nothing => None,
        _ if shared.settings.port.is_some() && ports != [expected] => {
            Some(format!("the app listens on port {list}, not on {expected}; correct --port, or leave it out"))
        }
        Finding::Ambiguous(_) => Some(format!("the app listens on ports {list}; say which one to use with --port")),
        Finding::Found(addresses) => {
            let moved = ports != [replica.dialer.address().port()];
            // On the expected port the dialer finds a loopback address by itself.
            if moved || addresses.iter().all(|address| !address.ip().is_loopback()) {
                replica.dialer.retarget(addresses.clone());
                replica.close_idle_connections();
            }
            let has_own_port = ports != [expected];
            if supervisor.has_own_port.swap(has_own_port, Relaxed) != has_own_port && has_own_port {
                info!("{}the app ignores $PORT and listens on {}", replica.monitor.prefix(), replica.dialer.address());
                replica.monitor.republish();
            }
            None
        }
    };
    if let Some(hint) = &hint {
        tracing::warn!("{}{hint}", replica.monitor.prefix());
    }
    replica.monitor.report(Event::Hint(hint));
}
