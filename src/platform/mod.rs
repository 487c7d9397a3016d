//! What differs between systems. `linux` asks `/proc`, cgroups and `prctl`. `portable` has the same functions on crates
//! that work on macOS too, and the feature of that name selects it on Linux, for the tests.

#[cfg_attr(all(target_os = "linux", not(feature = "portable")), path = "linux/mod.rs")]
#[cfg_attr(not(all(target_os = "linux", not(feature = "portable"))), path = "portable.rs")]
mod system;

#[cfg(target_os = "linux")]
mod allocator;
pub mod memory;

use std::{io, net::SocketAddr, os::fd::BorrowedFd, os::unix::process::CommandExt, path::Path, process::Command};

use rustix::process::{Pid, Resource, Rlimit, ioctl_tiocsctty, setrlimit, setsid};
pub use system::{
    OomCounter, REFUSED_SOCKETS_ARE_REUSABLE, adopt_orphans, client_user, descendants, has_peer_closed, hung_up,
    ignores_signal, is_accepted, listeners, listening_addresses, memory_limit, process, processes, set_process_name,
    tcp_socket, unacknowledged_bytes,
};

/// A process may vanish at any point, so what cannot be read of it just counts as not there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Process {
    pub pid: Pid,
    pub parent: Option<Pid>,
    pub session: Option<Pid>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Listener {
    pub address: SocketAddr,
    /// Differs between two sockets that have the same address one after the other, where the system can tell.
    pub identity: u64,
}

/// The same address in one spelling, since a dual-stack socket shows an IPv4 one as `::ffff:a.b.c.d`.
pub fn canonical(address: SocketAddr) -> SocketAddr {
    SocketAddr::new(address.ip().to_canonical(), address.port())
}

/// Whether files in this folder are really memory, as on tmpfs. One that cannot be read will take no files either.
#[cfg(target_os = "linux")]
pub fn is_in_memory(folder: &Path) -> bool {
    const RAMFS_MAGIC: u32 = 0x8584_58f6;
    rustix::fs::statfs(folder).is_ok_and(|it| [libc::TMPFS_MAGIC as u32, RAMFS_MAGIC].contains(&(it.f_type as u32)))
}

#[cfg(not(target_os = "linux"))]
pub fn is_in_memory(_: &Path) -> bool {
    false
}

/// The kind of file system that holds this path, if its files can change without this kernel's knowing.
#[cfg(target_os = "linux")]
pub fn remote_file_system(path: &Path) -> Option<&'static str> {
    match rustix::fs::statfs(path).ok()?.f_type as u32 {
        0x6969 => Some("NFS"),
        0xff53_4d42 | 0xfe53_4d42 => Some("an SMB share"),
        0x0102_1997 | 0x5346_4846 => Some("a 9p mount or a Windows drive"),
        0x786f_4256 => Some("a VirtualBox share"),
        0x6573_5546 | 0x6a65_6a63 => Some("a FUSE, virtiofs or Docker Desktop mount"),
        _ => None,
    }
}

#[cfg(not(target_os = "linux"))]
pub fn remote_file_system(path: &Path) -> Option<&'static str> {
    let name = rustix::fs::statfs(path).ok()?.f_fstypename.map(|character| character as u8);
    match name.split(|&byte| byte == 0).next()? {
        b"nfs" => Some("NFS"),
        b"smbfs" => Some("an SMB share"),
        _ => None,
    }
}

/// Those of `all` that `belongs` picks, with everything below them.
fn with_descendants(all: Vec<Process>, belongs: impl Fn(&Process) -> bool) -> Vec<Process> {
    let (mut found, mut others): (Vec<_>, Vec<_>) = all.into_iter().partition(belongs);
    let mut next = 0;
    while let Some(parent) = found.get(next).map(|parent| parent.pid) {
        found.extend(others.extract_if(.., |process| process.parent == Some(parent)));
        next += 1;
    }
    found
}

/// Gives the child a session of its own, so that keys and signals meant for anteroom do not reach it. `terminal` is the
/// standard descriptor, if any, that is its terminal.
#[expect(unsafe_code, reason = "std has no safe way to run code between fork and exec")]
pub fn detach(command: &mut Command, terminal: Option<BorrowedFd<'static>>, descriptors: Rlimit) {
    let prepare = move || -> io::Result<()> {
        setsid()?;
        terminal.map(ioctl_tiocsctty).transpose()?;
        #[cfg(target_os = "linux")]
        allocator::restore_huge_pages()?;
        Ok(setrlimit(Resource::Nofile, descriptors)?)
    };
    // SAFETY: the closure only makes raw system calls. It takes no lock and allocates nothing.
    unsafe { command.pre_exec(prepare) };
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_real_listener_is_found_with_the_process_that_holds_it() {
        let us = Process { pid: rustix::process::getpid(), parent: None, session: None };
        for address in ["127.0.0.1:0", "[::1]:0"] {
            let listener = std::net::TcpListener::bind(address).unwrap();
            let address = listener.local_addr().unwrap();
            assert!(listeners(&[us]).iter().any(|found| found.address == address));
            assert_eq!(listeners(&[]), []);
        }
    }
}
