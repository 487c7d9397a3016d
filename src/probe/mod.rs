//! Asking the app whether it is ready.

mod attempt;
mod destination;
mod failure;
mod http;
pub mod kubernetes;
mod liveness;
mod prober;
mod rejections;
mod schedule;
mod spec;

pub use attempt::accepts;
pub use destination::{Destination, NamedPorts, SeenPorts};
pub use failure::Failure;
pub use http::serves_pages;
pub use liveness::Hang;
pub use prober::{ProbeSettings, Prober, ServingPort};
pub use spec::{Handler, Probe, ProbeHeader, Probes, RestartProbe};
