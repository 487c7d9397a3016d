//! What anteroom tells the outside: logs, metrics and exports.

pub mod answers;
pub mod logs;
pub mod metrics;
pub mod otlp;
pub mod overload;
mod rate_limit;
pub mod revisions;
mod sink;

pub use sink::Sink;
