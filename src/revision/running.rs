//! A revision whose replicas run, and its retirement.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::Bytes;
use futures_util::future::join_all;
use tokio::{
    sync::{broadcast, oneshot},
    time::timeout,
};
use tokio_util::sync::CancellationToken;

use super::{
    rollout::{Fate, Id},
    supervisor::{Shared, Supervisor},
};
use crate::{
    health::{AppOwner, Health},
    monitor::HealthMonitor,
    net::Dialer,
    process::Output,
    upstream::{Class, Replica},
};

/// How long a retired revision may go on with ordinary requests. Streams and tunnels get `--stop-timeout`.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(300);

pub struct Running {
    pub replicas: Vec<Arc<Replica>>,
    pub outputs: Vec<Arc<Output>>,
    has_own_port: Arc<AtomicBool>,
    retire: Option<oneshot::Sender<Fate>>,
}

impl Running {
    /// The future runs the revision, and resolves when it has been retired and its last process is gone.
    pub fn start(
        shared: &'static Shared,
        id: Id,
        followers: &broadcast::Sender<Bytes>,
    ) -> (Self, impl Future<Output = Id> + use<>) {
        let scale = shared.settings.min_scale.get();
        let replica = |number| {
            let prefix = match (id, scale) {
                (Id::FIRST, 1) => String::new(),
                (_, 1) => format!("revision {id}: "),
                _ => format!("revision {id}, replica {number}: "),
            };
            let monitor = HealthMonitor::new(AppOwner::Supervised, prefix, Arc::clone(&shared.changed));
            let monitor = monitor.with_url((number == 1).then(|| shared.url.clone()));
            Replica::new(Dialer::new(Vec::new()), monitor, shared.settings.upstream)
        };
        let replicas: Vec<_> = (1..=scale).map(replica).collect();
        let outputs: Vec<_> = replicas.iter().map(|_| Output::new(followers.clone())).collect();
        let (stop, (retire, retired)) = (CancellationToken::new(), oneshot::channel());
        let has_own_port = Arc::<AtomicBool>::default();
        let supervisors = replicas.iter().zip(&outputs).map(|(replica, output)| {
            tokio::spawn(
                Supervisor {
                    shared,
                    replica: Arc::clone(replica),
                    output: Arc::clone(output),
                    stop: stop.clone(),
                    has_own_port: Arc::clone(&has_own_port),
                }
                .run(),
            )
        });
        let (supervisors, own) = (join_all(supervisors), replicas.clone());
        let life = async move {
            if let Ok(fate) = retired.await {
                finish_requests(shared, &own, fate).await;
            }
            stop.cancel();
            supervisors.await;
            id
        };
        (Self { replicas, outputs, has_own_port, retire: Some(retire) }, life)
    }

    /// Returns false if it was retired before. It must be out of the route table by now.
    pub fn retire(&mut self, fate: Fate) -> bool {
        self.retire.take().is_some_and(|retire| retire.send(fate).is_ok())
    }

    pub fn has_own_port(&self) -> bool {
        self.has_own_port.load(Relaxed)
    }

    pub fn health(&self) -> Vec<Health> {
        self.replicas.iter().map(|replica| replica.monitor.health().clone()).collect()
    }
}

async fn finish_requests(shared: &Shared, replicas: &[Arc<Replica>], fate: Fate) {
    let (router, stop_timeout) = (shared.router, shared.settings.stop_timeout);
    // Somebody waits for a displaced revision to go, and a hot-reload socket would never let it.
    if fate == Fate::Displaced {
        let _ = timeout(stop_timeout, router.vacated(replicas, Class::Streaming)).await;
    } else {
        // In this order, since a slow request may turn into a stream only now.
        let _ = timeout(REQUEST_TIMEOUT, router.vacated(replicas, Class::Ordinary)).await;
        let _ = timeout(stop_timeout, router.vacated(replicas, Class::Endless)).await;
    }
}
