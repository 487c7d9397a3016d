//! The kernel's evidence of an out-of-memory kill.

use std::{fs, path::Path};

/// How many processes of our cgroup have been killed for memory.
pub fn oom_kills() -> Option<u64> {
    read_oom_kills(&fs::read_to_string("/proc/self/cgroup").ok()?, Path::new("/sys/fs/cgroup"))
}

fn read_oom_kills(memberships: &str, mount: &Path) -> Option<u64> {
    memberships.lines().find_map(|line| {
        let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
        let (hierarchy, file) = match controllers {
            "" => (mount.to_owned(), "memory.events"),
            _ if controllers.split(',').any(|name| name == "memory") => (mount.join("memory"), "memory.oom_control"),
            _ => return None,
        };
        // A container without a cgroup namespace sees the host's path, but has its own group mounted as the root.
        let folders = [hierarchy.join(group.trim_start_matches('/')), hierarchy];
        let counters = folders.iter().find_map(|folder| fs::read_to_string(folder.join(file)).ok())?;
        counters.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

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
            assert_eq!(read_oom_kills(memberships, mount.path()), None);
            let file = mount.path().join(file);
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, counters).unwrap();
            assert_eq!(read_oom_kills(memberships, mount.path()), Some(3), "{memberships}");
        }
    }
}
