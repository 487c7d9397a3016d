//! The port that one probe goes to: the app's, or one that the probe names.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::Instant;
use tracing::info;

use super::{
    Handler,
    attempt::{Failure, attempt},
};
use crate::{
    discovery::ports::Survey,
    net::{Dialer, tls},
    process::Tree,
    unblock,
};

/// Between searches while the probe fails. One takes 1 to 10 ms.
const SEARCH_PAUSE: (Duration, Duration) = (Duration::from_millis(50), Duration::from_secs(1));
const SPEAKS_TLS: &str = "the probe is plain HTTP, but the port speaks TLS; turn TLS off in the app, since requests reach \
                          it as plain HTTP too";

/// What it means when a probe has a port number.
#[derive(Clone)]
pub enum NamedPorts {
    AsGiven,
    /// The probe was written for a container. Its number may be a management port that these processes open here too, or
    /// the container's serving port, for which the app has been given another.
    IfOpenedBy {
        tree: Tree,
        log_prefix: String,
    },
}

pub struct Destination {
    app: Arc<Dialer>,
    /// Set once the probe is known to go to a port of its own.
    own: OnceLock<Dialer>,
    search: Option<Search>,
    tls: tls::Detector,
}

struct Search {
    port: u16,
    tree: Tree,
    log_prefix: String,
    began: Instant,
    /// When the port was last looked for in vain, and whether the probe had passed on the app's port then.
    last: Mutex<Option<(Instant, bool)>>,
}

impl Destination {
    pub fn new(app: Arc<Dialer>, port: Option<u16>, named_ports: &NamedPorts) -> Self {
        let (own, search) = match (port, named_ports.clone()) {
            (Some(port), NamedPorts::AsGiven) if port != app.address().port() => (app.with_port(port).into(), None),
            (Some(port), NamedPorts::IfOpenedBy { tree, log_prefix }) => (
                OnceLock::new(),
                Some(Search { port, tree, log_prefix, began: Instant::now(), last: Mutex::default() }),
            ),
            _ => (OnceLock::new(), None),
        };
        Self { app, own, search, tls: tls::Detector::default() }
    }

    pub fn is_apps_port(&self) -> bool {
        self.own.get().is_none()
    }

    pub fn dialer(&self) -> &Dialer {
        let Some(own) = self.own.get() else { return &self.app };
        // The app may since have been found on another address of this machine.
        let (app, address) = (self.app.address(), own.address());
        if self.search.is_none() && address.ip().is_loopback() && !app.ip().is_loopback() {
            own.retarget(vec![(app.ip(), address.port()).into()]);
        }
        own
    }

    pub async fn attempt(&self, handler: &Handler, timeout: Duration) -> Result<(), Failure> {
        let mut result = attempt(handler, self.dialer(), timeout).await;
        // While the app's own port is closed there is nothing to find, and attempts come too fast for a search.
        if let Some(search) = self.search.as_ref().filter(|search| search.port != self.app.address().port())
            && self.is_apps_port()
            && !matches!(result, Err(Failure::Dial(_)))
            && let Some(found) = Box::pin(search.look(result.is_ok(), self.app.address().port())).await
        {
            result = attempt(handler, self.own.get_or_init(|| found), timeout).await;
        }
        match result {
            Err(Failure::NoAnswer(_)) if Box::pin(self.tls.speaks_tls(self.dialer().connect())).await => {
                Err(Failure::NotYet(SPEAKS_TLS.into()))
            }
            result => result,
        }
    }
}

impl Search {
    /// A first pass on the app's port never counts without a search. Later ones are checked ever more rarely.
    async fn look(&self, has_passed: bool, apps_port: u16) -> Option<Dialer> {
        let (Self { port, log_prefix, .. }, last, age) = (self, *self.last.lock(), self.began.elapsed());
        let pause = match (last, has_passed) {
            (Some((_, true)), true) => age / 2,
            (Some(_), false) => (age / 50).clamp(SEARCH_PAUSE.0, SEARCH_PAUSE.1),
            _ => Duration::ZERO,
        };
        if last.is_some_and(|(at, _)| at.elapsed() < pause) {
            *self.last.lock() = last.map(|(at, _)| (at, has_passed));
            return None;
        }
        let tree = self.tree.clone();
        let addresses = unblock(move || Survey::take(&tree.processes())).await.addresses(*port);
        if !addresses.is_empty() {
            if last.is_some() {
                info!("{log_prefix}the app now listens on port {port}, so the probe goes there");
            }
            return Some(Dialer::new(addresses));
        }
        if self.last.lock().replace((Instant::now(), has_passed)).is_none() {
            info!(
                "{log_prefix}the app does not listen on the probe's port {port}, so the probe goes to port {apps_port}"
            );
        }
        None
    }
}
