//! What can be learnt about the app by looking at its processes: where it listens, and whether it reloads itself.

pub mod fixed_ports;
pub mod ports;
pub mod reloader;
