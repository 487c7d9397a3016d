//! Revisions: which starts of the app get the traffic. Whatever runs here publishes the route table and the status.

mod control;
mod external;
mod guard;
mod lifecycle;
mod migration;
mod private_port;
mod progress;
mod reconciler;
mod rollout;
mod running;
mod scaler;
mod state;
mod status;
mod store;
mod table;

pub use control::{Control, Plan, Refused, Release};
pub use external::follow_external;
pub use guard::GuardSettings;
pub use private_port::PrivateListener;
pub use progress::{Deployment, Progress, Start, Until};
pub use reconciler::{Dependencies, Reconciler};
pub use rollout::Strategy;
pub use scaler::Scale;
pub use state::{InitialState, StateFile, StateSettings};
pub use status::{RevisionView, Save, Snapshot};
pub use store::StatusStore;
pub use table::{Percent, Share, TrafficTable};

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
    pub guard: GuardSettings,
}
