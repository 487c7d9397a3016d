//! Starting the parts of Knative's telemetry that the operator has switched on.

use std::{net::IpAddr, time::Duration};

use tokio::time::timeout;
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tracing::warn;

use super::{bind, side_server};
use crate::{
    admin::Admin,
    knative::{
        Identity, Variables,
        metrics::RequestMetrics,
        observability::{MetricsExport, Observability},
        request_log::RequestLog,
        traces::Tracer,
    },
    net::tls,
    proxy::{document, one_route, server::Server},
    telemetry::metrics,
    upstream::Limits,
};

const FLUSH_TIMEOUT: Duration = Duration::from_secs(5);

pub fn tls_policy(prefix: &str, variables: &Variables) -> anyhow::Result<tls::Policy> {
    tls::Policy::read(prefix, |name| variables.get(name).map(str::to_owned))
}

pub struct Context<'a> {
    pub identity: &'a Identity,
    pub variables: &'a Variables,
    pub ip: Option<IpAddr>,
    pub app_port: u16,
    pub limits: Limits,
    pub admin: &'static Admin,
}

/// The stages, server and exporters of whatever is switched on.
#[derive(Default)]
pub struct Telemetry {
    pub log_with_probes: Option<&'static RequestLog>,
    pub log: Option<&'static RequestLog>,
    pub metrics: Option<&'static RequestMetrics>,
    pub tracer: Option<&'static Tracer>,
    pub server: Option<&'static Server>,
    exporters: TaskTracker,
    stop: CancellationToken,
}

impl Telemetry {
    pub fn start(settings: Observability, context: &Context<'_>) -> anyhow::Result<Self> {
        let (mut telemetry, admin, concurrency) = (Self::default(), context.admin, context.limits.concurrency);
        if settings.wants_profiling {
            warn!("runtime.profiling is enabled, but anteroom has no pprof port");
        }
        if let Some(logging) = settings.request_log {
            let place = if logging.includes_probes { &mut telemetry.log_with_probes } else { &mut telemetry.log };
            *place = RequestLog::new(&logging.template, context.identity);
        }
        if let Some(tracing) = settings.tracing {
            let (tracer, exporter) =
                Tracer::start(tracing, settings.resource.clone(), concurrency.is_some(), telemetry.stop.clone());
            telemetry.tracer = Some(tracer);
            telemetry.exporters.spawn(exporter);
        }
        let Some(export) = settings.metrics else { return Ok(telemetry) };
        let recorded = RequestMetrics::new(settings.resource, context.app_port, admin.router, concurrency);
        telemetry.metrics = Some(recorded);
        match export {
            MetricsExport::Push { collector, interval } => {
                telemetry.exporters.spawn(recorded.push(
                    collector,
                    interval,
                    || admin.gather(),
                    telemetry.stop.clone(),
                ));
            }
            MetricsExport::Prometheus { ip, port, tls } => {
                let secure = |(certificate, auth)| {
                    tls::acceptor(certificate, tls_policy("METRICS_PROMETHEUS_TLS", context.variables)?, &auth)
                };
                let scrape = move || {
                    document(
                        metrics::TEXT_CONTENT_TYPE,
                        metrics::encode(&[recorded.prometheus(), admin.gather()].concat()),
                    )
                };
                let listener = bind("requestMetrics.endpoint", ip.or(context.ip), port)?;
                telemetry.server =
                    Some(side_server(one_route("/metrics", scrape), listener, tls.map(secure).transpose()?));
            }
        }
        Ok(telemetry)
    }

    pub async fn flush(&self) {
        self.stop.cancel();
        self.exporters.close();
        let _ = timeout(FLUSH_TIMEOUT, self.exporters.wait()).await;
    }
}
