//! Requests that a limit has refused: counted for the status, and summed up in the log.

use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use tokio::{sync::Notify, time::sleep};
use tracing::warn;

/// The first summary comes soon, and later ones seldom.
const FIRST_SUMMARY: Duration = Duration::from_secs(1);
const LATER_SUMMARIES: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Limit {
    Queue,
    Hold,
    Memory,
    Connections,
    Sockets,
}

impl Limit {
    const ALL: [Self; 5] = [Self::Queue, Self::Hold, Self::Memory, Self::Connections, Self::Sockets];

    /// With the setting that would help.
    pub fn cause(self) -> &'static str {
        match self {
            Self::Queue => "the queue was full (--concurrency, --queue-depth)",
            Self::Hold => "too many were waiting for the app (--hold-limit)",
            Self::Memory => "the memory for buffers was used up (--memory-budget)",
            Self::Connections => "there were too many connections (the limit on open files, --memory-budget)",
            Self::Sockets => "no socket was left for the app (the limit on open files)",
        }
    }
}

#[derive(Clone, Copy)]
pub struct Refusals {
    pub total: u64,
    pub last: Option<(SystemTime, Limit)>,
    /// By limit, since the last summary.
    unreported: [u64; Limit::ALL.len()],
}

static REFUSALS: Mutex<Refusals> = Mutex::new(Refusals { total: 0, last: None, unreported: [0; Limit::ALL.len()] });
static REFUSED: Notify = Notify::const_new();

pub fn refusals() -> Refusals {
    *REFUSALS.lock()
}

pub fn count_refusal(limit: Limit) {
    let mut refusals = REFUSALS.lock();
    refusals.unreported[limit as usize] += 1;
    refusals.total += 1;
    refusals.last = Some((SystemTime::now(), limit));
    REFUSED.notify_one();
}

/// This task sleeps while nothing is refused.
pub async fn summarise_refusals() {
    loop {
        REFUSED.notified().await;
        let mut period = FIRST_SUMMARY;
        loop {
            sleep(period).await;
            if !summarise(period) {
                break;
            }
            period = LATER_SUMMARIES;
        }
    }
}

/// Returns whether there was any refusal to tell of.
fn summarise(period: Duration) -> bool {
    let counts = std::mem::take(&mut REFUSALS.lock().unreported);
    for (limit, count) in Limit::ALL.into_iter().zip(counts).filter(|(_, count)| *count > 0) {
        warn!("overloaded: refused {count} request(s) with 503 in the last {period:?}, since {}", limit.cause());
    }
    counts.iter().any(|&count| count > 0)
}
