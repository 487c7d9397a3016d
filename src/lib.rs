//! The code of the `anteroom` binary. This library is not an interface: the commands, flags and routes are.
//!
//! Modules import only from those below them; `docs/architecture.md` has the map.

mod cli;

mod app;
mod config;

mod admin;

mod knative;
mod live_reload;
mod watch;

mod server;

mod revision;

mod supervisor;

mod proxy;

mod upstream;

mod discovery;
mod pod;
mod probe;
mod process;

mod monitor;

mod telemetry;

mod client;
mod spool;
mod transport;

mod http1;

mod message;

mod net;

mod budget;

mod health;
mod platform;

#[cfg(any(test, feature = "internals"))]
#[doc(hidden)]
pub mod internals;
#[cfg(test)]
mod properties;
#[cfg(test)]
mod tests;

#[doc(hidden)]
pub use cli::main;

/// For what is built once and used until the process exits. A plain reference costs a request no reference counting.
fn forever<T>(value: T) -> &'static T {
    Box::leak(Box::new(value))
}

/// Runs work that waits for the disk or the kernel on a thread that serves no requests. It goes on if the caller leaves.
async fn unblock<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    tokio::task::spawn_blocking(work).await.unwrap_or_else(resume_panic)
}

/// For a task that nothing aborts. The runtime is never shut down, so the only error is a panic of the task's.
fn resume_panic<T>(error: tokio::task::JoinError) -> T {
    std::panic::resume_unwind(error.into_panic())
}
