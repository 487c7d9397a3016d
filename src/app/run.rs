//! `anteroom run`.

use std::{
    fs::OpenOptions,
    io::Write,
    net::{Ipv4Addr, SocketAddr},
    path::Path,
    process::ExitCode,
    time::Duration,
};

use anyhow::{Context, bail, ensure};
use rustix::process::Signal;
use tokio::{
    signal::unix::{SignalKind, signal},
    time::{sleep, timeout},
};
use tower::ServiceBuilder;
use tracing::{debug, info};

use super::{bind, block_on, side_server, signals::StopSignals, watch_external};
use crate::{
    admin::{Admin, PageAccess},
    config::{App, Run, ShowOutput, Traffic},
    discovery::ports,
    forever,
    health::AppOwner,
    knative::{Headers, ProbeAnswers, Readiness},
    process::{Launcher, Terminal},
    proxy::{self, OutputSource, Pages, Proxy, StageLayer, drain::Drain, server::Server},
    revision::{Controller, Ending, StatusStore, Watch},
    telemetry::logs,
    upstream::{Class, Router},
};

/// Once the app is gone, how long the rest of its streams gets to pass through.
const LAST_ANSWERS: Duration = Duration::from_secs(5);
/// With no app to stop, this ends streams and tunnels that would go on for ever.
const EXTERNAL_STREAMS: Duration = Duration::from_secs(10);
/// kubelet reads no more of a termination log.
const TERMINATION_LOG_BYTES: usize = 4096;

pub fn run(settings: Run) -> anyhow::Result<ExitCode> {
    let Run { listen, admin, traffic, app, show_output, logs, threads } = settings;
    logs::start(logs);
    block_on(threads, traffic.memory_budget, serve(listen, admin, traffic, app, show_output))
}

/// The request's stages, outermost first.
fn stack(
    traffic: &Traffic,
    router: &'static Router,
    store: &'static StatusStore,
    drain: &'static Drain,
    output: OutputSource,
) -> proxy::Handler {
    let pages = forever(Pages { source: store, output });
    let proxy = Proxy::new(router, proxy::Settings { on_disconnect: traffic.server.on_disconnect, pages: Some(pages) });
    let stages = ServiceBuilder::new()
        .layer(StageLayer::new(forever(ProbeAnswers { readiness: Readiness::Reported(store), drain })))
        .layer(StageLayer::new(pages))
        // After those two, since neither probes nor an open error page may put off a shutdown.
        .layer(StageLayer::new(drain))
        .layer(StageLayer::new(&Headers::Standalone));
    proxy::handler(stages.service(proxy))
}

async fn serve(
    listen: SocketAddr,
    admin: SocketAddr,
    traffic: Traffic,
    app: App,
    show_output: ShowOutput,
) -> anyhow::Result<ExitCode> {
    let mut signals = StopSignals::listen()?;
    let listener = bind("--listen", Some(listen.ip()), listen.port())?;
    let admin_listener = bind("--admin", Some(admin.ip()), admin.port())?;
    let (listen, admin) = (listener.local_addr()?, admin_listener.local_addr()?);
    // Dev servers trust the name localhost, and some of them no other.
    let is_local = listen.ip() == Ipv4Addr::LOCALHOST || listen.ip().is_unspecified();
    let url = if is_local { format!("http://localhost:{}", listen.port()) } else { format!("http://{listen}") };
    let (router, store) = (Router::start(traffic.limits), StatusStore::new(Controller::first_name()));
    let drain = Drain::new(traffic.drain_quiet_period, router);

    let (mut supervised, control) = match app {
        App::External { dialer, probing } => {
            let is_us = |address: &SocketAddr| {
                *address == listen
                    || (listen.ip().is_unspecified() && address.ip().is_loopback() && address.port() == listen.port())
            };
            ensure!(
                !dialer.candidates().iter().any(is_us),
                "--upstream is the address that anteroom itself listens on"
            );
            watch_external(dialer, AppOwner::External, traffic.upstream, &probing, (router, store));
            (None, None)
        }
        App::Command { program, arguments, revisions, watch, termination_log } => {
            if let Some(port) = revisions.port {
                ensure!(
                    ports::is_free(port)?,
                    "port {port} (--port) is already in use, so the app could not listen on it"
                );
            }
            let watch = (!watch.is_empty()).then(|| Watch::new(&watch)).transpose()?;
            let terminal = Terminal::take().context("cannot take the terminal")?;
            let launcher = forever(Launcher::new(program, arguments, terminal)?);
            let cleanup = Cleanup { launcher, terminal };
            forward_signals(launcher)?;
            let patience = terminal.map(|_| revisions.stop_timeout);
            let (controller, control) = Controller::new(revisions, url.clone(), launcher, router, store);
            if let Some(watch) = watch {
                tokio::spawn(watch.run(control.clone(), store, launcher));
            }
            (Some(Supervised { controller, patience, termination_log, _cleanup: cleanup }), Some(control))
        }
    };
    let page_access = PageAccess::new(listen.port()).context("cannot make a key for the error page")?;
    let output = match show_output {
        ShowOutput::ToEveryone => OutputSource::Response,
        ShowOutput::OnThisMachine => page_access.url(admin).map_or(OutputSource::Nowhere, OutputSource::AdminPort),
    };
    let server = Server::new(stack(&traffic, router, store, drain, output), traffic.server);
    server.serve(listener, None);
    let admin_server = side_server(
        forever(Admin { store, router, control, page_access: Some(page_access) }).handler(),
        admin_listener,
        None,
    );
    info!(%listen, %admin, "listening on {url} (status: http://{admin}/status)");

    let mut ending = tokio::select! {
        () = signals.next() => None,
        ending = Supervised::run(&mut supervised) => Some(ending),
    };
    drain.signal();
    store.begin_draining();
    server.discourage_reuse();
    let patience = supervised.as_ref().and_then(|supervised| supervised.patience);
    let shutdown = async {
        if ending.is_none() {
            say_stopping(router);
            supervised.iter_mut().for_each(|supervised| supervised.controller.begin_draining());
            tokio::select! {
                () = drain.finish() => {}
                () = sleep(patience.unwrap_or_default()), if patience.is_some() => {}
                late = Supervised::run(&mut supervised) => ending = Some(late),
            }
        }
        server.close();
        let streams_ended = match &mut supervised {
            Some(supervised) => {
                supervised.controller.stop().await;
                timeout(LAST_ANSWERS, router.drained(Class::Endless)).await
            }
            None => timeout(EXTERNAL_STREAMS, router.drained(Class::Streaming)).await,
        };
        if streams_ended.is_err() {
            debug!("cutting {} response(s) that have not ended", router.running());
        }
        server.abort_requests();
        // Slow clients may still be reading finished responses. The server bounds that wait itself.
        tokio::select! {
            () = server.closed() => {}
            () = sleep(patience.unwrap_or_default()), if patience.is_some() => {}
        }
        admin_server.close();
        let _ = timeout(Duration::from_secs(1), admin_server.closed()).await;
    };
    tokio::select! {
        () = shutdown => {}
        () = signals.next() => return Ok(ExitCode::FAILURE),
    }
    match (ending, &supervised) {
        (Some(Ending::AppFailed { code, verdict }), Some(supervised)) => {
            write_termination_log(&supervised.termination_log, verdict.message.full());
            Ok(u8::try_from(code).map_or(ExitCode::FAILURE, ExitCode::from))
        }
        (Some(Ending::CannotScale), _) => {
            bail!("--min-scale above 1 needs an app that listens on $PORT, and this one has a port of its own")
        }
        _ => Ok(ExitCode::SUCCESS),
    }
}

fn say_stopping(router: &Router) {
    match router.waiting() + router.running() {
        0 => info!("stopping"),
        open => info!("stopping once {open} open request(s) allow it; press Ctrl-C again to quit at once"),
    }
}

struct Supervised {
    controller: Controller,
    /// How long a person at a terminal is kept waiting by requests that a hung app never answers.
    patience: Option<Duration>,
    termination_log: std::path::PathBuf,
    _cleanup: Cleanup,
}

impl Supervised {
    /// Without a command there is nothing that could end anteroom.
    async fn run(supervised: &mut Option<Self>) -> Ending {
        match supervised {
            Some(supervised) => supervised.controller.run().await,
            None => std::future::pending().await,
        }
    }
}

/// Runs on every way out, a panic included.
struct Cleanup {
    launcher: &'static Launcher,
    terminal: Option<&'static Terminal>,
}

impl Drop for Cleanup {
    fn drop(&mut self) {
        self.launcher.kill_everything();
        self.terminal.inspect(|terminal| terminal.restore());
    }
}

/// As an entrypoint, anteroom gets the signals that an operator means for the app.
fn forward_signals(launcher: &'static Launcher) -> anyhow::Result<()> {
    for forwarded in [Signal::USR1, Signal::USR2] {
        let mut received = signal(SignalKind::from_raw(forwarded.as_raw()))?;
        tokio::spawn(async move {
            while received.recv().await.is_some() {
                launcher.forward(forwarded);
            }
        });
    }
    Ok(())
}

/// Keeps the first line, which has the cause, and as much of the end as fits. Outside a container there is no such file.
fn write_termination_log(path: &Path, message: &str) {
    let (first, rest) =
        message.split_at(message.floor_char_boundary(message.find('\n').map_or(0, |end| end + 1).min(256)));
    let rest = &rest[rest.ceil_char_boundary(rest.len().saturating_sub(TERMINATION_LOG_BYTES - first.len()))..];
    let written =
        OpenOptions::new().write(true).truncate(true).open(path).and_then(|mut file| write!(file, "{first}{rest}"));
    if let Err(error) = written
        && error.kind() != std::io::ErrorKind::NotFound
    {
        tracing::warn!("cannot write {}: {error}", path.display());
    }
}
