//! How fast the controller writes, and how soon it tries again.

use std::{num::NonZeroU16, time::Duration};

use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

/// For any one call. A connection that has died silently must not hold its work up.
const CALL_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug, thiserror::Error)]
pub enum CallError {
    #[error(transparent)]
    Kube(#[from] kube::Error),
    #[error("the API server did not answer in time")]
    TimedOut(#[from] tokio::time::error::Elapsed),
}

impl CallError {
    pub fn code(&self) -> Option<u16> {
        match self {
            Self::Kube(kube::Error::Api(status)) => Some(status.code),
            _ => None,
        }
    }
}

pub async fn call<T>(call: impl Future<Output = kube::Result<T>>) -> Result<T, CallError> {
    Ok(tokio::time::timeout(CALL_TIMEOUT, call).await??)
}

/// Spaces turns evenly, first come, first served.
pub struct RateLimit {
    spacing: Duration,
    next: Mutex<Instant>,
}

impl RateLimit {
    pub fn new(per_second: NonZeroU16) -> Self {
        Self { spacing: Duration::from_secs(1) / per_second.get().into(), next: Mutex::new(Instant::now()) }
    }

    pub async fn turn(&self) {
        let turn = {
            let mut next = self.next.lock();
            let turn = Instant::now().max(*next);
            *next = turn + self.spacing;
            turn
        };
        sleep_until(turn).await;
    }
}

/// From about 0.1 s, doubling to about 25 s.
pub fn back_off(failures: u32) -> Duration {
    (Duration::from_millis(100) * (1 << failures.min(8))).mul_f64(0.75 + fastrand::f64() / 2.)
}
