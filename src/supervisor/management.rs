//! Remembering that the app opens a port of its own for its probes, from one process and revision to the next.

use std::{collections::BTreeMap, sync::Arc};

use parking_lot::Mutex;

use crate::{probe::SeenPorts, upstream::RevisionId};

/// Each with the oldest revision that opened it. One before that may have no such port, and a rollback to it must not
/// wait for one.
#[derive(Default)]
pub struct ManagementPorts(Mutex<BTreeMap<u16, RevisionId>>);

impl ManagementPorts {
    pub fn is_any_expected(&self, revision: RevisionId) -> bool {
        self.0.lock().values().any(|&oldest| oldest <= revision)
    }

    pub fn of(&'static self, revision: RevisionId) -> Arc<dyn SeenPorts> {
        Arc::new(OfRevision { ports: self, revision })
    }
}

struct OfRevision {
    ports: &'static ManagementPorts,
    revision: RevisionId,
}

impl SeenPorts for OfRevision {
    fn note(&self, port: u16) {
        let Self { ports, revision } = *self;
        ports.0.lock().entry(port).and_modify(|oldest| *oldest = revision.min(*oldest)).or_insert(revision);
    }

    fn is_expected(&self, port: u16) -> bool {
        self.ports.0.lock().get(&port).is_some_and(|&oldest| oldest <= self.revision)
    }
}
