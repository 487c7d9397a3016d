//! What our cgroup says about memory: its limit, and the kernel's evidence of an out-of-memory kill.

use std::{
    fs::{self, File},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

use procfs::{ProcessCGroup, process::Process};
use tracing::debug;

const MOUNT: &str = "/sys/fs/cgroup";
/// Version 1 writes "no limit" as a number near 2^63.
const UNLIMITED: u64 = 1 << 60;

/// How many processes of our cgroup have been killed for memory. The file stays open, so a reading is one system call.
pub struct OomCounter(File);

impl OomCounter {
    pub fn open() -> Option<Self> {
        Self::open_in(&memberships(), Path::new(MOUNT))
    }

    fn open_in(memberships: &[ProcessCGroup], mount: &Path) -> Option<Self> {
        let paths = files(memberships, mount, ["memory.oom_control", "memory.events"]);
        paths.into_iter().find_map(|path| File::open(path).ok()).map(Self)
    }

    pub fn read(&self) -> Option<u64> {
        let mut counters = [0; 512];
        let length =
            self.0.read_at(&mut counters, 0).inspect_err(|error| debug!("cannot count OOM kills: {error}")).ok()?;
        str::from_utf8(&counters[..length]).ok()?.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok())
    }
}

/// The lowest limit of our cgroup and those above it.
pub fn memory_limit() -> Option<u64> {
    read_limit(&memberships(), Path::new(MOUNT))
}

fn memberships() -> Vec<ProcessCGroup> {
    Process::myself().and_then(|process| process.cgroups()).map(|groups| groups.0).unwrap_or_default()
}

/// A file of the memory controller, by its names in versions 1 and 2, in our group and then in each one above it. A
/// container without a cgroup namespace sees the host's path, but has its own group mounted as the root.
fn files(memberships: &[ProcessCGroup], mount: &Path, [v1, v2]: [&str; 2]) -> Vec<PathBuf> {
    let files = memberships.iter().flat_map(|group| -> Vec<PathBuf> {
        let (hierarchy, file) = match &group.controllers[..] {
            _ if group.hierarchy == 0 => (mount.to_owned(), v2),
            controllers if controllers.iter().any(|name| name == "memory") => (mount.join("memory"), v1),
            _ => return Vec::new(),
        };
        Path::new(group.pathname.trim_start_matches('/')).ancestors().map(|it| hierarchy.join(it).join(file)).collect()
    });
    files.collect()
}

fn read_limit(memberships: &[ProcessCGroup], mount: &Path) -> Option<u64> {
    let paths = files(memberships, mount, ["memory.limit_in_bytes", "memory.max"]);
    paths
        .iter()
        .filter_map(|path| fs::read_to_string(path).ok()?.trim().parse().ok())
        .filter(|&limit| limit < UNLIMITED)
        .min()
}

#[cfg(test)]
mod tests {
    use procfs::{FromBufRead, ProcessCGroups};

    use super::*;

    fn groups(text: &str) -> Vec<ProcessCGroup> {
        ProcessCGroups::from_buf_read(text.as_bytes()).unwrap().0
    }

    #[test]
    fn the_limit_is_the_lowest_on_the_way_up() {
        for (memberships, files, expected) in [
            ("0::/a/b\n", [("a/b/memory.max", "max"), ("a/memory.max", "1000")], Some(1000)),
            ("0::/\n", [("memory.max", "max"), ("other/memory.max", "1000")], None),
            ("4:memory:/pod/c\n0::/\n", [("memory/memory.limit_in_bytes", "1000"), ("memory/x", "")], Some(1000)),
            ("4:memory:/\n", [("memory/memory.limit_in_bytes", "9223372036854771712"), ("memory/x", "")], None),
        ] {
            let mount = tempfile::tempdir().unwrap();
            for (file, limit) in files.map(|(file, limit)| (mount.path().join(file), limit)) {
                fs::create_dir_all(file.parent().unwrap()).unwrap();
                fs::write(file, format!("{limit}\n")).unwrap();
            }
            assert_eq!(read_limit(&groups(memberships), mount.path()), expected, "{memberships}");
        }
    }

    #[test]
    fn the_count_is_found_in_both_versions_and_from_inside_a_container() {
        let v1 = "oom_kill_disable 0\nunder_oom 0\noom_kill 3\n";
        let v2 = "low 0\nmax 9\noom 4\noom_kill 3\noom_group_kill 0\n";
        for (memberships, file, counters) in [
            ("0::/a/b\n", "a/b/memory.events", v2),
            ("0::/\n", "memory.events", v2),
            ("5:cpu,cpuacct:/x\n4:memory:/a\n0::/\n", "memory/a/memory.oom_control", v1),
            ("4:memory:/kubepods/pod1/c\n", "memory/memory.oom_control", v1),
        ] {
            let mount = tempfile::tempdir().unwrap();
            let count = || OomCounter::open_in(&groups(memberships), mount.path())?.read();
            assert_eq!(count(), None);
            let file = mount.path().join(file);
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, counters).unwrap();
            assert_eq!(count(), Some(3), "{memberships}");
        }
    }
}
