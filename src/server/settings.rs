//! What a server allows its connections and their requests.

use std::time::Duration;

use crate::{
    budget::Budget,
    message::HeaderCase,
    proxy::{DEFAULT_STALL_TIMEOUT, DEFAULT_STOP_TIMEOUT, OnDisconnect, RequestLimits, StallTimeouts, Timeouts},
};

/// From the first byte of a head, or of a TLS handshake, to its end. An idle connection has no limit.
pub const DEFAULT_HEAD_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Clone, Copy)]
pub struct ServerSettings {
    pub timeouts: Timeouts,
    pub stall_timeouts: &'static StallTimeouts,
    pub head_timeout: Duration,
    pub header_case: HeaderCase,
    pub on_disconnect: OnDisconnect,
    pub budget: &'static Budget,
}

impl ServerSettings {
    /// For a port of anteroom's own.
    pub fn plain(budget: &'static Budget) -> Self {
        Self {
            timeouts: Timeouts::default(),
            stall_timeouts: StallTimeouts::new(Some(DEFAULT_STALL_TIMEOUT), DEFAULT_STOP_TIMEOUT),
            head_timeout: DEFAULT_HEAD_TIMEOUT,
            header_case: HeaderCase::Title,
            on_disconnect: OnDisconnect::Cancel,
            budget,
        }
    }

    pub(super) fn request_limits(&self) -> RequestLimits {
        RequestLimits { timeouts: self.timeouts, stall_timeouts: self.stall_timeouts, budget: self.budget }
    }
}
