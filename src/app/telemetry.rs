//! Starting the parts of Knative's telemetry that the operator has switched on.

use std::{net::IpAddr, time::Duration};

use tokio::time::timeout;
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tracing::warn;

use super::{listeners::bind, side_ports::side_server};
use crate::{
    admin::Admin,
    knative::{
        Identity, Variables,
        metrics::{RequestMetrics, RevisionMetrics},
        observability::{Metrics, Observability, PrometheusPort},
        request_log::RequestLog,
        traces::Tracer,
    },
    net::tls,
    proxy::{Handler, document, one_route},
    server::Server,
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
    /// Ports that traffic needs, and that may not be open yet.
    pub taken: &'a [u16],
    pub limits: Limits,
    pub admin: &'static Admin,
}

/// The stages, server and exporters of whatever is switched on.
#[derive(Default)]
pub struct Telemetry {
    pub log_with_probes: Option<&'static RequestLog>,
    pub log: Option<&'static RequestLog>,
    pub metrics: Option<&'static RequestMetrics>,
    pub revision_metrics: Option<&'static RevisionMetrics>,
    pub tracer: Option<&'static Tracer>,
    pub servers: Vec<&'static Server>,
    exporters: TaskTracker,
    stop: CancellationToken,
}

impl Telemetry {
    /// A part that cannot start gives a warning, and the rest go on without it.
    pub fn start(settings: Observability, context: &Context<'_>) -> Self {
        let mut telemetry = Self::default();
        let admin = context.admin;
        let concurrency = context.limits.concurrency;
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
        let record = || RequestMetrics::new(settings.resource, context.app_port, admin.router, concurrency);
        let port = match settings.metrics {
            None => None,
            Some(Metrics::OpenCensus(port)) => {
                telemetry.revision_metrics = Some(RevisionMetrics::new(context.identity, admin.router, concurrency));
                Some(port)
            }
            Some(Metrics::Prometheus(port)) => {
                telemetry.metrics = Some(record());
                Some(port)
            }
            Some(Metrics::Push { collector, interval }) => {
                let recorded = *telemetry.metrics.insert(record());
                telemetry.exporters.spawn(recorded.push(
                    collector,
                    interval,
                    || admin.gather(),
                    telemetry.stop.clone(),
                ));
                None
            }
        };
        let current = telemetry.metrics;
        let older = telemetry.revision_metrics;
        let text = move || {
            let knatives = current.map(RequestMetrics::prometheus).or_else(|| older.map(RevisionMetrics::prometheus));
            metrics::encode(&[knatives.unwrap_or_default(), admin.gather()].concat())
        };
        if let Some(port) = port {
            let handler = one_route("/metrics", move || document(metrics::TEXT_CONTENT_TYPE, text()));
            telemetry.serve("request metrics", port, handler, context);
        }
        if let Some(merged) = settings.merged_metrics {
            let port = PrometheusPort { ip: None, port: merged.port, tls: None };
            telemetry.serve("KServe's merged metrics", port, merged.handler(context.identity, text), context);
        }
        telemetry
    }

    fn serve(
        &mut self,
        what: &str,
        PrometheusPort { ip, port, tls }: PrometheusPort,
        handler: Handler,
        context: &Context<'_>,
    ) {
        let start = || {
            anyhow::ensure!(!context.taken.contains(&port), "port {port} is needed for traffic");
            let secure = |(certificate, auth)| {
                tls::acceptor(certificate, tls_policy("METRICS_PROMETHEUS_TLS", context.variables)?, &auth)
            };
            let tls = tls.map(secure).transpose()?;
            Ok(side_server(handler, bind(what, ip.or(context.ip), port)?, tls))
        };
        match start() {
            Ok(server) => self.servers.push(server),
            Err(error) => warn!("{what} are not served: {error:#}"),
        }
    }

    pub async fn flush(&self) {
        self.stop.cancel();
        self.exporters.close();
        if timeout(FLUSH_TIMEOUT, self.exporters.wait()).await.is_err() {
            warn!("the last telemetry could not be exported in time");
        }
    }
}
