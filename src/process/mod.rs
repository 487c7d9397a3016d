//! Running the app as a child: its output, its terminal, its exit, and all of its descendants.

mod child;
pub mod env_file;
mod environment;
mod launcher;
mod log;
mod oom;
mod output;
mod reaper;
mod repeats;
mod ring;
mod sessions;
mod spec;
mod stream;
mod tail;
mod template;
mod terminal;
mod tree;
pub mod watchdog;

pub use child::Child;
pub use environment::{EnvFile, Environment, Variables};
pub use launcher::{Console, Launcher, classify_start_error};
pub use log::{Follower, Log};
pub use output::Output;
pub use spec::{Spec, SpecChanges};
pub use template::{Template, split_braces};
pub use terminal::Terminal;
pub use tree::Tree;

/// Marks the descendants of one start, even those that leave its session. Its value is the instance's prefix and a number.
const MARK: &str = "ANTEROOM_PROCESS";
/// After SIGKILL, only a process stuck in the kernel takes longer.
const KILL_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(5);

fn send_signal(pid: rustix::process::Pid, signal: rustix::process::Signal) {
    if let Err(error) = rustix::process::kill_process(pid, signal) {
        tracing::debug!("cannot signal process {pid}: {error}");
    }
}

pub fn is_shell(program: &str) -> bool {
    const SHELLS: &[&str] = &["sh", "ash", "bash", "dash", "ksh", "zsh", "fish"];
    program.rsplit('/').next().is_some_and(|name| SHELLS.contains(&name))
}
