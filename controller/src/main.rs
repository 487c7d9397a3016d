//! Watches the pods of Knative Revisions, and puts the reason of each failure where the Revision's owner looks.
//!
//! `replicas` decides what the pods say, and `condition` what follows for a Revision. `reconcile` and `events` write it.
//! `inquiry` asks the sidecars of pods that do not get ready.

mod clean_up;
mod condition;
mod container;
mod election;
mod events;
mod failure;
mod fingerprint;
mod inquiry;
mod kubelet_events;
mod metrics;
mod pacing;
mod reconcile;
mod replicas;
mod resources;
mod settings;
mod unready;
mod watch;

use std::time::Duration;

use anyhow::Context;
use clap::Parser;
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
    time::timeout,
};
use tracing::{info, level_filters::LevelFilter, warn};
use tracing_subscriber::{filter::Targets, prelude::*};

use crate::{
    election::Election,
    metrics::METRICS,
    settings::{ControllerSettings, DEFAULT_LISTEN, NAME},
};

/// Longer than the Lease of a controller that was killed lasts.
const LEASE_WAIT: Duration = Duration::from_secs(45);

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let mut settings = ControllerSettings::parse();
    settings.namespace.take_if(|namespace| namespace.is_empty());
    // kube's own errors come back to us as values, and are logged with what we were doing.
    let targets = Targets::new().with_target("anteroom_controller", settings.log_level).with_default(LevelFilter::OFF);
    let log = tracing_subscriber::fmt::layer().with_target(false).with_writer(std::io::stderr);
    tracing_subscriber::registry().with(log).with(targets).init();

    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let client = kube::Client::try_default().await.context("cannot find a cluster; outside one, set KUBECONFIG")?;
    match settings.listen {
        Some(address) => {
            metrics::serve(TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address}"))?);
        }
        None => match TcpListener::bind(DEFAULT_LISTEN).await {
            Ok(listener) => metrics::serve(listener),
            Err(error) => warn!("serving no metrics, since {DEFAULT_LISTEN} is not available ({error}); set --listen"),
        },
    }

    let lease = settings.namespace.as_ref().map_or_else(|| NAME.to_owned(), |namespace| format!("{NAME}.{namespace}"));
    let mut election = Election::new(client.clone(), &settings.lease_namespace, lease);
    if settings.clean_up {
        // A controller that still acts would put the conditions back.
        let stopped = timeout(LEASE_WAIT, election.win()).await;
        stopped.ok().context("the Lease is not to be had; stop the controller first, and check the rights")?;
        let cleaned = tokio::select! {
            cleaned = clean_up::run(&client, &settings) => cleaned,
            () = election.hold() => Err(anyhow::anyhow!("the Lease was lost before all was cleared")),
        };
        election.resign().await;
        return cleaned;
    }
    let taking_turns = async {
        loop {
            election.win().await;
            info!("this replica acts now");
            METRICS.leader.set(1);
            tokio::select! {
                () = watch::run(client.clone(), &settings) => warn!("the watches have ended"),
                () = election.hold() => warn!("this replica has lost its Lease, and stands by"),
            }
            METRICS.leader.set(0);
        }
    };
    tokio::select! {
        () = taking_turns => {}
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    election.resign().await;
    Ok(())
}
