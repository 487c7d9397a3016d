//! `anteroom run`.

use std::{
    net::{Ipv4Addr, SocketAddr},
    pin::pin,
    process::ExitCode,
};

use anyhow::{Context, ensure};
use futures_util::{
    FutureExt,
    future::{FusedFuture, join},
};
use http::uri::Scheme;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;
use tower::ServiceBuilder;
use tracing::{info, warn};

use super::{
    external::watch_external,
    last_ports::Purpose,
    listeners::{self, PortFinder},
    runtime::block_on,
    service::is_service,
    shutdown::{Cause, Shutdown},
    side_ports::{side_server, side_server_for},
    signals::StopSignals,
    supervised::{Processes, Supervised, exit_code, supervise},
    systemd,
    then::{self, Then},
};
use crate::{
    admin::{Admin, ControlSocket, Entrance, PageAccess, documents::Instance},
    config::{App, Run, ShowOutput, Traffic},
    forever,
    health::{AppOwner, Exit},
    knative::{Headers, ProbeAnswers, Readiness},
    live_reload::LiveReload,
    net::{self, Dialer, tls},
    proxy::{self, OutputSource, Pages, Proxy, StageLayer, StickyCookie, access_log::AccessLog, drain::Drain},
    revision::{Percent, StatusStore},
    server::Server,
    supervisor::Ending,
    telemetry::logs,
    upstream::{RevisionId, Router},
};

pub fn run(settings: Run) -> anyhow::Result<ExitCode> {
    let inherited = listeners::inherited()?;
    block_on(settings.threads, serve(settings, inherited))
}

async fn serve(settings: Run, inherited: Vec<std::net::TcpListener>) -> anyhow::Result<ExitCode> {
    let Run { traffic, progress_deadline, .. } = settings;
    let Traffic { buffers, drain_timeout, stop_timeout, .. } = traffic;
    logs::start(settings.logs);
    for warning in &settings.warnings {
        warn!("{warning}");
    }
    let is_service = is_service();
    let mut signals = StopSignals::listen()?;
    let tls = settings.tls.map(|identity| tls::acceptor(identity, tls::Policy::default(), &tls::ClientAuth::None));
    let tls = tls.transpose().context("--tls-cert and --tls-key")?;
    let scheme = if tls.is_some() { Scheme::HTTPS } else { Scheme::HTTP };
    let is_activated = !inherited.is_empty();
    let mut serving = inherited.into_iter().map(net::adopt).collect::<Result<Vec<_>, _>>()?;
    // A service's ports are for others to rely on, so they must not depend on an earlier run.
    let mut ports = if is_service { PortFinder::default() } else { PortFinder::for_folder(settings.folder).await };
    if !is_activated {
        serving.push(ports.open(Purpose::Serving, settings.listen).await?);
    }
    let admin_listener = ports.open(Purpose::Admin, settings.admin).await?;
    let listen = serving[0].local_addr()?;
    let admin = admin_listener.local_addr()?;
    ports.remember().await;
    let url = url(&scheme, listen);
    // A container may have nowhere to put it, and no use for it.
    let socket = ControlSocket::bind()
        .inspect_err(|error| info!("`stop`, `list` and commands with arguments will not work: {error:#}"))
        .ok();

    let router = Router::start(traffic.limits);
    let store = StatusStore::new(RevisionId::FIRST.to_string());
    let drain = Drain::new(traffic.drain_quiet_period, drain_timeout, router);
    let mut processes = settings.then.is_some().then(Processes::without_keyboard).transpose()?;
    let (private_listeners, mut opened) = mpsc::channel(16);
    let mut supervised = match settings.app {
        App::External { dialer, probing } => {
            ensure!(!leads_to(&dialer, listen), "--upstream is the address that anteroom itself listens on");
            watch_external(dialer, AppOwner::External, traffic.upstream, &probing, (router, store));
            None
        }
        App::Command(app) => {
            let taken = processes.take().map_or_else(Processes::with_keyboard, Ok)?;
            Some(Supervised::start(*app, processes.insert(taken), url.clone(), (router, store), private_listeners)?)
        }
    };

    let page_access = PageAccess::new(scheme, listen.port()).context("cannot make a key for the error page")?;
    let output = match settings.show_output {
        ShowOutput::ToEveryone => OutputSource::Response,
        ShowOutput::OnThisMachine => page_access.url(admin).map_or(OutputSource::Nowhere, OutputSource::AdminPort),
    };
    let pages = forever(Pages { source: store, output, edits: supervised.as_ref().and_then(|it| it.edits) });
    let trusted_proxies = forever(settings.trusted_proxies);
    let access_log = settings.access_log.map(|format| forever(AccessLog { format, trusted_proxies }));
    let live_reload = settings.has_live_reload.then(|| LiveReload::new(store));
    // The request's stages, outermost first.
    let stages = ServiceBuilder::new()
        .layer(StageLayer::new(forever(ProbeAnswers { readiness: Readiness::Reported(store), drain })))
        .layer(StageLayer::new(pages))
        .layer(StageLayer::new(live_reload))
        // After those three, since neither probes nor an open page may fill the log or put off a shutdown.
        .layer(StageLayer::new(access_log))
        .layer(StageLayer::new(drain))
        .layer(StageLayer::new(&Headers::Standalone));
    let on_disconnect = traffic.server.on_disconnect;
    let bypass = traffic.bypass;
    let proxy = Proxy::new(
        router,
        proxy::ProxySettings {
            on_disconnect,
            buffers,
            pages: Some(pages),
            bypass,
            sticky: settings.is_sticky.then(|| StickyCookie::new(listen.port())),
            trusted_proxies: Some(trusted_proxies),
        },
    );
    let server = Server::new(proxy::handler(stages.service(proxy)), traffic.server);
    for listener in serving {
        server.serve(listener, tls.clone());
    }
    tokio::spawn(async move {
        while let Some(listener) = opened.recv().await {
            server.serve_private(listener);
        }
    });

    let instance = Instance {
        url: url.clone(),
        listen,
        admin,
        pid: std::process::id(),
        folder: std::env::current_dir().unwrap_or_default().into(),
        app_folder: supervised.as_ref().map(|it| it.app_folder.clone().into()),
        is_service,
        control_socket: socket.as_ref().map(ControlSocket::path),
    };
    let control = supervised.as_ref().map(|it| it.control.clone());
    let routes = forever(Admin {
        store,
        router,
        budget: traffic.server.budget,
        buffers,
        control,
        pages: Some((pages, page_access)),
        instance: Some(instance),
    });
    let admin_server = side_server(routes.handler(Entrance::Port), admin_listener, None);
    let stop = CancellationToken::new();
    if let Some(socket) = &socket {
        socket.serve(side_server_for(routes.handler(Entrance::Socket { stop: stop.clone() })));
    }
    tokio::spawn(systemd::report(store));
    tokio::spawn(systemd::feed_watchdog());
    info!(%listen, %admin, "listening on {url} (status: http://{admin}/status)");

    let launcher = processes.as_ref().map(|processes| processes.launcher);
    let then = settings.then.zip(launcher);
    let has_script = then.is_some();
    let then = then.map(|(script, launcher)| Then {
        script,
        url,
        launcher,
        store,
        progress_deadline,
        stop_timeout,
        interrupted: stop.clone(),
    });
    let mut testing = pin!(async { Some(then?.run().await) }.fuse());
    let mut cause = tokio::select! {
        biased;
        signal = signals.next() => Cause::Signal(signal.as_raw_value()),
        () = stop.cancelled() => Cause::StopCommand,
        Some(result) = &mut testing => Cause::Then(result),
        ending = supervise(&mut supervised) => Cause::App(ending),
    };

    let has_started = store.snapshot().current.percent > Percent::NONE;
    let is_attended = has_script || processes.as_ref().is_some_and(|processes| processes.terminal.is_some());
    let shutdown = Shutdown {
        server,
        admin_server,
        drain,
        router,
        buffers,
        store,
        drain_timeout,
        stop_timeout,
        is_attended,
        is_activated,
    };
    stop.cancel();
    let script_ended = async {
        if !testing.is_terminated() {
            testing.await;
        }
    };
    tokio::select! {
        _ = join(shutdown.run(&mut supervised, &mut cause), script_ended) => {}
        _ = signals.next() => return Ok(ExitCode::FAILURE),
    }
    if has_script
        && has_started
        && let Err(crash) = then::check_for_crashes(&store.snapshot())
    {
        // Tests that have failed keep their own code.
        if matches!(cause, Cause::Then(Ok(ExitCode::SUCCESS))) {
            return Err(crash);
        }
        warn!("{crash}");
    }
    match (cause, supervised) {
        (Cause::Then(result), _) => result,
        (Cause::App(Ending::AppFailed { verdict, .. }), _) if has_script && !has_started => {
            Err(then::not_run(&verdict))
        }
        // Tests that were cut short have not passed.
        (Cause::Signal(signal), _) if has_script => Ok(exit_code(Exit::code_for_signal(signal))),
        (Cause::StopCommand | Cause::App(Ending::AppFailed { .. }), _) if has_script => Ok(ExitCode::FAILURE),
        (Cause::App(ending), Some(supervised)) => supervised.conclude(ending),
        _ => Ok(ExitCode::SUCCESS),
    }
}

/// Dev servers trust the name localhost, and some of them no other.
fn url(scheme: &Scheme, listen: SocketAddr) -> String {
    let is_local = listen.ip() == Ipv4Addr::LOCALHOST || listen.ip().is_unspecified();
    if is_local { format!("{scheme}://localhost:{}", listen.port()) } else { format!("{scheme}://{listen}") }
}

fn leads_to(dialer: &Dialer, listen: SocketAddr) -> bool {
    dialer.candidates().iter().any(|address| {
        *address == listen
            || (listen.ip().is_unspecified() && address.ip().is_loopback() && address.port() == listen.port())
    })
}
