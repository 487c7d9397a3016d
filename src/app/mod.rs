//! Wiring: each mode turns its settings into a running proxy, and takes it down again.

mod last_ports;
mod listeners;
mod run;
mod service;
mod shutdown;
mod sidecar;
mod signals;
mod supervised;
mod systemd;
mod telemetry;
mod then;

use std::{
    io,
    net::{IpAddr, SocketAddr},
    num::NonZeroUsize,
    process::ExitCode,
    sync::{Arc, LazyLock},
    time::Duration,
};

use anyhow::{Context, anyhow};
pub use run::run;
pub use sidecar::sidecar;
use tokio::{net::TcpListener, runtime::Builder, sync::Notify};

use crate::{
    budget::Budget,
    health::AppOwner,
    monitor::HealthMonitor,
    net, platform,
    probe::{self, NamedPorts, Prober},
    proxy::Handler,
    revision::{StatusStore, follow_external},
    server::{self, Server},
    telemetry::overload,
    upstream::{self, Membership, Replica, Router},
};

/// A thread for blocking work holds a heap of its own for as long as it lives.
const SPARE_THREAD_LIFE: Duration = Duration::from_secs(1);
/// The other ports share a memory budget of their own, so that no traffic can stop a scrape or a command.
const SIDE_BUDGET: usize = 8 * 1024 * 1024;

fn block_on(threads: NonZeroUsize, main: impl Future<Output = anyhow::Result<ExitCode>>) -> anyhow::Result<ExitCode> {
    let mut builder =
        if threads == NonZeroUsize::MIN { Builder::new_current_thread() } else { Builder::new_multi_thread() };
    builder.worker_threads(threads.get()).max_blocking_threads(8).thread_keep_alive(SPARE_THREAD_LIFE);
    builder.on_thread_park(platform::memory::release_if_asked).on_thread_stop(platform::memory::note_activity);
    let runtime = builder.enable_all().build().context("cannot start")?;
    runtime.spawn(platform::memory::release_after_activity());
    runtime.spawn(overload::summarise_refusals());
    let result = runtime.block_on(main);
    // Dropping it would drop every task, and some of them start others as they go.
    std::mem::forget(runtime);
    result
}

/// `setting` is what the user would change. Without an address it listens on every interface.
fn bind(setting: &str, ip: Option<IpAddr>, port: u16) -> anyhow::Result<TcpListener> {
    ip.map_or_else(|| net::listen_everywhere(port), |ip| net::listen((ip, port).into()))
        .map_err(|error| cannot_listen(setting, ip, port, &error))
}

fn cannot_listen(setting: &str, ip: Option<IpAddr>, port: u16, error: &io::Error) -> anyhow::Error {
    let place = ip.map_or_else(|| format!("port {port}"), |ip| SocketAddr::new(ip, port).to_string());
    match error.kind() {
        io::ErrorKind::AddrInUse => anyhow!("cannot listen on {place} ({setting}): the address is already in use"),
        _ => anyhow!("cannot listen on {place} ({setting}): {error}"),
    }
}

/// For a port other than the serving one.
fn side_server(handler: Handler, listener: TcpListener, tls: Option<tokio_rustls::TlsAcceptor>) -> &'static Server {
    let server = side_server_for(handler);
    server.serve(listener, tls);
    server
}

fn side_server_for(handler: Handler) -> &'static Server {
    static BUDGET: LazyLock<&Budget> = LazyLock::new(|| Budget::new(SIDE_BUDGET));
    Server::new(handler, server::ServerSettings::plain(&BUDGET))
}

/// Starts probing an app that something else runs, and routing to it.
fn watch_external(
    dialer: net::Dialer,
    owner: AppOwner,
    upstream: upstream::UpstreamSettings,
    probing: &probe::ProbeSettings,
    (router, store): (&'static Router, &'static StatusStore),
) -> (Arc<Prober>, Arc<HealthMonitor>) {
    let changed = Arc::new(Notify::new());
    let replica = Replica::new(
        Membership::ONLY,
        dialer,
        HealthMonitor::new(owner, String::new(), Arc::clone(&changed)),
        upstream,
    );
    let monitor = Arc::clone(&replica.monitor);
    let prober = Arc::new(Prober::new(
        probing,
        Arc::clone(&replica.dialer),
        &NamedPorts::AsGiven,
        Arc::clone(&monitor),
        router.holding(),
    ));
    let probing = Arc::clone(&prober);
    tokio::spawn(async move { probing.run().await });
    tokio::spawn(follow_external(replica, changed, router, store));
    (prober, monitor)
}
