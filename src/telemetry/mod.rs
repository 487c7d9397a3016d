//! What anteroom tells the outside: logs, metrics and exports.

pub mod logs;
pub mod metrics;
pub mod otlp;
pub mod overload;
mod rate_limit;
mod sink;

pub use sink::Sink;
