//! Any Unix, through `sysinfo` and `listeners`. The table of platforms in the README has what this cannot do.

use std::{
    ffi::CStr, io, mem::MaybeUninit, net::SocketAddr, os::fd::AsFd, path::PathBuf, sync::LazyLock, time::Duration,
};

use listeners::{Protocol, SocketState};
use rustix::process::{Pid, Uid, getpid};
use socket2::{Domain, SockRef, Socket, Type};
use sysinfo::{ProcessRefreshKind, ProcessStatus, ProcessesToUpdate, System, UpdateKind};
use tokio::{io::Interest, net::TcpStream};

use super::{Listener, Process, canonical, with_descendants};

pub const REFUSED_SOCKETS_ARE_REUSABLE: bool = false;
/// How often a connection with unread bytes is checked for a hang-up behind them.
const HANG_UP_PAUSE: Duration = Duration::from_millis(20);

/// Orphans go to init, so `descendants` has to look for them everywhere.
pub fn adopt_orphans() -> io::Result<()> {
    Ok(())
}

pub fn set_process_name(_: &CStr) -> io::Result<()> {
    Ok(())
}

pub fn memory_limit() -> Option<u64> {
    None
}

/// There is none.
pub enum OomCounter {}

impl OomCounter {
    pub fn open() -> Option<Self> {
        None
    }

    pub fn read(&self) -> Option<u64> {
        match *self {}
    }
}

/// `belongs` is asked about our children, and about every process that is no older than we are.
pub fn descendants(belongs: impl Fn(&Process) -> bool) -> Vec<Process> {
    static OUR_START: LazyLock<u64> =
        LazyLock::new(|| inspect(getpid(), ProcessRefreshKind::nothing(), sysinfo::Process::start_time).unwrap_or(0));
    with_descendants(all(*OUR_START), belongs)
}

pub fn processes(belongs: impl Fn(&Process) -> bool) -> Vec<Process> {
    with_descendants(all(0), belongs)
}

pub fn process(pid: Pid) -> Option<Process> {
    inspect(pid, ProcessRefreshKind::nothing(), describe)?
}

fn describe(process: &sysinfo::Process) -> Option<Process> {
    let convert = |pid: sysinfo::Pid| Pid::from_raw(pid.as_u32().try_into().ok()?);
    let parent = process.parent().and_then(convert);
    let session = process.session_id().and_then(convert);
    Some(Process { pid: convert(process.pid())?, parent, session })
}

/// Leaves out what started earlier or is a zombie, unless it is our child.
fn all(earliest_start: u64) -> Vec<Process> {
    let mut system = System::new();
    system.refresh_processes_specifics(ProcessesToUpdate::All, true, ProcessRefreshKind::nothing().without_tasks());
    let counts = |process: &&sysinfo::Process| {
        // Start times are in whole seconds.
        let is_current = process.status() != ProcessStatus::Zombie && process.start_time() + 1 >= earliest_start;
        is_current || process.parent().is_some_and(|parent| parent.as_u32() == std::process::id())
    };
    system.processes().values().filter(counts).filter_map(describe).collect()
}

fn inspect<T>(pid: Pid, what: ProcessRefreshKind, read: impl FnOnce(&sysinfo::Process) -> T) -> Option<T> {
    let pid = sysinfo::Pid::from_u32(pid.as_raw_pid().unsigned_abs());
    let mut system = System::new();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), true, what.without_tasks());
    system.process(pid).map(read)
}

impl Process {
    pub fn arguments(&self) -> Vec<String> {
        let read = |process: &sysinfo::Process| process.cmd().iter().map(|it| it.to_string_lossy().into()).collect();
        inspect(self.pid, ProcessRefreshKind::nothing().with_cmd(UpdateKind::Always), read).unwrap_or_default()
    }

    pub fn variable(&self, name: &str) -> Option<String> {
        inspect(self.pid, ProcessRefreshKind::nothing().with_environ(UpdateKind::Always), |process| {
            process.environ().iter().find_map(|pair| Some(pair.to_str()?.strip_prefix(name)?.strip_prefix('=')?.into()))
        })?
    }

    pub fn resident_bytes(&self) -> u64 {
        inspect(self.pid, ProcessRefreshKind::nothing().with_memory(), sysinfo::Process::memory).unwrap_or(0)
    }

    pub fn is_exiting(&self) -> bool {
        false
    }

    pub fn files_open_for_writing(&self) -> Vec<PathBuf> {
        Vec::new()
    }
}

#[expect(unsafe_code, reason = "reading a signal's disposition has no safe wrapper")]
pub fn ignores_signal(signal: i32) -> bool {
    let mut action = MaybeUninit::<libc::sigaction>::zeroed();
    // SAFETY: with no new action the call only fills in the old one, and a zeroed `sigaction` is valid too.
    unsafe {
        libc::sigaction(signal, std::ptr::null(), action.as_mut_ptr()) == 0
            && action.assume_init().sa_sigaction == libc::SIG_IGN
    }
}

pub fn listeners(processes: &[Process]) -> Vec<Listener> {
    let all = listeners::get_all().inspect_err(|error| tracing::debug!("cannot list sockets: {error}"));
    let is_held = |socket: &listeners::Listener| {
        (socket.protocol, socket.state) == (Protocol::TCP, SocketState::Listen)
            && processes.iter().any(|process| process.pid.as_raw_pid().unsigned_abs() == socket.process.pid)
    };
    let address = |it: listeners::Listener| canonical(it.socket);
    // Workers share their parent's socket.
    let addresses: std::collections::BTreeSet<_> = all.into_iter().flatten().filter(is_held).map(address).collect();
    addresses.into_iter().map(|address| Listener { address, identity: address.port().into() }).collect()
}

/// Of the processes that can be seen from here.
pub fn listening_addresses() -> Vec<SocketAddr> {
    listeners(&processes(|_| true)).into_iter().map(|listener| listener.address).collect()
}

/// The user whose processes have a connection from the client's address. The other end of a socket is not listed, but
/// macOS lets no second user bind an address that is in use.
pub fn client_user(client: SocketAddr, _server: SocketAddr) -> Option<Uid> {
    let all = listeners::get_all().inspect_err(|error| tracing::debug!("cannot list sockets: {error}")).ok()?;
    let is_the_clients = |socket: &listeners::Listener| {
        (socket.protocol, socket.state) == (Protocol::TCP, SocketState::Established)
            && canonical(socket.socket) == client
    };
    let user = |socket: listeners::Listener| {
        let pid = Pid::from_raw(socket.process.pid.try_into().ok()?)?;
        let what = ProcessRefreshKind::nothing().with_user(UpdateKind::Always);
        inspect(pid, what, |process| process.effective_user_id().map(|user| Uid::from_raw(**user)))?
    };
    let mut users = all.into_iter().filter(is_the_clients).filter_map(user);
    let first = users.next()?;
    users.all(|other| other == first).then_some(first)
}

pub fn is_accepted(_client: SocketAddr, _server: SocketAddr) -> Option<bool> {
    None
}

pub fn unacknowledged_bytes(_: &impl AsFd) -> Option<usize> {
    None
}

pub fn tcp_socket(address: SocketAddr) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_nonblocking(true)?;
    Ok(socket)
}

pub async fn hung_up(stream: &TcpStream) -> io::Result<()> {
    while !stream.ready(Interest::READABLE).await?.is_read_closed() {
        tokio::time::sleep(HANG_UP_PAUSE).await;
    }
    Ok(())
}

/// A close behind unread bytes goes unseen.
pub fn has_peer_closed(stream: &TcpStream) -> bool {
    match SockRef::from(stream).peek(&mut [MaybeUninit::uninit()]) {
        Ok(count) => count == 0,
        Err(error) => error.kind() != io::ErrorKind::WouldBlock,
    }
}
