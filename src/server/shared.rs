//! What all connections of one server share.

use super::{
    ServerSettings,
    phase::{Generation, Phase, Phases},
};
use crate::proxy::Handler;

pub struct Shared {
    pub handler: Handler,
    pub settings: ServerSettings,
    pub phases: Phases,
}

impl Shared {
    /// Whether the client is to be told, by `Connection: close` or GOAWAY, to send no more on its connection.
    pub fn is_done_with(&self, accepted_in: Generation) -> bool {
        self.phases.get() >= Phase::Closing || accepted_in != self.phases.generation()
    }
}
