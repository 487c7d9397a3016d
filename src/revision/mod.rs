//! Revisions: which start of the app gets the traffic. Whatever runs here publishes the route table and the status.

mod control;
mod external;
mod reconciler;
mod record;
mod rollout;
mod running;
mod scaler;
mod status;

pub use control::{Control, Deployment, Refused, Start};
pub use external::follow_external;
pub use reconciler::Reconciler;
pub use rollout::Strategy;
pub use scaler::Scale;
pub use status::{RevisionView, Snapshot, StatusStore};

use std::time::Duration;

use crate::upstream;

/// For an app that anteroom starts itself.
pub struct RevisionSettings {
    pub upstream: upstream::UpstreamSettings,
    /// How long ordinary requests may keep a revision from making room for the next, while new ones wait.
    pub displace_timeout: Duration,
    /// How long they may keep any other revision from stopping.
    pub drain_timeout: Duration,
    pub scale: Scale,
    pub keep_warm: Duration,
    pub strategy: Strategy,
}
