//! One copy of the app: its address, the protocol that it is sent, and how it is doing.

use std::{
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, SystemTime},
};

use http::Version;
use parking_lot::Mutex;
use tokio::{
    net::TcpStream,
    time::{sleep, timeout},
};

use super::{ReplicaNumber, RevisionId, admission::Endpoint, pool::Pool};
use crate::{
    budget::Budget,
    health::{Availability, Epoch, Event},
    message::{
        HeaderCase, RequestHead,
        names::{CONTENT_TYPE, UPGRADE},
    },
    monitor::HealthMonitor,
    net::{DialError, Dialer, tls},
    telemetry::answers::Answers,
};

/// A process that is being killed closes its listener a moment after its connections.
const CHECK_DELAY: Duration = Duration::from_millis(5);
/// A closed port refuses at once.
const CHECK_TIMEOUT: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Protocol {
    /// The one that the client speaks, if the app does too. Behind --tls-cert: h2c for gRPC, and otherwise HTTP/1
    #[default]
    Auto,
    Http1,
    /// HTTP/2 with prior knowledge. Websockets still go as HTTP/1
    H2c,
    /// What `Auto` means for browsers, which speak HTTP/2 over TLS whatever the app does.
    #[value(skip)]
    H2cForGrpc,
    /// What `Auto` means for plain text in `run`, where no port name says whether the app knows h2c.
    #[value(skip)]
    H2cIfSpoken,
}

#[derive(Clone, Copy)]
pub struct UpstreamSettings {
    pub protocol: Protocol,
    pub header_case: HeaderCase,
    /// How long a request waits for a place in the app's backlog.
    pub connect_timeout: Duration,
    pub budget: &'static Budget,
}

pub struct Replica {
    pub revision: RevisionId,
    pub number: ReplicaNumber,
    /// The revision's tally. An app that something else runs has no revisions to tell apart.
    pub answers: Option<Arc<Answers>>,
    pub dialer: Arc<Dialer>,
    pub monitor: Arc<HealthMonitor>,
    pub(super) settings: UpstreamSettings,
    pub(super) pool: Pool,
    /// What the current process has shown so far.
    speaks_http2: Mutex<Option<bool>>,
    tls: tls::Detector,
    is_checking: AtomicBool,
    is_retiring: AtomicBool,
    first_use: OnceLock<SystemTime>,
}

impl PartialEq for Replica {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}

impl Endpoint for Arc<Replica> {
    fn revision(&self) -> RevisionId {
        self.revision
    }

    fn number(&self) -> ReplicaNumber {
        self.number
    }
}

/// Where a replica belongs.
pub struct Membership {
    pub revision: RevisionId,
    pub number: ReplicaNumber,
    pub answers: Option<Arc<Answers>>,
}

impl Membership {
    /// For an app that something else runs.
    pub const ONLY: Self = Self { revision: RevisionId::FIRST, number: ReplicaNumber::FIRST, answers: None };
}

impl Replica {
    pub fn new(of: Membership, dialer: Dialer, monitor: HealthMonitor, settings: UpstreamSettings) -> Arc<Self> {
        let Membership { revision, number, answers } = of;
        let dialer = Arc::new(dialer);
        let monitor = Arc::new(monitor);
        Arc::new(Self {
            revision,
            number,
            answers,
            dialer,
            monitor,
            settings,
            pool: Pool::default(),
            speaks_http2: Mutex::default(),
            tls: tls::Detector::default(),
            is_checking: AtomicBool::default(),
            is_retiring: AtomicBool::default(),
            first_use: OnceLock::default(),
        })
    }

    /// From now on its stop waits only for its requests.
    pub fn begin_retiring(&self) {
        self.is_retiring.store(true, Relaxed);
    }

    pub fn is_retiring(&self) -> bool {
        self.is_retiring.load(Relaxed)
    }

    /// When it was first dialled for a request.
    pub fn first_use(&self) -> Option<SystemTime> {
        self.first_use.get().copied()
    }

    /// The version in which this replica gets the request.
    pub fn version_for(&self, request: &RequestHead) -> Version {
        match self.settings.protocol {
            Protocol::Auto if request.version == Version::HTTP_2 => Version::HTTP_2,
            Protocol::H2c if !request.headers.contains(UPGRADE) => Version::HTTP_2,
            Protocol::H2cForGrpc if request.version == Version::HTTP_2 && is_grpc(request) => Version::HTTP_2,
            Protocol::H2cIfSpoken if self.falls_back(request) && self.speaks_http2() == Some(false) => Version::HTTP_11,
            Protocol::H2cIfSpoken if request.version == Version::HTTP_2 => Version::HTTP_2,
            _ => Version::HTTP_11,
        }
    }

    /// Whether it is an HTTP/2 request that goes as HTTP/1 if the app knows nothing else. gRPC cannot.
    pub fn falls_back(&self, request: &RequestHead) -> bool {
        self.settings.protocol == Protocol::H2cIfSpoken && request.version == Version::HTTP_2 && !is_grpc(request)
    }

    pub fn speaks_http2(&self) -> Option<bool> {
        *self.speaks_http2.lock()
    }

    pub fn note_http2(&self, is_spoken: Option<bool>) {
        *self.speaks_http2.lock() = is_spoken;
    }

    /// A new connection has brought an answer, so the app does not speak TLS.
    pub fn note_answer(&self) {
        self.tls.note_plain();
    }

    /// For an app that has closed a connection without an answer. It may be sent the start of a handshake.
    pub async fn speaks_tls(&self) -> bool {
        self.tls.speaks_tls(self.dial()).await
    }

    /// A refusal withdraws readiness before this returns.
    pub(super) async fn dial(&self) -> Result<TcpStream, DialError> {
        self.first_use.get_or_init(SystemTime::now);
        let epoch = self.monitor.health().epoch();
        let result = self.dialer.connect_within(self.settings.connect_timeout).await;
        if let Err(error @ DialError::Closed(_)) = result {
            self.close_idle_connections();
            self.monitor.report(Event::PortClosed(epoch, error.to_string()));
        }
        let stream = result?;
        // The app may have restarted since the request was admitted, and its new process has to pass a probe first.
        if self.monitor.health().availability() == Availability::Absent {
            return Err(DialError::Closed(self.dialer.address().port()));
        }
        Ok(stream)
    }

    /// After a broken connection: finds out whether the app went with it, and reports that.
    pub(super) async fn check(&self) {
        sleep(CHECK_DELAY).await;
        if self.monitor.health().availability() != Availability::Absent && !self.is_checking.swap(true, Relaxed) {
            if let Ok(Err(error)) = timeout(CHECK_TIMEOUT, self.dial()).await {
                tracing::debug!("after a broken connection to {}: {error}", self.dialer.address());
            }
            self.is_checking.store(false, Relaxed);
        }
    }

    /// After a reset connection: whether the process that had it has gone. `epoch` is from the request's first reset.
    pub async fn has_died_since(&self, epoch: Epoch) -> bool {
        sleep(CHECK_DELAY).await;
        let has_died = || {
            let health = self.monitor.health();
            health.epoch() != epoch || health.availability() == Availability::Absent
        };
        has_died() || matches!(timeout(CHECK_TIMEOUT, self.dial()).await, Ok(Err(DialError::Closed(_)))) || has_died()
    }

    /// For when the process has gone or moved. The next one may speak another protocol.
    pub fn close_idle_connections(&self) {
        self.pool.clear();
        self.note_http2(None);
    }
}

/// gRPC-Web is not: it is made for HTTP/1.
fn is_grpc(request: &RequestHead) -> bool {
    let media_type = request.headers.get(CONTENT_TYPE).unwrap_or_default();
    media_type.strip_prefix(b"application/grpc").is_some_and(|rest| !rest.starts_with(b"-"))
}

#[cfg(test)]
mod tests {
    use tokio::net::TcpListener;

    use super::*;
    use crate::health::AppOwner;

    #[tokio::test]
    async fn a_new_process_on_the_same_port_is_closed_to_requests_until_its_probe_passes() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let monitor = HealthMonitor::new(AppOwner::Supervised, String::new(), Arc::default());
        let replica = Replica::new(
            Membership::ONLY,
            Dialer::new(vec![address]),
            monitor,
            UpstreamSettings {
                protocol: Protocol::Auto,
                header_case: HeaderCase::Title,
                connect_timeout: Duration::from_secs(60),
                budget: Budget::new(1 << 20),
            },
        );
        for _ in 0..2 {
            replica.monitor.report(Event::Spawned);
            assert_eq!(replica.dial().await.err(), Some(DialError::Closed(address.port())));
            let epoch = replica.monitor.health().epoch();
            replica.monitor.report(Event::ProbePassed(epoch));
            assert_eq!(replica.dial().await.err(), None);
        }
        // A sidecar forwards to an app that merely fails its probe.
        let epoch = replica.monitor.health().epoch();
        replica.monitor.report(Event::ProbeFailed(epoch, "status 500".into()));
        assert_eq!(replica.dial().await.err(), None);
    }
}
