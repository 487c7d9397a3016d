//! Processes, as `/proc` shows them.

use std::{
    ffi::{CStr, OsStr},
    io,
    path::PathBuf,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use procfs::process::{self as proc, FDInfo, FDPermissions, FDTarget, Stat, StatFlags};
use rustix::process::{Pid, getpid, set_child_subreaper};

use crate::platform::{Process, with_descendants};

/// Some emulators refuse `adopt_orphans`, such as qemu-user 7.
static ORPHANS_GO_TO_INIT: AtomicBool = AtomicBool::new(false);

/// Orphaned descendants become our children instead of init's, so that none can slip away.
pub fn adopt_orphans() -> io::Result<()> {
    let result = set_child_subreaper(Some(getpid()));
    ORPHANS_GO_TO_INIT.store(result.is_err(), Relaxed);
    Ok(result?)
}

/// The name that `pkill` and `top` go by.
pub fn set_process_name(name: &CStr) -> io::Result<()> {
    Ok(rustix::thread::set_name(name)?)
}

/// Those of our children that `belongs` picks, with everything below them. Zombies count until they are reaped.
///
/// Where orphans cannot be adopted, `belongs` is asked about every process.
pub fn descendants(belongs: impl Fn(&Process) -> bool) -> Vec<Process> {
    if ORPHANS_GO_TO_INIT.load(Relaxed) {
        return with_descendants(all(|stat| stat.state != 'Z' || stat.ppid == getpid().as_raw_pid()), belongs);
    }
    let mut found: Vec<Process> = children(getpid()).filter(belongs).collect();
    let mut next = 0;
    while let Some(parent) = found.get(next) {
        found.extend(children(parent.pid));
        next += 1;
    }
    found
}

/// The living processes that `belongs` picks, wherever they are, with everything below them.
pub fn processes(belongs: impl Fn(&Process) -> bool) -> Vec<Process> {
    with_descendants(all(|stat| stat.state != 'Z'), belongs)
}

fn all(counts: impl Fn(&Stat) -> bool) -> Vec<Process> {
    let stats = proc::all_processes().into_iter().flatten().flatten().flat_map(|process| process.stat());
    stats.filter(counts).filter_map(describe).collect()
}

pub fn process(pid: Pid) -> Option<Process> {
    describe(open(pid)?.stat().ok()?)
}

fn describe(stat: Stat) -> Option<Process> {
    // The session of a process that is being reaped reads as -1.
    let pid = |number: i32| Pid::from_raw(number.max(0));
    Some(Process { pid: pid(stat.pid)?, parent: pid(stat.ppid), session: pid(stat.session) })
}

fn open(pid: Pid) -> Option<proc::Process> {
    proc::Process::new(pid.as_raw_pid()).ok()
}

fn children(parent: Pid) -> impl Iterator<Item = Process> {
    let threads = open(parent).and_then(|parent| parent.tasks().ok()).into_iter().flatten().flatten();
    let children = threads.flat_map(|thread| thread.children().unwrap_or_default());
    children.filter_map(|child| describe(proc::Process::new(child.try_into().ok()?).ok()?.stat().ok()?))
}

impl Process {
    pub fn arguments(&self) -> Vec<String> {
        open(self.pid).and_then(|process| process.cmdline().ok()).unwrap_or_default()
    }

    pub fn variable(&self, name: &str) -> Option<String> {
        Some(open(self.pid)?.environ().ok()?.get(OsStr::new(name))?.to_string_lossy().into_owned())
    }

    pub fn resident_bytes(&self) -> u64 {
        open(self.pid).and_then(|process| process.statm().ok()).map_or(0, |it| it.resident * procfs::page_size())
    }

    /// Whether it is being torn down. A zombie is past that once its last thread has gone.
    pub fn is_exiting(&self) -> bool {
        let Some(stat) = open(self.pid).and_then(|process| process.stat().ok()) else { return false };
        let is_killed = stat.signal >> (libc::SIGKILL - 1) & 1 == 1;
        match stat.state {
            'Z' => stat.num_threads > 1,
            _ => is_killed || stat.flags & StatFlags::PF_EXITING.bits() != 0,
        }
    }

    fn descriptors(&self) -> impl Iterator<Item = FDInfo> + use<> {
        open(self.pid).and_then(|process| process.fd().ok()).into_iter().flatten().flatten()
    }

    pub(super) fn socket_inodes(&self) -> impl Iterator<Item = u64> + use<> {
        self.descriptors().filter_map(|descriptor| match descriptor.target {
            FDTarget::Socket(inode) => Some(inode),
            _ => None,
        })
    }

    pub fn files_open_for_writing(&self) -> Vec<PathBuf> {
        let writable = self.descriptors().filter(|descriptor| descriptor.mode().contains(FDPermissions::WRITE));
        let paths = writable.filter_map(|descriptor| match descriptor.target {
            FDTarget::Path(path) => Some(path),
            _ => None,
        });
        paths.collect()
    }
}

/// Whether whoever started us, such as `nohup`, set the signal to be ignored.
pub fn ignores_signal(signal: i32) -> bool {
    let stat = proc::Process::myself().and_then(|process| process.stat());
    stat.is_ok_and(|stat| stat.sigignore >> (signal - 1) & 1 == 1)
}
