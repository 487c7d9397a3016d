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
        result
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
