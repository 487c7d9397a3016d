//! Keeping a replica's dialer pointed at the port that its process really opened.

use std::{collections::BTreeSet, convert::Infallible, net::SocketAddr, time::Duration};

use parking_lot::Mutex;
use tokio::time::{Instant, sleep};
use tracing::{info, warn};

use super::Shared;
use crate::{
    discovery::ports::{self, Finding, Search, Survey},
    health::{Availability, Event},
    net::{Dialer, loopbacks},
    probe,
    process::Tree,
    unblock,
    upstream::Replica,
};

/// Between surveys. One reads every descriptor of the app's processes, which takes CPU away from a starting app.
const PAUSE: (Duration, Duration) = (Duration::from_millis(50), Duration::from_secs(1));
/// A port that was found is a guess. An app that opens a side port first may take this long to open the real one.
const SEARCH_TIME: Duration = Duration::from_secs(300);
/// How long an app that has taken `$PORT` before is expected to do so again, whatever it opens first.
const WAIT_FOR_PORT: Duration = Duration::from_secs(60);

/// Where a revision's processes have been found listening. Its replicas share it.
#[derive(Clone, Default)]
pub enum KnownPort {
    #[default]
    NotYet,
    /// The one in `$PORT`, on loopback.
    Offered,
    Own(Vec<SocketAddr>),
}

impl KnownPort {
    pub fn is_own(&self) -> bool {
        matches!(self, Self::Own(_))
    }

    /// Where to dial a process that is about to be started. Its revision's own port spares it the wait for a survey,
    /// unless another program has that now.
    pub fn first_guess(self, offered: u16) -> Vec<SocketAddr> {
        match self {
            Self::Own(own) if own.iter().all(|address| ports::is_free(address.port()).unwrap_or(false)) => own,
            _ => loopbacks(offered),
        }
    }

    /// Whether the probes are dialling where the last process listened.
    fn is_dialled(&self, dialled: u16, offered: u16) -> bool {
        match self {
            Self::NotYet => false,
            Self::Offered => dialled == offered,
            Self::Own(own) => own.iter().any(|address| address.port() == dialled),
        }
    }
}

/// For one process.
pub struct PortLocator<'a> {
    pub shared: &'a Shared,
    pub replica: &'a Replica,
    pub known_port: &'a Mutex<KnownPort>,
    /// The port in the process's `$PORT`.
    pub expected: u16,
}

impl PortLocator<'_> {
    pub async fn run(&self, tree: Tree) -> Infallible {
        let Self { replica, expected, .. } = *self;
        let mut search = Search::new(expected, replica.dialer.address().port());
        let mut health = replica.monitor.subscribe();
        let mut since = Instant::now();
        let mut told = Finding::Nothing;
        let mut open = BTreeSet::new();
        // After a restart or a wake from zero the probes nearly always find the process, and surveys would only slow it.
        let mut trusts_probes = self.known_port.lock().is_dialled(replica.dialer.address().port(), expected);
        loop {
            sleep(if trusts_probes { PAUSE.1 } else { (since.elapsed() / 50).clamp(PAUSE.0, PAUSE.1) }).await;
            let is_settled = replica.dialer.address().port() == expected || since.elapsed() > SEARCH_TIME;
            if is_settled && health.borrow().availability() != Availability::Absent {
                let address = replica.dialer.address();
                if address.port() == expected && address.ip().is_loopback() {
                    *self.known_port.lock() = KnownPort::Offered;
                    self.note_early_ports(&open);
                }
                drop(health.wait_for(|health| health.availability() == Availability::Absent).await);
                since = Instant::now();
                trusts_probes = false;
                continue;
            }
            let tree = tree.clone();
            let mut survey = unblock(move || Survey::take(&tree.processes())).await;
            open = survey.ports();
            if open.contains(&expected) {
                self.note_early_ports(&open);
            }
            if since.elapsed() < WAIT_FOR_PORT {
                survey.pass_over(&self.shared.early_ports.lock());
            }
            trusts_probes &= survey.is_empty();
            let rivals = search.judge(&survey, Instant::now()).ports();
            // Only a choice between ports justifies a request that the developer did not make.
            let has_choice = rivals.len() > 1 && self.shared.settings.port.is_none();
            let unasked = if has_choice { search.unasked(rivals) } else { Vec::new() };
            for &port in &unasked {
                search.answered(port, probe::serves_pages(&Dialer::new(survey.addresses(port))).await);
            }
            // The answers can take seconds, in which the app may have opened `$PORT`.
            if !unasked.is_empty() {
                continue;
            }
            let finding = search.judge(&survey, Instant::now());
            if finding != told {
                self.act(&finding);
                told = finding;
            }
        }
    }

    /// Once the process has opened `$PORT`. `open` is what the last survey found.
    fn note_early_ports(&self, open: &BTreeSet<u16>) {
        let others: BTreeSet<u16> = open.iter().copied().filter(|&port| port != self.expected).collect();
        if !others.is_empty() {
            *self.shared.early_ports.lock() = others;
        }
    }

    fn act(&self, finding: &Finding) {
        let Self { shared, replica, expected, .. } = *self;
        let ports = finding.ports();
        let list = ports.iter().map(u16::to_string).collect::<Vec<_>>().join(" and ");
        let hint = match finding {
            Finding::Nothing => None,
            _ if shared.settings.port.is_some() && ports != [expected] => {
                Some(format!("the app listens on port {list}, not on {expected}; correct --port, or leave it out"))
            }
            Finding::Ambiguous(_) => Some(format!("the app listens on ports {list}; say which one to use with --port")),
            Finding::Found { addresses, port, others } => {
                self.adopt(addresses, (*port != expected).then_some(*port));
                let choice = format!("the app listens on ports {list}, and requests go to {port}; choose with --port");
                (!others.is_empty()).then_some(choice)
            }
        };
        if let Some(hint) = &hint {
            warn!("{}{hint}", replica.monitor.prefix());
        }
        replica.monitor.report(Event::Hint(hint));
    }

    /// `own_port` is the port of these addresses, unless that is `$PORT`.
    fn adopt(&self, addresses: &[SocketAddr], own_port: Option<u16>) {
        let Self { shared, replica, .. } = *self;
        let moved = addresses.iter().any(|address| address.port() != replica.dialer.address().port());
        // On the expected port the dialer finds a loopback address by itself.
        if moved || addresses.iter().all(|address| !address.ip().is_loopback()) {
            replica.dialer.retarget(addresses.to_vec());
            replica.close_idle_connections();
        }
        let known = own_port.map_or(KnownPort::NotYet, |_| KnownPort::Own(addresses.to_vec()));
        let before = std::mem::replace(&mut *self.known_port.lock(), known);
        let prefix = replica.monitor.prefix();
        let address = replica.dialer.address();
        match (before, own_port) {
            (KnownPort::NotYet | KnownPort::Offered, Some(_)) => {
                info!("{prefix}the app ignores $PORT and listens on {address}");
                if shared.settings.scales_out {
                    warn!("{prefix}an app with a port of its own cannot run twice, so no replica is added");
                }
            }
            (KnownPort::Own(_), _) if moved => {
                info!("{prefix}the app also listens on {address}, so requests now go there")
            }
            _ => {}
        }
    }
}
