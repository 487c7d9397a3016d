//! What anteroom tells the outside: logs, metrics and exports.

pub mod logs;
pub mod metrics;
pub mod otlp;
mod reporter;
mod sink;

pub use reporter::Reporter;
pub use sink::Sink;
