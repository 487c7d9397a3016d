//! The processes of one start, and stopping them from the top down.
//!
//! SIGTERM goes to the main process alone, so that a server can let its workers finish. What is left when a process has
//! gone gets it next. Each gets it once, since many take a second one as an order to quit at once.

use std::{collections::HashSet, time::Duration};

use rustix::process::{Pid, Signal};
use tokio::time::{Instant, sleep};

use super::{KILL_TIMEOUT, is_shell, send_signal, sessions::Sessions};
use crate::{
    platform::{self, Process},
    unblock,
};

/// How long a shell has to pass SIGTERM on. With a trap, it does not even look at it until its command has ended.
const SHELL_TIMEOUT: Duration = Duration::from_millis(500);
const PAUSE: (Duration, Duration) = (Duration::from_millis(1), Duration::from_millis(25));

#[derive(Clone)]
pub struct Tree {
    pub(super) leader: Pid,
    pub(super) mark: String,
    pub(super) sessions: &'static Sessions,
}

/// A stop that is under way.
struct Stop {
    tree: Tree,
    left: Vec<Process>,
    signalled: HashSet<Pid>,
    last_signal: Instant,
}

impl Tree {
    pub fn leader(&self) -> Pid {
        self.leader
    }

    /// This call blocks on the kernel.
    pub fn processes(&self) -> Vec<Process> {
        self.processes_and(&[])
    }

    /// A process that was found before may have lost the parent by which it was found.
    fn processes_and(&self, known: &[Process]) -> Vec<Process> {
        let belongs = |process: &Process| {
            known.iter().any(|known| (known.pid, known.session) == (process.pid, process.session))
                || self.sessions.owns(process, Some((self.leader, &self.mark)))
        };
        // A process that changes parents during a search is under neither, so an empty result is checked.
        Some(platform::descendants(belongs))
            .filter(|it| !it.is_empty())
            .unwrap_or_else(|| platform::descendants(belongs))
    }

    /// After `grace`, whatever is left is killed. Resolves when every process has been reaped.
    pub(super) async fn stop(self, grace: Duration) {
        let began = Instant::now();
        let mut stop = Stop { tree: self, left: Vec::new(), signalled: HashSet::new(), last_signal: began };
        loop {
            let is_overdue = began.elapsed() >= grace && !stop.signalled.is_empty();
            stop = unblock(move || stop.advance(is_overdue)).await;
            if stop.left.is_empty() || began.elapsed() >= grace.saturating_add(KILL_TIMEOUT) {
                return unblock(move || stop.tree.sessions.forget(stop.tree.leader)).await;
            }
            sleep((stop.last_signal.elapsed() / 4).clamp(PAUSE.0, PAUSE.1)).await;
        }
    }
}

impl Stop {
    fn advance(mut self, is_overdue: bool) -> Self {
        self.left = self.tree.processes_and(&self.left);
        if is_overdue {
            for process in &self.left {
                send_signal(process.pid, Signal::KILL);
            }
            return self;
        }
        let mut due = topmost(&self.left, self.tree.leader);
        if self.last_signal.elapsed() >= SHELL_TIMEOUT {
            due.extend(self.servers_behind_shells());
            self.last_signal = Instant::now();
        }
        due.retain(|&pid| self.signalled.insert(pid));
        if !due.is_empty() {
            for pid in due {
                send_signal(pid, Signal::TERM);
            }
            // A stopped process acts on no signal, and a parent may wait for a stopped worker.
            for process in &self.left {
                send_signal(process.pid, Signal::CONT);
            }
            self.last_signal = Instant::now();
        }
        self
    }

    /// The children of shells that have had their signal, from us or from a parent such as `npm`. Only those that still
    /// listen count: a server that has heard closes its port, and a job that a shell waits for has none.
    fn servers_behind_shells(&self) -> Vec<Pid> {
        let is_shell = |process: &Process| process.arguments().first().is_some_and(|program| is_shell(program));
        let is_package_runner = |process: &Process| {
            let words = process.arguments().join(" ");
            let mut names = words.split(' ').take(2).filter_map(|word| word.rsplit('/').next());
            names.any(|name| ["npm", "npx", "pnpm", "yarn"].contains(&name))
        };
        let signalled = self.left.iter().filter(|process| self.signalled.contains(&process.pid));
        let mut found = Vec::new();
        for parent in signalled.filter(|parent| is_shell(parent) || is_package_runner(parent)) {
            let children = self.left.iter().filter(|child| child.parent == Some(parent.pid));
            // A package runner passes the signal on, but only to its own child.
            for child in children.filter(|child| is_shell(parent) || is_shell(child)) {
                if !platform::listeners(&platform::processes(|process| process.pid == child.pid)).is_empty() {
                    found.push(child.pid);
                }
            }
        }
        found
    }
}

/// The main process while it lives, and after that each process whose parent is not among these.
fn topmost(processes: &[Process], leader: Pid) -> Vec<Pid> {
    let is_present = |pid: Pid| processes.iter().any(|process| process.pid == pid);
    if is_present(leader) {
        return vec![leader];
    }
    processes.iter().filter(|process| !process.parent.is_some_and(is_present)).map(|process| process.pid).collect()
}
