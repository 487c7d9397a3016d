//! How `run` ends: requests first, then the app, then the last connections.

use std::{future::pending, time::Duration};

use tokio::time::{Instant, sleep, timeout, timeout_at};
use tracing::{debug, info};

use super::{
    supervised::{Supervised, supervise},
    systemd,
};
use crate::{
    proxy::{Buffers, drain::Drain},
    revision::StatusStore,
    server::Server,
    supervisor::Ending,
    upstream::{Class, Router},
};

/// Once the app is gone, how long the rest of its streams gets to pass through.
const LAST_ANSWERS: Duration = Duration::from_secs(5);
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
    pub buffers: &'static Buffers,
    pub store: &'static StatusStore,
    pub drain_timeout: Duration,
    pub stop_timeout: Duration,
    /// A person or a test run is waiting, so requests that a hung app never answers get only the stop timeout.
    pub is_attended: bool,
    /// systemd keeps the port open, so new connections can wait there for the next anteroom.
    pub is_activated: bool,
}

impl Shutdown {
    /// If the app ends meanwhile, that becomes the cause.
    pub async fn run(self, supervised: &mut Option<Supervised>, cause: &mut Cause) {
        let Self { server, admin_server, drain, router, .. } = self;
        drain.signal();
        server.begin_draining();
        self.store.begin_draining();
        if let Some(supervised) = supervised {
            supervised.reconciler.begin_draining();
        }
        systemd::stopping().await;
        let mut deadline = Instant::now() + self.drain_timeout;
        if !matches!(cause, Cause::App(_)) {
            match router.receiving() + router.waiting() + router.running() {
                0 => info!("stopping"),
                open => info!("stopping once {open} open request(s) allow it; press Ctrl-C again to quit at once"),
            }
            tokio::select! {
                () = self.finish_requests(&mut deadline) => {}
                () = self.attended_timeout() => {}
                late = supervise(supervised), if !matches!(cause, Cause::Then(_)) => *cause = Cause::App(late),
            }
        }
        server.close();
        if let Some(supervised) = supervised {
            // Other replicas may still be at work.
            if matches!(cause, Cause::App(_)) && timeout(self.stop_timeout, drain.finish()).await.is_err() {
                debug!("stopping the other replicas with requests open");
            }
            supervised.reconciler.stop().await;
            if timeout(LAST_ANSWERS, router.drained(Class::Endless)).await.is_err() {
                debug!("cutting {} response(s) that have not ended", router.running());
            }
        }
        // Slow clients may still be reading finished responses, from a buffer or from their sockets.
        let delivered = async {
            self.buffers.delivered().await;
            server.abort_requests();
            server.closed().await;
        };
        tokio::select! {
            ended = timeout_at(deadline.max(Instant::now() + MOMENT), delivered) => {
                ended.unwrap_or_else(|_| debug!("cutting the responses that are still being read"));
            }
            () = self.attended_timeout() => {}
        }
        admin_server.close();
        timeout(MOMENT, admin_server.closed())
            .await
            .unwrap_or_else(|_| debug!("cutting the admin port's last answers"));
    }

    /// The deadline counts from the end of the quiet period.
    async fn finish_requests(&self, deadline: &mut Instant) {
        self.drain.serve_until_quiet(|| self.server.discourage_reuse()).await;
        *deadline = Instant::now() + self.drain_timeout;
        self.server.discourage_reuse();
        if self.is_activated {
            self.server.close();
            timeout(MOMENT, self.server.closed()).await.unwrap_or_else(|_| debug!("some connections are still busy"));
        }
        self.drain.finish().await;
    }

    async fn attended_timeout(&self) {
        if self.is_attended { sleep(self.stop_timeout).await } else { pending().await }
    }
}
