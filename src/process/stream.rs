//! The two streams of a child's output, and where each is shown.

use crate::telemetry::Sink;

#[derive(Clone, Copy)]
pub enum Stream {
    Stdout,
    Stderr,
}

impl Stream {
    pub fn sink(self) -> &'static Sink {
        match self {
            Self::Stdout => Sink::stdout(),
            Self::Stderr => Sink::stderr(),
        }
    }
}
