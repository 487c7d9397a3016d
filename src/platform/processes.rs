//! Our descendants, as `/proc` shows them. A process may vanish at any point, so errors just mean "not there".

use std::{ffi::OsStr, path::PathBuf};

use procfs::process::{self as proc, FDInfo, FDPermissions, FDTarget};
use rustix::process::{Pid, getpid};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Process {
    pub pid: Pid,
    pub group: i32,
    pub session: i32,
}

/// Those of our children that `belongs` picks, with everything below them. Zombies count until they are reaped.
pub fn descendants(belongs: impl Fn(&Process) -> bool) -> Vec<Process> {
    let mut found: Vec<Process> = children(getpid()).filter(belongs).collect();
    let mut next = 0;
    while let Some(parent) = found.get(next) {
        found.extend(children(parent.pid));
        next += 1;
    }
    found
}

fn open(pid: Pid) -> Option<proc::Process> {
    proc::Process::new(pid.as_raw_pid()).ok()
}

fn children(parent: Pid) -> impl Iterator<Item = Process> {
    let threads = open(parent).and_then(|parent| parent.tasks().ok()).into_iter().flatten().flatten();
    threads.flat_map(|thread| thread.children().unwrap_or_default()).filter_map(|child| {
        let pid = Pid::from_raw(child.try_into().ok()?)?;
        let stat = open(pid)?.stat().ok()?;
        Some(Process { pid, group: stat.pgrp, session: stat.session })
    })
}

impl Process {
    pub fn arguments(&self) -> Vec<String> {
        open(self.pid).and_then(|process| process.cmdline().ok()).unwrap_or_default()
    }

    pub fn variable(&self, name: &str) -> Option<String> {
        Some(open(self.pid)?.environ().ok()?.get(OsStr::new(name))?.to_string_lossy().into_owned())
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

    pub fn files_open_for_writing(&self) -> impl Iterator<Item = PathBuf> + use<> {
        let writable = self.descriptors().filter(|descriptor| descriptor.mode().contains(FDPermissions::WRITE));
        writable.filter_map(|descriptor| match descriptor.target {
            FDTarget::Path(path) => Some(path),
            _ => None,
        })
    }
}

/// Whether whoever started us, such as `nohup`, set the signal to be ignored.
pub fn ignores_signal(signal: i32) -> bool {
    let stat = proc::Process::myself().and_then(|process| process.stat());
    stat.is_ok_and(|stat| stat.sigignore >> (signal - 1) & 1 == 1)
}
