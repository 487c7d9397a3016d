//! `anteroom sidecar`.

use std::{process::ExitCode, sync::Arc, time::Duration};

use futures_util::future::join_all;
use tokio::time::timeout;
use tower::ServiceBuilder;
use tracing::{debug, info, warn};

use super::{
    external::watch_external,
    listeners::bind,
    runtime::block_on,
    side_ports::side_server,
    signals::StopSignals,
    telemetry::{Context, Telemetry, tls_policy},
};
use crate::{
    admin::{Admin, Entrance},
    config::Sidecar,
    forever,
    health::AppOwner,
    knative::{self, Headers, ProbeAnswers, Readiness, Unready, kserve::AgentErrors, stats::Stats},
    net::{Dialer, loopbacks, tls},
    pod,
    probe::{Handler, ServingPort},
    proxy::{self, Proxy, StageLayer, drain::Drain},
    revision::StatusStore,
    server::Server,
    telemetry::logs,
    upstream::Router,
};

const LAST_ANSWERS: Duration = Duration::from_secs(1);

pub fn sidecar(settings: Sidecar) -> anyhow::Result<ExitCode> {
    block_on(settings.threads, serve(settings))
}

async fn serve(settings: Sidecar) -> anyhow::Result<ExitCode> {
    let Sidecar { identity, ip, traffic, app_port, mut probing, variables, .. } = settings;
    logs::start(settings.logs);
    for warning in &settings.warnings {
        warn!("{warning}");
    }
    let mut signals = StopSignals::listen()?;
    let listener = bind("QUEUE_SERVING_PORT", ip, settings.serving_port)?;
    let listen = listener.local_addr()?;

    let router = Router::start(traffic.limits);
    let store = StatusStore::new(identity.revision.clone());
    let drain = Drain::new(traffic.drain_quiet_period, traffic.drain_timeout, router);
    let stats = Stats::start();
    // Even without a probe of the operator's, held requests need to know when the port is open.
    let has_probe = !probing.probes.is_empty();
    probing.probes.extend((!has_probe).then(|| Handler::Tcp.into()));
    let (prober, monitor) = watch_external(
        Dialer::new(loopbacks(app_port)),
        AppOwner::Sidecar,
        traffic.upstream,
        &probing,
        (router, store),
    );
    let readiness =
        if has_probe { Readiness::Probed(Arc::clone(&prober), Arc::clone(&monitor)) } else { Readiness::Always };
    let unready = forever(Unready { prober: Arc::clone(&prober), monitor: Arc::clone(&monitor) });
    tokio::spawn(unready.explain(|| drain.is_signalled()));
    let admin = forever(Admin {
        store,
        router,
        budget: traffic.server.budget,
        buffers: traffic.buffers,
        control: None,
        pages: None,
        instance: None,
    });

    let mut side_servers = vec![
        side_server(knative::hook(drain, unready), bind("the drain hook", ip, knative::HOOK_PORT)?, None),
        side_server(stats.handler(identity.pod.clone()), bind("autoscaler stats", ip, knative::STATS_PORT)?, None),
    ];
    let taken = &[app_port, settings.tls_port];
    let context =
        Context { identity: &identity, variables: &variables, ip, app_port, taken, limits: traffic.limits, admin };
    let telemetry = Telemetry::start(settings.observability, &context);
    side_servers.extend(&telemetry.servers);
    let agent_errors = (probing.serving_port == ServingPort::Relay).then(|| forever(AgentErrors(Arc::clone(&prober))));

    // The request's stages, outermost first. Whatever stands after the probe answers never sees a probe.
    let stages = ServiceBuilder::new()
        .layer(StageLayer::new(telemetry.log_with_probes))
        .layer(StageLayer::new(forever(ProbeAnswers { readiness, drain })))
        .layer(StageLayer::new(telemetry.log))
        .layer(StageLayer::new(telemetry.metrics))
        .layer(StageLayer::new(telemetry.revision_metrics))
        // After the log, which shows the trace id that the client sent.
        .layer(StageLayer::new(telemetry.tracer))
        .layer(StageLayer::new(drain))
        .layer(StageLayer::new(stats))
        .layer(StageLayer::new(agent_errors))
        // Last, since telemetry has the host as it came.
        .layer(StageLayer::new(&Headers::Sidecar));
    let proxy = Proxy::new(
        router,
        proxy::ProxySettings {
            on_disconnect: traffic.server.on_disconnect,
            buffers: traffic.buffers,
            pages: None,
            bypass: traffic.bypass,
            sticky: None,
            trusted_proxies: None,
        },
    );
    let server = Server::new(proxy::handler(stages.service(proxy)), traffic.server);
    if let Some(certificate) = settings.tls {
        let acceptor = tls::acceptor(certificate, tls_policy("QUEUE_PROXY_TLS", &variables)?, &tls::ClientAuth::None)?;
        server.serve(bind("QUEUE_SERVING_TLS_PORT", ip, settings.tls_port)?, Some(acceptor));
    }
    server.serve(listener, None);
    // Knative does not reserve this port, so it may be the app's, and the app comes first.
    match bind("--admin", Some(settings.admin.ip()), settings.admin.port()) {
        _ if settings.admin.port() == app_port => warn!("there is no admin port, because port {app_port} is the app's"),
        Ok(listener) => side_servers.push(side_server(admin.handler(Entrance::Port), listener, None)),
        Err(error) => warn!("there is no admin port: {error}"),
    }
    tokio::spawn(pod::watch(settings.pod, monitor, prober, || drain.is_signalled()));
    info!(%listen, "Starting queue-proxy: anteroom {}", env!("CARGO_PKG_VERSION"));
    drop(variables);

    signals.next().await;
    info!("Draining: stopping once no request has come for {:?}", traffic.drain_quiet_period);
    drain.signal();
    server.begin_draining();
    store.begin_draining();
    let shutdown = async {
        drain.serve_until_quiet(|| server.discourage_reuse()).await;
        server.close();
        if timeout(traffic.drain_timeout, server.closed()).await.is_err() {
            warn!("cutting the requests that have not finished within {:?} (--drain-timeout)", traffic.drain_timeout);
            server.abort_requests();
            timeout(LAST_ANSWERS, server.closed()).await.unwrap_or_else(|_| debug!("some responses are still unread"));
        }
        telemetry.flush().await;
        // These may still owe the preStop hook its answer.
        for server in &side_servers {
            server.close();
        }
        let _ = timeout(LAST_ANSWERS, join_all(side_servers.iter().map(|server| server.closed()))).await;
        info!("Shutdown complete");
    };
    tokio::select! {
        () = shutdown => Ok(ExitCode::SUCCESS),
        _ = signals.next() => Ok(ExitCode::FAILURE),
    }
}
