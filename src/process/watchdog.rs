//! A second process that kills the app's processes if anteroom dies without doing so, as it does of SIGKILL.
//!
//! The watchdog reads a pipe that only anteroom holds open, on which each line adds (`+`) or removes (`-`) a session. At
//! the end of that input it kills whatever is in those sessions or carries the instance's mark, with all descendants.

use std::{
    collections::HashSet,
    ffi::{CStr, OsString},
    io::{self, PipeWriter, Write},
    os::unix::process::CommandExt,
    process::{Command, ExitCode, Stdio},
    sync::atomic::{AtomicBool, Ordering::SeqCst},
    time::{Duration, Instant},
};

use rustix::process::{Pid, Signal};
use tracing::{debug, warn};

use super::{KILL_TIMEOUT, MARK, reaper::Reaper, send_signal};
use crate::{net::Descriptors, platform};

/// The name lacks the word anteroom, so that `pkill -9 anteroom` leaves the watchdog to do its work.
const NAME: &CStr = c"app-watchdog";

pub(super) struct Watchdog {
    reaper: &'static Reaper,
    process: Option<(Pid, PipeWriter)>,
    is_dismissed: AtomicBool,
}

impl Watchdog {
    pub fn start(reaper: &'static Reaper, prefix: &str) -> Self {
        let spawn = || {
            let (reader, writer) = io::pipe()?;
            // A watchdog that somebody has stopped must not stop anteroom with it.
            rustix::io::ioctl_fionbio(&writer, true)?;
            let mut command = Command::new(std::env::current_exe()?);
            command.arg0(&*NAME.to_string_lossy()).arg(prefix).current_dir("/").env_remove(MARK);
            command.stdin(reader).stdout(Stdio::null()).stderr(Stdio::null());
            platform::detach(&mut command, None, Descriptors::get().inherited_limit());
            io::Result::Ok((reaper.spawn(&mut command)?.0, writer))
        };
        // When init dies, the kernel kills the rest of the container.
        let process = (!rustix::process::getpid().is_init()).then(spawn).and_then(|spawned| {
            spawned.inspect_err(|error| warn!("the app will outlive anteroom if that is killed: {error}")).ok()
        });
        Self { reaper, process, is_dismissed: AtomicBool::default() }
    }

    pub fn is(&self, pid: Pid) -> bool {
        self.process.as_ref().is_some_and(|(own, _)| *own == pid)
    }

    pub fn watch(&self, session: Pid) {
        self.tell(&format!("+{session}\n"));
    }

    pub fn forget(&self, session: Pid) {
        self.tell(&format!("-{session}\n"));
    }

    fn tell(&self, line: &str) {
        let Some(mut pipe) = self.process.as_ref().map(|(_, pipe)| pipe) else { return };
        match pipe.write_all(line.as_bytes()) {
            Ok(()) => {}
            Err(error) if self.is_dismissed.load(SeqCst) => debug!("the watchdog has been ended already: {error}"),
            Err(error) => warn!("the watchdog is gone, so the app will outlive anteroom if that is killed: {error}"),
        }
    }

    pub fn dismiss(&self, deadline: Instant) {
        let Some((pid, _)) = self.process else { return };
        self.is_dismissed.store(true, SeqCst);
        while self.reaper.is_running(pid) && Instant::now() < deadline {
            send_signal(pid, Signal::KILL);
            std::thread::sleep(Duration::from_millis(1));
            self.reaper.reap();
        }
    }
}

/// Does the watchdog's work, if these are the arguments that it is started with.
pub fn run_if_asked(arguments: &[OsString]) -> Option<ExitCode> {
    let [name, prefix] = arguments else { return None };
    let prefix = prefix.to_str().filter(|_| name.as_encoded_bytes() == NAME.to_bytes())?;
    if let Err(error) = platform::set_process_name(NAME) {
        debug!("the watchdog keeps the name of its file: {error}");
    }
    let mut sessions = HashSet::new();
    for line in io::stdin().lines().map_while(Result::ok) {
        let Ok(number) = line.parse::<i32>() else { continue };
        let session = Pid::from_raw(number.saturating_abs());
        if number > 0 {
            sessions.insert(session)
        } else {
            sessions.remove(&session)
        };
    }
    let deadline = Instant::now() + KILL_TIMEOUT;
    while Instant::now() < deadline {
        let left = platform::processes(|process| {
            sessions.contains(&process.session) || process.variable(MARK).is_some_and(|mark| mark.starts_with(prefix))
        });
        if left.is_empty() {
            break;
        }
        // A session that one of these began may have a member that was forked since the search.
        sessions
            .extend(left.iter().filter(|process| process.session == Some(process.pid)).map(|leader| leader.session));
        for process in &left {
            send_signal(process.pid, Signal::KILL);
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    Some(ExitCode::SUCCESS)
}
