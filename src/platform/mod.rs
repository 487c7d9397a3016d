//! Everything that only Linux has: `/proc`, cgroups, `prctl`, and glibc's allocator.

mod cgroup;
pub mod memory;
mod processes;
mod sockets;

use std::{io, os::unix::process::CommandExt, process::Command};

pub use cgroup::{memory_limit, oom_kills};
pub use processes::{Process, descendants, ignores_signal};
use rustix::process::{self, Resource, Rlimit, Signal};
pub use sockets::{Listener, is_accepted, listeners, unacknowledged_bytes};

/// Orphaned descendants become our children instead of init's, so that none can slip away.
pub fn adopt_orphans() -> io::Result<()> {
    Ok(process::set_child_subreaper(Some(process::getpid()))?)
}

/// Gives the child a session of its own, so that keys and signals meant for anteroom do not reach it, and has the
/// kernel kill it if anteroom is killed. `terminal` is the standard descriptor, if any, that is its terminal.
#[expect(unsafe_code, reason = "std has no safe way to run code between fork and exec")]
pub fn detach(command: &mut Command, terminal: Option<std::os::fd::BorrowedFd<'static>>, descriptors: Rlimit) {
    let prepare = move || {
        process::setsid()?;
        terminal.map(process::ioctl_tiocsctty).transpose()?;
        process::setrlimit(Resource::Nofile, descriptors)?;
        Ok(process::set_parent_process_death_signal(Some(Signal::KILL))?)
    };
    // SAFETY: the closure only makes raw system calls. It takes no lock and allocates nothing.
    unsafe { command.pre_exec(prepare) };
}
