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
mod inquiry;
mod metrics;
mod pacing;
mod reconcile;
mod remarks;
mod replicas;
mod resources;
mod unready;
mod watch;

use std::{
    net::{IpAddr, Ipv4Addr, SocketAddr},
    num::NonZeroU16,
    time::Duration,
};

use anyhow::Context;
use clap::Parser;
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
    time::timeout,
};
use tracing::{Level, info, level_filters::LevelFilter, warn};
use tracing_subscriber::{filter::Targets, prelude::*};

use crate::{election::Election, metrics::METRICS};

const NAME: &str = "anteroom-controller";
/// Longer than the Lease of a controller that was killed lasts.
const LEASE_WAIT: Duration = Duration::from_secs(45);
const DEFAULT_LISTEN: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 8025);

/// Puts the reason of each container's exit on its Knative Revision.
///
/// In a pod it uses its service account. Elsewhere it follows KUBECONFIG.
#[derive(Clone, Parser)]
#[command(version = concat!(env!("CARGO_PKG_VERSION"), " (", env!("BUILD_COMMIT"), ")"))]
#[command(after_help = "Example:\n  anteroom-controller --namespace shop --recovery-period 5m")]
struct Settings {
    /// Watch only this namespace [default: all]
    #[arg(long, short, env = "ANTEROOM_NAMESPACE")]
    namespace: Option<String>,
    /// How long all replicas must be sound before ReplicasHealthy is True again
    #[arg(long, env = "ANTEROOM_RECOVERY_PERIOD", value_name = "TIME", default_value = "60s")]
    #[arg(value_parser = recovery_period)]
    recovery_period: Duration,
    /// For a Revision that has never been ready, wake Knative after this many failed starts of a container; 0 is off
    #[arg(long, env = "ANTEROOM_FAIL_AFTER", value_name = "STARTS", default_value = "2")]
    fail_after: u32,
    /// The most writes a second to Revisions and Deployments, and as many again for Events
    #[arg(long, env = "ANTEROOM_WRITE_RATE", value_name = "NUMBER", default_value = "100")]
    write_rate: NonZeroU16,
    /// Where the Lease is kept that decides which replica acts
    #[arg(long, env = "ANTEROOM_LEASE_NAMESPACE", value_name = "NAMESPACE", default_value = "anteroom-system")]
    lease_namespace: String,
    /// Where /metrics and /healthz are served [default: 127.0.0.1:8025, if it is free]
    #[arg(long, env = "ANTEROOM_LISTEN", value_name = "IP[:PORT]", value_parser = address)]
    listen: Option<SocketAddr>,
    /// debug, info, warn or error
    #[arg(long, env = "ANTEROOM_LOG_LEVEL", value_name = "LEVEL", default_value = "info")]
    log_level: Level,
    /// Remove the condition and the label from wherever they were written, and exit. Stop the controller first
    #[arg(long)]
    clean_up: bool,
}

fn address(text: &str) -> anyhow::Result<SocketAddr> {
    let with_default_port = |_| text.trim().parse().map(|ip| SocketAddr::new(ip, DEFAULT_LISTEN.port()));
    text.trim().parse().or_else(with_default_port).context("expected an address such as 0.0.0.0:8025")
}

fn recovery_period(text: &str) -> anyhow::Result<Duration> {
    let period = humantime::parse_duration(text.trim())?;
    anyhow::ensure!(period <= Duration::from_secs(30 * 24 * 3600), "it can be at most 30 days");
    Ok(period)
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let mut settings = Settings::parse();
    settings.namespace.take_if(|namespace| namespace.is_empty());
    // kube's own errors come back to us as values, and are logged with what we were doing.
    let targets = Targets::new().with_target("anteroom_controller", settings.log_level).with_default(LevelFilter::OFF);
    let log = tracing_subscriber::fmt::layer().with_target(false).with_writer(std::io::stderr);
    tracing_subscriber::registry().with(log).with(targets).init();

    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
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
