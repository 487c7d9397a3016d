//! Learning from the sidecar's own Pod why a container went down. Pod status supplies reasons; only probes route.

mod api;
mod container;
mod events;
pub mod model;
pub mod tracker;
mod watch;

pub use watch::{Mode, PodWatchSettings, watch};
