//! What both modes set up around an app that something else runs.

use std::sync::Arc;

use tokio::sync::Notify;

use crate::{
    health::AppOwner,
    monitor::HealthMonitor,
    net,
    probe::{self, NamedPorts, Prober},
    revision::{StatusStore, follow_external},
    upstream::{self, Membership, Replica, Router},
};

/// Starts probing an app that something else runs, and routing to it.
pub fn watch_external(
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
