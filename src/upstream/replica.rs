//! One copy of the app: where it listens, how it is doing, and our connections to it.

use std::{
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use tokio::net::TcpStream;

use super::{HeaderCase, pool::Pool};
use crate::{
    health::{Event, Standing},
    net::{DialError, Dialer},
    telemetry::Reporter,
};

pub struct Replica {
    pub dialer: Arc<Dialer>,
    pub reporter: Arc<Reporter>,
    pub(super) pool: Pool,
    checking: AtomicBool,
}

impl PartialEq for Replica {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}

impl Replica {
    pub fn new(addresses: Vec<SocketAddr>, reporter: Reporter, case: HeaderCase) -> Arc<Self> {
        let dialer = Arc::new(Dialer::new(addresses));
        Arc::new(Self { dialer, reporter: Arc::new(reporter), pool: Pool::new(case), checking: AtomicBool::new(false) })
    }

    /// A refusal withdraws readiness before this returns.
    pub(super) async fn dial(&self) -> Result<TcpStream, DialError> {
        let epoch = self.reporter.health().epoch();
        let result = self.dialer.connect().await;
        if let Err(error @ DialError::Closed(_)) = result {
            self.reporter.report(Event::PortClosed(epoch, error.to_string()));
        }
        let stream = result?;
        // The app may have restarted since the request was admitted, and its new process has to pass a probe first.
        if self.reporter.health().standing() == Standing::Absent {
            return Err(DialError::Closed(self.dialer.address().port()));
        }
        Ok(stream)
    }

    /// After a broken connection: finds out at once whether the app went with it.
    pub fn suspect(self: &Arc<Self>) {
        if self.reporter.health().standing() != Standing::Absent && !self.checking.swap(true, Relaxed) {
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
    use crate::health::Oversight;

    #[tokio::test]
    async fn a_new_process_on_the_same_port_is_closed_to_requests_until_its_probe_passes() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let reporter = Reporter::new(Oversight::Supervised, String::new(), Arc::default());
        let replica = Replica::new(vec![address], reporter, HeaderCase::AsReceived);
        for _ in 0..2 {
            replica.reporter.report(Event::Spawned);
            assert_eq!(replica.dial().await.err(), Some(DialError::Closed(address.port())));
            let epoch = replica.reporter.health().epoch();
            replica.reporter.report(Event::ProbePassed(epoch));
            assert_eq!(replica.dial().await.err(), None);
        }
        // A sidecar forwards to an app that merely fails its probe.
        let epoch = replica.reporter.health().epoch();
        replica.reporter.report(Event::ProbeFailed(epoch, "status 500".into()));
        assert_eq!(replica.dial().await.err(), None);
    }
}
