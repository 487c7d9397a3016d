//! What each revision does and takes at this moment, for the status and the metrics.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use rustix::process::Pid;
use tokio::{sync::Mutex, time::Instant};

use crate::{
    platform::{self, Process},
    revision::Snapshot,
    telemetry::revisions::RevisionUsage,
    unblock,
    upstream::{RevisionId, Router},
};

/// Anybody on the machine may ask for the status, as often as they like.
const MEMORY_AGE: Duration = Duration::from_secs(1);

type ByRevision<T> = BTreeMap<RevisionId, T>;

struct Measurement {
    at: Instant,
    of: ByRevision<Vec<Pid>>,
    bytes: ByRevision<u64>,
}

/// Empty when something else runs the app.
pub async fn measure(snapshot: &Snapshot, router: &Router) -> ByRevision<RevisionUsage> {
    let memory = resident_bytes(snapshot).await;
    let usage = snapshot.revisions.iter().filter_map(|view| {
        let (queued, in_flight) = router.load_of(view.id);
        let usage = RevisionUsage {
            name: view.name.clone(),
            percent: view.percent.get(),
            ready_replicas: view.ready_replicas,
            queued,
            in_flight,
            memory_bytes: memory.get(&view.id).copied().unwrap_or_default(),
            answers: Arc::clone(view.answers.as_ref()?),
        };
        Some((view.id, usage))
    });
    usage.collect()
}

async fn resident_bytes(snapshot: &Snapshot) -> ByRevision<u64> {
    static LAST: Mutex<Option<Measurement>> = Mutex::const_new(None);
    let running = snapshot.revisions.iter().filter(|view| !view.pids.is_empty());
    let of: ByRevision<Vec<Pid>> = running.map(|view| (view.id, view.pids.clone())).collect();
    if of.is_empty() {
        return ByRevision::new();
    }
    let mut last = LAST.lock().await;
    if let Some(fresh) = last.as_ref().filter(|last| last.of == of && last.at.elapsed() < MEMORY_AGE) {
        return fresh.bytes.clone();
    }
    // The lock goes along, so that callers who leave cannot take the threads that start and stop the app.
    unblock(move || {
        let of_sessions = |leaders: &[Pid]| {
            let processes = platform::descendants(|it| it.session.is_some_and(|session| leaders.contains(&session)));
            processes.iter().map(Process::resident_bytes).sum()
        };
        let bytes = of.iter().map(|(id, leaders)| (*id, of_sessions(leaders))).collect();
        last.insert(Measurement { at: Instant::now(), of, bytes }).bytes.clone()
    })
    .await
}
