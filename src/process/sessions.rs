//! Knowing which of the machine's processes are ours, and which start each belongs to.

use std::io;

use parking_lot::Mutex;
use rustix::process::{Pid, getpid};

use super::{MARK, reaper::Reaper, watchdog::Watchdog};
use crate::platform::{self, OomCounter, Process};

/// Its methods block on the kernel.
pub(super) struct Sessions {
    /// One for each start that has not been stopped yet. A session has the number of its leader.
    pub leaders: Mutex<Vec<Pid>>,
    pub watchdog: Watchdog,
    /// Begins the mark of every process of this instance.
    pub prefix: String,
    /// Whether processes that we did not start can become our children.
    has_strangers: bool,
    oom_counter: Option<OomCounter>,
}

impl Sessions {
    /// Starts the reaper too, which has to come after the look for strangers.
    pub fn start() -> io::Result<(&'static Self, &'static Reaper)> {
        // A script that ends in `exec anteroom` leaves us its background jobs, and init gets the orphans of `docker exec`.
        let has_strangers = getpid().is_init() || !platform::descendants(is_our_child).is_empty();
        let reaper = Reaper::start()?;
        let prefix = format!("{}-{:08x}.", getpid(), fastrand::u32(..));
        let watchdog = Watchdog::start(reaper, &prefix);
        let sessions =
            Self { leaders: Mutex::default(), watchdog, prefix, has_strangers, oom_counter: OomCounter::open() };
        Ok((crate::forever(sessions), reaper))
    }

    /// Whether a process belongs to the start with this session and mark, or with `None` to any.
    pub fn owns(&self, process: &Process, start: Option<(Pid, &str)>) -> bool {
        let sessions = self.leaders.lock().clone();
        if let Some(session) = process.session.filter(|session| sessions.contains(session)) {
            return start.is_none_or(|(leader, _)| leader == session);
        }
        match process.variable(MARK) {
            Some(mark) => start.map_or(mark.starts_with(&self.prefix), |(_, own)| mark == own),
            // An orphan that has left its session and wiped its environment. It is known only where nobody else can have
            // started it.
            None => {
                let is_ours = is_our_child(process) && !self.has_strangers && !self.watchdog.is(process.pid);
                is_ours && (start.is_none() || sessions.len() == 1)
            }
        }
    }

    /// This alone does not block.
    pub fn oom_kills(&self) -> Option<u64> {
        self.oom_counter.as_ref()?.read()
    }

    /// The session's number may now be given to a process that is not ours.
    pub fn forget(&self, session: Pid) {
        self.leaders.lock().retain(|&known| known != session);
        self.watchdog.forget(session);
    }
}

fn is_our_child(process: &Process) -> bool {
    process.parent == Some(getpid())
}
