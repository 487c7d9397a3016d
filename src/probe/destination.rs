//! The port that one probe goes to: the app's, or one that the probe names.

use std::{
    future::pending,
    sync::{Arc, OnceLock},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::{Instant, sleep};
use tracing::info;

use super::{Handler, attempt::attempt, failure::Failure};
use crate::{
    discovery::ports::Survey,
    net::{Dialer, tls},
    process::Tree,
    unblock,
};

/// Between searches while the probe fails. One takes 1 to 10 ms.
const SEARCH_PAUSE: (Duration, Duration) = (Duration::from_millis(50), Duration::from_secs(1));
/// Between searches while the probe passes on the app's port, which may answer 200 to any path.
const WATCH_PAUSE: (Duration, Duration) = (Duration::from_millis(100), Duration::from_secs(1));
/// A process that is older has opened its ports, so searches become ever rarer.
const START_UP: Duration = Duration::from_secs(300);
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
        seen: Arc<dyn SeenPorts>,
    },
}

/// The probes' ports that the app has opened beside its serving port. It outlasts a process.
pub trait SeenPorts: Send + Sync {
    fn note(&self, port: u16);
    /// Whether an earlier process opened it, so that this one has to as well.
    fn is_expected(&self, port: u16) -> bool;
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
    seen: Arc<dyn SeenPorts>,
    began: Instant,
    /// When the port was last looked for, and whether the probe had passed on the app's port then.
    last: Mutex<Option<(Instant, bool)>>,
}

impl Destination {
    pub fn new(app: Arc<Dialer>, port: Option<u16>, named_ports: &NamedPorts) -> Self {
        let (own, search) = match (port, named_ports.clone()) {
            (Some(port), NamedPorts::AsGiven) if port != app.address().port() => (app.with_port(port).into(), None),
            (Some(port), NamedPorts::IfOpenedBy { tree, log_prefix, seen }) => (
                OnceLock::new(),
                Some(Search { port, tree, log_prefix, seen, began: Instant::now(), last: Mutex::default() }),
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
        let app = self.app.address();
        let address = own.address();
        if self.search.is_none() && address.ip().is_loopback() && !app.ip().is_loopback() {
            own.retarget(vec![(app.ip(), address.port()).into()]);
        }
        own
    }

    /// The search, while it has something to find.
    fn open_search(&self) -> Option<&Search> {
        self.search.as_ref().filter(|search| self.is_apps_port() && search.port != self.app.address().port())
    }

    /// Resolves when the probe has moved to its own port. The next attempt may be a long period away.
    pub async fn until_moved(&self) {
        while let Some(search) = self.open_search() {
            // Counted from the last search, since each attempt begins this wait anew.
            let since_last = search.last.lock().map_or(Duration::ZERO, |(at, _)| at.elapsed());
            sleep(search.watch_pause().saturating_sub(since_last)).await;
            if let Some(found) = search.find(self.app.address().port(), true).await {
                self.own.get_or_init(|| found);
                return;
            }
        }
        pending().await
    }

    pub async fn attempt(&self, handler: &Handler, timeout: Duration) -> Result<(), Failure> {
        let mut result = match self.open_search().filter(|search| search.is_expected()) {
            // The app's port cannot answer for the probe's, but it still tells whether the app is there at all.
            Some(Search { port, .. }) => attempt(&Handler::Tcp, &self.app, timeout).await.and_then(|()| {
                Err(Failure::NotYet(format!("the app has not opened the probe's port {port}, as it did before")))
            }),
            None => attempt(handler, self.dialer(), timeout).await,
        };
        // While the app's own port is closed there is nothing to find, and attempts come too fast for a search.
        if let Some(search) = self.open_search()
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
    fn is_expected(&self) -> bool {
        self.seen.is_expected(self.port)
    }

    fn watch_pause(&self) -> Duration {
        let age = self.began.elapsed();
        if age < START_UP { (age / 10).clamp(WATCH_PAUSE.0, WATCH_PAUSE.1) } else { age / 2 }
    }

    /// A first pass on the app's port never counts without a search.
    async fn look(&self, has_passed: bool, apps_port: u16) -> Option<Dialer> {
        let last = *self.last.lock();
        let pause = match (last, has_passed) {
            (Some((_, true)), true) => self.watch_pause(),
            (Some(_), false) => (self.began.elapsed() / 50).clamp(SEARCH_PAUSE.0, SEARCH_PAUSE.1),
            _ => Duration::ZERO,
        };
        if last.is_some_and(|(at, _)| at.elapsed() < pause) {
            *self.last.lock() = last.map(|(at, _)| (at, has_passed));
            return None;
        }
        self.find(apps_port, has_passed).await
    }

    async fn find(&self, apps_port: u16, has_passed: bool) -> Option<Dialer> {
        let Self { port, log_prefix, .. } = self;
        let tree = self.tree.clone();
        let addresses = unblock(move || Survey::take(&tree.processes())).await.addresses(*port);
        let is_first = self.last.lock().replace((Instant::now(), has_passed)).is_none();
        match (addresses.is_empty(), is_first) {
            _ if self.is_expected() => {}
            (true, true) => info!(
                "{log_prefix}the app does not listen on the probe's port {port}, so the probe goes to port {apps_port}"
            ),
            (false, false) => info!("{log_prefix}the app now listens on port {port}, so the probe goes there"),
            _ => {}
        }
        if addresses.is_empty() {
            return None;
        }
        self.seen.note(*port);
        Some(Dialer::new(addresses))
    }
}
