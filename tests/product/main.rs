//! Tests that drive the real binary.

mod support;

mod admin;
mod admission;
mod command_line;
mod h2c;
mod limits;
mod pod;
mod probing;
mod protocol;
mod proxying;
mod retries;
mod revisions;
mod shutdown;
mod sidecar;
mod soak;
mod stalls;
mod supervision;
mod timeouts;
mod watching;
