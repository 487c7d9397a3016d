//! Tests that drive the real binary.

#[cfg_attr(not(target_os = "linux"), allow(dead_code, unused_imports, reason = "some of its users need Linux"))]
mod support;

mod forwarding;
mod guard;
mod https;
mod instances;
mod live_reload;
mod liveness;
mod logs;
mod releases;
mod revisions;
mod scaling;
mod state;
mod strategy;
mod then;
mod traffic;
mod watching;

// These use `/proc`, util-linux, systemd's protocols, or a loopback address for each sidecar.
#[cfg(target_os = "linux")]
mod admin;
#[cfg(target_os = "linux")]
mod admission;
#[cfg(target_os = "linux")]
mod buffering;
#[cfg(target_os = "linux")]
mod clients;
#[cfg(target_os = "linux")]
mod command_line;
#[cfg(target_os = "linux")]
mod h2c;
#[cfg(target_os = "linux")]
mod limits;
#[cfg(target_os = "linux")]
mod memory;
#[cfg(target_os = "linux")]
mod pod;
#[cfg(target_os = "linux")]
mod probing;
#[cfg(target_os = "linux")]
mod protocol;
#[cfg(target_os = "linux")]
mod proxying;
#[cfg(target_os = "linux")]
mod retries;
#[cfg(target_os = "linux")]
mod shutdown;
#[cfg(target_os = "linux")]
mod sidecar;
#[cfg(target_os = "linux")]
mod soak;
#[cfg(target_os = "linux")]
mod stalls;
#[cfg(target_os = "linux")]
mod stopping;
#[cfg(target_os = "linux")]
mod supervision;
#[cfg(target_os = "linux")]
mod systemd;
#[cfg(target_os = "linux")]
mod timeouts;
