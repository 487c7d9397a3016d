//! The settings of `anteroom sidecar`.

use std::{
    net::{IpAddr, SocketAddr},
    num::NonZeroUsize,
    time::Duration,
};

use super::{DRAIN_TIMEOUT, Defaults, Traffic, flags::SidecarFlags};
use crate::{
    knative::{self, Environment, Identity, Variables, kserve, observability::Observability},
    message::HeaderCase,
    net::tls,
    pod, probe,
    proxy::BufferMode,
    telemetry::logs,
    upstream::HoldClock,
};

/// 8022 is the drain hook's.
const ADMIN_PORT: u16 = 8023;

pub struct Sidecar {
    pub identity: Identity,
    /// `None` is every interface.
    pub ip: Option<IpAddr>,
    pub serving_port: u16,
    pub tls_port: u16,
    /// Set when both files are mounted.
    pub tls: Option<tls::Identity>,
    pub admin: SocketAddr,
    pub app_port: u16,
    pub traffic: Traffic,
    /// With no probes, health checks always pass.
    pub probing: probe::ProbeSettings,
    pub pod: pod::PodWatchSettings,
    pub observability: Observability,
    /// For the TLS settings, which are read only where TLS is on.
    pub variables: Variables,
    pub logs: logs::LogSettings,
    /// To log once the log runs.
    pub warnings: Vec<String>,
    pub threads: NonZeroUsize,
}

impl Sidecar {
    pub fn new(flags: SidecarFlags, variables: Variables, mut warnings: Vec<String>) -> anyhow::Result<Self> {
        let Environment {
            identity,
            serving_port,
            tls_port,
            user_port,
            concurrency,
            timeouts,
            revision_timeout,
            is_full_duplex,
            probes,
        } = Environment::read(&variables)?;
        let tuning = &flags.tuning.shared;
        let traffic = tuning.traffic(&Defaults {
            concurrency,
            // Long enough for kubelet's first back-off.
            hold_timeout: Duration::from_secs(15),
            hold_clock: HoldClock::PerOutage,
            hold_limit: |concurrency, queue_depth| {
                if concurrency == 0 { 1000 } else { concurrency.saturating_add(queue_depth) }
            },
            timeouts,
            buffer: if is_full_duplex { BufferMode::Off } else { BufferMode::Small },
            drain_quiet_period: Duration::from_secs(30),
            drain_timeout: revision_timeout.unwrap_or(DRAIN_TIMEOUT),
            header_case: HeaderCase::Title,
        });
        let listen = flags.listen.unwrap_or_default();
        let app_port = flags.port.map_or(user_port, u16::from);
        let given = flags.probing.probes()?;
        anyhow::ensure!(
            given.liveness.is_none() && given.startup.is_none(),
            "--probe-file: in a pod, kubelet runs livenessProbe and startupProbe; put them on the container"
        );
        let mut probes = given.readiness.map_or(probes, |probe| vec![probe]);
        flags.probing.set_headers(probes.iter_mut().map(|probe| &mut probe.handler))?;
        for probe in &mut probes {
            probe.port = probe.port.filter(|&port| port != user_port);
        }
        let (logs, warning) = knative::log_settings(&variables, &identity);
        warnings.extend(warning);
        let tls = tls::Identity { certificate: flags.tls_dir.join("tls.crt"), key: flags.tls_dir.join("tls.key") };
        let api_port = variables.get("KUBERNETES_SERVICE_PORT").unwrap_or("443");
        let api =
            |host: &str| if host.contains(':') { format!("[{host}]:{api_port}") } else { format!("{host}:{api_port}") };
        Ok(Self {
            ip: listen.ip,
            serving_port: listen.port.unwrap_or(serving_port),
            tls_port,
            tls: (tls.certificate.exists() && tls.key.exists()).then_some(tls),
            admin: flags.admin.unwrap_or_default().or_loopback(ADMIN_PORT),
            app_port,
            probing: probe::ProbeSettings {
                probes,
                settle: tuning.settle.unwrap_or_default(),
                serving_port: kserve::serving_port(user_port),
            },
            pod: pod::PodWatchSettings {
                mode: flags.tuning.pod_watch.unwrap_or_default(),
                server: variables.get("KUBERNETES_SERVICE_HOST").map(api),
                account: flags.service_account_dir,
                namespace: identity.namespace.clone(),
                pod: identity.pod.clone(),
                app_port,
                hold_timeout: traffic.limits.hold_timeout,
            },
            traffic,
            observability: Observability::read(&variables, &identity, &mut warnings),
            identity,
            variables,
            logs: tuning.logs(logs),
            warnings,
            threads: tuning.threads(),
        })
    }
}
