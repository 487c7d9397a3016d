//! Why an attempt did not pass.

use std::time::Duration;

use http::StatusCode;

use crate::{client, net::DialError};

/// The text reaches probe answers and `/status`, so it never quotes what the app sent.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Failure {
    #[error(transparent)]
    Dial(#[from] DialError),
    #[error("the port is open, but the probe got no answer within {0:?}")]
    TimedOut(Duration),
    /// A request in plain text brought no HTTP back.
    #[error("{0}")]
    NoAnswer(String),
    /// A 4xx, which says that the request is at fault rather than that the app is not ready.
    #[error("the HTTP probe answered {}", .0.as_u16())]
    Rejected(StatusCode),
    #[error("{0}")]
    NotYet(String),
}

pub(super) fn describe(what: &str, error: &anyhow::Error) -> String {
    format!("{what} failed: {}", client::cause(error))
}
