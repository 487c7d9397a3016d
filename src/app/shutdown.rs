//! How `run` ends: requests first, then the app, then the last connections.

use std::{future::pending, time::Duration};

use tokio::time::{sleep, timeout};
use tracing::{debug, info};

use super::{
    supervised::{Supervised, supervise},
    systemd,
};
use crate::{
    proxy::drain::Drain,
    revision::StatusStore,
    server::Server,
    supervisor::Ending,
    upstream::{Class, Router},
};

/// Once the app is gone, how long the rest of its streams gets to pass through.
const LAST_ANSWERS: Duration = Duration::from_secs(5);
/// With no app to stop, this ends streams and tunnels that would go on for ever.
const EXTERNAL_STREAMS: Duration = Duration::from_secs(10);
/// For connections that have only just been accepted, and for the admin port's last answers.
const MOMENT: Duration = Duration::from_secs(1);

/// Why anteroom stops.
pub enum Cause {
    /// With the signal's number.
    Signal(i32),
    StopCommand,
    App(Ending),
    Then(anyhow::Result<std::process::ExitCode>),
}

pub struct Shutdown {
    pub server: &'static Server,
    pub admin_server: &'static Server,
    pub drain: &'static Drain,
    pub router: &'static Router,
    pub store: &'static StatusStore,
    /// How long a person or a test run is kept waiting by requests that a hung app never answers.
    pub timeout: Option<Duration>,
    /// systemd keeps the port open, so new connections can wait there for the next anteroom.
    pub is_activated: bool,
}

impl Shutdown {
    /// If the app ends meanwhile, that becomes the cause.
    pub async fn run(self, supervised: &mut Option<Supervised>, cause: &mut Cause) {
        let Self { server, admin_server, drain, router, .. } = self;
        drain.signal();
        self.store.begin_draining();
        supervised.iter_mut().for_each(|supervised| supervised.reconciler.begin_draining());
        systemd::stopping().await;
        if !matches!(cause, Cause::App(_)) {
            match router.waiting() + router.running() {
                0 => info!("stopping"),
                open => info!("stopping once {open} open request(s) allow it; press Ctrl-C again to quit at once"),
            }
            tokio::select! {
                () = self.finish_requests() => {}
                () = self.timed_out() => {}
                late = supervise(supervised), if !matches!(cause, Cause::Then(_)) => *cause = Cause::App(late),
            }
        }
        server.close();
        let streams_ended = match supervised {
            Some(supervised) => {
                supervised.reconciler.stop().await;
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
            () = self.timed_out() => {}
        }
        admin_server.close();
        timeout(MOMENT, admin_server.closed())
            .await
            .unwrap_or_else(|_| debug!("cutting the admin port's last answers"));
    }

    async fn finish_requests(&self) {
        self.drain.serve_until_quiet(|| self.server.discourage_reuse()).await;
        self.server.discourage_reuse();
        if self.is_activated {
            self.server.close();
            timeout(MOMENT, self.server.closed()).await.unwrap_or_else(|_| debug!("some connections are still busy"));
        }
        self.drain.finish().await;
    }

    async fn timed_out(&self) {
        match self.timeout {
            Some(timeout) => sleep(timeout).await,
            None => pending().await,
        }
    }
}
