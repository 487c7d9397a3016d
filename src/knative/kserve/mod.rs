//! What KServe adds to a Knative pod: an agent in front of the model, and one port for the metrics of both.

mod exposition;
mod merged;

use std::sync::Arc;

use http::StatusCode;

pub use self::merged::MergedPort;
use crate::{
    probe::{Prober, ServingPort},
    proxy::{Observer, ProxyRequest, Record, Stage, Step},
};

/// With its logger, batcher or model puller, KServe changes `USER_PORT` to this. It leaves the probe on the model's port.
const AGENT_PORT: u16 = 9081;

pub fn serving_port(user_port: u16) -> ServingPort {
    if user_port == AGENT_PORT { ServingPort::Relay } else { ServingPort::App }
}

/// The agent keeps its port open when the model dies, and answers 502. So that is the sign to probe at once.
pub struct AgentErrors(pub Arc<Prober>);

impl Stage for AgentErrors {
    fn enter(&'static self, mut call: ProxyRequest) -> Step {
        call.exchange.observe(self);
        Step::Next(call)
    }
}

impl Observer for &'static AgentErrors {
    fn finished(self: Box<Self>, record: &Record) {
        if record.status == Some(StatusCode::BAD_GATEWAY) {
            self.0.ask();
        }
    }
}
