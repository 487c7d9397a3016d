//! One copy of the app: where it listens, how it is doing, and our connections to it.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use tokio::net::TcpStream;

use super::{HeaderCase, pool::Pool};
use crate::{
    health::{Availability, Event},
    monitor::HealthMonitor,
    net::{DialError, Dialer},
};

pub struct Replica {
    pub dialer: Arc<Dialer>,
    pub monitor: Arc<HealthMonitor>,
    pub(super) pool: Pool,
    checking: AtomicBool,
}

impl PartialEq for Replica {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}

impl Replica {
    pub fn new(dialer: Dialer, monitor: HealthMonitor, case: HeaderCase) -> Arc<Self> {
        let dialer = Arc::new(dialer);
        Arc::new(Self { dialer, monitor: Arc::new(monitor), pool: Pool::new(case), checking: AtomicBool::new(false) })
    }

    /// A refusal withdraws readiness before this returns.
    pub(super) async fn dial(&self) -> Result<TcpStream, DialError> {
        let epoch = self.monitor.health().epoch();
        let result = self.dialer.connect().await;
        if let Err(error @ DialError::Closed(_)) = result {
            self.monitor.report(Event::PortClosed(epoch, error.to_string()));
        }
        let stream = result?;
        // The app may have restarted since the request was admitted, and its new process has to pass a probe first.
        if self.monitor.health().availability() == Availability::Absent {
            return Err(DialError::Closed(self.dialer.address().port()));
        }
        Ok(stream)
    }

    /// After a broken connection: finds out at once whether the app went with it.
    pub fn suspect(self: &Arc<Self>) {
        if self.monitor.health().availability() != Availability::Absent && !self.checking.swap(true, Relaxed) {
            let replica = Arc::clone(self);
            tokio::spawn(async move {
                // A process that is being killed closes its listener a moment after its connections.
                tokio::time::sleep(std::time::Duration::from_millis(5)).await;
                let _ = replica.dial().await;
                replica.checking.store(false, Relaxed);
            });
        }
    }

    pub fn close_idle_connections(&self) {
        self.pool.clear();
    }
}

#[cfg(test)]
mod tests {
    use tokio::net::TcpListener;

    use super::*;
    use crate::health::AppOwner;

    #[tokio::test]
    async fn a_new_process_on_the_same_port_is_closed_to_requests_until_its_probe_passes() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let monitor = HealthMonitor::new(AppOwner::Supervised, String::new(), Arc::default());
        let replica = Replica::new(Dialer::new(vec![address]), monitor, HeaderCase::AsReceived);
        for _ in 0..2 {
            replica.monitor.report(Event::Spawned);
            assert_eq!(replica.dial().await.err(), Some(DialError::Closed(address.port())));
            let epoch = replica.monitor.health().epoch();
            replica.monitor.report(Event::ProbePassed(epoch));
            assert_eq!(replica.dial().await.err(), None);
        }
        // A sidecar forwards to an app that merely fails its probe.
        let epoch = replica.monitor.health().epoch();
        replica.monitor.report(Event::ProbeFailed(epoch, "status 500".into()));
        assert_eq!(replica.dial().await.err(), None);
    }
}
