//! Revisions: which start of the app gets the traffic. Whatever runs here publishes the route table and the status.

mod controller;
mod external;
mod locate;
mod rollout;
mod running;
mod status;
mod supervisor;
mod watch;

pub use controller::{Control, Controller, Deployment, Ending};
pub use external::follow_external;
pub use rollout::Strategy;
pub use status::{RevisionView, Snapshot, StatusStore};
pub use supervisor::Restart;
pub use watch::Watch;

use std::{num::NonZeroUsize, time::Duration};

use crate::{probe, upstream};

/// For an app that anteroom starts itself.
pub struct Settings {
    pub probing: probe::Settings,
    pub upstream: upstream::Settings,
    /// The app's own fixed port.
    pub port: Option<u16>,
    pub restart: Restart,
    pub stop_timeout: Duration,
    pub min_scale: NonZeroUsize,
    pub keep_warm: Duration,
    pub progress_deadline: Duration,
    pub strategy: Strategy,
}
