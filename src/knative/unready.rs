//! Why an app that runs is not ready: for the log, for `/status`, and for the controller to put on the Revision.

use std::{collections::BTreeSet, net::SocketAddr, sync::Arc, time::Duration};

use serde::Serialize;
use tokio::time::sleep;
use tracing::warn;

use crate::{
    health::{Event, Health, Reason},
    monitor::HealthMonitor,
    net::DialError,
    platform,
    probe::{Failure, Prober},
    unblock,
};

/// A start that is over sooner needs no explanation.
const FIRST_LOOK: Duration = Duration::from_secs(1);
const MAX_PAUSE: Duration = Duration::from_secs(4);
const MAX_PORTS_NAMED: usize = 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum CauseKind {
    PortClosed,
    ProbeFailed,
    ProbeTimeout,
}

/// Any pod may ask for it, so it holds nothing that the app has printed or sent.
#[derive(Serialize)]
pub struct Cause {
    reason: CauseKind,
    message: String,
}

pub struct Unready {
    pub prober: Arc<Prober>,
    pub monitor: Arc<HealthMonitor>,
}

impl Unready {
    /// `None` while the app is ready, and before its first probe.
    pub fn cause(&self) -> Option<Cause> {
        let failure = self.prober.last_failure().filter(|_| !self.monitor.health().is_ready())?;
        let reason = match failure {
            Failure::Dial(DialError::Closed(_)) => CauseKind::PortClosed,
            Failure::Dial(DialError::TimedOut(_)) | Failure::TimedOut(_) => CauseKind::ProbeTimeout,
            Failure::Dial(DialError::Exhausted) | Failure::NoAnswer(_) | Failure::Rejected(_) | Failure::NotYet(_) => {
                CauseKind::ProbeFailed
            }
        };
        let hint =
            self.monitor.health().hint().filter(|_| reason == CauseKind::PortClosed).map(|hint| format!("; {hint}"));
        Some(Cause { reason, message: format!("{failure}{}", hint.unwrap_or_default()) })
    }

    /// Runs until anteroom exits, and does nothing while the app is ready.
    pub async fn explain(&self, is_draining: impl Fn() -> bool) {
        let mut health = self.monitor.subscribe();
        while health.wait_for(|health| !health.is_ready()).await.is_ok() {
            tokio::select! {
                _ = health.wait_for(Health::is_ready) => {}
                () = self.follow_outage(&is_draining) => return,
            }
            self.monitor.report(Event::Hint(None));
        }
    }

    async fn follow_outage(&self, is_draining: impl Fn() -> bool) {
        let mut pause = FIRST_LOOK;
        let mut told = None;
        // The monitor has logged the loss of an app that was ready, with its cause.
        let was_logged = !matches!(self.monitor.health().reason(), Some(Reason::Deploying));
        if was_logged {
            told = self.cause().as_ref().map(Cause::identity);
        }
        loop {
            sleep(pause).await;
            if is_draining() {
                return;
            }
            let hint = match self.prober.last_failure() {
                Some(Failure::Dial(DialError::Closed(port))) => hint(port, &unblock(others_listeners).await),
                _ => None,
            };
            self.monitor.report(Event::Hint(hint));
            pause = MAX_PAUSE.min(pause * 2);
            if let Some(cause) = self.cause().filter(|cause| told != Some(cause.identity())) {
                warn!(reason = ?cause.reason, "the app is not ready: {}", cause.message);
                told = Some(cause.identity());
                pause = FIRST_LOOK;
            }
        }
    }
}

impl Cause {
    /// A probe that times out is given longer and longer, which is no new cause.
    fn identity(&self) -> (CauseKind, Option<String>) {
        (self.reason, (self.reason != CauseKind::ProbeTimeout).then(|| self.message.clone()))
    }
}

/// The containers of a pod share one network, so these are the app's and its helpers'.
fn others_listeners() -> Vec<SocketAddr> {
    let ours = platform::listeners(&Vec::from_iter(platform::process(rustix::process::getpid())));
    let mut all = platform::listening_addresses();
    all.retain(|address| !ours.iter().any(|own| own.address == *address));
    all
}

/// The ports of Istio's and Linkerd's proxies, and of KServe's agent.
fn is_infrastructure(port: u16) -> bool {
    matches!(port, 15_000..=15_099 | 4140 | 4143 | 4190 | 4191 | 9081)
}

fn hint(expected: u16, listeners: &[SocketAddr]) -> Option<String> {
    let mut on_its_port = listeners.iter().filter(|address| address.port() == expected).map(SocketAddr::ip);
    if let Some(ip) = on_its_port.find(|ip| !ip.is_unspecified() && !ip.is_loopback()) {
        return Some(format!(
            "the app listens only on the pod's address, {ip}, so have it listen on 0.0.0.0 or 127.0.0.1"
        ));
    }
    let others = listeners.iter().map(SocketAddr::port).filter(|&port| port != expected && !is_infrastructure(port));
    let ports: Vec<String> = BTreeSet::from_iter(others).iter().map(u16::to_string).collect();
    let more = if ports.len() > MAX_PORTS_NAMED { " and more" } else { "" };
    let named = ports[..ports.len().min(MAX_PORTS_NAMED)].join(", ");
    (!ports.is_empty()).then(|| format!("something listens on {named}{more}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_hint_names_what_listens_in_place_of_the_app() {
        for (listening, expected) in [
            ("0.0.0.0:3000 [::]:3000", Some("something listens on 3000")),
            ("10.244.0.7:8080 0.0.0.0:3000", Some("the app listens only on the pod's address, 10.244.0.7, so")),
            ("127.0.0.1:15000 0.0.0.0:4143 0.0.0.0:8080", None),
            ("[::]:6 [::]:5 [::]:4 [::]:3 [::]:2 [::]:1", Some("something listens on 1, 2, 3, 4, 5 and more")),
        ] {
            let found = hint(8080, &Vec::from_iter(listening.split(' ').map(|address| address.parse().unwrap())));
            assert_eq!(found.as_deref().map(|found| &found[..expected.map_or(0, str::len)]), expected, "{listening}");
        }
    }
}
