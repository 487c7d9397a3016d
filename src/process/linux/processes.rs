//! Our descendants, as `/proc` shows them. A process may vanish at any point, so errors just mean "not there".

use std::{fs, os::unix::fs::PermissionsExt, path::PathBuf};

use rustix::process::Pid;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Process {
    pub pid: Pid,
    pub group: i32,
    pub session: i32,
}

/// Those of our children that `belongs` picks, with everything below them. Zombies count until they are reaped.
pub fn descendants(belongs: impl Fn(&Process) -> bool) -> Vec<Process> {
    let mut found: Vec<Process> = children("self").filter(belongs).collect();
    let mut next = 0;
    while let Some(parent) = found.get(next) {
        found.extend(children(&parent.pid.to_string()));
        next += 1;
    }
    found
}

fn children(process: &str) -> impl Iterator<Item = Process> + use<> {
    let threads = fs::read_dir(format!("/proc/{process}/task")).into_iter().flatten().flatten();
    threads.flat_map(|thread| {
        let list = fs::read_to_string(thread.path().join("children")).unwrap_or_default();
        let stats = list.split_whitespace().filter_map(|pid| fs::read(format!("/proc/{pid}/stat")).ok());
        stats.filter_map(|stat| parse_stat(&String::from_utf8_lossy(&stat))).collect::<Vec<_>>()
    })
}

/// `pid (name) state parent group session …`, where the process chooses its name freely.
pub fn parse_stat(stat: &str) -> Option<Process> {
    let pid = stat.split_once(' ')?.0.parse().ok().filter(|&pid| pid > 0).and_then(Pid::from_raw)?;
    let mut fields = stat.rsplit_once(')')?.1.split_whitespace().skip(2).map(str::parse);
    Some(Process { pid, group: fields.next()?.ok()?, session: fields.next()?.ok()? })
}

impl Process {
    fn strings(&self, file: &str) -> Vec<String> {
        let bytes = fs::read(format!("/proc/{}/{file}", self.pid)).unwrap_or_default();
        String::from_utf8_lossy(&bytes).split_terminator('\0').map(str::to_owned).collect()
    }

    pub fn arguments(&self) -> Vec<String> {
        self.strings("cmdline")
    }

    pub fn variable(&self, name: &str) -> Option<String> {
        self.strings("environ").iter().find_map(|entry| Some(entry.strip_prefix(name)?.strip_prefix('=')?.to_owned()))
    }

    fn descriptors(&self) -> impl Iterator<Item = fs::DirEntry> + use<> {
        fs::read_dir(format!("/proc/{}/fd", self.pid)).into_iter().flatten().flatten()
    }

    pub(super) fn socket_inodes(&self) -> impl Iterator<Item = u64> + use<> {
        self.descriptors().filter_map(|entry| {
            fs::read_link(entry.path()).ok()?.to_str()?.strip_prefix("socket:[")?.strip_suffix(']')?.parse().ok()
        })
    }

    pub fn files_open_for_writing(&self) -> impl Iterator<Item = PathBuf> + use<> {
        // The link's own permissions show how the file was opened.
        let writable = |entry: &fs::DirEntry| entry.metadata().is_ok_and(|link| link.permissions().mode() & 0o200 != 0);
        self.descriptors().filter(writable).filter_map(|entry| fs::read_link(entry.path()).ok())
    }
}

/// Whether whoever started us, such as `nohup`, set the signal to be ignored.
pub fn ignores_signal(signal: i32) -> bool {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let ignored = status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    ignored.is_some_and(|mask| mask >> (signal - 1) & 1 == 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_name_cannot_pose_as_other_fields() {
        let process = parse_stat("42 (a) S 1 2 3 (b) R 7 8 9 0 -1").unwrap();
        assert_eq!((process.pid.as_raw_pid(), process.group, process.session), (42, 8, 9));
        assert_eq!(parse_stat("-1 (a) S 1 2 3"), None);
    }
}
