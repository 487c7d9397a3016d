//! Handing the latest status to its many readers.

use std::{sync::Arc, time::SystemTime};

use parking_lot::Mutex;
use tokio::sync::watch;

use super::status::{RevisionView, Save, Snapshot, UnservedSave};
use crate::{
    health::{Reason, Verdict},
    proxy::{Diagnose, Diagnosis, Serving, Subject},
};

pub struct StatusStore {
    snapshot: watch::Sender<Arc<Snapshot>>,
    draining_since: Mutex<Option<SystemTime>>,
}

impl StatusStore {
    pub fn new(first: String) -> &'static Self {
        let snapshot = watch::Sender::new(Arc::new(Snapshot::of(RevisionView::new(first))));
        crate::forever(Self { snapshot, draining_since: Mutex::default() })
    }

    pub(super) fn publish(&self, snapshot: Snapshot) {
        self.snapshot.send_modify(|last| *last = Arc::new(Snapshot { last_save: last.last_save.clone(), ..snapshot }));
    }

    pub fn note_save(&self, save: Save) {
        self.snapshot.send_modify(|snapshot| Arc::make_mut(snapshot).last_save = Some(save));
    }

    pub fn begin_draining(&self) {
        self.draining_since.lock().get_or_insert_with(SystemTime::now);
    }

    pub fn snapshot(&self) -> Arc<Snapshot> {
        let mut snapshot = Arc::clone(&self.snapshot.borrow());
        if let Some(since) = *self.draining_since.lock() {
            let ready = &mut Arc::make_mut(&mut snapshot).current.conditions.ready;
            ready.update(Verdict::fails(Reason::Draining, "shutting down"), since);
        }
        snapshot
    }

    /// Resolves as soon as `find` finds something in the status.
    pub async fn until<T>(&self, mut find: impl FnMut(&Snapshot) -> Option<T>) -> T {
        let mut changes = self.snapshot.subscribe();
        loop {
            if let Some(found) = find(&self.snapshot()) {
                return found;
            }
            // The sender is our own, so it cannot have gone.
            changes.changed().await.unwrap_or_default();
        }
    }
}

impl Diagnose for StatusStore {
    fn diagnose(&self, subject: Subject) -> Diagnosis {
        let snapshot = self.snapshot();
        if let (Some(UnservedSave { verdict, attempt }), Subject::LastEdit) = (snapshot.unserved_save(), subject) {
            let output = attempt.map(|it| it.view.output(it.output.as_deref())).unwrap_or_default();
            return Diagnosis { ready: verdict.clone(), output, serving: Serving::OlderVersion };
        }
        let serving = match &snapshot.serving {
            _ if snapshot.current.is_at_zero => Serving::OnDemand,
            Some(replica) => Serving::Replica(Arc::clone(replica)),
            None => Serving::Nothing,
        };
        Diagnosis { ready: snapshot.current.conditions.ready.verdict.clone(), output: snapshot.output(), serving }
    }
}
