//! The controller's flags.

use std::{
    net::{IpAddr, Ipv4Addr, SocketAddr},
    num::NonZeroU16,
    time::Duration,
};

use anyhow::Context;
use clap::Parser;
use tracing::Level;

/// The name under which the controller holds its Lease, patches objects and publishes Events.
pub const NAME: &str = "anteroom-controller";
pub const DEFAULT_LISTEN: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 8025);

/// Puts the reason of each container's exit on its Knative Revision.
///
/// In a pod it uses its service account. Elsewhere it follows KUBECONFIG.
#[derive(Clone, Parser)]
#[command(version = concat!(env!("CARGO_PKG_VERSION"), " (", env!("BUILD_COMMIT"), ")"))]
#[command(after_help = "Example:\n  anteroom-controller --namespace shop --recovery-period 5m")]
pub struct ControllerSettings {
    /// Watch only this namespace [default: all]
    #[arg(long, short, env = "ANTEROOM_NAMESPACE")]
    pub namespace: Option<String>,
    /// How long all replicas must be sound before ReplicasHealthy is True again
    #[arg(long, env = "ANTEROOM_RECOVERY_PERIOD", value_name = "TIME", default_value = "60s")]
    #[arg(value_parser = recovery_period)]
    pub recovery_period: Duration,
    /// For a Revision that has never been ready, wake Knative after this many failed starts of a container; 0 is off
    #[arg(long, env = "ANTEROOM_FAIL_AFTER", value_name = "STARTS", default_value = "2")]
    pub fail_after: u32,
    /// The most writes a second to Revisions and Deployments, and as many again for Events
    #[arg(long, env = "ANTEROOM_WRITE_RATE", value_name = "NUMBER", default_value = "100")]
    pub write_rate: NonZeroU16,
    /// Where the Lease is kept that decides which replica acts
    #[arg(long, env = "ANTEROOM_LEASE_NAMESPACE", value_name = "NAMESPACE", default_value = "anteroom-system")]
    pub lease_namespace: String,
    /// Where /metrics and /healthz are served [default: 127.0.0.1:8025, if it is free]
    #[arg(long, env = "ANTEROOM_LISTEN", value_name = "IP[:PORT]", value_parser = address)]
    pub listen: Option<SocketAddr>,
    /// debug, info, warn or error
    #[arg(long, env = "ANTEROOM_LOG_LEVEL", value_name = "LEVEL", default_value = "info")]
    pub log_level: Level,
    /// Remove the condition and the label from wherever they were written, and exit. Stop the controller first
    #[arg(long)]
    pub clean_up: bool,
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
