//! A proxy whose clients are in-memory streams, and whose app is on a loopback socket.

mod app;
mod client;
mod clock;

use std::{
    net::{Ipv4Addr, SocketAddr},
    num::NonZeroUsize,
    sync::Arc,
    time::Duration,
};

use http::Version;
use parking_lot::Mutex;
use tokio::{
    io::{DuplexStream, duplex},
    net::TcpStream,
    task::JoinHandle,
};
use tokio_util::task::TaskTracker;
use tower::ServiceBuilder;

pub use self::{
    app::{App, RawApp},
    client::{Client, Raw, channel, get, said},
    clock::{eventually, instantly, seconds},
};
use crate::{
    budget::Budget,
    forever,
    health::{AppOwner, Event},
    knative::{ProbeAnswers, Readiness},
    message::HeaderCase,
    monitor::HealthMonitor,
    net::{Dialer, Peer},
    proxy::{
        self, BufferMode, BufferSettings, Buffers, Observer, OnDisconnect, Proxy, ProxyRequest, ProxySettings, Record,
        Stage, StageLayer, Step, Timeouts, drain::Drain,
    },
    server::{Server, ServerSettings},
    spool::Disk,
    telemetry::metrics::Outcome,
    upstream::{Class, HoldClock, Limits, Membership, Protocol, Replica, Route, Router, Target, UpstreamSettings},
};

pub const VERSIONS: [Version; 2] = [Version::HTTP_11, Version::HTTP_2];
pub const QUIET_PERIOD: Duration = seconds(3);
pub const DRAIN_TIMEOUT: Duration = seconds(300);

#[derive(Clone, Copy, Debug)]
pub struct Setup {
    pub timeouts: Timeouts,
    pub on_disconnect: OnDisconnect,
    pub buffer: BufferMode,
    pub concurrency: Option<NonZeroUsize>,
}

impl Default for Setup {
    fn default() -> Self {
        Self {
            timeouts: Timeouts::default(),
            on_disconnect: OnDisconnect::Cancel,
            buffer: BufferMode::All,
            concurrency: None,
        }
    }
}

impl Setup {
    pub fn start(self, app: SocketAddr) -> Anteroom {
        let budget = Budget::new(64 << 20);
        let router = self.route_to(app, budget);
        let drain = Drain::new(QUIET_PERIOD, DRAIN_TIMEOUT, router);
        let outcomes = forever(Outcomes::default());
        let disk = (self.buffer == BufferMode::All).then(|| Disk::new(std::env::temp_dir(), 1 << 30, budget));
        let buffers =
            Buffers::new(BufferSettings { mode: self.buffer, streamed: Vec::new(), max_body: None, budget, disk });
        let Self { timeouts, on_disconnect, .. } = self;
        let settings = ProxySettings {
            on_disconnect,
            buffers,
            pages: None,
            bypass: Vec::new(),
            sticky: None,
            trusted_proxies: None,
        };
        let stages = ServiceBuilder::new()
            .layer(StageLayer::new(forever(ProbeAnswers { readiness: Readiness::Always, drain })))
            .layer(StageLayer::new(outcomes))
            .layer(StageLayer::new(drain));
        let handler = proxy::handler(stages.service(Proxy::new(router, settings)));
        let server = Server::new(handler, ServerSettings { timeouts, on_disconnect, ..ServerSettings::plain(budget) });
        Anteroom { server, drain, router, outcomes, connections: TaskTracker::new() }
    }

    /// To one replica, which is ready.
    fn route_to(self, app: SocketAddr, budget: &'static Budget) -> &'static Router {
        let monitor = HealthMonitor::new(AppOwner::Sidecar, String::new(), Arc::default());
        let epoch = monitor.health().epoch();
        monitor.report(Event::ProbePassed(epoch));
        let settings = UpstreamSettings {
            protocol: Protocol::Auto,
            header_case: HeaderCase::Title,
            connect_timeout: seconds(30),
            budget,
        };
        let replica = Replica::new(Membership::ONLY, Dialer::new(vec![app]), monitor, settings);
        let router = Router::start(Limits {
            concurrency: self.concurrency,
            queue_depth: 10,
            hold_limit: 10,
            hold_timeout: seconds(15),
            hold_clock: HoldClock::PerOutage,
        });
        router.publish(vec![Target {
            revision: replica.revision,
            percent: 100,
            private_port: None,
            route: Route::Serve(vec![replica]),
        }]);
        router
    }
}

pub struct Anteroom {
    pub server: &'static Server,
    pub drain: &'static Drain,
    router: &'static Router,
    outcomes: &'static Outcomes,
    connections: TaskTracker,
}

impl Anteroom {
    fn connect(&self) -> DuplexStream {
        let (ours, theirs) = duplex(1 << 20);
        let address = SocketAddr::from((Ipv4Addr::LOCALHOST, 1));
        self.connections.spawn(self.server.serve_stream(Box::new(theirs), Peer::new(address, address, None)));
        ours
    }

    pub async fn client(&self, version: Version) -> Client {
        Client::handshake(self.connect(), version).await
    }

    /// Sends on a connection of its own, without waiting for the response.
    pub async fn begin(&self, version: Version, request: client::Request) -> JoinHandle<client::Response> {
        let mut client = self.client(version).await;
        tokio::spawn(async move { client.send(request).await })
    }

    pub async fn raw(&self, text: &str) -> Raw<DuplexStream> {
        let mut client = Raw(self.connect());
        client.write(text).await;
        client
    }

    /// The client's end and the app's, after the 101.
    pub async fn tunnel(&self, app: &RawApp) -> (Raw<DuplexStream>, Raw<TcpStream>) {
        const UPGRADE: &str = "Connection: Upgrade\r\nUpgrade: echo\r\n\r\n";
        let mut client = self.raw(&format!("GET / HTTP/1.1\r\nHost: h\r\n{UPGRADE}")).await;
        let mut server = app.next().await;
        server.write(&format!("HTTP/1.1 101 Switching Protocols\r\n{UPGRADE}")).await;
        assert!(client.head().await.starts_with("HTTP/1.1 101"));
        (client, server)
    }

    /// How the requests have ended so far, in that order.
    pub fn outcomes(&self) -> Vec<Outcome> {
        self.outcomes.0.lock().clone()
    }

    /// Resolves when no request waits or holds a slot.
    pub async fn idle(&self) {
        self.router.drained(Class::Endless).await;
    }

    /// Resolves when the server has let go of every connection.
    pub async fn disconnected(&self) {
        self.connections.close();
        self.connections.wait().await;
    }
}

/// Stands in for the metrics, which all tests of the process share.
#[derive(Default)]
struct Outcomes(Mutex<Vec<Outcome>>);

impl Stage for Outcomes {
    fn enter(&'static self, mut call: ProxyRequest) -> Step {
        call.exchange.observe(self);
        Step::Next(call)
    }
}

impl Observer for &'static Outcomes {
    fn finished(self: Box<Self>, record: &Record) {
        self.0.lock().push(record.outcome);
    }
}
