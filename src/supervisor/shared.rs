//! What all supervisors have in common, and how one of them ends anteroom.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc};
use tokio_util::sync::CancellationToken;

use super::management::ManagementPorts;
use crate::{
    health::Verdict,
    probe::{self, RestartProbe},
    process::Launcher,
    upstream::Router,
};

pub struct SupervisorSettings {
    pub probing: probe::ProbeSettings,
    pub liveness: Option<RestartProbe>,
    pub startup: Option<RestartProbe>,
    /// The app's own fixed port.
    pub port: Option<u16>,
    pub restart: Restart,
    pub stop_timeout: Duration,
    pub progress_deadline: Duration,
    /// Whether further replicas are started as the load grows.
    pub scales_out: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Restart {
    /// At once, and then after a pause that grows from 250 ms to 5 s
    #[default]
    Always,
    /// Exit with the app's code instead
    Never,
}

/// Who is there to hear that the command does not exist.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Audience {
    /// Somebody has just typed it, and wants the prompt back.
    Terminal,
    /// A build or a copy may yet create it.
    Nobody,
}

pub struct Shared {
    pub settings: SupervisorSettings,
    pub audience: Audience,
    pub launcher: &'static Launcher,
    pub router: &'static Router,
    /// Where a browser reaches anteroom.
    pub url: String,
    /// Wakes the reconciler.
    pub changed: Arc<Notify>,
    pub end: mpsc::Sender<Ending>,
    /// Cancelled when anteroom begins to shut down, after which no process is started again.
    pub draining: CancellationToken,
    /// Cancelled when the shutdown waits for requests no longer.
    pub stopping: CancellationToken,
    pub management_ports: ManagementPorts,
    /// What the last process that took `$PORT` had opened before that, such as a port for metrics.
    pub early_ports: Mutex<BTreeSet<u16>>,
}

/// Why anteroom has to exit, other than a signal.
pub enum Ending {
    /// The developer quit the app with its own keys.
    Quit,
    /// The app will not be started again.
    AppFailed { code: i32, verdict: Verdict },
    /// With the flag that asks for more than one replica.
    CannotScale(&'static str),
}
