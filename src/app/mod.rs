//! Wiring: each mode turns its settings into a running proxy, and takes it down again.

mod external;
mod last_ports;
mod listeners;
mod run;
mod runtime;
mod service;
mod shutdown;
mod side_ports;
mod sidecar;
mod signals;
mod supervised;
mod systemd;
mod telemetry;
mod then;

pub use run::run;
pub use sidecar::sidecar;
