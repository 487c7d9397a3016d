//! Revisions: which start of the app gets the traffic. Whatever runs here publishes the route table and the status.

mod control;
mod controller;
mod external;
mod locate;
mod management;
mod record;
mod rollout;
mod running;
mod scaler;
mod status;
mod supervisor;
mod watch;

pub use control::{Control, Deployment, Refused, Start};
pub use controller::{Controller, Ending};
pub use external::follow_external;
pub use rollout::Strategy;
pub use scaler::Scale;
pub use status::{RevisionView, Snapshot, StatusStore};
pub use supervisor::{Audience, Restart};
pub use watch::Watch;

use std::time::Duration;

use crate::{
    probe::{self, RestartProbe},
    upstream,
};

/// For an app that anteroom starts itself.
pub struct Settings {
    pub probing: probe::Settings,
    pub liveness: Option<RestartProbe>,
    pub startup: Option<RestartProbe>,
    pub upstream: upstream::Settings,
    /// The app's own fixed port.
    pub port: Option<u16>,
    pub restart: Restart,
    pub stop_timeout: Duration,
    /// How long ordinary requests may keep a revision from making room for the next, while new ones wait.
    pub displace_timeout: Duration,
    pub scale: Scale,
    pub keep_warm: Duration,
    pub progress_deadline: Duration,
    pub strategy: Strategy,
}
